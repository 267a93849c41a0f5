"""Running out of memory on the last rank alone, at a chosen place. The cases also run in one process."""

from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from unittest import mock

import torch

import coach
from coach.models import families
from coach.strategies.prepared import unwrap
from coach.trainers import choosing
from tests import toy
from tests.tiny import tiny_folder

PLACES = ["forward", "backward"]
RECOVERING = [
    *((name, place, budget) for name in ("naive", "ddp") for place in PLACES for budget in (80, 4096)),
    ("colossalai_zero2", "forward", 4096),
]


@contextmanager
def out_of_memory(model, place, nth=0, failing=True):
    """The `nth` pass of that kind fails between the two layers, when backward has given some weights a gradient."""
    passes = count()

    def fail(*_):
        if failing and next(passes) == nth:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def after_layer(module, inputs, output):
        if place == ("forward" if torch.is_grad_enabled() else "scoring"):
            fail()
        elif place == "backward" and torch.is_grad_enabled():
            (output[0] if isinstance(output, tuple) else output).register_hook(fail)

    with families.layers_of(unwrap(model))[0].register_forward_hook(after_layer):
        yield


def gradients(name, place=None, budget=4096, kind="sft", family="llama", nth=0):
    """Those of two steps at the same weights, and the size of a micro-batch at the end."""
    strategy = toy.strategy_named(name)
    trainer, fit = toy.toy_run(kind, strategy, family, max_steps=2, batch_size=8, micro_batch_tokens=budget, lr=1e-12)
    failing = strategy.rank == strategy.world_size - 1
    with toy.recorded_gradients() as recorded, out_of_memory(trainer.model, place, nth, failing):
        fit()
    return recorded, trainer.budgets.micro_batch_tokens


def chooses_fsdp(folder):
    """A command whose ranks meet under DDP and then choose FSDP, against one that names it."""
    base = toy.strategy_named("ddp").world.once(lambda: tiny_folder(folder / "base", "llama"))
    options = {"pretrain": base, "data": ["the film was good"] * 4, "max_steps": 1, "from_scratch": True}
    options |= {"report": False, "progress": False}
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(choosing, "_strategies", return_value=["fsdp"]))
        used = patches.enter_context(mock.patch("coach.strategies.torch_engines.FSDPEngine.publish"))
        chosen = coach.train("sft", output=folder / "auto", **options)
        sharded = used.called
    named = coach.train("sft", output=folder / "named", strategy="fsdp", **options)
    return sharded, toy.same_bits(chosen.model.state_dict(), named.model.state_dict())


def cases(folder):
    for case in RECOVERING:
        yield case, partial(gradients, *case)
    for place in PLACES:
        yield ("experts", place), partial(gradients, "ddp", place, family="qwen3_moe")
    yield ("scoring",), partial(gradients, "ddp", "scoring", kind="grpo")
    yield ("chooses",), partial(chooses_fsdp, folder)
