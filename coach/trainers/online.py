"""Rounds of sampling and learning. PPO, GRPO and TRPA each add what is learned from a mini-batch."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from torch.optim import Optimizer

from coach.callbacks import Callback
from coach.config.online import OnlineConfig
from coach.data import Rows, load_prompts
from coach.data.order import drawn
from coach.environments.base import EnvironmentFactory
from coach.environments.tools import rewards_of
from coach.errors import CoachError
from coach.experience import Experience, ExperienceMaker, ReplayBuffer
from coach.experience.episodes import task_rows
from coach.experience.records import Rollout, Sample, by_prompt
from coach.experience.statistics import by_source, mean, mean_of_each, sample_row, summarise, summarise_tokens
from coach.plugins import is_plugin
from coach.rewards.coverage import check_rows
from coach.strategies import Strategy
from coach.trainers.base import Trainer
from coach.trainers.doubts import Doubts, all_equal
from coach.trainers.identity import CODE, Identity, digest, of_code, of_model, without_places
from coach.trainers.records import Evaluation, Plan

C = TypeVar("C", bound=OnlineConfig)

NO_UPDATE = {"loss": 0.0, "grad_norm": 0.0, "lr": 0.0}
"""The metrics of a policy that was left as it is."""

_FOR_LATER_UPDATES = ("eps_clip", "eps_clip_high", "value_clip", "tr_kl_coef")
"""Settings that act only once the weights differ from those that sampled."""

_UNSCORED_PROMPTS = 200
"""If this many prompts at the start of a run all get no score, the reward is taken to be at fault."""


class OnlineTrainer(Trainer[C]):
    """A step samples responses to a batch of prompts, and then learns from them in mini-batches."""

    def __init__(
        self,
        strategy: Strategy,
        learners: Mapping[str, tuple[Any, Optimizer]],
        reward: Any,
        reference: Any,
        *,
        tokenizer: Any,
        config: C,
        callbacks: Sequence[Callback],
        reward_weights: Sequence[float],
        env: EnvironmentFactory | None,
        pad_token_id: int | None = None,
    ) -> None:
        super().__init__(strategy, learners, tokenizer, config, callbacks)
        config = self.config
        self.actor, critic = self.models["actor"], self.models.get("critic")
        self.experience_maker = maker = ExperienceMaker(
            self.actor,
            critic,
            reward,
            reference,
            strategy=strategy,
            tokenizer=tokenizer,
            config=config,
            reward_weights=reward_weights,
            pad_token_id=pad_token_id,
            env=env,
        )
        self.replay_buffer = ReplayBuffer(config.mini_batch_size)
        if maker.reference is not None:
            self._reference, self.models["reference"] = maker.reference, maker.reference.model
        scorers = [reward.model for reward in maker.rewards if reward.model is not None]
        self.models |= {f"reward {number}" if number else "reward": model for number, model in enumerate(scorers)}
        self._reward_weights, self._timestep_size = list(reward_weights), config.batch_size
        self._evaluator = maker.responder_for(config.for_evaluation())
        self._doubts = Doubts(self._alike, compares_within_groups=critic is None)
        self.actor.add_stop_ids(config.stop_token_ids)

    # What an algorithm supplies.

    def _learn_from(self, batch: Experience, first: bool) -> dict[str, float]:
        """Update on one mini-batch. In a step's `first`, the weights are still those that sampled."""
        raise NotImplementedError

    def _update_scores_policy(self) -> bool:
        """Whether `_learn_from` fills in the rollouts' log-probabilities, which saves a pass."""
        return False

    def _alike(self, samples: Sequence[Sample]) -> bool:
        """Whether the loss would prefer none of `samples` to another."""
        return all_equal(samples, self.config.unfinished_penalty)

    def _draw(self) -> list[Sample]:
        """The samples that one timestep learns from."""
        return self._sample(self._timestep_size)

    def _mini_batches(self, *key: int | str) -> Iterator[Experience]:
        """One pass over the buffer."""
        return self.replay_buffer.batches(*key)

    def _before_learning(self, rollouts: list[Rollout]) -> dict[str, float]:
        """Called once a step, if there are rollouts. Gives further metrics."""
        return {}

    # What an algorithm uses.

    def _load(self, data: Any, eval_data: Any) -> None:
        """Read the prompts, or list the environment's tasks."""
        maker, config = self.experience_maker, self.config
        if maker.env is None:
            if data is None:
                raise CoachError("`fit` needs prompts, since the trainer has no environment")
            given = data, eval_data, self.tokenizer, config
            self._prompts, self._eval_prompts = load_prompts(*given, seed=self.strategy.seed, limit=maker.limit)
            return
        tasks = maker.responder.runner.tasks
        train = tasks("train") if data is None else data
        held_out = tasks("validation") if eval_data is None else eval_data
        if not train:
            raise CoachError("the environment has no train tasks")
        self._prompts, self._eval_prompts = task_rows(train), task_rows(held_out) if held_out else None

    def _steps(self, batch_size: int) -> int:
        """The length of the run that the config asks for."""
        return self.config.max_steps or math.ceil((self.config.epochs or 1) * len(self._prompts) / batch_size)

    def _train(self, plan: Plan, resume_from: str | Path | None, ptx: Rows[Any] | None = None, **resolved: Any) -> None:
        """Run `plan` on what `_load` read."""
        maker, config = self.experience_maker, self.config
        config.check_use(env=maker.env is not None, evaluates=self._eval_prompts is not None)
        self._world.warn(*check_rows(maker.rewards, {"data": self._prompts, "eval_data": self._eval_prompts}, config))
        responses = self._timestep_size * plan.per_step * config.num_samples
        self._step_size = self._timestep_size * plan.per_step
        self._one_update = config.ppo_epochs == 1 and responses <= config.mini_batch_size
        for name in _FOR_LATER_UPDATES:
            if self._one_update and hasattr(config, name) and config.is_set(name):
                self._world.warn(
                    f"{name} has no effect, since a step is one update: lower mini_batch_size or raise ppo_epochs"
                )
        self.replay_buffer.clear()
        self._unscored_steps = 0
        resolved |= {"reward": getattr(config, "reward", [reward.name for reward in maker.rewards])}
        resolved |= {"batch_size": self._timestep_size * plan.per_step, "reward_weights": self._reward_weights}
        with ExitStack() as environments:
            if maker.env:
                environments.callback(maker.responder.runner.close)
                environments.callback(self._evaluator.runner.close)
            data = {"data": self._prompts, "eval_data": self._eval_prompts, "ptx_data": ptx}
            self._fit(plan, data, resume_from, **resolved)

    def _sample(self, count: int) -> list[Sample]:
        """The scored samples of the next `count` prompts."""
        maker = self.experience_maker
        rows = drawn(len(self._prompts), maker.draws, count, self.strategy.seed)
        self._samples += (samples := maker.sample([self._prompts[row] for row in rows]))
        return samples

    def _has_signal(self) -> bool:
        """Without a critic, a policy learns from how a prompt's responses differ, unless its loss has another aim."""
        config, reference = self.config, self.models.get("reference", self.actor)
        own_functions = any(callable(one) or is_plugin(one) for one in _functions_in(config).values())
        by_levels = hasattr(config, "levels") and any(sample.level for sample in self._samples)
        if "critic" in self.optimizers or own_functions or by_levels or vars(config).get("entropy_coef"):
            return True
        is_elsewhere = reference.engine.fingerprint != self.actor.engine.fingerprint
        return is_elsewhere or not all(map(self._alike, by_prompt(self._samples)))

    def _steps_for(self, draws: int) -> int:
        return draws // self._step_size

    def _contents(self) -> Identity:
        maker, config, world = self.experience_maker, self.config, self._world
        rewards = maker.rewards if maker.env is None else rewards_of(maker.env)
        if maker.env is None:
            contents = of_code("reward", list(rewards), world)
        else:
            contents = of_code("env", maker.env, world, arguments=not hasattr(config, "env_args"))
            if rewards:  # the environment `tools`, which puts the functions' docstrings into the prompt
                contents[CODE + "env"] = digest([contents[CODE + "env"], getattr(maker.env(), "tools", None)])
            contents["the chat template"] = digest(getattr(self._export_tokenizer, "chat_template", None))
            for number, reward in enumerate(rewards):  # those of other runs are among `models`
                contents |= {} if reward.model is None else of_model(f"tools' reward {number}", reward.model)
        specs = getattr(config, "reward", None) or [reward.name for reward in rewards]
        names = [spec if reward.model is None else "model" for spec, reward in zip(specs, rewards, strict=True)]
        for name, function in _functions_in(config).items():
            contents |= of_code(name, function, world)
        return contents | without_places({"reward": names})

    # The round.

    def _collect(self, timesteps_pending: int) -> None:
        maker = self.experience_maker
        if not timesteps_pending:
            maker.draws, self._samples = self._position.draws.get("data", 0), list[Sample]()
            maker.seconds.clear()
        self._hooks.fire("on_make_experience_start")
        experience = maker.experience_of(self._draw(), policy=not self._update_scores_policy())
        self.replay_buffer.append(experience)
        self._hooks.fire("on_make_experience_end", experience)
        self._check_for_signal()

    def _learn(self) -> dict[str, float]:
        buffer, maker, started = self.replay_buffer, self.experience_maker, time.perf_counter()
        rollouts = [buffer[i] for i in range(len(buffer))]
        metrics = self._describe(self._samples) | {"tokens": sum(len(rollout.log_probs) for rollout in rollouts)}
        metrics |= self._before_learning(rollouts) if rollouts else {}
        updates: list[dict[str, float]] = []
        for epoch in range(self.config.ppo_epochs):
            self._hooks.fire("on_learn_epoch_start", epoch)
            for batch in self._mini_batches(self.strategy.seed, "mini-batches", self.step, epoch):
                self._hooks.fire("on_learn_batch_start")
                updates.append(self._learn_from(batch, first=not updates))
                self._hooks.fire("on_learn_batch_end", dict(updates[-1]), batch)
            self._hooks.fire("on_learn_epoch_end", epoch)
        buffer.clear()
        metrics |= summarise_tokens(rollouts)
        self._position.draws["data"] = maker.draws
        seconds = maker.seconds | {"learning": time.perf_counter() - started}
        return mean_of_each(updates or [NO_UPDATE]) | metrics | {f"{name}_seconds": seconds[name] for name in seconds}

    def _describe(self, samples: list[Sample]) -> dict[str, float]:
        """The metrics of all that a step sampled, learned from or not."""
        self._unscored_steps += all(sample.score is None and not sample.failed for sample in samples)
        enough = self.experience_maker.draws >= min(len(self._prompts), _UNSCORED_PROMPTS)
        if self._unscored_steps > self.step and (enough or self.step + 1 == self.total_steps):
            raise CoachError(f"no reward applies to any sample of the first {self.step + 1} steps: all got None")
        if self._world.rank == 0:
            self._doubts.check(self.step + 1, samples)
        equal = mean(all_equal(group, self.config.unfinished_penalty) for group in by_prompt(samples))
        return summarise(samples) | ({"equal_groups_share": equal} if self.config.num_samples > 1 else {})

    def _evaluate(self) -> Evaluation | None:
        if self._eval_prompts is None:
            return None
        # The same keys each time, so that two evaluations differ by the weights alone.
        samples = self._evaluator.score(self._evaluator.draw(self._eval_prompts, "evaluation", 0))
        rollouts = self.experience_maker.rollouts_of([sample for sample in samples if sample.rows], self.config)
        kls = {id(rollout.sample): rollout.kl for rollout in rollouts}
        metrics = summarise(samples) | summarise_tokens(rollouts) | by_source(samples)
        return Evaluation(metrics, metrics["reward"], [sample_row(sample, kls.get(id(sample))) for sample in samples])


def _functions_in(config: OnlineConfig) -> dict[str, Any]:
    """The settings that may be or name a user's function."""
    return {name: getattr(config, name) for name in ("advantage", "policy_loss") if hasattr(config, name)}
