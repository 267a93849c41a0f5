"""The trainer classes: entries to the one loop for those who build their own models and optimizers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedTokenizerBase

from coach.algorithms import Algorithm, Rollout
from coach.algorithms.base import C
from coach.algorithms.dpo import DPO, DPOConfig
from coach.algorithms.grpo import GRPO, GRPOConfig
from coach.algorithms.ppo import PPO, PPOConfig
from coach.algorithms.reward import RewardModelConfig, RewardModeling
from coach.algorithms.sft import SFT, SFTConfig
from coach.algorithms.trpa import TRPA, TRPAConfig
from coach.callbacks import Callback
from coach.environments.base import EnvironmentFactory
from coach.errors import CoachError
from coach.sampling import Sampler
from coach.strategies import Strategy
from coach.strategies.signals import Interrupted
from coach.trainers.rollout_source import RolloutSource
from coach.trainers.starting import Position
from coach.trainers.trainer import Trainer


class AlgorithmTrainer(Trainer[C]):
    """The loop with one algorithm. The further keywords are fields of its config."""

    _algorithm_class: ClassVar[type[Algorithm[Any]]]

    @property
    def name(self) -> str:
        return type(self).__name__

    def _algorithm(self, config: C | None, settings: Mapping[str, Any]) -> Algorithm[C]:
        config_class = self._algorithm_class.config_class()
        self._check_class(given := config_class() if config is None else config, config_class)
        return self._algorithm_class(given.with_keywords(settings))


class OfflineTrainer(AlgorithmTrainer[C]):
    """One model that learns from rows."""

    def __init__(
        self,
        strategy: Strategy,
        model: nn.Module,
        optim: Optimizer,
        *,
        tokenizer: PreTrainedTokenizerBase | None,
        config: C | None = None,
        callbacks: Sequence[Callback] = (),
        reference: nn.Module | None = None,
        **settings: Any,
    ) -> None:
        role, algorithm = next(iter(self._algorithm_class.models)), self._algorithm(config, settings)
        models = {role: model, "reference": reference}
        super().__init__(algorithm, strategy, models, {role: optim}, tokenizer=tokenizer, callbacks=callbacks)


class SFTTrainer(OfflineTrainer[SFTConfig]):
    """Trains an `Actor` on the weighted tokens of each row."""

    _algorithm_class = SFT


class RewardModelTrainer(OfflineTrainer[RewardModelConfig]):
    """Trains a `RewardModel` to score the chosen side higher."""

    _algorithm_class = RewardModeling


class DPOTrainer(OfflineTrainer[DPOConfig]):
    """Trains an `Actor` on pairs. `reference=None` is the actor as `fit` finds it."""

    _algorithm_class = DPO


class GroupTrainer(AlgorithmTrainer[C]):
    """`reward` is any reward or a list of them. In its place `env` builds an environment to play episodes in."""

    def __init__(
        self,
        strategy: Strategy,
        model: nn.Module,
        optim: Optimizer,
        *,
        tokenizer: PreTrainedTokenizerBase | None,
        config: C | None = None,
        callbacks: Sequence[Callback] = (),
        reward: Any = None,
        reference: nn.Module | None = None,
        reward_weights: Sequence[float] = (),
        env: EnvironmentFactory | None = None,
        sampler: Sampler | str | None = None,
        **settings: Any,
    ) -> None:
        sampler = _sampler_object(sampler, settings)
        algorithm, models = self._algorithm(config, settings), {"actor": model, "reference": reference}
        options = {"reward": reward, "reward_weights": reward_weights, "env": env, "sampler": sampler}
        super().__init__(
            algorithm, strategy, models, {"actor": optim}, tokenizer=tokenizer, callbacks=callbacks, **options
        )


class GRPOTrainer(GroupTrainer[GRPOConfig]):
    """Trains an `Actor` against `reward`, or in `env`. Here `advantage` and `policy_loss` may also be functions."""

    _algorithm_class = GRPO


class TRPATrainer(GroupTrainer[TRPAConfig]):
    """Trains an `Actor` against `reward`, or in `env`."""

    _algorithm_class = TRPA


_COLOSSALCHAT_NAMES = {"max_epochs": "ppo_epochs", "train_batch_size": "mini_batch_size"}
_COLOSSALCHAT_TIMESTEP = 8
"""Its default experience_batch_size, for scripts that give update_timesteps and no batch size."""


class _Timesteps(RolloutSource):
    """ColossalChat's way to count. A step learns from several timesteps, and episodes need not end where steps do."""

    def plan(self, size: int | None, episodes: int | None, per_episode: int | None, per_step: int | None) -> None:
        """Take the prompts in a timestep, the number of episodes, and the timesteps in an episode and in a step."""
        config = self._config
        if any(count is not None and count < 1 for count in (episodes, per_episode, per_step)):
            raise CoachError("num_episodes, max_timesteps and update_timesteps must each be at least 1")
        if episodes and (config.max_steps or config.epochs):
            raise CoachError("the length is given both as num_episodes and as max_steps or epochs: keep one")
        if not size and per_step and not config.is_set("batch_size"):
            size = _COLOSSALCHAT_TIMESTEP
        self._per_step = per_step = per_step or 1
        if not size and config.batch_size % per_step:
            raise CoachError(f"batch_size {config.batch_size} does not split into {per_step} update_timesteps")
        if config.max_staleness and episodes and episodes * (per_episode or per_step) % per_step:
            raise CoachError("max_staleness needs whole steps: make update_timesteps divide the number of timesteps")
        self.step_size = size * per_step if size else config.batch_size
        self._per_episode, self._episodes, self._in_episode = per_episode or per_step, episodes, False
        self.in_epochs = not (episodes or config.max_steps)

    def last_step(self, position: Position) -> int:
        return position.step + math.ceil((self._last_timestep(position) - self._timestep(position)) / self._per_step)

    @contextmanager
    def episode(self) -> Iterator[None]:
        yield
        self._end_timestep(self._timestep(self._trainer.position) - 1)

    def _make_experience(self, count: int) -> list[Rollout]:
        trainer, first, rollouts = self._trainer, self._timestep(self._trainer.position), []
        timesteps = range(first, min(first + self._per_step, self._last_timestep(trainer.position)))
        for timestep in timesteps:
            if timestep > first:
                self._end_timestep(timestep - 1)
                if signal := trainer.lifecycle.synchronize()[1]:
                    raise Interrupted(signal)
            if not self._in_episode:
                trainer.hooks.fire("on_episode_start", timestep // self._per_episode)
                self._in_episode = True
            rollouts += super()._make_experience(count // self._per_step)
        trainer.position.timestep = timesteps.stop
        return rollouts

    def _end_timestep(self, timestep: int) -> None:
        if (timestep + 1) % self._per_episode == 0:
            self._trainer.hooks.fire("on_episode_end", timestep // self._per_episode)
            self._in_episode = False

    def _timestep(self, position: Position) -> int:
        return position.step * self._per_step if position.timestep is None else position.timestep

    def _last_timestep(self, position: Position) -> int:
        return self._episodes * self._per_episode if self._episodes else super().last_step(position) * self._per_step


class PPOTrainer(AlgorithmTrainer[PPOConfig]):
    """`reward_model` is any reward or a list of them. `initial_model=None` is the actor as `fit` finds it.

    The further keywords are fields of `PPOConfig`, or ColossalChat's `max_epochs`, `train_batch_size` and
    `eos_token_id`. All batch sizes are over all ranks. With `env`, `reward_model` is None and prompts are tasks.
    """

    _algorithm_class, _source_class = PPO, _Timesteps
    source: _Timesteps

    def __init__(
        self,
        strategy: Strategy,
        actor: nn.Module,
        critic: nn.Module,
        reward_model: Any,
        initial_model: nn.Module | None,
        actor_optim: Optimizer,
        critic_optim: Optimizer,
        *,
        tokenizer: Any = None,
        config: PPOConfig | None = None,
        callbacks: Sequence[Callback] = (),
        reward_weights: Sequence[float] = (),
        experience_batch_size: int | None = None,
        pad_token_id: int | None = None,
        env: EnvironmentFactory | None = None,
        sampler: Sampler | str | None = None,
        **settings: Any,
    ) -> None:
        sampler = _sampler_object(sampler, settings)
        super().__init__(
            self._algorithm(config, _renamed(settings)),
            strategy,
            {"actor": actor, "critic": critic, "reference": initial_model},
            {"actor": actor_optim, "critic": critic_optim},
            tokenizer=tokenizer,
            callbacks=callbacks,
            reward=reward_model,
            reward_weights=reward_weights,
            env=env,
            sampler=sampler,
            pad_token_id=pad_token_id,
        )
        if experience_batch_size is not None and (self.config.is_set("batch_size") or experience_batch_size < 1):
            raise CoachError("give batch_size or an experience_batch_size of at least 1, not both")
        self.actor, self.critic, self._experience_batch_size = actor, critic, experience_batch_size

    def fit(  # type: ignore[override]
        self,
        prompts: Any = None,
        num_episodes: int | None = None,
        max_timesteps: int | None = None,
        update_timesteps: int | None = None,
        *,
        eval_data: Any = None,
        ptx_data: Any = None,
        resume_from: str | Path | None = None,
    ) -> None:
        """Train for `num_episodes` of `max_timesteps`, learning every `update_timesteps`, or as the config says."""
        self.source.plan(self._experience_batch_size, num_episodes, max_timesteps, update_timesteps)
        super().fit(prompts, eval_data, resume_from, ptx_data=ptx_data)


def _sampler_object(sampler: Sampler | str | None, settings: dict[str, Any]) -> Sampler | None:
    """A sampler's name goes into `settings`."""
    if not isinstance(sampler, str):
        return sampler
    settings["sampler"] = sampler
    return None


def _renamed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` with coach's names in place of ColossalChat's."""
    for old, new in _COLOSSALCHAT_NAMES.items():
        if old in settings and new in settings:
            raise CoachError(f"{old} and {new} are the same setting: keep one")
    renamed = {_COLOSSALCHAT_NAMES.get(name, name): value for name, value in settings.items()}
    if (eos := renamed.pop("eos_token_id", None)) is not None:
        renamed["stop_token_ids"] = [*renamed.get("stop_token_ids", ()), *([eos] if isinstance(eos, int) else eos)]
    return renamed
