"""From prompts or tasks to scored experience, through the sampler that is given."""

from coach.rollouts.maker import ExperienceMaker

__all__ = ["ExperienceMaker"]
