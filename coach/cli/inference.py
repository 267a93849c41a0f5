"""What `coach generate` and `coach eval` share."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from coach.cli import terminal
from coach.cli.settings import InferenceCommand
from coach.data import Rows
from coach.errors import CoachError
from coach.models import Actor, families, loading
from coach.strategies import NaiveStrategy

S = TypeVar("S", bound=InferenceCommand)


class Inference(Generic[S]):
    """One run of such a command. Under torchrun the ranks share its work, and rank 0 speaks."""

    def __init__(self, settings: S) -> None:
        self.settings = settings
        self.strategy = NaiveStrategy(settings.seed, settings.precision, timeout=settings.timeout)
        self._limit = families.position_limit(loading.load_config(settings.pretrain))
        self.tokenizer = loading.load_tokenizer(settings.pretrain)

    def read(self, load: Callable[..., Any], data: Any, **options: Any) -> Rows[Any]:
        """The rows of `data`, through `load`, which is `load_prompts` or `load_groups`."""
        settings = self.settings
        rows, _ = load(data, None, self.tokenizer, settings, seed=settings.seed, limit=self._limit, **options)
        if settings.chat_template and not rows.report.conversations:
            raise CoachError("chat_template has no effect on plain rows: add --columns '{question: prompt}'")
        return rows

    def load_actor(self, name: str | None = None) -> Any:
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
        """Say something that is no result."""
        if self.strategy.rank == 0:
            terminal.note(text)
