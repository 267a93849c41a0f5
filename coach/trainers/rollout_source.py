"""The source of an online algorithm: a step samples responses to a batch of prompts, and deals out mini-batches."""

import json
import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coach.algorithms import Experience, GroupConfig, OnlineAlgorithm, OnlineConfig, Rollout, Sample, by_prompt
from coach.data import Prompt, Rows
from coach.data.rows import Report
from coach.data.rows import digest as row_digest
from coach.environments.base import EnvironmentFactory, Task
from coach.environments.tools import rewards_of
from coach.errors import CoachError
from coach.experience import rollouts_by_prompt
from coach.keys import permutation
from coach.plugins import redacted
from coach.rewards.reward_set import check_rows
from coach.rollouts import ExperienceMaker
from coach.rollouts.responders import EpisodeResponder
from coach.rollouts.statistics import (
    RolloutWarnings,
    by_source,
    mean,
    sample_row,
    summarise,
    summarise_importance,
    summarise_tokens,
)
from coach.runs import files
from coach.runs.checkpoint import Manifest
from coach.sampling import Sampler, make_sampler
from coach.strategies.checkpoint_writer import Extras
from coach.strategies.link import Link
from coach.strategies.world import World
from coach.trainers.ahead import Ahead
from coach.trainers.identity import CODE, Identity, code_identity, digest, model_identity, without_paths
from coach.trainers.sources import Evaluation, Source

if TYPE_CHECKING:
    from coach.trainers.trainer import Trainer

_UNSCORED_PROMPTS = 200
"""If this many prompts at the start of a run all get no score, the reward is taken to be at fault."""


