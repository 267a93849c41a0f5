"""What both kinds of vLLM sampler share: the sampling parameters, and the probe that follows each update."""

import math
import secrets
import weakref
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from coach.config.rollouts import SamplingConfig
from coach.data import Continuation, Group, Tokens
from coach.errors import CoachError
from coach.keys import derive_key
from coach.models import Actor, families
from coach.sampling.sampler import Request, Response, Sampler
from coach.strategies.prepared import PreparedModel, dtype_of, score, unwrap
from coach.strategies.world import World

LABEL = "coach-"
"""Starts the name that an engine gets for each set of weights."""

GAP_LIMITS = {"fp32": 0.002, "half": 0.15}
"""The mean difference of the probe's log-probabilities that rounding explains. In half precision a mixture gets twice
that, since rounding sends some tokens to other experts."""

_PROBE_PROMPT, _PROBE_RESPONSES, _PROBE_TOKENS = 288, 4, 8
"""The prompt fills pages of the prefix cache, so that it reads stale ones if there are any."""


class Probe(NamedTuple):
    """What one engine drew after the probe's prompt."""

    engine: str
    responses: list[Response]


class VLLMSampler(Sampler):
    """Samples from the weights of `actor` until it is given others."""

    truncates_log_probs = True

    def __init__(self, actor: Actor | PreparedModel, config: SamplingConfig, world: World) -> None:
        self.config, self._weak_actor, self._world = config, weakref.ref(actor), world
        self._version, self._label = 0, ""
        """The label is empty until the engine has the weights. It salts the prefix cache, and names an adapter."""
        self._engine_is_half = False
        self.gap = math.nan
        """That of the latest probe."""

    def update_weights(self, actor: PreparedModel, version: int) -> None:
        self._weak_actor, self._version, self._label = weakref.ref(actor), version, ""

    @property
    def _actor(self) -> Actor | PreparedModel:
        """An engine outlives the models of a pipeline's stages, and must not keep their memory."""
        actor = self._weak_actor()
        assert actor is not None
        return actor

    def _load(self) -> None:
        """Send the weights, and refuse an engine that then computes something else. Every rank calls it."""
        self._label = self._world.all_gather(f"{LABEL}{self._version}-{secrets.token_hex(4)}")[0]
        try:
            self._send_weights()
            self._check_probe()
        except BaseException:
            self._label = ""
            raise

    @abstractmethod
    def _send_weights(self) -> None:
        """Every rank calls it."""

    @abstractmethod
    def _probe(self, requests: Sequence[Request], config: SamplingConfig) -> list[Probe]:
        """The responses of each engine that this rank answers for. Every rank calls it."""

    def _check_probe(self) -> None:
        actor = self._actor
        length = min(_PROBE_PROMPT, self._position_limit() - _PROBE_TOKENS)
        # The high ids of a vocabulary may stand for images.
        prompt = Tokens(2 + derive_key("probe", at) % min(actor.vocab_size - 2, 4096) for at in range(length))
        requests = [Request(n, prompt, derive_key("probe", n), _PROBE_TOKENS) for n in range(_PROBE_RESPONSES)]
        by_rank = self._world.each(lambda: self._probe(requests, SamplingConfig()))
        probes = [probe for part in by_rank for probe in part]
        groups = [Group(prompt, [Continuation.of(response.ids) for response in probe.responses]) for probe in probes]
        expected = torch.cat(score(actor, groups, self._world, 4096)).view(len(probes), -1).numpy()
        found = np.array([np.concatenate([response.log_probs for response in probe.responses]) for probe in probes])
        gaps = np.nan_to_num(np.abs(found - expected).mean(axis=1), nan=math.inf)
        self.gap, limit = float(gaps.max()), self._gap_limit()
        if self.gap > limit:
            raise CoachError(
                f"{probes[gaps.argmax()].engine} does not compute the weights of step {self._version}: on a probe its "
                f"log-probabilities are {self.gap:.3g} from the trainer's on average, where rounding explains {limit}. "
                "It has another base model or config, lacks a weight, or reads a stale prefix cache. Start it from "
                "the run's pretrain, or use --sampler coach"
            )

    def _gap_limit(self) -> float:
        exact = dtype_of(self._actor) == torch.float32 and torch.get_float32_matmul_precision() == "highest"
        if exact and not self._engine_is_half:
            return GAP_LIMITS["fp32"]
        return GAP_LIMITS["half"] * (1 + families.is_mixture(unwrap(self._actor)))

    def _position_limit(self) -> int:
        return self._actor.position_limit or 2**30

    def _parameters(self, request: Request, config: SamplingConfig) -> dict[str, Any]:
        """All are given, so that no default of the engine or of the model's generation_config applies."""
        return {
            "max_tokens": request.max_new_tokens,
            "temperature": 0.0 if config.greedy else config.temperature,
            "top_k": config.top_k or 0,
            "top_p": config.top_p,
            "min_p": config.min_p,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "repetition_penalty": config.repetition_penalty,
            "seed": derive_key(request.key, request.position),
            "ignore_eos": True,
            "stop_token_ids": sorted(request.stop_token_ids),
            "stop": list(request.stop_strings),
            "skip_special_tokens": False,
            "watermarking": False,
            "logprobs": 0,
        }

    def _response(self, request: Request, ids: Sequence[int], log_probs: Sequence[float], reason: str) -> Response:
        response = Response(request.id, Tokens(ids), np.array(log_probs, np.float32), reason == "stop", self._version)
        if not np.isfinite(response.log_probs).all():
            raise CoachError("vLLM's logits are not finite: lower the learning rate, or use bf16 or fp32")
        if not response.finished and len(ids) != request.max_new_tokens:
            raise CoachError(
                f"vLLM ended a response after {len(ids)} of {request.max_new_tokens} tokens ({reason}): raise its "
                "max_model_len, or lower max_length"
            )
        return replace(response, finished=True) if ids[-1] in request.stop_token_ids else response
