"""The time of a decoding step: the difference between a long and a short round, which have the same prefill."""

from functools import partial
from unittest import mock

import numpy as np
import torch

from coach.config.rollouts import SamplingConfig
from coach.data import Continuation, Group
from coach.models import Actor
from coach.sampling import ActorSampler, Request
from coach.sampling.graphs import Graphs
from coach.sampling.sampler import sample
from coach.strategies import StrategyConfig, make_strategy
from tests.gpu.large_models import config_of, multiplied_weights, random_ids, random_model
from tests.gpu.machine import compiled_graphs, now, profiled, seconds_of, top_kernels

LOG_PROB_TOLERANCE = 0.2
"""Between decoding and scoring in bf16. A wrong context is off by about 1."""


def lengths(context):
    """Of a prompt, and of the responses in the short and the long round."""
    return (256, 17, 81) if context.gpu else (4, 2, 6)


def _scaled(context, row_counts):
    return row_counts if context.gpu else [rows // 4 for rows in row_counts[:2]]


def bytes_read(config, rows, length, itemsize):
    """What a step must read: the weights once, and each row's keys and values."""
    cache = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return itemsize * (multiplied_weights(config) + rows * length * cache)


def in_coach(context, size, row_counts):
    with GraphWatch() as graphs:
        _decode_in_coach(context, size, row_counts)
    graphs.check(context)


def _decode_in_coach(context, size, row_counts):
    strategy, config = make_strategy(StrategyConfig()), config_of(context, size)
    actor = strategy.prepare(Actor(random_model(context, size, torch.float32)))
    if context.compile == "true":  # what auto means is a trainer's choice, and there is none here
        actor.engine.compile()
    sampler, (prompt, short, long) = ActorSampler(actor), lengths(context)
    context.report(precision=strategy.precision)

    def decode(prompts, new_tokens):
        requests = [Request(row, tuple(ids), row, new_tokens) for row, ids in enumerate(prompts)]
        room = SamplingConfig(cache_tokens=len(prompts) * (prompt + long + 128))
        return sample(sampler, requests, room, strategy.world)

    errors = []
    for rows in (row_counts := _scaled(context, row_counts)):
        prompts, start = random_ids(config, rows, prompt), now()
        responses = decode(prompts, long)
        context.report(**{f"first_round_seconds_{rows}_rows": now() - start})
        assert [len(response.ids) for response in responses] == [long] * rows
        errors.append(_log_prob_error(actor, prompts[:: rows // 4], responses[:: rows // 4]))
        step = _step_seconds(context, config, rows, decode)
        read = bytes_read(config, rows, prompt + (short + long) / 2, 4 if strategy.precision == "fp32" else 2)
        floor = read / context.earlier["rates"]["bandwidth_gb_per_second"] / 1e9
        context.report(**{f"floor_ms_{rows}_rows": 1000 * floor, f"times_floor_{rows}_rows": step / floor})
    context.report(log_prob_error=max(errors), compiled_graphs=compiled_graphs())
    for rows in row_counts[:2] if context.profile else ():  # last, since the profiler slows later launches
        rounds = [partial(decode, random_ids(config, rows, prompt), new_tokens) for new_tokens in (short, short + 8)]
        context.report(**{f"profile_{rows}_rows": top_kernels(_kernels_of_a_step(context, *rounds, steps=8))})
    assert all(error < LOG_PROB_TOLERANCE for error in errors), f"decoding and scoring differ by {errors}"


def in_transformers(context, size, row_counts):
    """`generate` in bf16, drawing from the whole vocabulary as coach does."""
    model, ours = random_model(context, size, torch.bfloat16), context.earlier.get(f"decoding/{size}", {})

    def decode(prompts, new_tokens):
        ids = torch.tensor(prompts, device=model.device)
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": new_tokens, "pad_token_id": 0}
        assert model.generate(ids, attention_mask=torch.ones_like(ids), **options).shape[1] == ids.shape[1] + new_tokens

    for rows in _scaled(context, row_counts):
        prompt, _, long = lengths(context)
        first = seconds_of(partial(decode, random_ids(model.config, rows, prompt), long))
        context.report(**{f"first_round_seconds_{rows}_rows": first})
        step = _step_seconds(context, model.config, rows, decode)
        if own := ours.get(f"step_ms_{rows}_rows"):
            context.report(**{f"times_coach_{rows}_rows": 1000 * step / own})


def _step_seconds(context, config, rows, decode):
    """Every round has new prompts, so that it finds none in a cache."""
    prompt, short, long = lengths(context)
    longer, shorter = (seconds_of(partial(decode, random_ids(config, rows, prompt, new), new)) for new in (long, short))
    step = (longer - shorter) / (long - short)
    context.report(**{f"round_seconds_{rows}_rows": longer, f"step_ms_{rows}_rows": 1000 * step})
    return step


@torch.no_grad()
def _log_prob_error(actor, prompts, responses):
    groups = [Group(ids, (Continuation.of(own.ids),)) for ids, own in zip(map(tuple, prompts), responses, strict=True)]
    return float(np.abs(actor(groups).cpu().numpy() - np.concatenate([own.log_probs for own in responses])).mean())


def _kernels_of_a_step(context, short_round, long_round, steps):
    with profiled(context) as short:
        short_round()
    with profiled(context) as long:
        long_round()
    return {name: np.subtract(own, short.get(name, 0)) / steps for name, own in long.items()}


class GraphWatch:
    """Notes the decoding steps that run inside its `with` block, and whether CUDA graphs replayed them."""

    def __enter__(self):
        self._kinds, run = {}, Graphs.run

        def noting(graphs, kind, *args, **kwargs):
            self._kinds.setdefault(graphs, set()).add(kind)
            return run(graphs, kind, *args, **kwargs)

        self._patch = mock.patch.object(Graphs, "run", noting)
        self._patch.start()
        return self

    def __exit__(self, *_):
        self._patch.stop()

    def check(self, context, required=True):
        """A graph should outlast an update of the weights, so a second capture of one kind of step is lost time."""
        enabled = bool(self._kinds) and all(graphs.enabled for graphs in self._kinds)
        captures = sum(graphs.captures for graphs in self._kinds)
        repeated = max(0, captures - len(set().union(*self._kinds.values())))
        context.report(graphs_enabled=enabled, graph_captures=captures, repeated_captures=repeated)
        if repeated:
            context.send("warning", "a decoding step was captured again in a later round")
        assert enabled or not (required and context.gpu), "the decoding steps did not run as CUDA graphs"
