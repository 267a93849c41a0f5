"""One `vllm serve` over HTTP: calls with bounded retries, and the check of how it was started.

The key goes to the server's own address alone, since `http.client` follows no redirect and knows no proxy.
"""

import http.client
import json
import os
import re
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlsplit

from transformers import PreTrainedModel

from coach.errors import CoachError

T = TypeVar("T")

KEY_VARIABLE = "VLLM_API_KEY"

PAUSES = (1, 2, 4, 8, 15, 30)
"""The seconds before each retry."""

_CONNECT_SECONDS = 10


class Unavailable(CoachError):
    """A failure that may pass: no connection, a paused or overloaded server, or an aborted request."""


class NotFound(CoachError):
    """The server has no such route or model."""


@dataclass(frozen=True)
class ServerInfo:
    """What a server was started with."""

    model: str
    max_model_len: int
    is_half: bool
    max_lora_rank: int
    """0 if it takes no adapters."""
    takes_nccl: bool


class Client:
    """Any thread may call it. A call waits for at most `timeout` seconds."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url, self.address, self._timeout = url, urlsplit(url), timeout
        self._sockets: set[socket.socket] = set()

    def __str__(self) -> str:
        return f"the vLLM server {self.url}"

    def call(self, route: str, body: Mapping[str, Any] | None = None) -> Any:
        """The reply to a POST of `body`, or without one to a GET."""
        key, secure = os.environ.get(KEY_VARIABLE, "").strip(), self.address.scheme == "https"
        if not (key.isascii() and key.isprintable()):
            raise CoachError(f"{KEY_VARIABLE} has characters that HTTP cannot send")
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        path = self.address.path.rstrip("/").removesuffix("/v1") + route
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        with closing(kind(self.address.netloc, timeout=_CONNECT_SECONDS)) as connection:
            connected = None
            try:
                connection.connect()
                self._sockets.add(connected := connection.sock)
                connected.settimeout(self._timeout)
                connection.request(method, path, content, headers)
                reply = connection.getresponse()
                text = reply.read().decode(errors="replace")
            except (OSError, http.client.HTTPException) as error:
                if connected and isinstance(error, TimeoutError):
                    raise CoachError(
                        f"{self} has given no reply for {self._timeout:g} s. If it needs that long, raise "
                        "sampler_timeout"
                    ) from None
                raise Unavailable(f"{self} does not answer ({error})") from None
            finally:
                self._sockets.discard(connected)
        if reply.status == 200:
            with suppress(ValueError):  # some routes answer in words
                return json.loads(text)
            return text
        if reply.status in (401, 403):
            raise CoachError(f"{self} refuses {'the' if key else 'a request without a'} key: set {KEY_VARIABLE}")
        kinds = {404: NotFound, 429: Unavailable}
        shown = (text.replace(key, "<key>") if key else text)[:300]
        raise kinds.get(reply.status, Unavailable if reply.status >= 500 else CoachError)(
            f"{self} answers {route} with status {reply.status}: {shown}"
        )

    def patiently(self, route: str, body: Mapping[str, Any] | None = None) -> Any:
        """`call`, with retries."""
        return with_retries(lambda _: self.call(route, body))

    def abandon(self) -> None:
        """End the calls in progress. The server aborts a request whose connection closes."""
        for connected in self._sockets.copy():
            with suppress(OSError):
                connected.shutdown(socket.SHUT_RDWR)

    def describe(self, expected: PreTrainedModel) -> ServerInfo:
        """Refuses a server that was started with the wrong flags, or for a model of another shape than `expected`."""
        try:
            served = self.patiently("/v1/models")["data"][0]["id"]
        except (NotFound, LookupError, TypeError):
            raise CoachError(f"{self.url} is no vLLM server: give the address that `vllm serve` listens on") from None
        try:
            info = self.patiently("/server_info?config_format=json")
        except NotFound:
            raise CoachError(
                f"{self} takes no new weights: start vLLM 0.36 or later with VLLM_SERVER_DEV_MODE=1"
            ) from None
        engine, model = info["vllm_config"], info["vllm_config"]["model_config"]
        if model["logprobs_mode"] != "processed_logprobs":
            raise CoachError(
                f"{self} gives log-probabilities that ignore the temperature: start it with --logprobs-mode "
                "processed_logprobs"
            )
        self._check_shape(expected, served)
        adapts = engine["lora_config"] and info["vllm_env"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]
        return ServerInfo(
            served,
            model["max_model_len"],
            is_half="float32" not in model["dtype"],
            max_lora_rank=engine["lora_config"]["max_lora_rank"] if adapts else 0,
            takes_nccl=(engine["weight_transfer_config"] or {}).get("backend") == "nccl",
        )

    def _check_shape(self, model: PreTrainedModel, served: str) -> None:
        """Weights of another shape would end the server. It shows no config, but prints its modules as torch does."""
        [modules, *_] = self.patiently("/collective_rpc", {"method": "get_model_inspection"})["results"]
        text, embedding = model.config.get_text_config(), model.get_input_embeddings()
        for name, pattern, wanted in (
            ("vocabulary", r"org_vocab_size=(\d+)", text.vocab_size),
            ("width", r"embedding_dim=(\d+)", embedding.embedding_dim),
            ("last layer", r"(\d+)\): ", text.num_hidden_layers - 1),
        ):
            if (found := list(map(int, re.findall(pattern, modules)))) and wanted not in found:
                raise CoachError(
                    f"{self} serves another model, {served}, whose {name} is {max(found)} and not {wanted}: start it "
                    "from the run's pretrain"
                )


def with_retries(attempt: Callable[[int], T], cancelled: threading.Event | None = None) -> T:
    """What `attempt` gives for the first of 0, 1, 2 and so on at which it is not `Unavailable`."""
    for number, pause in enumerate(PAUSES):
        try:
            return attempt(number)
        except Unavailable:
            if (cancelled or threading.Event()).wait(pause):
                raise
    try:
        return attempt(len(PAUSES))
    except Unavailable as error:
        raise CoachError(f"{error}, also after {len(PAUSES)} retries in {sum(PAUSES):g} s") from None
