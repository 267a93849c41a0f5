"""A job with `sampler_ranks`: what such a rank loads and does, and how each side hears of the other's errors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from coach.config.strategy import Mesh
from coach.environments.base import EnvironmentFactory
from coach.jobs.models import ModelSpec
from coach.models.scorer import initial_weights
from coach.rewards import Reward
from coach.rollouts.responders import make_responders
from coach.rollouts.sampler_ranks import End, Follower, Reply
from coach.sampling import Sampler, make_sampler
from coach.strategies import Strategy, make_strategy, signals
from coach.strategies.engine import fingerprint_of
from coach.strategies.heartbeat import LostRank
from coach.strategies.link import LEARNER, Link
from coach.strategies.world import World


@contextmanager
def telling_of_errors(link: Link | None, world: World) -> Iterator[None]:
    """Around a part of a job on either side. The other side sees it alive, and hears of an error that ends it."""
    speaks = link is not None and (link.sampler_rank is not None or world.rank == 0)
    try:
        with link.beating() if link and speaks else nullcontext():
            yield
    except BaseException as error:
        if link and speaks:
            with suppress(LostRank):
                if link.sampler_rank is not None:
                    link.send(LEARNER, Reply(None, world.picklable(error, f"sampler rank {link.sampler_rank}")))
                else:
                    ends_quietly = isinstance(error, SystemExit | KeyboardInterrupt)
                    link.send_to_samplers(End(error if ends_quietly else world.picklable(error)))
        raise


def follow(
    link: Link,
    settings: Any,
    strategy: Strategy,
    spec: ModelSpec,
    tokenizer: PreTrainedTokenizerBase,
    rewards: Sequence[Reward],
    env: EnvironmentFactory | None,
    sampler: Sampler | None,
) -> str:
    """Sample for the learners until they end. Gives the run's folder, or raises what ended them.

    `rewards` are the functions and rules. The learners run the models.
    """
    alone = strategy.alone()
    # An actor that vLLM splits may be too large for one device. Any other rank waits for nobody.
    splits = settings.sampler_tensor_parallel > 1
    holder = (
        make_strategy(replace(settings, strategy="fsdp", offload=False, offload_parts=[], **Mesh().settings()))
        if splits
        else alone
    )
    model = spec.load(holder)
    fingerprint, actor = fingerprint_of(initial_weights(model)), holder.prepare(model)
    if settings.compile is True:
        actor.engine.compile()
    sampler = sampler or make_sampler(settings, actor, tokenizer, holder.world, has_device=True)
    config = replace(settings, normalize_reward=False)
    responders = make_responders(actor, config, alone, tokenizer, sampler, rewards, env=env)
    outcome = Follower(actor, fingerprint, sampler, responders, link, holder.world).serve().outcome
    if isinstance(outcome, BaseException):
        raise signals.ending(outcome.args[0]) if isinstance(outcome, signals.Interrupted) else outcome
    return str(outcome)
