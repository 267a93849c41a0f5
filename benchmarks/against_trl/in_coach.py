"""A workload in coach, with its default settings."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from benchmarks.against_trl import episodes
from benchmarks.against_trl.floor import Rates, floor
from benchmarks.against_trl.turns import Turn
from benchmarks.against_trl.workloads import (
    KL_COEF,
    LR,
    PPO_EPOCHS,
    Round,
    Run,
    Workload,
    even_share,
    rounds_of,
    rows_of,
)
from coach.callbacks import Callback
from coach.config.rollouts import SamplingConfig
from coach.data import Continuation, Group
from coach.data.batching import drawn
from coach.environments.base import Message, Step, Task
from coach.models import Actor, Critic, RewardModel, load_tokenizer
from coach.sampling import ActorSampler, Request, Response
from coach.sampling.sampler import sample
from coach.strategies import OptimizerConfig, Strategy, StrategyConfig, make_optimizer, make_strategy
from coach.strategies.prepared import PreparedModel
from coach.strategies.world import World
from coach.trainers import DPOTrainer, GRPOTrainer, PPOTrainer, SFTTrainer


class Timing(Callback):
    """Reports each step with its tokens and its floor."""

    def __init__(self, workload: Workload, turn: Turn, rates: Rates) -> None:
        self._workload, self._turn, self._rates = workload, turn, rates

    def on_fit_start(self) -> None:
        self._turn.done()

    def on_learn_epoch_start(self, epoch: int) -> None:
        self._groups: list[Any] = []

    def on_learn_batch_end(self, metrics: dict[str, float], experience: Any) -> None:
        self._groups += getattr(experience, "groups", experience)

    def on_step_end(self, metrics: dict[str, float]) -> None:
        groups, self._groups = self._groups, []
        self._turn.done(**figures(self._workload, self.trainer.models["actor"], groups, self._rates))


class ScriptedEnvironment:
    """A task is the number of a row, which has its observations."""

    def __init__(self, rows: list[dict[str, str]]) -> None:
        self._rows = rows

    def tasks(self, split: str) -> Sequence[Task]:
        return range(len(self._rows) if split == "train" else 0)

    def reset(self, task: Task) -> list[Message]:
        self._row, self._turn = self._rows[int(task)], 0
        return episodes.opening(self._row)

    def step(self, message: Message) -> Step:
        self._turn += 1
        messages = episodes.observation(self._row, self._turn)
        return Step(messages, episodes.reward_of(message["content"]), done=not messages)

    def close(self) -> None:
        """It holds nothing."""


def figures(workload: Workload, actor: PreparedModel, groups: Sequence[Group], rates: Rates) -> dict[str, float]:
    """The tokens and the floor of a step on `groups`."""
    tokens = sum(len(group.prefix) + len(own.ids) for group in groups for own in group.continuations)
    return {"tokens": tokens, "floor": floor(workload, actor.model, groups, rates)}


def trainer_for(workload: Workload, strategy: Strategy, **settings: Any) -> Any:
    """The trainer with its models, built as the commands build them."""

    def load(kind: Any, **options: Any) -> Any:
        with strategy.model_init_context():
            return kind.from_pretrained(workload.model, **options)

    def trained(model: Any) -> Any:
        return strategy.prepare((model, make_optimizer(model, OptimizerConfig(lr=LR))))

    actor, optim = trained(load(Actor, lora_rank=workload.lora_rank))
    if workload.online:
        settings |= {"max_new_tokens": workload.response[1], "num_samples": workload.samples, "kl_coef": KL_COEF}
    if workload.trainer == "sft":
        return SFTTrainer(strategy, actor, optim, **settings)
    if workload.trainer == "dpo":
        return DPOTrainer(strategy, actor, optim, reference=load(Actor), **settings)
    if workload.trainer == "grpo":
        settings |= {} if "env" in settings else {"reward": even_share}
        return GRPOTrainer(strategy, actor, optim, reference=load(Actor), **settings)
    critic, critic_optim = trained(load(Critic))
    models = actor, critic, load(RewardModel), load(Actor)
    return PPOTrainer(strategy, *models, optim, critic_optim, ppo_epochs=PPO_EPOCHS, **settings)


def sampler_of(actor: PreparedModel, world: World) -> Callable[[Round], list[Response]]:
    """Draws a round's responses without a stop token, with one sampler for all rounds."""
    sampler, config = ActorSampler(actor), SamplingConfig()
    return lambda one: sample(sampler, [Request(n, ids, n, limit) for n, ids, limit in one.requests()], config, world)


def only_sample(run: Run, strategy: Strategy, turn: Turn) -> None:
    workload, size = run.workload, run.workload.samples
    with strategy.model_init_context():
        plain = Actor.from_pretrained(run.model)
    draw = sampler_of(actor := strategy.prepare(plain), strategy.world)
    rounds = rounds_of(workload, load_tokenizer(run.model), run.steps)
    turn.done()
    for one in rounds:
        one.check(ids := [response.ids for response in draw(one)])
        groups = [Group(one.prompts[at], map(Continuation.of, ids[at : at + size])) for at in range(0, len(ids), size)]
        turn.done(**figures(workload, actor, groups, Rates(*run.rates)))


def train(run: Run, strategy: Strategy, turn: Turn) -> None:
    workload, tokenizer = run.workload, load_tokenizer(run.model)
    rows = rows_of(workload, tokenizer, run.steps)
    # coach shuffles, and this undoes it.
    placed = dict(zip(drawn(len(rows), 0, len(rows), strategy.seed), rows, strict=True))
    rows = [placed[place] for place in range(len(rows))]
    settings = {"tokenizer": tokenizer, "batch_size": workload.rows, "max_steps": run.steps, "progress": False}
    settings["callbacks"] = [Timing(workload, turn, Rates(*run.rates))]
    if workload.turns > 1:
        trainer_for(workload, strategy, env=partial(ScriptedEnvironment, rows), **settings).fit()
    else:
        trainer_for(workload, strategy, **settings).fit(rows)


def main(run: Run) -> None:
    turn, settings = Turn(), dict[str, Any](precision=run.precision)
    if run.compile:
        settings["compile"] = {"auto": "auto", "true": True, "false": False}[run.compile]
    (only_sample if run.name == "sampler" else train)(run, make_strategy(StrategyConfig(**settings)), turn)


if __name__ == "__main__":
    main(Run.from_command_line())
