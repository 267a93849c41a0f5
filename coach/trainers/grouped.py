"""What GRPO and TRPA share: one model, which learns from how a prompt's responses compare."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from torch.optim import Optimizer

from coach.callbacks import Callback
from coach.config.grpo import GroupConfig
from coach.environments.base import EnvironmentFactory
from coach.experience.records import Sample, by_prompt
from coach.models import Actor
from coach.strategies import Strategy
from coach.trainers.online import OnlineTrainer
from coach.trainers.records import Plan

C = TypeVar("C", bound=GroupConfig)


class GroupTrainer(OnlineTrainer[C]):
    """`reward` is any reward or a list of them; in its place `env` builds an environment to play episodes in.

    `reference=None` is the actor as `fit` finds it. The further keywords are fields of the config.
    """

    _defaults: C

    def __init__(
        self,
        strategy: Strategy,
        model: Any,
        optim: Optimizer,
        *,
        tokenizer: Any,
        config: C | None = None,
        callbacks: Sequence[Callback] = (),
        reward: Any = None,
        reference: Any = None,
        reward_weights: Sequence[float] = (),
        env: EnvironmentFactory | None = None,
        **settings: Any,
    ) -> None:
        config = self._defaults if config is None else config
        self._check_kinds((model, Actor), (config, type(self._defaults)))
        super().__init__(
            strategy,
            {"actor": (model, optim)},
            reward,
            reference,
            tokenizer=tokenizer,
            config=config.with_keywords(settings),
            callbacks=callbacks,
            reward_weights=reward_weights,
            env=env,
        )
        self.model = model

    def fit(self, data: Any = None, eval_data: Any = None, resume_from: str | Path | None = None) -> None:
        """Train on prompts: a file, a folder, a hub name, `sources(...)`, a dataset, or a list.

        In an environment they are lists of its tasks, by default its train and its validation split.
        """
        self._load(data, eval_data)
        self._train(Plan(self._steps(self.config.batch_size)), resume_from, **self._named_functions())

    def _named_functions(self) -> dict[str, Any]:
        """A name for each setting that is a function, since an address differs between processes."""
        functions = {name: value for name, value in vars(self.config).items() if callable(value)}
        return {name: getattr(value, "__name__", type(value).__name__) for name, value in functions.items()}

    def _draw(self) -> list[Sample]:
        config, groups = self.config, list[list[Sample]]()
        if not config.replace_equal_groups:
            return super()._draw()
        for _ in range(1 + config.replace_rounds):
            drawn = by_prompt(self._sample(config.batch_size - len(groups)))
            groups += (group for group in drawn if not self._alike(group))
            if len(groups) == config.batch_size:
                break
        return [sample for group in groups for sample in group]
