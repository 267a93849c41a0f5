"""A workload in coach, with its default settings."""

import sys
from dataclasses import replace
from typing import Any

from benchmarks.against_trl.floor import Rates, floor
from benchmarks.against_trl.turns import Turn
from benchmarks.against_trl.workloads import KL_COEF, LR, PPO_EPOCHS, WORKLOADS, Workload, even_share, rows_of
from coach.callbacks import Callback
from coach.data.batching import drawn
from coach.models import Actor, Critic, RewardModel, load_tokenizer
from coach.strategies import OptimizerConfig, Strategy, StrategyConfig, make_optimizer, make_strategy
from coach.trainers import DPOTrainer, GRPOTrainer, PPOTrainer, SFTTrainer


class Timing(Callback):
    """Reports each step with its tokens and its floor."""

    def __init__(self, workload: Workload, turn: Turn, rates: Rates) -> None:
        self._workload, self._turn, self._rates = workload, turn, rates

    def on_learn_epoch_start(self, epoch: int) -> None:
        self._groups: list[Any] = []

    def on_learn_batch_end(self, metrics: dict[str, float], experience: Any) -> None:
        self._groups += getattr(experience, "groups", experience)

    def on_step_end(self, metrics: dict[str, float]) -> None:
        groups, self._groups = self._groups, []
        tokens = sum(len(group.prefix) + len(own.ids) for group in groups for own in group.continuations)
        model = self.trainer.models["actor"].model
        self._turn.done(tokens=tokens, floor=floor(self._workload, model, groups, self._rates))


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
        return GRPOTrainer(strategy, actor, optim, reference=load(Actor), reward=even_share, **settings)
    critic, critic_optim = trained(load(Critic))
    models = actor, critic, load(RewardModel), load(Actor)
    return PPOTrainer(strategy, *models, optim, critic_optim, ppo_epochs=PPO_EPOCHS, **settings)


def main(name: str, model: str, steps: str, *rates: str) -> None:
    turn, workload, strategy = Turn(), replace(WORKLOADS[name], model=model), make_strategy(StrategyConfig())
    timing, tokenizer = Timing(workload, turn, Rates(*map(float, rates))), load_tokenizer(model)
    rows = rows_of(workload, tokenizer, int(steps))
    # coach shuffles, and this undoes it.
    placed = dict(zip(drawn(len(rows), 0, len(rows), strategy.seed), rows, strict=True))
    settings = {"tokenizer": tokenizer, "batch_size": workload.rows, "max_steps": int(steps), "progress": False}
    trainer_for(workload, strategy, callbacks=[timing], **settings).fit([placed[place] for place in range(len(rows))])


if __name__ == "__main__":
    main(*sys.argv[1:])