class RolloutSource(Source):
    """`reward` is any reward or a list of them. Or `env` builds an environment, whose tasks are the prompts."""

    _config: OnlineConfig

    def __init__(
        self,
        trainer: "Trainer[Any]",
        sampler: Sampler | None = None,
        reward: Any = None,
        reward_weights: Sequence[float] = (),
        env: EnvironmentFactory | None = None,
        pad_token_id: int | None = None,
        link: Link | None = None,
    ) -> None:
        super().__init__(trainer, sampler)
        assert isinstance(trainer.algorithm, OnlineAlgorithm)
        self._algorithm, self._pad_token_id = trainer.algorithm, pad_token_id or 0
        # Sampler ranks have samplers of their own. This one then only tells what kind they are.
        config = self._config.with_defaults({"sampler_tensor_parallel": 1}) if link else self._config
        sampler = sampler or make_sampler(config, trainer.model, trainer.tokenizer, trainer.world)
        self.maker = ExperienceMaker(trainer, sampler, reward, reward_weights, env, link)
        if not self.maker.is_off_policy:
            config.refuse("with coach's sampler and no max_staleness", "importance_sampling_cap")
        self._logs_waits = self.maker.is_off_policy or link is not None
        self.limit = self.maker.limit
        reward_models = [reward.model for reward in self.maker.rewards if reward.model is not None]
        trainer.models |= {f"reward {n}" if n else "reward": model for n, model in enumerate(reward_models)}
        self._warnings = RolloutWarnings(self._algorithm.is_tie, self._config.compares_samples)
        trainer.model.add_stop_ids(self._config.stop_token_ids)

    def load(self, data: Any, eval_data: Any, extra_data: Mapping[str, Any]) -> None:
        super().load(data, eval_data, extra_data)
        config, world, self._unscored_steps = self._config, self._trainer.world, 0
        self._ahead = (
            Ahead(self._trainer, self.maker, self.streams["data"], self.step_size) if config.max_staleness else None
        )
        config.check_use(env=self.maker.env is not None, evaluates=self.evaluates)
        world.warn(*check_rows(self.maker.rewards, {"data": self.data["data"], "eval_data": self.eval_rows}, config))
        for name in filter(config.is_set, self._algorithm.off_policy_settings):
            if config.has_one_update(self.step_size):
                world.warn(
                    f"{name} has no effect, since a step is one update: lower mini_batch_size or raise ppo_epochs"
                )

    def batches(self) -> Iterator[Experience]:
        trainer, self._samples = self._trainer, list[Sample]()
        self.maker.seconds.clear()
        if self._ahead:
            self._ahead.advance()
        rollouts = self._make_experience(self.step_size)
        started = time.perf_counter()
        self.metrics = self._describe(self._samples) | {"tokens": sum(rollout.sample.length for rollout in rollouts)}
        self.metrics |= summarise_tokens(rollouts) | summarise_importance(
            rollouts, self._config.importance_sampling_cap
        )
        rollouts = self._algorithm.prepare(rollouts) if rollouts else []
        if self.maker.is_off_policy:  # a policy gradient is linear in the advantages
            rollouts = [replace(one, advantages=one.advantages * one.importance_weights) for one in rollouts]
        self.metrics |= trainer.take_logged() | self.streams["data"].metrics()
        self._log_rollouts()
        for epoch in range(self._config.ppo_epochs):
            trainer.hooks.fire("on_learn_epoch_start", epoch)
            for number, mini_batch in enumerate(self._mini_batches(rollouts, epoch)):
                yield Experience.of(mini_batch, on_policy=not (epoch or number), pad_token_id=self._pad_token_id)
            trainer.hooks.fire("on_learn_epoch_end", epoch)
        seconds = {**self.maker.seconds, "learning": time.perf_counter() - started}
        if self._logs_waits:
            self.metrics["staleness"] = mean(trainer.step - sample.version for sample in self._samples if sample.length)
            seconds["trainer_wait"] = seconds["sampling"] + seconds["reward"]
        else:
            del seconds["sampler_wait"]
        self.metrics |= {f"{phase}_seconds": spent for phase, spent in seconds.items()}

    def evaluate(self) -> Evaluation | None:
        if self.eval_rows is None:
            return None
        # The same keys each time, so that two evaluations differ by the weights alone.
        samples = self._sample(self.eval_rows, "evaluation", 0)
        rollouts = self.maker.rollouts_of([sample for sample in samples if sample.rows])
        kls = {id(rollout.sample): rollout.kl for rollout in rollouts}
        metrics = summarise(samples) | summarise_tokens(rollouts) | by_source(samples)
        return Evaluation(metrics, metrics["reward"], [sample_row(sample, kls.get(id(sample))) for sample in samples])

    def steps_for(self, draws: int) -> int:
        return draws // self.step_size

    def limit_tokens(self, cache_tokens: int, micro_batch_tokens: int) -> None:
        self.maker.limit_tokens(cache_tokens, micro_batch_tokens)

    def to_store(self, world: World) -> Extras:
        return self._ahead.to_store(world) if self._ahead else Extras()

    def restore(self, path: Path, manifest: Manifest) -> None:
        if self._ahead:
            self._ahead.restore(path, manifest)

    def settings(self) -> dict[str, Any]:
        names = getattr(self._config, "reward", [reward.name for reward in self.maker.rewards])
        return {"reward": names, "reward_weights": self.maker.reward_weights, "batch_size": self.step_size}

    def identity(self) -> Identity:
        env, config, world = self.maker.env, self._config, self._trainer.world
        rewards = self.maker.rewards if env is None else rewards_of(env)
        if env is None:
            entries = code_identity("reward", list(rewards), world)
        else:
            entries = code_identity("env", env, world, arguments=not getattr(config, "env_args", None))
            if rewards:  # the environment `tools`, which puts the functions' docstrings into the prompt
                entries[CODE + "env"] = digest([entries[CODE + "env"], getattr(env(), "tools", None)])
            entries["the chat template"] = digest(getattr(self._trainer.export_tokenizer, "chat_template", None))
            for number, reward in enumerate(rewards):  # those of other runs are among the trainer's models
                entries |= {} if reward.model is None else model_identity(f"tools' reward {number}", reward.model)
        specs = getattr(config, "reward", None) or [reward.name for reward in rewards]
        names = [spec if reward.model is None else "model" for spec, reward in zip(specs, rewards, strict=True)]
        return entries | without_paths({"reward": names})

    def has_signal(self) -> bool:
        """Ties teach nothing, unless the loss has another aim or the reference lies elsewhere."""
        algorithm, actor = self._algorithm, self._trainer.model
        return (
            algorithm.learns_from_ties(self._samples)
            or self._trainer.models.get("reference", actor).engine.fingerprint != actor.engine.fingerprint
            or not all(map(algorithm.is_tie, by_prompt(self._samples)))
        )

    def close(self) -> None:
        self.maker.close()

    def _steps(self) -> int:
        prompts = (self._config.epochs or 1) * len(self.streams["data"].rows)
        return self._config.max_steps or math.ceil(prompts / self.step_size)

    def _read(self, data: Any, eval_data: Any) -> tuple[Rows[Any], Rows[Any] | None]:
        if not isinstance(responder := self.maker.responders["train"], EpisodeResponder):
            if data is None:
                raise CoachError("`fit` needs prompts, since the trainer has no environment")
            return super()._read(data, eval_data)
        train = responder.runner.tasks("train") if data is None else data
        held_out = responder.runner.tasks("validation") if eval_data is None else eval_data
        if not train:
            raise CoachError("the environment has no train tasks")
        return _task_rows(train), _task_rows(held_out) if held_out else None

    def _make_experience(self, count: int) -> list[Rollout]:
        """The rollouts of the next `count` prompts. With `replace_equal_groups`, others take the place of ties."""
        trainer, config = self._trainer, self._config
        trainer.hooks.fire("on_make_experience_start")
        replace_rounds = config.replace_rounds if isinstance(config, GroupConfig) and config.replace_equal_groups else 0
        groups: list[list[Sample]] = []
        for number in range(1 + replace_rounds):
            self._samples += (samples := self._next_samples(count - len(groups), replacing=number > 0))
            groups += (group for group in by_prompt(samples) if not (replace_rounds and self._algorithm.is_tie(group)))
            if len(groups) == count:
                break
        rollouts = self.maker.experience_of(list(chain.from_iterable(groups)))
        trainer.hooks.fire("on_make_experience_end", Experience.of(rollouts, pad_token_id=self._pad_token_id))
        trainer.check_for_signal()
        return rollouts

    def _next_samples(self, count: int, replacing: bool) -> list[Sample]:
        if self._ahead:
            return self._ahead.take_replacements(count) if replacing else self._ahead.take(count)
        first_draw = (stream := self.streams["data"]).drawn
        return self._sample([stream[number] for number in stream.take(count)], "train", first_draw)

    def _sample(self, prompts: Sequence[Prompt], purpose: str, first_draw: int) -> list[Sample]:
        """Under the weights as they are now."""
        job = self.maker.job(prompts, purpose, first_draw, self._trainer.step)
        return self.maker.collect(self.maker.submit(job), purpose, job.version)

    def _mini_batches(self, rollouts: list[Rollout], epoch: int) -> Iterator[Iterator[Rollout]]:
        """One pass in a keyed order. A prompt's samples stay together, so that they share it."""
        groups = rollouts_by_prompt(rollouts)
        order = permutation(len(groups), self._seed, "mini-batches", self._trainer.step, epoch)
        units, size = [groups[index] for index in order], self._config.mini_batch_size
        if self._algorithm.whole_groups:
            size = max(1, size // self._config.num_samples)
        else:
            units = [[rollout] for group in units for rollout in group]
        return (chain.from_iterable(units[start : start + size]) for start in range(0, len(units), size))

    def _log_rollouts(self) -> None:
        """The best and the worst response of the step's first prompts. Their contrast is what is learned from."""

        def write() -> None:
            ordered = (sorted(group, key=lambda one: -math.inf if one.score is None else one.score) for group in groups)
            picked = chain.from_iterable(group[-1:] + group[:-1][:1] for group in ordered)
            rows = [{"step": self._trainer.step + 1} | sample_row(one, None) for one in islice(picked, count)]
            files.append_rows(Path(str(self._config.output), files.ROLLOUTS), redacted(rows))

        if (count := self._config.log_rollouts) and self._config.output:
            groups = by_prompt(self._samples)
            self._trainer.world.once(write)

    def _describe(self, samples: list[Sample]) -> dict[str, float]:
        """The metrics of all that a step sampled, learned from or not."""
        trainer, stream, penalty = self._trainer, self.streams["data"], self._config.unfinished_penalty
        self._unscored_steps += all(sample.score is None and not sample.failed for sample in samples)
        enough = stream.drawn >= min(len(stream.rows), _UNSCORED_PROMPTS)
        if self._unscored_steps > trainer.step and (enough or trainer.step + 1 == trainer.total_steps):
            raise CoachError(f"no reward applies to any sample of the first {trainer.step + 1} steps: all got None")
        if trainer.world.rank == 0:
            self._warnings.check(trainer.step + 1, samples)
        rewards = ({one.reward(penalty) for one in group if one.score is not None} for group in by_prompt(samples))
        equal = {"equal_groups_share": mean(len(distinct) < 2 for distinct in rewards)}
        return summarise(samples) | (equal if self._config.num_samples > 1 else {})


def _task_rows(tasks: Sequence[Task]) -> Rows[Prompt]:
    count = len(tasks)
    report = Report(read=count, kept=count, conversations=count, layouts=Counter(tasks=count))
    digests = [row_digest(json.dumps(task).encode()) for task in tasks]
    return Rows.of([Prompt((), task) for task in tasks], digests, report)
