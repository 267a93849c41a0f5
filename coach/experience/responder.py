"""Prompts to scored samples: the part of making experience that evaluation needs too."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from coach.config.rollouts import SamplingConfig, ScoringConfig
from coach.data import Continuation, Encoder, Prompt
from coach.errors import CoachError
from coach.experience.records import Sample, by_prompt, groups_of
from coach.keys import derive_key
from coach.rewards import Reward
from coach.rewards.models import ModelReward
from coach.rewards.panel import Answers, RewardSet, decoded_turns
from coach.rewards.rule import TAGS
from coach.sampling.sampler import ActorSampler, Request, Sampler
from coach.strategies.world import World


class Responder:
    """Samples `actor` and scores what it wrote. Every rank makes the same calls and gets all samples.

    `limit` is the most tokens that a prompt and its response may have together.
    """

    def __init__(
        self,
        actor: Any,
        rewards: Sequence[Reward],
        *,
        weights: Sequence[float] = (),
        tokenizer: Any,
        config: SamplingConfig,
        world: World,
        seed: int,
        limit: int | None,
        scoring: ScoringConfig | None = None,
    ) -> None:
        self._tokenizer = tokenizer if hasattr(tokenizer, "decode") else None
        self._encoder = encoder = None if self._tokenizer is None else Encoder(tokenizer, config)
        self.sampler: Sampler = ActorSampler(actor, config, world, encoder.stop_ids if encoder else (), tokenizer)
        self._rewards = RewardSet(
            rewards,
            weights,
            scoring or ScoringConfig(),
            world,
            reads_ids=lambda model: (
                model.reads_ids_of(tokenizer, actor.vocab_size) and model.shares_template_with(encoder)
            ),
            micro_batch_tokens=getattr(config, "micro_batch_tokens", None),
        )
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder() if encoder else {}
        # Rewards look for the tags of reasoning, which some tokenizers count among their special tokens.
        self._hidden = {index for index, token in added.items() if token.special and token.content not in TAGS}
        self._config, self._world, self._seed, self._vocab = config, world, seed, actor.vocab_size
        # The default limit of a response also leaves it readable by the reward models.
        readers = [one.model.position_limit for one in rewards if isinstance(one, ModelReward)]
        default = not (config.max_new_tokens or config.max_length)
        self._limit, self._reward_limit = limit, min(filter(None, readers), default=None) if default else None

    def respond(self, prompts: Sequence[Prompt], purpose: str, first_draw: int) -> list[Sample]:
        """`num_samples` scored responses to each prompt."""
        return self.score(self.draw(prompts, purpose, first_draw))

    def draw(self, prompts: Sequence[Prompt], purpose: str, first_draw: int) -> list[Sample]:
        """`num_samples` for each prompt, unscored. The tokens depend on the seed, `purpose` and the prompt's draw."""
        wanted = list(product(enumerate(prompts, first_draw), range(self._config.num_samples)))
        requests = [
            Request(prompt.ids, derive_key(self._seed, purpose, draw, number), self._room(prompt))
            for (draw, prompt), number in wanted
        ]
        samples = []
        for ((draw, prompt), _), response in zip(wanted, self.sampler.sample(requests), strict=True):
            text = None if self._tokenizer is None else self._decode(prompt.ids, response.ids)
            samples.append(Sample(draw, prompt, Continuation.of(response.ids), text, response.finished, {}, None))
        return samples

    def score(self, samples: Sequence[Sample]) -> list[Sample]:
        """`samples` with their scores and levels. Those of one prompt are neighbours."""
        judged = self._rewards.judge([self._answers(own) for own in by_prompt(samples)], groups_of(samples))
        if errors := [one.error for one in judged if one.error]:
            self._world.warn(f"{len(errors)} of {len(samples)} samples are left out, the first because {errors[0]}")
        return [
            replace(
                sample,
                scores=one.scores,
                score=one.score,
                level=one.level,
                failed=bool(one.error),
                incidents=one.incidents,
            )
            for sample, one in zip(samples, judged, strict=True)
        ]

    def _answers(self, samples: list[Sample]) -> Answers:
        prompt, ids = samples[0].prompt, [list(sample.response.ids) for sample in samples]
        turns = decoded_turns(self._tokenizer, prompt.ids, ids) if self._rewards.has_rule and self._tokenizer else ()
        return Answers(
            prompt, list(map(self._completion, samples)), ids, [sample.finished for sample in samples], turns
        )

    def _room(self, prompt: Prompt) -> int:
        if max(prompt.ids) >= self._vocab:
            raise CoachError(
                f"a prompt has the id {max(prompt.ids)}, but the model knows {self._vocab}: use its tokenizer"
            )
        room = self._config.room_after(len(prompt.ids), self._limit)
        return min(room, max(1, self._reward_limit - len(prompt.ids))) if self._reward_limit else room

    def _decode(self, prompt: tuple[int, ...], response: tuple[int, ...]) -> str:
        """The response's text. Some tokenizers drop a leading space, so it is decoded behind the prompt's end."""
        assert self._tokenizer is not None
        before, both, alone = (
            self._tokenizer.decode([token for token in ids if token not in self._hidden])
            for ids in (prompt[-1:], prompt[-1:] + response, response)
        )
        return both[len(before) :] if both.startswith(before) else alone

    def _completion(self, sample: Sample) -> Any:
        """The response in the form of its prompt: text, a message, or ids where nothing can decode them."""
        if sample.text is None or self._encoder is None:
            return list(sample.response.ids)
        if isinstance(sample.prompt.content, str) or not isinstance(sample.prompt.content[0], dict):
            return sample.text
        # Where the template sets reasoning or a channel's name apart from the answer, so does the message.
        message = self._encoder.message(sample.prompt.ids, sample.response.ids)
        apart = "reasoning_content" in message or len(message["content"].strip()) < len(sample.text.strip())
        return [message if apart else {"role": "assistant", "content": sample.text}]
