"""`coach eval`."""

import json
from collections.abc import Callable
from typing import Any

from coach.cli.inference import Inference
from coach.cli.settings import EvalCommand
from coach.config.base import shared_values
from coach.config.model import source_of
from coach.config.rollouts import EpisodeConfig, SamplingConfig, ScoringConfig
from coach.data import Rows, load_groups, load_prompts, sources
from coach.environments import evaluate_episodes
from coach.errors import CoachError
from coach.jobs.job import load_env
from coach.jobs.models import check_vocabulary
from coach.models.loading import has_head
from coach.rewards.models import is_classifier
from coach.rewards.reward_set import load_reward, load_rewards, model_rewards
from coach.trainers import evaluate_loss, evaluate_pairs, evaluate_reward, evaluate_similarity

Results = dict[str, Any]

_WHOLE = ". To measure whole ones, raise --max_new_tokens, and --max_length if it is set."


def run(settings: EvalCommand) -> None:
    """Print the results as one JSON object."""
    measuring = Measuring(settings)
    measuring.show(json.dumps(results := measuring.results()))
    if share := results.get("truncated_share"):
        measuring.note(f"{share:.1%} of the responses were cut off{_WHOLE}")
    if turns := results.get("cut_turns"):
        measuring.note(f"{turns:,} turns were cut off{_WHOLE}")


class Measuring(Inference[EvalCommand]):
    """Each measurement reads its rows before it loads a model."""

    def results(self) -> Results:
        """Of the measurement that the settings ask for."""
        settings = self.settings
        if settings.env:
            return self._episodes()
        if settings.reward:
            return self._reward()
        if settings.embedding_model:
            return self._similarity(settings.embedding_model)
        if settings.reference:
            return self._policy_accuracy(settings.reference)
        return self._reward_model_accuracy() if has_head(settings.pretrain) else self._loss()

    def _episodes(self) -> Results:
        make_env = load_env(self.settings, self.strategy, self.tokenizer)
        options: dict[str, Any] = self._sampling(EpisodeConfig) | {"split": self.settings.split}
        if self.settings.env == "tools":  # max_rows was applied to each source
            options |= {"split": "train", "max_rows": None}
        return evaluate_episodes(self.load_actor(), make_env, **options)

    def _reward(self) -> Results:
        settings, rows = self.settings, self._rows(load_prompts)
        model_rewards(settings)  # a mistake in one should cost no model loading
        actor = self.load_actor()
        rewards = load_rewards(settings.reward, strategy=self.strategy, label=settings.reward_label)
        options = self._sampling(SamplingConfig) | shared_values(settings, ScoringConfig)
        return evaluate_reward(actor, rows, rewards, reward_weights=settings.reward_weights, **options)

    def _similarity(self, name: str) -> Results:
        rows, embedder = self._rows(load_groups, pairs=False), _load_embedder(name, str(self.strategy.device))
        return evaluate_similarity(self.load_actor(), rows, embedder, **self._sampling(SamplingConfig))

    def _policy_accuracy(self, reference: str) -> Results:
        rows = self._rows(load_groups, pairs=True)
        check_vocabulary("reference", reference, self.tokenizer)
        return evaluate_pairs(self.load_actor(), rows, reference=self.load_actor(reference), **self._scoring())

    def _reward_model_accuracy(self) -> Results:
        name = self.settings.pretrain
        if self.settings.is_set("action_weight"):
            raise CoachError("action_weight has no effect on a reward model's accuracy")
        if is_classifier(name):
            raise CoachError(f"{name} is a classifier, and pair accuracy needs a reward model with one linear head")
        rows = self._rows(load_groups, pairs=True)
        return evaluate_pairs(load_reward(name, strategy=self.strategy).model, rows, **self._scoring())

    def _loss(self) -> Results:
        rows = self._rows(load_groups, pairs=False)
        return evaluate_loss(self.load_actor(), rows, **self._scoring())

    def _rows(self, load: Callable[..., Any], **options: Any) -> Rows[Any]:
        rows = self.read(load, sources(*self.settings.data), **options)
        self.note(f"data: {rows.report}")
        return rows

    def _sampling(self, kind: type[SamplingConfig]) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer, "strategy": self.strategy} | shared_values(self.settings, kind)

    def _scoring(self) -> dict[str, Any]:
        budget = self.settings.micro_batch_tokens
        return {"tokenizer": self.tokenizer, "strategy": self.strategy, "micro_batch_tokens": budget}


def _load_embedder(name: str, device: str) -> Any:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise CoachError(f"embedding_model needs `pip install sentence-transformers` ({error})") from error
    try:
        return SentenceTransformer(name, device=device, trust_remote_code=source_of(name).trust_remote_code)
    except (OSError, ValueError) as error:
        raise CoachError(f"cannot load the embedding model {name!r}: {error}") from error
