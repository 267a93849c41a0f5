"""Every family under every strategy, with and without LoRA: gradients on fixed rows, then PPO and its export."""

import importlib.metadata
from copy import deepcopy
from functools import partial
from itertools import product

import torch

from coach.algorithms import Objective, Term, cross_entropy
from coach.models import Actor, Critic
from coach.trainers import PPOTrainer
from coach.trainers.gradients import run_objectives
from tests import toy
from tests.models.reference import some_groups, wake_adapters
from tests.tiny import FAMILIES, tiny_model


def build(base, lora_rank):
    torch.manual_seed(3)
    # Checkpointing rides along with LoRA in half of the families, and with full training in the others.
    options = {"lora_rank": lora_rank, "checkpoint": bool(lora_rank) == (FAMILIES.index(base.name) % 2 == 0)}
    return [wake_adapters(kind.from_pretrained(base, **options)) for kind in (Actor, Critic)]


def squared_error(groups):
    return Objective(groups, lambda values: {"error": (values - 1).square()}, {"error": Term(33)})


def gradients_of(strategy, actor, critic):
    """Both are prepared pairs. There are several micro-batches, and on two ranks an idle one."""
    found, groups = {}, some_groups()
    for role, (model, optim), objective in (
        ("actor", actor, cross_entropy(groups, "nll")),
        ("critic", critic, squared_error(groups)),
    ):
        run_objectives(model, [objective], strategy.world, 12, optim)
        found[role] = toy.whole_gradients(optim)
        optim.zero_grad()
    return found


def run(folder, name, family, lora_rank):
    strategy, groups = toy.strategy_named(name), some_groups()
    models = build(folder / family, lora_rank)
    reference = None if lora_rank else deepcopy(models[0])
    (actor, actor_optim), (critic, critic_optim) = pairs = strategy.prepare(*map(toy.with_adam, models))
    result = gradients_of(strategy, *pairs)
    before, recorder = actor.state_dict(), toy.Recorder()
    trainer = PPOTrainer(
        *(strategy, actor, critic, toy.even_share, reference, actor_optim, critic_optim),
        callbacks=[recorder],
        output=str(folder / f"{name}-{family}-{lora_rank}"),
        **{"max_steps": 2, "batch_size": 3, "max_new_tokens": 6, "stop_token_ids": toy.STOP_IDS, "progress": False},
    )
    trainer.fit(toy.rows_for("ppo"))
    with torch.no_grad():
        result["log_probs"] = actor(groups)
    return result | {"before": before, "after": actor.state_dict(), "steps": recorder.steps}


def planned(version, which):
    """In the `quick` half, each family has LoRA under every other strategy. The `rest` is the other half."""
    every = product(enumerate(toy.installed_with(version)), enumerate(FAMILIES), (0, 4))
    return [
        (name, family, lora_rank)
        for (i, name), (j, family), lora_rank in every
        if ((i + j) % 2 == bool(lora_rank)) == (which == "quick")
    ]


def cases(folder, version, which):
    def save_bases():
        for family in FAMILIES:
            tiny_model(family).save_pretrained(folder / family)

    toy.strategy_named("ddp").world.once(save_bases)
    yield ("version",), lambda: importlib.metadata.version("colossalai")
    for case in planned(version, which):
        yield case, partial(run, folder, *case)
