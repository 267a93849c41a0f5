"""Tiny models on the GPU against the same in fp32 on the CPU.

A check that takes a `reference` runs twice. Without a precision it is the CPU's run, and stores what it finds.
"""

import io
import json
import random
import re
import subprocess
import sys
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

import coach
from coach.callbacks import Callback
from coach.cli.main import main
from coach.config.rollouts import SamplingConfig
from coach.models import Actor
from coach.sampling import ActorSampler, Request, sampler
from coach.strategies import StrategyConfig, make_strategy
from coach.strategies.prepared import PreparedOptimizer
from tests import toy
from tests.environments.scripted import TEMPLATE, Count
from tests.gpu.decoding import GraphWatch
from tests.gpu.machine import compiled_graphs, device_of
from tests.gpu.plan import ROOT
from tests.models.reference import distance
from tests.tiny import VOCAB, tiny_config, tiny_model, tiny_tokenizer

TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2, "bf16": 0.1}
"""Several times what rounding does to a gradient on the CPU, relative to its norm."""
STOP_IDS = list(range(2, 10))
CAPTURED = ("llama", "qwen3", "mistral", "gpt2")
"""The dense families that pack, whose decoding step is a CUDA graph."""

# The kernels that real models use want heads of these sizes, and windows that are shorter than the rows.
_SHAPES = {
    "llama": {"head_dim": 64},
    "qwen3": {"head_dim": 128},
    "mistral": {"head_dim": 32, "sliding_window": 48},
    "gemma3_text": {"head_dim": 32, "sliding_window": 48},
    "qwen3_moe": {"head_dim": 32},
    # Every token goes to all their experts. In these two, one that rounding routes otherwise moves the whole gradient.
    "gpt_oss": {"head_dim": 32, "sliding_window": 48, "num_experts_per_tok": 4},
    "qwen3_next": {"num_experts_per_tok": 4},
}
_WORDS = "the film was good and the story was bad but the answer is that this user likes".split()  # noqa: SIM905


def write_model(folder, family="llama", seed=0, scores=False, **changes):
    """In bf16, as published models are."""
    shape = {"hidden_size": 64, "max_position_embeddings": 512} | _SHAPES.get(family, {}) | changes
    model = tiny_model(family, seed, **shape)
    if scores:
        model = AutoModelForSequenceClassification.from_config(tiny_config(family, **shape, num_labels=1))
    model.bfloat16().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)


def pairs():
    """Some are longer than a page of the cache, and than the 128 tokens at which torch changes its kernels."""
    rng = random.Random(0)

    def text(words):
        return "".join(f" {word}" for word in rng.choices(_WORDS, k=words))

    lengths = [(1, 4, 2), (3, 20, 1), (9, 1, 7), (60, 5, 12), (130, 9, 3), (2, 2, 3), (20, 3, 30), (5, 8, 4)]
    return [dict(zip(("prompt", "chosen", "rejected"), map(text, own), strict=True)) for own in lengths]


def settings_of(folder, write, algorithm, family="llama", episodes=False, reward_model=False, **settings):
    """The keywords for `coach.train`. With `write`, the models that they name are written into `folder`."""
    # Adam's usual epsilon would blow the rounding error of a tiny gradient up to a whole step.
    own = {"batch_size": 4, "max_steps": 2, "lr": 2e-3, "adam_eps": 1e-3, "progress": False, "report": False}
    models = {"pretrain": {}} | ({"teacher": {"seed": 1}} if algorithm == "distill" else {})
    models |= {"reward": {"seed": 2, "scores": True}} if reward_model else {}
    for name, options in models.items() if write else ():
        write_model(folder / name, family, **options)
    if algorithm in toy.REWARDED or settings.get("on_policy"):
        own |= {"max_new_tokens": 20, "num_samples": 3, "stop_token_ids": STOP_IDS}
    if episodes:
        own |= {"env": Count, "chat_template": TEMPLATE, "batch_size": 2, "max_new_tokens": 10}
    else:
        own |= {"data": pairs()} | ({"reward": toy.even_share} if algorithm in toy.REWARDED else {})
    return own | {name: str(folder / name) for name in models} | settings


