"""On four ranks: a run that moves between meshes, the axes, a user's own loop, and what is refused."""

from dataclasses import replace
from functools import partial

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from coach.algorithms.sft import SFT
from coach.models import Actor, Critic
from coach.sampling import ActorSampler
from coach.strategies.prepared import score
from coach.trainers import GRPOTrainer
from tests import toy
from tests.models.reference import some_groups
from tests.parallel.same_run_cases import GEMINI, Case, make_models, train
from tests.tiny import tiny_folder, tiny_model

MOVED = Case("", "sft", "qwen3", "tied")
STEPS = {"max_steps": 8, "save_steps": 2, "keep_checkpoints": 0, "lr": 0.01, "adam_eps": 1e-3}
LEGS = {2: "tensor2 data2", 4: "context2 pipeline2", 6: ""}
"""The mesh that takes over after each of those steps. The last is Gemini's."""


def leg(base, output, step):
    case = MOVED._replace(axes=LEGS[step], strategy="auto" if LEGS[step] else GEMINI)
    train(base, output, case, callbacks=toy.StopAt(step + 2), **STEPS)


def axes():
    world = toy.strategy_named("fsdp", context_parallel=2, tensor_parallel=2).world
    found = {name: getattr(world, name) for name in ("data", "context", "replicas", "tensor", "pipeline")}
    sums = {name: axis.all_reduce(torch.tensor(10**world.rank)).item() for name, axis in found.items()}
    rescuer = replace(world, size=1).replicas if world.rank == 0 else None  # no other rank joins in its calls
    return sums, rescuer and (rescuer.size, rescuer.all_reduce(torch.tensor(7)).item())


def own_loop(**mesh):
    """The scores of a model, and its state after a step of the strategy's own calls."""
    strategy = toy.strategy_named("fsdp" if mesh else "naive", **mesh)
    model, optimizer = strategy.prepare(toy.with_adam(Actor(tiny_model("llama", tie_word_embeddings=True))))
    scores = torch.cat(score(model, some_groups(), strategy.world, 12))
    strategy.backward(-model(some_groups()).sum(), model, optimizer)
    norm = strategy.optimizer_step(optimizer, max_grad_norm=0.5)
    other, other_optimizer = strategy.prepare(toy.with_adam(Actor(tiny_model("llama", 1, tie_word_embeddings=True))))
    other.load_state_dict(model.state_dict())
    other_optimizer.load_state_dict(optimizer.state_dict())
    return scores, norm, other.state_dict(), other_optimizer.state_dict()["exp_avg"]


def own_sampler(**mesh):
    """It gets each rank's own share of the requests."""
    strategy, recorder = toy.strategy_named("fsdp" if mesh else "naive", **mesh), toy.Recorder()
    actor, optimizer = strategy.prepare(toy.with_adam(Actor(tiny_model("llama"))))
    settings = {"max_steps": 1, "batch_size": 3, "max_new_tokens": 6, "kl_coef": 0, "progress": False}
    options = {"reward": toy.even_share, "sampler": ActorSampler(actor), "callbacks": [recorder], "tokenizer": None}
    GRPOTrainer(strategy, actor, optimizer, **options | settings).fit(toy.rows_for("grpo"))
    return recorder.batches


def merged_into_lora(base):
    strategy = toy.strategy_named("fsdp", pipeline_parallel=2)
    model, _ = strategy.prepare(toy.with_adam(Actor(AutoModelForCausalLM.from_pretrained(base), 2)))
    strategy.load_model(model, f"{base}-teacher")
    return model.state_dict()["model.model.embed_tokens.weight"]


def refused(model, **mesh):
    return toy.error_of(lambda: toy.strategy_named("fsdp", **mesh).prepare(toy.with_adam(model())))


def other_reward_model(folder):
    """A reward model that the axis cannot split, beside an actor that it can."""
    world, case = toy.strategy_named("naive").world, Case("tensor2 pipeline2", "grpo")
    base = world.once(partial(make_models, folder, case))
    train(world.once(lambda: tiny_folder(folder / "bloom", "bloom")), folder / "rm", Case("", "rm"))
    runs = {"mesh": case, "plain": case._replace(axes="")}
    return [toy.logged(train(base, folder / n, c, reward=str(folder / "rm/model")).output) for n, c in runs.items()]


def failing_loss(folder):
    """The loss runs on the last stage alone."""
    base = toy.strategy_named("naive").world.once(partial(make_models, folder, case := Case("pipeline2", "sft")))

    class Failing(SFT):
        def objectives(self, batch):
            return (replace(objective, loss=lambda *_, **__: 1 / 0) for objective in super().objectives(batch))

    return toy.error_of(lambda: train(base, folder / "failing", case._replace(algorithm=Failing)))


def cases(folder, base, run):
    for step in LEGS:
        yield ("leg", step), partial(leg, base, run, step)
    yield ("axes",), axes
    yield ("own loop",), partial(own_loop, tensor_parallel=2, pipeline_parallel=2)
    yield ("own loop", "context"), partial(own_loop, context_parallel=2)
    yield ("own sampler",), partial(own_sampler, tensor_parallel=2)
    yield ("merged",), partial(merged_into_lora, base)
    yield ("failing loss",), partial(failing_loss, folder)
    yield ("other reward model",), partial(other_reward_model, folder)
    yield ("refused", "module"), partial(refused, partial(nn.Linear, 2, 2), context_parallel=2)
    yield ("refused", "critic"), partial(refused, lambda: Critic(tiny_model("llama")), tensor_parallel=4)
