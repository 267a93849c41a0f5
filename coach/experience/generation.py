"""Responses from a model that is not being trained."""

from collections.abc import Iterator, Sequence
from typing import Any

from coach.config.rollouts import MAX_SAMPLES, SamplingConfig, ScoringConfig
from coach.data import Prompt, load_prompts
from coach.experience.records import Sample
from coach.experience.responder import Responder
from coach.rewards import Reward
from coach.strategies import Strategy
from coach.strategies.base import world_and_seed

_SLICE_PROMPTS = 256


def generate(
    actor: Any, prompts: Any, *, tokenizer: Any, strategy: Strategy | None = None, **settings: Any
) -> list[str]:
    """The texts of `num_samples` responses to each prompt, in order. The keywords are sampling and data settings.

    `prompts` is what a trainer's `fit` takes: a list of texts or conversations, a file, or a dataset.
    """
    config, seed = SamplingConfig().with_keywords(settings), world_and_seed(strategy)[1]
    rows, _ = load_prompts(prompts, None, tokenizer, config, seed=seed, limit=actor.position_limit)
    return [str(sample.text) for own in responses(actor, rows, tokenizer, config, strategy) for sample in own]


def responses(
    actor: Any,
    prompts: Sequence[Prompt],
    tokenizer: Any,
    config: SamplingConfig,
    strategy: Strategy | None,
    rewards: Sequence[Reward] = (),
    weights: Sequence[float] = (),
    *,
    first_draw: int = 0,
    scoring: ScoringConfig | None = None,
) -> Iterator[list[Sample]]:
    """Each prompt's samples, a few prompts at a time. They are the ones that an evaluation in training would draw."""
    (world, seed), limit, size = world_and_seed(strategy), actor.position_limit, config.num_samples
    responder = Responder(
        actor,
        rewards,
        weights=weights,
        tokenizer=tokenizer,
        config=config,
        world=world,
        seed=seed,
        limit=limit,
        scoring=scoring,
    )
    count = min(_SLICE_PROMPTS, MAX_SAMPLES // size)
    for start in range(0, len(prompts), count):
        samples = responder.respond(prompts[start : start + count], "evaluation", first_draw + start)
        yield from (samples[first : first + size] for first in range(0, len(samples), size))