def weights_in(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    assert files, f"{folder} has no weights"
    return {name: weight.float() for file in files for name, weight in load_file(file).items()}


class Placement(Callback):
    """Makes sure that a run is where and what the check's name says."""

    def __init__(self, context, settings):
        self._wanted = device_of(context), settings.get("strategy", "naive"), settings.get("precision", "fp32")

    def on_fit_start(self):
        strategy = self.trainer.strategy
        assert (strategy.device.type, strategy.name, strategy.precision) == self._wanted


@contextmanager
def recorded_responses(replacements=None):
    """What the sampler draws inside, by request. The run gets `replacements` instead, since rounding flips tokens."""
    drawn, keys, submit, collect = {}, {}, ActorSampler.submit, ActorSampler.collect

    def submitting(self, request):
        keys[request.id] = request.key, request.position, tuple(request.prompt)
        submit(self, request)

    def collecting(self):
        responses = collect(self)
        drawn.update(by_key := {(own.version, *keys[own.id]): own for own in responses})
        return [replace(replacements[key], id=own.id) if replacements else own for key, own in by_key.items()]

    with mock.patch.multiple(ActorSampler, submit=submitting, collect=collecting):
        yield drawn


def compare_responses(context, found, expected, precision):
    """A response counts up to its first token that differs, since all after that has another context."""
    errors, flips = [], 0
    for key, own in found.items():
        for token, wanted, log_prob, wanted_log_prob in zip(
            own.ids, expected[key].ids, own.log_probs, expected[key].log_probs, strict=False
        ):
            if token != wanted:
                flips += 1
                break
            errors.append(abs(float(log_prob) - float(wanted_log_prob)))
    share, error = flips / (flips + len(errors)), sum(errors) / max(1, len(errors))
    context.report(sampled_tokens=len(errors), share_flipped=share, log_prob_error=error)
    assert share <= (0 if precision == "fp32" else TOLERANCES[precision]), f"{share:.1%} of the tokens differ"
    assert error < TOLERANCES[precision] / 2, f"the sampled tokens' log-probabilities are off by {error:.2g}"


def compare_training(context, found, expected, start, precision):
    """Each has every update's `gradients`, the `metrics` and the `export`, whose weights were `start` at first."""
    tolerance = TOLERANCES[precision]
    assert len(found["gradients"]) == len(expected["gradients"]) > 0, "the runs took different numbers of updates"
    gradients = [distance(*pair) for pair in zip(found["gradients"], expected["gradients"], strict=True)]
    changes = [{name: own - start.get(name, 0) for name, own in run["export"].items()} for run in (found, expected)]
    export = distance(*changes)
    context.report(gradient_error=max(gradients), export_error=export)
    assert all(error < tolerance for error in gradients), f"the gradients are off by {gradients}"
    assert export < 2 * tolerance, f"the change in the exported weights is off by {export:.2g}"
    for own, other in zip(found["metrics"], expected["metrics"], strict=True):
        wanted = {name: value for name, value in other.items() if re.search("(loss|reward|grad_norm)$", name)}
        own = {name: own[name] for name in wanted}
        assert own == pytest.approx(wanted, rel=tolerance, abs=tolerance / 3), f"the metrics {own} are not {wanted}"


def on_host(gradients):
    return [{name: gradient.cpu() for name, gradient in own.items()} for own in gradients]


def train(context, reference, algorithm, **settings):
    """Two steps and the export, through `coach.train`."""
    folder, precision = context.shared / reference, settings.get("precision")
    expected = torch.load(folder / "cpu.pt", weights_only=False) if precision else {}
    settings = {"precision": "fp32"} | context.settings | settings_of(folder, not precision, algorithm, **settings)
    sampling = recorded_responses(expected.get("responses"))
    with toy.recorded_gradients() as gradients, sampling as responses, GraphWatch() as graphs:
        run = coach.train(algorithm, output="run", callbacks=[Placement(context, settings)], **settings)
    found = {"gradients": on_host(gradients), "metrics": run.metrics, "export": weights_in(run.output / "model")}
    if not precision:
        torch.save(found | {"responses": responses}, folder / "cpu.pt")
        return
    if expected["responses"]:
        compare_responses(context, responses, expected["responses"], precision)
    compare_training(context, found, expected, weights_in(folder / "pretrain"), precision)
    assert all(weight.isfinite().all() for weight in run.model.parameters())
    assert settings.get("compile") is not True or compiled_graphs(), "nothing was compiled"
    if expected["responses"]:
        graphs.check(context, required=run.model.config.model_type in CAPTURED and "quantize" not in settings)


def sample(context, reference, family, precision=None):
    """More rows than the cache holds, with shared prompts, and long enough to take new pages."""
    folder, rng = context.shared / reference, random.Random(0)
    if not precision:
        write_model(folder, family)
    strategy = make_strategy(StrategyConfig(precision=precision or "fp32"))
    assert strategy.device.type == device_of(context)
    prompts = [tuple(rng.choices(range(2, VOCAB), k=length)) for length in (1, 7, 63, 64, 140)]
    requests = [Request(row, prompts[row // 2], row, 70 - 6 * row, STOP_IDS[:3]) for row in range(10)]
    actor, found = strategy.prepare(Actor.from_pretrained(folder)), {}
    for number, config in enumerate([{}, {"cache_tokens": 384, "top_p": 0.9, "repetition_penalty": 1.2}]):
        responses = sampler.sample(ActorSampler(actor), requests, SamplingConfig(**config), strategy.world)
        found |= {(number, response.id): response for response in responses}
    if precision:
        compare_responses(context, found, torch.load(folder / "cpu.pt", weights_only=False), precision)
    else:
        torch.save(found, folder / "cpu.pt")


def command(context, reference, name, precision=None):
    """`coach generate` or `coach eval` prints what it does on the CPU."""
    folder = context.shared / reference
    if not precision:
        write_model(folder)
    rows = [{"prompt": row["prompt"]} | ({"completion": row["chosen"]} if name == "eval" else {}) for row in pairs()]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["--max_new_tokens=20", "--num_samples=2"] if name == "generate" else []
    with redirect_stdout(io.TextIOWrapper(printed := io.BytesIO(), "utf-8", write_through=True)):
        main([name, f"--pretrain={folder}", "--data=rows.jsonl", "--precision=fp32", *flags])
        text = printed.getvalue().decode()
    if not precision:
        (folder / "cpu.txt").write_bytes(text.encode())
    elif name == "generate":
        assert text.count("\n") == 2 * len(rows), text
        assert text == (folder / "cpu.txt").read_bytes().decode(), "the responses are not the CPU's"
    else:
        found, expected = json.loads(text), json.loads((folder / "cpu.txt").read_bytes())
        context.report(loss=found["loss"], cpu_loss=expected["loss"])
        assert (found["loss"], found["tokens"]) == pytest.approx((expected["loss"], expected["tokens"]), abs=1e-4)


def resume(context, algorithm, **settings):
    """With `deterministic`, a run that is stopped and resumed ends with the unbroken one's bits."""
    world = make_strategy(StrategyConfig(deterministic=True)).world
    with world.failing_together():
        settings = settings_of(Path.cwd(), world.rank == 0, algorithm, **settings) | context.settings
    settings |= {"deterministic": True, "max_steps": 3}
    whole = coach.train(algorithm, output="whole", callbacks=[Placement(context, settings)], **settings)
    stopped = coach.train(algorithm, output="broken", callbacks=[toy.StopAt(1)], **settings)
    with world.failing_together():
        assert len(stopped.metrics) == 1
    resumed = coach.train(algorithm, output="broken", **settings)
    found, expected = (weights_in(run.output / "model") for run in (resumed, whole))
    assert toy.same_bits(found, expected), f"the weights are off by {distance(found, expected):.2g}"
    assert toy.logged(resumed.output) == toy.logged(whole.output)


def main_job(context):
    """examples/train_ppo.py under torchrun and Gemini, where a small random model learns to write even ids."""
    ranks = min(2, torch.cuda.device_count()) if context.gpu else 1
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    flags = ["--model=gpt2", "--strategy=colossalai_gemini", "--lr=3e-3", "--max_new_tokens=4", "--output=run"]
    subprocess.run([sys.executable, *torchrun, ROOT / "examples/train_ppo.py", *flags], check=True)
    rewards = [row["eval_reward"] for row in toy.logged(Path("run")) if "eval_reward" in row]
    context.report(ranks=ranks, first_reward=rewards[0], last_reward=rewards[-1])
    assert rewards[-1] > rewards[0] + 0.1, f"the reward did not rise: {rewards}"


class MemoryLimit(Callback):
    """Notes what an update takes beyond what the run holds before it. With `room`, CUDA gives it only so much."""

    def __init__(self, room=None):
        self._room = room

    def on_learn_batch_start(self):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        self._held = torch.cuda.memory_reserved()
        if self._room:
            total = torch.cuda.mem_get_info()[1]
            torch.cuda.set_per_process_memory_fraction((self._held + self._room) / total)

    def on_learn_batch_end(self, metrics, experience):
        self.taken = torch.cuda.max_memory_allocated() - self._held
        torch.cuda.set_per_process_memory_fraction(1.0)


def out_of_memory(context):
    """An update that gets half of the memory that it wants starts again, and has the same gradient."""
    shape, length = ({"hidden_size": 128, "intermediate_size": 8192}, 500) if context.gpu else ({}, 20)
    write_model("base", **shape)
    rng = random.Random(0)
    rows = [{"input_ids": rng.choices(range(2, VOCAB), k=length)} for _ in range(32)]
    settings = {"pretrain": "base", "data": rows, "max_steps": 1, "precision": "fp32", **context.settings}

    def gradient(output, *callbacks):
        with toy.recorded_gradients() as gradients:
            coach.train("sft", output=output, callbacks=callbacks, progress=False, report=False, **settings)
        assert len(gradients) == 1
        return on_host(gradients)[0]

    if context.gpu:
        expected = gradient("free", free := MemoryLimit())
        found = gradient("limited", MemoryLimit(free.taken / 2))
        failures = torch.cuda.memory_stats()["num_ooms"]
    else:
        expected = gradient("free")
        with _first_backward_fails() as failed:
            found = gradient("limited")
        failures = len(failed)
    context.report(failed_allocations=failures, gradient_error=distance(found, expected))
    assert failures, "no allocation failed, so nothing was checked"
    assert distance(found, expected) < TOLERANCES["fp32"]


@contextmanager
def _first_backward_fails():
    """The CPU has no limit to set."""
    failed, backward = [], PreparedOptimizer.backward

    def failing(*args, **kwargs):
        backward(*args, **kwargs)
        if not failed:
            failed.append(True)
            raise torch.OutOfMemoryError("CUDA out of memory")

    with mock.patch.object(PreparedOptimizer, "backward", failing):
        yield failed
