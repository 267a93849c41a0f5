"""`coach generate` and `coach eval`: the commands that run a model without training it."""

import atexit
import json
import sys
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from coach.cli import terminal
from coach.cli.settings import EvalCommand, GenerateCommand, InferenceCommand
from coach.config.base import shared_values
from coach.config.model import source_of
from coach.config.rollouts import EpisodeConfig, SamplingConfig, ScoringConfig
from coach.data import Rows, load_groups, load_prompts, sources
from coach.data.inputs import Data
from coach.downloads import downloading
from coach.environments import evaluate_episodes
from coach.errors import CoachError
from coach.jobs.job import load_env
from coach.jobs.models import check_vocabulary
from coach.models import Actor, families, loading
from coach.models.loading import has_head
from coach.rewards.models import is_classifier
from coach.rewards.reward_set import load_reward, load_rewards, model_rewards
from coach.rollouts.responders import responses
from coach.sampling import make_sampler
from coach.strategies import NaiveStrategy
from coach.strategies.prepared import PreparedModel
from coach.trainers import evaluate_loss, evaluate_pairs, evaluate_reward, evaluate_similarity

S = TypeVar("S", bound=InferenceCommand)

Results = dict[str, Any]
_RAISE_LIMITS = ". To measure whole ones, raise --max_new_tokens, and --max_length if it is set."


class Inference(Generic[S]):
    """What both commands need. Under torchrun the ranks share the work, and rank 0 prints."""

    def __init__(self, settings: S) -> None:
        self.settings = settings
        self.strategy = NaiveStrategy(settings.seed, settings.precision, timeout=settings.timeout)
        self._limit = families.position_limit(loading.load_config(settings.pretrain))
        self.tokenizer = loading.load_tokenizer(settings.pretrain)

    def read(self, load: Callable[..., Any], data: Data, **options: Any) -> Rows[Any]:
        """The rows of `data`, through `load`, which is `load_prompts` or `load_groups`."""
        settings = self.settings
        rows, _ = load(data, None, self.tokenizer, settings, seed=settings.seed, limit=self._limit, **options)
        if settings.chat_template and not rows.report.conversations:
            raise CoachError("chat_template has no effect on plain rows: add --columns '{question: prompt}'")
        return rows

    def load_actor(self, name: str | None = None) -> PreparedModel:
        """The language model `name`, by default `pretrain`: frozen, on the strategy's device and in its precision."""
        name = name or self.settings.pretrain
        if loading.only_scores(name):
            raise CoachError(f"{name} is a reward model or a classifier, but a language model is needed here")
        return self.strategy.prepare(Actor.from_pretrained(name))

    def show(self, text: str) -> None:
        """Print a result."""
        if self.strategy.rank == 0:
            terminal.show([text])

    def note(self, text: str) -> None:
        """Print a remark on standard error."""
        if self.strategy.rank == 0:
            terminal.note(text)


def generate(settings: GenerateCommand) -> None:
    """`coach generate`: print the responses on standard output."""
    if settings.chat and not settings.prompt:
        _chat(Inference(settings))
    else:
        _respond(Inference(settings))


def _respond(inference: Inference[GenerateCommand]) -> None:
    settings, tokenizer = inference.settings, inference.tokenizer
    content = [{"role": "user", "content": settings.prompt}] if settings.chat else settings.prompt
    prompts = inference.read(load_prompts, sources(*settings.data) if settings.data else [content])
    if settings.data or prompts.report.cut:
        inference.note(f"data: {prompts.report}")
    if tokenizer.chat_template and not settings.data and not settings.chat:
        inference.note("The prompt is continued as plain text. With --chat it goes through the chat template.")
    cut = 0
    for samples in responses(inference.load_actor(), prompts, tokenizer, settings, inference.strategy):
        for sample in samples:
            text = str(sample.text)
            if settings.data or settings.num_samples > 1:
                row = {"prompt": sample.prompt.content, "response": text, "finished": sample.finished}
                inference.show(json.dumps(sample.prompt.columns | row))
            else:
                inference.show(text.strip() if settings.chat else text)
            cut += not sample.finished
    if cut and not settings.max_new_tokens:
        inference.note(f"{cut:,} of the responses were cut off by the default limit, or by the model's.")


def _chat(inference: Inference[GenerateCommand]) -> None:
    settings, strategy = inference.settings, inference.strategy
    if strategy.world_size > 1:
        raise CoachError("a chat reads from one terminal: start it without torchrun")
    actor, history = inference.load_actor(), list[dict[str, str]]()
    sampler = make_sampler(settings, actor, inference.tokenizer, strategy.world)
    atexit.register(sampler.close)
    inference.note("Type a message. /clear starts a new conversation, and Ctrl-D ends the chat.")
    for draw, line in enumerate(iter(_read_line, "")):
        if line.strip() == "/clear":
            history = []
        elif line.strip():
            turns = [*history, {"role": "user", "content": line.rstrip("\r\n")}]
            try:
                prompts = inference.read(load_prompts, [turns])
            except CoachError as error:
                if not history:
                    raise
                inference.note(f"{error}. The conversation is as it was, and /clear empties it.")
                continue
            [[sample]] = responses(
                actor, prompts, inference.tokenizer, settings, strategy, first_draw=draw, sampler=sampler
            )
            history = [*turns, {"role": "assistant", "content": str(sample.text).strip()}]
            inference.show(history[-1]["content"])


def _read_line() -> str:
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline()


def evaluate(settings: EvalCommand) -> None:
    """`coach eval`: print the results as one JSON object."""
    evaluator = Evaluator(settings)
    evaluator.show(json.dumps(results := evaluator.results()))
    if share := results.get("truncated_share"):
        evaluator.note(f"{share:.1%} of the responses were cut off{_RAISE_LIMITS}")
    if turns := results.get("cut_turns"):
        evaluator.note(f"{turns:,} turns were cut off{_RAISE_LIMITS}")


class Evaluator(Inference[EvalCommand]):
    """Each measurement reads its rows before it loads a model."""

    def results(self) -> Results:
        """The results of the measurement that the settings ask for."""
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
        model_rewards(settings)  # refuses a wrong reward before the actor is loaded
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
        with downloading(name, "SentenceTransformer"):
            return SentenceTransformer(name, device=device, trust_remote_code=source_of(name).trust_remote_code)
    except (OSError, ValueError) as error:
        raise CoachError(f"cannot load the embedding model {name!r}: {error}") from error
