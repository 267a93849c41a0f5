"""PPO with a value for each token, GAE, and a KL penalty in the reward."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from coach.callbacks import Callback
from coach.config.data import DataConfig
from coach.config.ppo import PPOConfig
from coach.config.training import TrainConfig
from coach.data import Group, Rows, load_groups
from coach.data.batching import MicroBatch
from coach.data.order import drawn
from coach.environments.base import EnvironmentFactory
from coach.errors import CoachError
from coach.experience import Experience
from coach.experience.maker import stop_tokens_renamed
from coach.experience.records import Rollout
from coach.experience.statistics import explained_variance, mean
from coach.losses.ppo import policy_loss, ratios, value_loss
from coach.models import Actor, Critic
from coach.strategies import Strategy
from coach.trainers.objective import Objective, Term, cross_entropy, take, trained_tokens
from coach.trainers.online import NO_UPDATE, OnlineTrainer
from coach.trainers.records import Plan, Position

_COLOSSALCHAT_NAMES = {"max_epochs": "ppo_epochs", "train_batch_size": "mini_batch_size"}
_COLOSSALCHAT_TIMESTEP = 8
"""Its default experience_batch_size, for scripts that give update_timesteps and no batch size."""


class PPOTrainer(OnlineTrainer[PPOConfig]):
    """`reward_model` is any reward or a list of them. `initial_model=None` is the actor as `fit` finds it.

    The further keywords are fields of `PPOConfig`, or ColossalChat's `max_epochs`, `train_batch_size` and
    `eos_token_id`. All batch sizes are over all ranks. With `env`, `reward_model` is None and prompts are tasks.
    """

    def __init__(
        self,
        strategy: Strategy,
        actor: Any,
        critic: Any,
        reward_model: Any,
        initial_model: Any,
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
        **settings: Any,
    ) -> None:
        config = PPOConfig() if config is None else config
        self._check_kinds((actor, Actor), (critic, Critic), (config, PPOConfig))
        for theirs, ours in _COLOSSALCHAT_NAMES.items():
            if theirs in settings and ours in settings:
                raise CoachError(f"{theirs} and {ours} are the same setting: keep one")
        renamed = {_COLOSSALCHAT_NAMES.get(name, name): value for name, value in stop_tokens_renamed(settings).items()}
        config = config.with_keywords(renamed)
        if experience_batch_size is not None and (config.is_set("batch_size") or experience_batch_size < 1):
            raise CoachError("give batch_size or an experience_batch_size of at least 1, not both")
        learners = {"actor": (actor, actor_optim), "critic": (critic, critic_optim)}
        super().__init__(
            strategy,
            learners,
            reward_model,
            initial_model,
            tokenizer=tokenizer,
            config=config,
            callbacks=callbacks,
            reward_weights=reward_weights,
            env=env,
            pad_token_id=pad_token_id,
        )
        self.critic, self._experience_batch_size = critic, experience_batch_size

    def fit(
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
        self._load(prompts, eval_data)
        seed, limit = self.strategy.seed, self.experience_maker.limit
        self._ptx_rows = None if ptx_data is None else load_ptx(ptx_data, self.tokenizer, self.config, seed, limit)
        plan = self._plan(num_episodes, max_timesteps, update_timesteps)
        if (steps := plan.steps(Position())) <= self.config.critic_only_steps:
            raise CoachError(f"all {steps} steps are critic_only_steps, so the actor would get no update: ask for more")
        self._train(plan, resume_from, self._ptx_rows)

    def _plan(self, episodes: int | None, per_episode: int | None, per_step: int | None) -> Plan:
        if any(count is not None and count < 1 for count in (episodes, per_episode, per_step)):
            raise CoachError("num_episodes, max_timesteps and update_timesteps must each be at least 1")
        if episodes and (self.config.max_steps or self.config.epochs):
            raise CoachError("the length is given both as num_episodes and as max_steps or epochs: keep one")
        size = self._experience_batch_size
        if not size and per_step and not self.config.is_set("batch_size"):
            size = _COLOSSALCHAT_TIMESTEP
        per_step = per_step or 1
        if not size and self.config.batch_size % per_step:
            raise CoachError(f"batch_size {self.config.batch_size} does not split into {per_step} update_timesteps")
        self._timestep_size = size = size or self.config.batch_size // per_step
        per_episode = per_episode or per_step
        timesteps = episodes * per_episode if episodes else self._steps(size * per_step) * per_step
        return Plan(timesteps, per_step, per_episode, in_epochs=not episodes)

    def _schedule(self, role: str) -> TrainConfig:
        return self.config.critic_schedule() if role == "critic" else self.config

    def _before_learning(self, rollouts: list[Rollout]) -> dict[str, float]:
        config, maker = self.config, self.experience_maker
        metrics = {"kl_coef": maker.kl_coef, "explained_variance": explained_variance(rollouts)}
        if config.whiten_advantages:
            self.replay_buffer.whiten()
        if config.kl_target and self.step >= config.critic_only_steps:  # before that, the KL cannot move
            error = max(-0.2, min(mean(rollout.kl for rollout in rollouts) / config.kl_target - 1, 0.2))
            maker.kl_coef *= 1 + error * min(1, len(rollouts) / config.kl_horizon)
        return metrics

    def _learn_from(self, batch: Experience, first: bool) -> dict[str, float]:
        """One update of the actor and one of the critic, each a mean over the mini-batch's tokens."""
        config, groups = self.config, batch.groups
        old_log_probs, advantages = batch.per_row(lambda own: own.log_probs), batch.per_row(lambda own: own.advantages)
        old_values, returns = batch.per_row(lambda own: own.values), batch.per_row(lambda own: own.returns)

        def actor_loss(log_probs: Tensor, micro: MicroBatch) -> dict[str, Tensor]:
            old = take(old_log_probs, micro, log_probs)
            loss, clipped = policy_loss(log_probs, old, take(advantages, micro, log_probs), config.eps_clip)
            return {"policy_loss": loss, "clipped_share": clipped, "ratio": ratios(log_probs, old)}

        def critic_loss(values: Tensor, micro: MicroBatch) -> dict[str, Tensor]:
            old = take(old_values, micro, values)
            return {"value_loss": value_loss(values, old, take(returns, micro, values), config.value_clip)}

        tokens = trained_tokens(groups)
        terms = {"policy_loss": Term(tokens), "clipped_share": Term(tokens, 0), "ratio": Term(tokens, 0)}
        policy = Objective(groups, terms, actor_loss, {"temperature": config.temperature or 1.0})
        actor = NO_UPDATE if self.step < config.critic_only_steps else self._update("actor", policy, *self._ptx())
        critic = self._update("critic", Objective(groups, {"value_loss": Term(tokens)}, critic_loss))
        own = {f"critic_{name}": value for name, value in critic.items() if name not in ("loss", "value_loss")}
        return actor | {"value_loss": critic["value_loss"]} | own

    def _ptx(self) -> list[Objective]:
        if self._ptx_rows is None:
            return []
        start, size = self._position.draws.get("ptx_data", 0), self.config.mini_batch_size
        self._position.draws["ptx_data"] = start + size
        rows = [self._ptx_rows[row] for row in drawn(len(self._ptx_rows), start, size, self.strategy.seed, "ptx")]
        return [cross_entropy(rows, "ptx_loss", self.config.ptx_coef)]

    def _own_state(self) -> dict[str, Any]:
        return {"kl_coef": self.experience_maker.kl_coef, "initial_kl_coef": self.config.kl_coef}

    def _load_own_state(self, state: dict[str, Any]) -> None:
        if self.config.kl_target and state["initial_kl_coef"] == self.config.kl_coef:  # unless a fork sets another
            self.experience_maker.kl_coef = state["kl_coef"]


def load_ptx(data: Any, tokenizer: Any, config: PPOConfig, seed: int, limit: int | None) -> Rows[Group]:
    """The supervised rows of the pretraining loss. Settings that describe the prompt files do not apply to them."""
    own = DataConfig(max_length=config.max_length, chat_template=config.chat_template, encoding=config.encoding)
    return load_groups(data, None, tokenizer, own, seed=seed, pairs=False, limit=limit)[0]
