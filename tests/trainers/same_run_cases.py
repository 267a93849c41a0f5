"""Every trainer under every strategy: one step, a run that is stopped and resumed, and another launch's checkpoints."""

from functools import partial
from itertools import product
from pathlib import Path

from coach.models import Actor
from coach.sampling import ActorSampler
from tests import toy
from tests.tiny import tiny_model

LAUNCHES = [(2, "0.3.6"), (1, "0.3.6"), (3, "0.3.6"), (2, "0.5.0")]
"""Ranks, and the release of ColossalAI. The first leaves the checkpoints that the others take over."""
BUDGETS = (8, 4096)
LENGTH = {"max_steps": 4, "lr_schedule": "cosine", "warmup_steps": 1, "keep_checkpoints": 0}
OWN = {"ppo": {"kl_target": 1.0, "kl_horizon": 8}, "grpo": {"batch_size": 2}, "trpa": {"batch_size": 2}}
# One prompt is fewer than the ranks, and its group is larger than a small micro-batch.
ONE_STEP = {
    "ppo": {"num_samples": 3, "batch_size": 2},
    "grpo": {"num_samples": 6, "batch_size": 1, "entropy_coef": 0.1, "loss_average": "response"},
    "trpa": {"num_samples": 6, "batch_size": 1},
}


def one_step(kind, name, budget=4096, lora_rank=0):
    recorder = toy.Recorder()
    own = ONE_STEP[kind] | {"mini_batch_size": 6, "cache_tokens": 8 * budget} if kind in toy.ONLINE else {}
    settings = {"max_steps": 1, "micro_batch_tokens": budget, "lora_rank": lora_rank, "callbacks": [recorder]} | own
    strategy = toy.strategy_named(name)
    if kind in toy.ONLINE and strategy.precision != "fp32":  # rounding flips tokens, so the samples are drawn in fp32
        settings["sampler"] = ActorSampler(Actor(tiny_model("llama")))
    _, fit = toy.toy_run(kind, strategy, "llama", **settings)
    with toy.recorded_gradients() as gradients:
        fit()
    return gradients, recorder.batches, recorder.steps


def four_steps(kind, name, output, precision=None, resume_from=None, **settings):
    strategy = toy.strategy_named(name, precision)
    trainer, fit = toy.toy_run(kind, strategy, output=str(output), **LENGTH | OWN.get(kind, {}) | settings)
    fit(resume_from=resume_from)
    return trainer


def stopped_and_resumed(folder, kind, name, precision=None, lora_rank=0):
    """The last rank alone asks to stop."""
    run = partial(four_steps, kind, name, precision=precision, lora_rank=lora_rank)
    place = folder / f"{kind}-{name}-{precision}-{lora_rank}"
    whole = run(place / "whole", save_steps=2)
    stopped = run(place / "broken", callbacks=[toy.StopAt(2, rank=whole.strategy.world_size - 1)])
    resumed = run(place / "broken")
    logs = [toy.logged(place / which) for which in ("whole", "broken")]
    return stopped.step, toy.weights_of(whole), toy.weights_of(resumed), *logs


def taken_over(folder, earlier, kind, source, name):
    """The state right after loading, and the steps that follow."""
    checkpoint, seen = Path(earlier) / f"{kind}-{source}-None-0" / "whole" / "checkpoints" / "step-2", {}

    class Look(toy.Recorder):
        def on_fit_start(self):
            seen.update(
                weights=toy.weights_of(self.trainer),
                optimizer=next(iter(self.trainer.optimizers.values())).state_dict(),
            )

    four_steps(kind, name, folder / f"{kind}-{source}-{name}", resume_from=checkpoint, callbacks=[recorder := Look()])
    return seen, recorder.steps


def rotated(name, by):
    return toy.STRATEGIES[(toy.STRATEGIES.index(name) + by) % len(toy.STRATEGIES)]


def in_turn(start):
    """PPO under every strategy, and each other trainer under one."""
    own = [(kind, rotated(name, start)) for kind, name in zip(toy.TRAINERS[1:], toy.STRATEGIES, strict=True)]
    return [("ppo", name) for name in toy.STRATEGIES] + own


def planned(which, ranks, version):
    """The cases of one launch: `all` combinations, or a `quick` choice in which each trainer and strategy occurs."""
    first, every = (ranks, version) == LAUNCHES[0], list(product(toy.TRAINERS, toy.STRATEGIES))
    if which == "all":
        steps, adapted, resumed = [(*pair, budget) for pair in every for budget in BUDGETS], every, every
        crossed = [("ppo", *pair) for pair in product(toy.STRATEGIES, repeat=2)]
        crossed += [(kind, rotated(name, -1), name) for kind, name in every if kind != "ppo"]
    else:
        steps = [(*pair, BUDGETS[0]) for pair in in_turn(ranks)]
        steps += [(*pair, BUDGETS[1]) for pair in in_turn(ranks + 1)[-len(toy.STRATEGIES) :]]
        adapted, resumed = in_turn(1)[-len(toy.STRATEGIES) :], in_turn(0)
        crossed = [(kind, source, rotated(source, ranks)) for kind, source in resumed]
    found = [("one_step", *case) for case in steps if case[1] in toy.installed_with(version)]
    further = [("taken_over", *case) for case in crossed if not first]
    if ranks == 2:
        further += [("lora", *pair) for pair in adapted] + [("resumed", *pair) for pair in resumed]
        further += [("resumed", "fp16-lora", name) for name in toy.STRATEGIES if which == "all" or first]
    return found + [case for case in further if case[-1] in toy.installed_with(version)]


def cases(folder, earlier, which, version):
    def resumed(kind, name):
        if kind == "fp16-lora":
            return stopped_and_resumed(folder, "ppo", name, "fp16", lora_rank=2)
        return stopped_and_resumed(folder, kind, name)

    functions = {"one_step": one_step, "lora": partial(one_step, budget=8, lora_rank=2), "resumed": resumed}
    functions["taken_over"] = partial(taken_over, folder, earlier)
    for case in planned(which, toy.strategy_named("ddp").world_size, version):
        yield case, partial(functions[case[0]], *case[1:])
