"""The silent faults of the engines, each provoked on two ranks."""

from copy import deepcopy
from functools import partial
from unittest import mock

import torch
from torch import nn

from coach.algorithms import cross_entropy
from coach.models import Actor, RoBERTaCritic
from coach.strategies import HybridAdam, engine
from coach.trainers.gradients import run_objectives
from tests import toy
from tests.models.reference import some_groups
from tests.tiny import tiny_config, tiny_model


def learn(strategy, model, optim, budget=12):
    return run_objectives(model, [cross_entropy(some_groups(), "nll")], strategy.world, budget, optim)["loss"]


def prepared_actor(name, family="llama", precision=None, **settings):
    strategy = toy.strategy_named(name, precision, **settings)
    return strategy, *strategy.prepare(toy.with_adam(Actor(tiny_model(family))))


def held(name):
    """How many values of each kind this rank holds between steps."""
    strategy, model, optim = prepared_actor(name)
    learn(strategy, model, optim)
    gradients = sum(len(gradient) for gradient in optim.engine.gradients().values())
    strategy.optimizer_step(optim)
    own = model.engine
    locals_ = [getattr(p, "_local_tensor", p.data) for p in model.parameters()]
    return {
        "total": sum(shape.numel() for shape in own.shapes.values()),
        "parameters": sum(t.numel() for t in locals_ if t.untyped_storage().nbytes()),
        "chunks": [
            (chunk.is_gathered, chunk.payload.numel(), chunk.chunk_size) for chunk in getattr(own, "_chunks", ())
        ],
        "moments": sum(state["exp_avg"].numel() for state in own.adam.state.values()),
        "gradients": gradients,
        "classes": {type(value).__module__.split(".")[0] + ":" + type(value).__name__ for value in vars(own).values()},
    }


def ten_steps(name, precision):
    """With clipping, a scheduler, accumulation, and a forward without gradients before each step."""
    strategy, model, optim = prepared_actor(name, precision=precision, initial_scale=32)
    scheduler, history = torch.optim.lr_scheduler.ExponentialLR(optim, 0.9), []
    for _ in range(10):
        loss = learn(strategy, model, optim)
        with torch.no_grad():
            model(some_groups(1))
        history.append((loss, strategy.optimizer_step(optim, max_grad_norm=0.5)))
        scheduler.step()
    moments = optim.state_dict()["exp_avg"]
    return history, moments


def bad_gradient(name, precision):
    """Rank 1 alone gets a NaN."""
    strategy, model, optim = prepared_actor(name, precision=precision, initial_scale=64)
    before = model.state_dict()
    learn(strategy, model, optim)
    clean = toy.whole_gradients(optim)
    strategy.backward(model(some_groups()).mean() * (torch.nan if strategy.rank else 1), model, optim)
    norm = strategy.optimizer_step(optim)
    skipped = toy.same_bits(before, model.state_dict())
    learn(strategy, model, optim)
    again = toy.whole_gradients(optim)
    return norm, skipped, optim.scale.value, clean, again, strategy.optimizer_step(optim), model.state_dict(), before


def mean_loss(name):
    """A user's own module and loop, with other weights and inputs on each rank, and a group with nothing to train."""
    strategy = toy.strategy_named(name)
    torch.manual_seed(strategy.rank)
    module = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
    module[0].bias.requires_grad_(False)
    frozen, inputs, start = deepcopy(module), torch.randn(5, 8), deepcopy(module)
    groups = [{"params": [module[0].bias]}, {"params": [p for p in module.parameters() if p.requires_grad]}]
    frozen, (model, optim) = strategy.prepare(frozen, (module, torch.optim.AdamW(groups)))
    strategy.backward(model(inputs).square().mean(), model, optim)
    optim.zero_grad()
    outputs = model(inputs)
    strategy.backward(outputs.square().mean(), model, optim)
    return start, inputs, toy.whole_gradients(optim), frozen.state_dict(), type(outputs)


