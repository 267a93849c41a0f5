"""Every trainer on a tiny model and on rows of very unequal length, under any strategy."""

import json
import random
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from unittest import mock

from coach import trainers
from coach.callbacks import Callback
from coach.data import Continuation, Group
from coach.models import Actor, Critic, RewardModel
from coach.strategies import HybridAdam, StrategyConfig, make_strategy
from coach.strategies.prepared import PreparedOptimizer
from tests.tiny import VOCAB, tiny_model

ONLINE = ["ppo", "grpo", "trpa"]
REWARDED = [*ONLINE, "online_dpo", "rejection_sampling"]
"""With the online algorithms that have no trainer class."""
TRAINERS = [*ONLINE, "sft", "rm", "dpo"]
TRAINER_OF = {"grpo": trainers.GRPOTrainer, "trpa": trainers.TRPATrainer}
COLOSSAL = ["colossalai_gemini", "colossalai_zero2"]
STRATEGIES = ["naive", "ddp", "fsdp", *COLOSSAL]
ENGINES = [(name, "0.3.6") for name in STRATEGIES] + [(name, "0.5.0") for name in COLOSSAL]
STOP_IDS = list(range(2, 50))  # so that responses end at very different lengths


def installed_with(colossalai):
    """The strategies to test beside this release of ColossalAI."""
    return [name for name, version in ENGINES if version == colossalai]


def strategy_named(name, precision=None, **settings):
    precision = precision or ("bf16" if name == "colossalai_gemini" else "fp32")
    return make_strategy(StrategyConfig(strategy=name, precision=precision, **settings))


def even_share(completion_ids):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def rows_for(kind, count=10, seed=0):
    rng = random.Random(seed)

    def ids():
        return tuple(rng.randrange(2, VOCAB) for _ in range(rng.choice([1, 2, 3, 9, 30])))

    if kind in ONLINE:
        return [list(ids()) for _ in range(count)]
    return [Group(ids(), tuple(Continuation.of(ids()) for _ in range(1 if kind == "sft" else 2))) for _ in range(count)]


def with_adam(model, lr=1e-3):
    return model, HybridAdam(model.parameters(), lr=lr, weight_decay=0.01)


def toy_run(kind, strategy, family="gpt2", *, lora_rank=0, checkpoint=False, reward=even_share, lr=1e-3, **settings):
    """A trainer, and its `fit` with the data bound."""
    options = {"lora_rank": lora_rank, "checkpoint": checkpoint}
    size = {} if "experience_batch_size" in settings else {"batch_size": 4}
    settings = size | {"progress": False, "report": False, "tokenizer": None} | settings
    model = (RewardModel if kind == "rm" else Actor)(tiny_model(family), **options)
    reference = None if lora_rank or kind in ("sft", "rm") else deepcopy(model)
    model, optim = strategy.prepare(with_adam(model, lr))
    if kind == "ppo":
        critic, critic_optim = strategy.prepare(with_adam(Critic(tiny_model(family, seed=1), **options), lr))
        settings = {"max_new_tokens": 12, "stop_token_ids": STOP_IDS, "mini_batch_size": 3} | settings
        trainer = trainers.PPOTrainer(strategy, model, critic, reward, reference, optim, critic_optim, **settings)
    elif kind in ONLINE:
        settings = {"max_new_tokens": 12, "stop_token_ids": STOP_IDS, "num_samples": 3, "mini_batch_size": 6} | settings
        trainer = TRAINER_OF[kind](strategy, model, optim, reward=reward, reference=reference, **settings)
    elif kind == "dpo":
        trainer = trainers.DPOTrainer(strategy, model, optim, reference=reference, **settings)
    else:
        trainer = (trainers.SFTTrainer if kind == "sft" else trainers.RewardModelTrainer)(
            strategy, model, optim, **settings
        )
    return trainer, partial(trainer.fit, rows_for(kind))


def experience_of(prompts, reward=even_share, *, actor=None, critic=None, reference=None, **settings):
    """What PPO's first step makes of `prompts`."""
    strategy, recorder = strategy_named("naive"), Recorder()
    (actor, optim), (critic, critic_optim) = strategy.prepare(
        with_adam(actor or Actor(tiny_model("gpt2"))), with_adam(critic or Critic(tiny_model("gpt2")))
    )
    settings = {"batch_size": len(prompts), "max_steps": 1, "progress": False, "callbacks": [recorder]} | settings
    trainer = trainers.PPOTrainer(strategy, actor, critic, reward, reference, optim, critic_optim, **settings)
    trainer.fit(prompts)
    return recorder.experiences[0]


class Recorder(Callback):
    """Keeps each step's metrics and each update's batch."""

    def __init__(self):
        self.steps, self.updates, self.batches, self.experiences = [], [], [], []

    def on_make_experience_end(self, experience):
        self.experiences.append(experience)

    def on_learn_batch_end(self, metrics, experience):
        self.updates.append(metrics)
        self.batches.append(getattr(experience, "groups", experience))

    def on_step_end(self, metrics):
        self.steps.append(without_times(metrics))


class StopAt(Callback):
    def __init__(self, step, rank=0):
        self._step, self._rank = step, rank

    def on_step_end(self, metrics):
        if metrics["step"] == self._step and self.trainer.strategy.rank == self._rank:
            self.trainer.request_stop()


def without_times(metrics):
    return {name: value for name, value in metrics.items() if not name.endswith("seconds")}


def logged(folder, name="metrics.jsonl"):
    return [without_times(json.loads(line)) for line in (folder / name).read_text().splitlines()]


def whole_gradients(optimizer):
    return {
        name: whole / optimizer.scale.value for name, whole in optimizer.engine.assemble(optimizer.engine.gradients())
    }


@contextmanager
def recorded_gradients():
    """The whole gradient at each optimizer step inside. Weights would not do: Adam hides a wrong scale."""
    gradients, step = [], PreparedOptimizer.step

    def recording(optimizer, *args, **kwargs):
        gradients.append(whole_gradients(optimizer))
        return step(optimizer, *args, **kwargs)

    with mock.patch.object(PreparedOptimizer, "step", recording):
        yield gradients


def weights_of(trainer):
    return {f"{role}.{n}": w for role in trainer.optimizers for n, w in trainer.models[role].state_dict().items()}


def same_bits(one, other):
    return one.keys() == other.keys() and all(one[name].equal(other[name]) for name in one)


def error_of(function):
    """What `function` raises, as a case's result."""
    try:
        function()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
