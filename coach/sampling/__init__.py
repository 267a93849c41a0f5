"""Drawing responses: the interface that trainers use, and coach's own sampler."""

from coach.sampling.actor_sampler import ActorSampler
from coach.sampling.sampler import Request, Response, Sampler

__all__ = ["ActorSampler", "Request", "Response", "Sampler"]