def buffers(name):
    strategy = toy.strategy_named(name, "bf16")
    actor = Actor(tiny_model("llama"))
    before = {key: buffer.clone() for key, buffer in actor.named_buffers()}
    strategy.prepare(toy.with_adam(actor))
    return before, dict(actor.named_buffers())


def pooler(name):
    strategy = toy.strategy_named(name)
    critic, optim = strategy.prepare(toy.with_adam(RoBERTaCritic(config=tiny_config("roberta"), checkpoint=True)))
    strategy.backward(critic(some_groups()).sum(), critic, optim)
    return strategy.optimizer_step(optim)


def chunked_head(name):
    """The ranks cut the output layer into different numbers of chunks, and checkpoint each."""
    with mock.patch("coach.models.head.CHUNK_LOGITS", 3000):
        strategy, model, optim = prepared_actor(name, "roberta")
        learn(strategy, model, optim, budget=4096)
        return toy.whole_gradients(optim)


def without_half_precision(name):
    with mock.patch.object(engine, "is_native", return_value=False):
        strategy, model, optim = prepared_actor(name, precision="bf16")
    learn(strategy, model, optim)
    with model.engine.gathered() as twin:
        return toy.whole_gradients(optim), {parameter.dtype for parameter in twin.parameters()}


def round_trip(folder, name):
    """Weights and moments through files, from this strategy into DDP and back."""
    strategy, model, optim = prepared_actor(name)
    learn(strategy, model, optim)
    strategy.optimizer_step(optim)
    states = [(model.state_dict(), optim.state_dict())]
    for target, path in (("ddp", folder / f"{name}.pt"), (name, folder / name)):
        strategy.save_model(model, path)
        strategy.save_optimizer(optim, folder / f"{name}-optim.pt", only_rank0=True)
        strategy, model, optim = prepared_actor(target)
        strategy.load_model(model, path)
        strategy.load_optimizer(optim, folder / f"{name}-optim.pt")
        states.append((model.state_dict(), optim.state_dict()))
    with torch.no_grad():
        return states, model(some_groups())


def load_into_lora(folder, name):
    strategy = toy.strategy_named(name)
    strategy.save_model(Actor(tiny_model("gpt2", seed=5)), folder / f"other-{name}")
    model, _ = strategy.prepare(toy.with_adam(Actor(tiny_model("gpt2"), lora_rank=2)))
    strategy.load_model(model, folder / f"other-{name}")
    with torch.no_grad():
        return model(some_groups())


def colossal_adam(name):
    """ColossalAI's own class compiles a kernel in its constructor, so that part of it is left out."""
    strategy, actor = toy.strategy_named(name), Actor(tiny_model("gpt2"))
    strategy.prepare((module := nn.Linear(4, 4), HybridAdam(module.parameters())))
    from colossalai.nn.optimizer import HybridAdam as Theirs

    with mock.patch("colossalai.nn.optimizer.cpu_adam.CPUAdamLoader"):
        theirs = Theirs(actor.parameters(), lr=0.25, weight_decay=0.5)
    _, optim = strategy.prepare((actor, theirs))
    return {key: optim.param_groups[0][key] for key in ("lr", "weight_decay", "decoupled_weight_decay")}


def cases(folder, *strategies):
    for name in strategies:
        for function in (held, mean_loss, buffers, pooler, chunked_head, without_half_precision):
            yield (function.__name__, name), partial(function, name)
        for precision in ["bf16", "fp16"] + ["fp32"] * (name != "colossalai_gemini"):
            yield ("ten_steps", name, precision), partial(ten_steps, name, precision)
            yield ("bad_gradient", name, precision), partial(bad_gradient, name, precision)
        yield ("round_trip", name), partial(round_trip, folder, name)
        yield ("load_into_lora", name), partial(load_into_lora, folder, name)
        if name in toy.COLOSSAL:
            yield ("colossal_adam", name), partial(colossal_adam, name)
