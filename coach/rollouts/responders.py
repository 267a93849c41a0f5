"""Prompts or tasks to scored samples: the part of making experience that evaluation and generation need too."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from coach.config.rollouts import MAX_SAMPLES, EpisodeConfig, SamplingConfig, ScoringConfig
from coach.config.training import OnlineConfig
from coach.data import Continuation, Encoder, Group, Prompt, load_prompts
from coach.environments.base import EnvironmentFactory
from coach.environments.episode import Episode, Start
from coach.environments.pool import EnvironmentPool
from coach.environments.runner import EpisodeRunner
from coach.errors import CoachError
from coach.experience import Sample, by_prompt
from coach.keys import derive_key
from coach.models import Actor
from coach.rewards import Reward
from coach.rewards.base import TrainerState
from coach.rewards.models import ModelReward
from coach.rewards.reward_set import EarlyResults, PromptCompletions, RewardSet, decoded_turns
from coach.rewards.rules import TAGS
from coach.sampling import Request, Sampler, make_sampler
from coach.sampling.sampler import sample
from coach.strategies import Strategy
from coach.strategies.base import world_and_seed
from coach.strategies.prepared import PreparedModel
from coach.threads import finished

_SLICE_PROMPTS = 256


@dataclass(frozen=True)
class Job:
    """A batch to draw. Its tokens depend on the seed, `purpose`, each prompt's draw, and the weights of `version`."""

    prompts: Sequence[Prompt]
    purpose: str
    first_draw: int
    version: int
    columns: Sequence[str] = ()
    """Those of the whole batch's prompts, of which these may be a part."""
    trainer_state: TrainerState | None = None
    """For the rewards, on whichever rank they are called."""

    def part(self, rank: int, size: int) -> "Job":
        """The consecutive share of one of `size` ranks."""
        start, end = (len(self.prompts) * number // size for number in (rank, rank + 1))
        columns = list(dict.fromkeys(name for prompt in self.prompts for name in prompt.columns))
        return replace(self, prompts=self.prompts[start:end], first_draw=self.first_draw + start, columns=columns)


class Limits(NamedTuple):
    """The most tokens that a prompt and its response may have together."""

    row: int | None
    readable: int | None
    """For a response without a limit of its own: what the reward models read."""


class Responder:
    """Has responses sampled and scored. Every rank makes the same calls and gets all samples.

    `limit` is the most tokens that a prompt and its response may have together.
    """

    def __init__(
        self,
        actor: Actor | PreparedModel,
        rewards: Sequence[Reward] = (),
        *,
        tokenizer: PreTrainedTokenizerBase | None,
        config: SamplingConfig,
        strategy: Strategy | None,
        sampler: Sampler,
        weights: Sequence[float] = (),
        limit: int | None = None,
    ) -> None:
        self._config, (self._world, self._seed) = config, world_and_seed(strategy)
        self._tokenizer = tokenizer = tokenizer if hasattr(tokenizer, "decode") else None
        if config.stop_strings and tokenizer is None:
            raise CoachError("stop_strings need a tokenizer that can decode")
        self._encoder = encoder = None if tokenizer is None else Encoder(tokenizer, config)
        self._sampler, self._vocab_size = sampler, actor.vocab_size
        self._stop_ids = actor.stop_ids | {*(encoder.stop_ids if encoder else ()), *config.stop_token_ids}
        self._rewards = RewardSet(
            rewards,
            weights,
            config.part(ScoringConfig),
            self._world,
            reads_ids=lambda model: (
                model.reads_ids_of(tokenizer, actor.vocab_size) and model.shares_template_with(encoder)
            ),
            micro_batch_tokens=getattr(config, "micro_batch_tokens", None),
        )
        added = {} if tokenizer is None else tokenizer.backend_tokenizer.get_added_tokens_decoder()
        # Rewards look for the tags of reasoning, which some tokenizers count among their special tokens.
        self._hidden = {index for index, token in added.items() if token.special and token.content not in TAGS}
        # The default limit of a response also leaves it readable by the reward models.
        reward_limits = [reward.model.position_limit for reward in rewards if isinstance(reward, ModelReward)]
        is_default = not (config.max_new_tokens or config.max_length)
        readable = min(filter(None, reward_limits), default=None) if is_default else None
        self.limits = Limits(limit or actor.position_limit, readable)

    def draw(self, prompts: Sequence[Prompt], purpose: str, first_draw: int) -> list[Sample]:
        """`num_samples` for each prompt, without scores. They depend on the seed, `purpose` and the prompt's draw."""
        config, size, requests = self._config, self._config.num_samples, list[Request]()
        for draw, prompt in enumerate(prompts, first_draw):
            limits = self._room(prompt), self._stop_ids, tuple(config.stop_strings)
            for number in range(size):
                requests.append(
                    Request(len(requests), prompt.ids, derive_key(self._seed, purpose, draw, number), *limits)
                )
        samples = []
        for response in sample(self._sampler, requests, config, self._world):
            draw, prompt = first_draw + response.id // size, prompts[response.id // size]
            drawn = Continuation.of(response.ids), self._decode(list(prompt.ids[-1:]), list(response.ids))
            log_probs = np.asarray(response.log_probs, np.float32)
            samples.append(Sample(draw, prompt, *drawn, response.finished, log_probs, response.version))
        return samples

    def call_ahead(self, samples: list[Sample], job: Job, plain: bool = False) -> Future[EarlyResults]:
        """As `RewardSet.call_ahead`, on the samples of `job`, which is a part of a batch."""
        completions = list(map(self._completions, by_prompt(samples)))
        return self._rewards.call_ahead(completions, job.columns, job.trainer_state, plain)

    def score(
        self, samples: list[Sample], early: EarlyResults | None = None, state: TrainerState | None = None
    ) -> list[Sample]:
        """`samples` with their scores. `early` is what `call_ahead` gave for all of them."""
        siblings = by_prompt(samples)
        groups = [Group(group[0].prompt.ids, [sample.response for sample in group]) for group in siblings]
        results = self._rewards.evaluate(list(map(self._completions, siblings)), groups, early, state)
        if errors := [result.error for result in results if result.error]:
            self._world.warn(f"{len(errors)} of {len(samples)} samples are left out, the first because {errors[0]}")
        return [
            replace(sample, score=r.score, scores=r.scores, level=r.level, failed=bool(r.error), incidents=r.incidents)
            for sample, r in zip(samples, results, strict=True)
        ]

    def limit_tokens(self, cache_tokens: int, micro_batch_tokens: int) -> None:
        """The most in the key-value cache, and in a reward model's pass, from now on."""
        self._config = self._config.with_defaults({"cache_tokens": cache_tokens})
        self._rewards.micro_batch_tokens = micro_batch_tokens

    def close(self) -> None:
        """End the threads that waited for rewards."""
        self._rewards.close()

    def _completions(self, siblings: list[Sample]) -> PromptCompletions:
        prompt, ids = siblings[0].prompt, [list(sample.response.ids) for sample in siblings]
        completions = [self._completion(prompt, one, sample.text) for one, sample in zip(ids, siblings, strict=True)]
        turns = decoded_turns(self._tokenizer, prompt.ids, ids) if self._rewards.has_rule and self._tokenizer else ()
        return PromptCompletions(prompt, completions, ids, [sample.finished for sample in siblings], turns)

    def _room(self, prompt: Prompt) -> int:
        if (highest := max(prompt.ids)) >= self._vocab_size:
            raise CoachError(
                f"a prompt has the id {highest}, but the model knows {self._vocab_size}: use its tokenizer"
            )
        room = self._config.room_after(len(prompt.ids), self.limits.row)
        return min(room, max(1, self.limits.readable - len(prompt.ids))) if self.limits.readable else room

    def _decode(self, prompt_end: list[int], response: list[int]) -> str | None:
        """The response's text. Some tokenizers drop a leading space, so it is decoded behind the prompt's end."""
        if self._tokenizer is None:
            return None
        before, both, alone = (
            self._tokenizer.decode([token for token in ids if token not in self._hidden])
            for ids in (prompt_end, prompt_end + response, response)
        )
        return both[len(before) :] if both.startswith(before) else alone

    def _completion(self, prompt: Prompt, ids: list[int], text: str | None) -> Any:
        """The response in the form of its prompt: text, a message, or ids where nothing can decode them."""
        if text is None or self._encoder is None:
            return list(ids)
        if isinstance(prompt.content, str) or not isinstance(prompt.content[0], dict):
            return text
        # Where the template sets reasoning or a channel's name apart from the answer, so does the message.
        message = self._encoder.message(prompt.ids, ids)
        apart = "reasoning_content" in message or len(message["content"].strip()) < len(text.strip())
        return [message if apart else {"role": "assistant", "content": text}]


class EpisodeResponder:
    """As a `Responder`, but a prompt's content is a task, and a response an episode that the environment scores."""

    def __init__(
        self,
        actor: Actor | PreparedModel,
        env: EnvironmentFactory,
        *,
        tokenizer: PreTrainedTokenizerBase,
        config: EpisodeConfig,
        strategy: Strategy,
        sampler: Sampler,
        pool: EnvironmentPool | None = None,
    ) -> None:
        self.runner = EpisodeRunner(
            actor, env, tokenizer=tokenizer, config=config, strategy=strategy, sampler=sampler, pool=pool
        )
        self._size, self._seed = config.num_samples, strategy.seed

    def draw(self, prompts: Sequence[Prompt], purpose: str, first_draw: int) -> list[Sample]:
        """`num_samples` episodes of each task. They depend on the seed, `purpose` and the task's draw."""
        starts = [
            Start(prompt.content, derive_key(self._seed, purpose, draw, number))
            for draw, prompt in enumerate(prompts, first_draw)
            for number in range(self._size)
        ]
        return [sample_of(first_draw + n // self._size, episode) for n, episode in enumerate(self.runner.play(starts))]

    def call_ahead(self, samples: list[Sample], job: Job, plain: bool = False) -> Future[EarlyResults]:
        """An episode has its rewards once it is played."""
        return finished({})

    def score(
        self, samples: list[Sample], early: EarlyResults | None = None, state: TrainerState | None = None
    ) -> list[Sample]:
        """`samples` with what the environment's `score` adds."""
        episodes = self.runner.finish([sample.episode for sample in samples if sample.episode], state)
        return [sample_of(sample.draw, episode) for sample, episode in zip(samples, episodes, strict=True)]

    def limit_tokens(self, cache_tokens: int, micro_batch_tokens: int) -> None:
        """As a `Responder`'s."""
        self.runner.limit_tokens(cache_tokens, micro_batch_tokens)

    def close(self) -> None:
        """Close the environments."""
        self.runner.close()


def make_responders(
    actor: PreparedModel,
    config: OnlineConfig,
    strategy: Strategy,
    tokenizer: PreTrainedTokenizerBase,
    sampler: Sampler,
    rewards: Sequence[Reward],
    weights: Sequence[float] = (),
    limit: int | None = None,
    env: EnvironmentFactory | None = None,
) -> dict[str, Responder | EpisodeResponder]:
    """One for each purpose of an online run."""
    configs = {"train": config, "evaluation": config.for_evaluation()}
    options: dict[str, Any] = {"tokenizer": tokenizer, "strategy": strategy, "sampler": sampler}
    if env is not None:
        with strategy.world.failing_together():  # one pool, since an idle environment may hold a server's session
            options["pool"] = EnvironmentPool(env, config)
        return {purpose: EpisodeResponder(actor, env, config=own, **options) for purpose, own in configs.items()}
    options |= {"weights": weights, "limit": limit}
    return {purpose: Responder(actor, rewards, config=own, **options) for purpose, own in configs.items()}


def sample_of(draw: int, episode: Episode) -> Sample:
    """`episode` as a sample. One that ended before the agent's first turn gets a placeholder for its first row."""
    first = episode.rows[0] if episode.rows else Group((0,), (Continuation((0,), (0.0,)),))
    return Sample(
        draw,
        Prompt(first.prefix, episode.messages[: episode.first_sampled], {"task": episode.task}),
        first.continuations[0],
        text=None,
        finished=episode.ending in ("done", "error"),
        log_probs=episode.log_probs,
        version=min(episode.versions, default=0),
        score=episode.reward if episode.scored else None,
        failed=not episode.scored and bool(episode.error or episode.score_error),
        incidents=episode.incidents,
        episode=episode,
    )


def generate(
    actor: Actor | PreparedModel,
    prompts: Any,
    *,
    tokenizer: PreTrainedTokenizerBase,
    strategy: Strategy | None = None,
    **settings: Any,
) -> list[str]:
    """The texts of `num_samples` responses to each prompt, in order. The keywords are sampling and data settings.

    `prompts` is what a trainer's `fit` takes: a list of texts or conversations, a file, or a dataset.
    """
    config, seed = SamplingConfig().with_keywords(settings), world_and_seed(strategy)[1]
    rows, _ = load_prompts(prompts, None, tokenizer, config, seed=seed, limit=actor.position_limit)
    return [str(sample.text) for group in responses(actor, rows, tokenizer, config, strategy) for sample in group]


def responses(
    actor: Actor | PreparedModel,
    prompts: Sequence[Prompt],
    tokenizer: PreTrainedTokenizerBase,
    config: SamplingConfig,
    strategy: Strategy | None,
    rewards: Sequence[Reward] = (),
    weights: Sequence[float] = (),
    *,
    first_draw: int = 0,
    sampler: Sampler | None = None,
) -> Iterator[list[Sample]]:
    """Each prompt's samples, a few prompts at a time. They are the ones that an evaluation in training would draw."""
    with ExitStack() as own:
        sampler = sampler or own.enter_context(
            closing(make_sampler(config, actor, tokenizer, world_and_seed(strategy)[0]))
        )
        options = {"tokenizer": tokenizer, "config": config, "strategy": strategy, "sampler": sampler}
        responder, count = Responder(actor, rewards, weights=weights, **options), MAX_SAMPLES // config.num_samples
        for start in range(0, len(prompts), count := min(_SLICE_PROMPTS, count)):
            samples = responder.draw(prompts[start : start + count], "evaluation", first_draw + start)
            yield from by_prompt(responder.score(samples))
