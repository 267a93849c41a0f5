"""Replies of the real engine, recorded for one small run, and a server on 127.0.0.1 that gives them again.

To record them anew, in the environment of `make test-vllm`: python -m tests.vllm.replay
"""

import json
import tempfile
import threading
from contextlib import contextmanager
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import coach
from coach.sampling.vllm.client import Client
from tests import toy
from tests.vllm import engine

REPLIES = Path(__file__).with_name("replies.json")
FLAGS = ("--served-model-name", "tiny", "--enable-lora", "--max-lora-rank", "8")
_MODEL_SETTINGS = ("dtype", "logprobs_mode", "max_model_len")
_SAMPLING = ("seed", "max_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "ignore_eos")


def train(folder, urls, output="run", **changes):
    """Only the starting weights have recorded replies. They draw one step, or under a lag of 1 two."""
    settings = {"pretrain": folder / "base", "data": ["the film", "a story was", "good"], "reward": toy.even_share}
    settings |= {"batch_size": 2, "num_samples": 2, "max_new_tokens": 6, "stop_token_ids": toy.STOP_IDS, "lr": 0.01}
    settings |= {"temperature": 0.7, "top_p": 0.8, "precision": "fp32", "progress": False, "report": False}
    return coach.train("grpo", sampler_url=urls, output=folder / output, **{"max_steps": 1} | settings | changes)


def key_of(route, body):
    if route == "/v1/completions":
        return f"{route} {sum(body['prompt'])} {sum(body['stop_token_ids'])} {[body[name] for name in _SAMPLING]}"
    return f"{route} {body['method']}" if route == "/collective_rpc" else route


def record(folder, url):
    """The first reply to each request, without what depends on the machine or the time."""
    replies, call = {}, Client.call

    def recording(client, route, body=None):
        reply = call(client, route, body)
        replies.setdefault(key_of(route, body), _trimmed(route, deepcopy(reply)))
        return reply

    with mock.patch.object(Client, "call", recording):
        train(folder, [url], "recorded-whole", max_steps=2, max_staleness=1)
        train(folder, [url], "recorded-lora", lora_rank=2)
    return replies


def _trimmed(route, reply):
    if route.startswith("/server_info"):
        config, variable = reply["vllm_config"], "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
        kept = {"model_config": {name: config["model_config"][name] for name in _MODEL_SETTINGS}}
        kept["lora_config"] = {"max_lora_rank": config["lora_config"]["max_lora_rank"]}
        kept["weight_transfer_config"] = config["weight_transfer_config"]
        return {"vllm_config": kept, "vllm_env": {variable: reply["vllm_env"][variable]}}
    if route == "/v1/models":
        return {"data": [{name: reply["data"][0][name] for name in ("id", "parent")}]}
    if route == "/v1/completions":
        [choice] = reply["choices"]
        kept = {name: choice[name] for name in ("token_ids", "finish_reason")}
        kept["logprobs"] = {"token_logprobs": choice["logprobs"]["token_logprobs"]}
        return {"choices": [kept | {"weight_versions": [span | {"version": ""} for span in choice["weight_versions"]]}]}
    return "Success" if "lora_adapter" in route else reply


class Replay(ThreadingHTTPServer):
    """`fault(route, reply)` may change a reply, give a status in its place, or raise to close the connection."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.replies = f"http://127.0.0.1:{self.server_port}", json.loads(REPLIES.read_text())
        self.label, self.key, self.requests, self.files = "default", None, [], []
        self.fault = lambda route, reply: None

    def reply(self, route, body, authorization):
        self.requests.append((route, body))
        if self.key and route.startswith("/v1") and authorization != f"Bearer {self.key}":
            return 401, {"error": "Unauthorized"}
        if (key := key_of(route, body)) not in self.replies:
            return 404, {"detail": "Not Found"}
        reply = deepcopy(self.replies[key])
        if folder := body and (body.get("lora_path") or body.get("kwargs", {}).get("weights_path")):
            self.files.append({file.name: file.read_bytes() for file in Path(folder).iterdir()})
        if route == "/update_weight_version":
            self.label = body["new_version"]
        for span in reply["choices"][0]["weight_versions"] if route == "/v1/completions" else ():
            span["version"] = self.label
        return self.fault(route, reply) or 200, reply

    def handle_error(self, request, client_address):
        """A fault has closed the connection."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = self.server.reply(self.path, json.loads(body or "null"), self.headers["Authorization"])
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def replaying():
    with Replay() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        base = engine.model_folder(Path(scratch, "base"))
        with engine.serving(base, Path(scratch, "log"), *FLAGS) as url:
            lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in record(Path(scratch), url).items())
            REPLIES.write_text("{\n" + ",\n".join(sorted(lines)) + "\n}\n")
