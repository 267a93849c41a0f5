"""Runs on the real engine, inside the ranks or with servers. Each gives its log."""

import json
import os
import random
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

import coach
from coach.cli.main import main
from coach.models import Actor, load_tokenizer
from coach.rollouts.responders import generate
from coach.sampling.vllm import in_process, server, weights
from tests import toy
from tests.environments.scripted import Count
from tests.trainers import test_learning
from tests.vllm import engine

PROMPTS = ["the film " * 20, "a story was", "good"]
EPISODES = {"env": Count, "data": None, "reward": None}


def inside(**changes):
    return {"sampler": "vllm", "sampler_args": engine.ARGUMENTS, "cache_tokens": 4096} | changes


def train(base, output, algorithm="grpo", **changes):
    settings = {"pretrain": base, "data": PROMPTS, "reward": toy.even_share, "batch_size": 3, "num_samples": 3}
    settings |= {"max_new_tokens": 8, "stop_token_ids": toy.STOP_IDS, "max_steps": 3, "lr": 0.01, "precision": "fp32"}
    settings |= {"progress": False, "report": False, "output": output, "callbacks": [gaps := Gaps()]}
    run = coach.train(algorithm, **settings | changes)
    return toy.logged(run.output), gaps.largest


class Gaps(toy.Recorder):
    """The largest difference of a token's log-probabilities, in each step."""

    @property
    def largest(self):
        return [float(one.per_token(lambda own: own.sampler_log_ratios).abs().max()) for one in self.experiences]


def learned(kind, lora_rank=0, strategy="naive", **sampler):
    """Under LoRA the output layer stays frozen, so it starts with larger weights, and the run is longer."""
    model = test_learning.word_model(0, **engine.SHAPE)
    model.lm_head.weight.data *= 8 if lora_rank else 1
    settings = {"strategy": toy.strategy_named(strategy, seed=0), "model": model, "lora_rank": lora_rank}
    lr, steps = test_learning.RATE_AND_STEPS[kind]
    return test_learning.accuracies(kind, 0, lr, steps + 60 * bool(lora_rank), **settings | sampler)


@contextmanager
def missing_layer():
    """From the first update on."""
    real, calls = weights.checkpoint_parts, iter(range(99))

    def parts(actor, merged):
        later = next(calls) > 0
        return ({n: w for n, w in part.items() if not (later and ".layers.1." in n)} for part in real(actor, merged))

    with mock.patch.object(weights, "checkpoint_parts", parts):
        yield


@contextmanager
def stale_prefix_cache():
    """One salt for all weights, and nothing that clears the cache."""
    call, submit, build = server.Client.call, in_process.InProcessVLLM._submit, in_process.InProcessVLLM._build

    def unsalted_call(client, route, body=None):
        body = body | {"cache_salt": "same"} if route == "/v1/completions" else body
        return call(client, "/resume" if route.startswith("/pause") else route, body)

    def unsalted_submit(sampler, *arguments):
        with mock.patch.object(sampler, "_label", "same"):
            submit(sampler, *arguments)

    def build_without_reset(sampler):
        sampler._sleeps = False
        build(sampler)
        sampler._llm.reset_prefix_cache = lambda: True

    with (
        mock.patch.object(server.Client, "call", unsalted_call),
        mock.patch.multiple(in_process.InProcessVLLM, _submit=unsalted_submit, _build=build_without_reset),
    ):
        yield


FAULTS = {"missing layer": missing_layer, "stale prefix cache": stale_prefix_cache}


def planted(fault, *arguments, **settings):
    with FAULTS[fault]():
        return toy.error_of(lambda: train(*arguments, **settings))


def agent(base, output, *flags):
    """A round of IPR, and then `coach eval` on its model."""
    shared = ["--env=tests/runs/released_cases.py:Echo", "--max_new_tokens=3", "--precision=fp32", *flags]
    own = "--sft_epochs 1 --sft_batch_size 4 --rounds 1 --batch_size 2 --max_steps 2 --lr 1e-3 --report false"
    main(["agent", f"--pretrain={base}", f"--output={output}", *own.split(), *shared])
    with mock.patch("coach.cli.terminal.show") as show:
        main(["eval", f"--pretrain={output}/model", "--temperature=0", *shared])
    results = json.loads((output / "results.json").read_text())
    return results, show.call_args and json.loads(show.call_args.args[0][0])


def process_state(base):
    """Before and after an engine is built, used and closed."""

    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return generators, torch.get_float32_matmul_precision(), os.environ["LOCAL_WORLD_SIZE"], dist.is_initialized()

    strategy = toy.strategy_named("ddp")
    actor, tokenizer = strategy.prepare(Actor.from_pretrained(base)), load_tokenizer(base)
    torch.set_float32_matmul_precision("high")
    before = state()
    generate(actor, ["the film"], tokenizer=tokenizer, strategy=strategy, max_new_tokens=2, **inside())
    after = state()
    torch.set_float32_matmul_precision("highest")
    return before, after


def cases(folder, base):
    def run(name, algorithm="grpo", **changes):
        return (name,), partial(train, base, folder / name, algorithm, **inside(**changes))

    if samplers := int(os.environ.get("SAMPLER_RANKS", 0)):
        split = {"sampler_ranks": samplers, "sampler_tensor_parallel": samplers}
        yield run("whole", **split)
        yield run("lagged episodes", max_staleness=1, batch_size=1, **split | EPISODES)
        return
    yield run("whole", strategy="fsdp", eval_data=["bad"], stop_strings=["e"])
    yield run("lora", strategy="fsdp", lora_rank=4)
    yield run("merged", "ppo", strategy="ddp", lora_rank=4, lora_train_tokens=[5], temperature=0.7, top_k=20)
    yield run("split", strategy="fsdp", sampler_tensor_parallel=2)
    yield run("split episodes", sampler_tensor_parallel=2, **EPISODES)
    yield run("bf16", strategy="fsdp", precision="bf16", top_p=0.8, max_staleness=1)
    small = inside(sampler_tensor_parallel=2, cache_tokens=48, batch_size=1, num_samples=1, max_new_tokens=4)
    yield ("split error",), lambda: toy.error_of(partial(train, base, folder / "error", "ppo", **small | EPISODES))
    yield ("process",), partial(process_state, base)
    for fault in FAULTS:
        yield (fault,), partial(planted, fault, base, folder / fault, **inside(strategy="fsdp"))
    for kind in ("grpo", "ppo"):
        for rank in (0, 8):
            yield ("learns", kind, rank), partial(learned, kind, rank, "fsdp", **inside())
