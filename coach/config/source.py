"""Which revision of a model is meant, where an adapter's base lies, and whether a model's own code may run."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from coach.config.base import Config, shared_values


@dataclass(frozen=True, kw_only=True)
class SourceConfig(Config):
    """Where the model comes from."""

    revision: str | None = None
    """The branch, tag or commit of pretrain on the hub, or of an adapter's base. Name another model's as
    NAME@REVISION."""

    base: str | None = None
    """The base of the adapter or LoRA checkpoint in pretrain, if it has moved. It must have the same weights."""

    trust_remote_code: bool = False
    """Run the Python code that a model brings with it. This holds for every model that is loaded."""

    def source_options(self) -> dict[str, Any]:
        """Those that are given, as keywords for `from_pretrained` and `load_tokenizer`."""
        return {name: value for name, value in shared_values(self, SourceConfig).items() if value}


# One model is read in many places: for its config, its tokenizer, its memory and its weights. All must agree.
_sources: ContextVar[tuple[tuple[str, SourceConfig], ...]] = ContextVar("sources", default=())


@contextmanager
def loading_from(name: str | Path, **options: Any) -> Iterator[None]:
    """In here, whatever reads the model `name` follows `options`, which are fields of `SourceConfig`."""
    given: dict[str, Any] = {
        key: str(value) if isinstance(value, Path) else value for key, value in options.items() if value
    }
    source = replace(source_of(name), **given)
    token = _sources.set(((str(name), source), *_sources.get()))
    try:
        yield
    finally:
        _sources.reset(token)


def loading_pretrain(settings: Config) -> Any:
    """`loading_from`, for the `pretrain` of a command's settings."""
    return loading_from(getattr(settings, "pretrain", ""), **shared_values(settings, SourceConfig))


def source_of(name: str | Path) -> SourceConfig:
    """What `loading_from` says of the model `name`."""
    sources = _sources.get()
    own = next((source for named, source in sources if Path(named) == Path(name)), SourceConfig())
    return own.part(SourceConfig, trust_remote_code=any(source.trust_remote_code for _, source in sources))
