"""Drawing responses: the interface that trainers use, coach's own sampler, and vLLM."""

from transformers import PreTrainedTokenizerBase

from coach.config.rollouts import SamplingConfig
from coach.errors import CoachError
from coach.models import Actor
from coach.sampling.actor_sampler import ActorSampler
from coach.sampling.pooled import PooledSampler
from coach.sampling.sampler import Request, Response, Sampler
from coach.sampling.vllm.in_process import InProcessVLLM, check_installed
from coach.sampling.vllm.server import VLLMServers
from coach.strategies.prepared import PreparedModel
from coach.strategies.world import World

__all__ = ["ActorSampler", "Request", "Response", "Sampler"]


def check_sampler_settings(config: SamplingConfig, ranks: int) -> None:
    """Refuse what `make_sampler` cannot build on so many ranks."""
    if ranks % config.sampler_tensor_parallel:
        raise CoachError(f"sampler_tensor_parallel must divide the {ranks} ranks that sample")
    if config.sampler == "vllm" and not (config.sampler_url or getattr(config, "dry_run", False)):
        check_installed()


def make_sampler(
    config: SamplingConfig,
    actor: Actor | PreparedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    world: World,
    has_device: bool = False,
) -> Sampler:
    """The one that `config` names, on the weights of `actor`. With `has_device`, nothing else needs its memory."""
    check_sampler_settings(config, world.size)
    if config.sampler == "coach":
        own, shard = ActorSampler(actor, tokenizer, pooled=True), actor.vocabulary
        return PooledSampler(own, world, shard.axis.size) if shard else own
    if config.sampler_url:
        return VLLMServers(actor, config, world)
    sampler = InProcessVLLM(actor, tokenizer, config, world, sleeps=not has_device)
    size = config.sampler_tensor_parallel
    return PooledSampler(sampler, world, size) if size > 1 else sampler
