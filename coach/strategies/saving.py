"""Whole models and optimizers to files, whatever strategy holds them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from coach.errors import CoachError
from coach.models import adapter, statistics, tokenizer_files
from coach.models.scorer import Scorer
from coach.runs import exports, files
from coach.strategies.prepared import PreparedModel, unwrap
from coach.strategies.world import World


def save_file(world: World, path: Path, only_rank0: bool, gather: Callable[[bool], Any]) -> None:
    """One torch file. All ranks `gather` its content, which only those that write it are told to keep."""
    writes = is_writer(world, path, only_rank0)
    state = gather(writes)
    world.each(lambda: _write_file(path, state) if writes else None)


def is_writer(world: World, path: Path, only_rank0: bool) -> bool:
    """Rank 0 writes, or the first rank that names each path."""
    return world.rank == (0 if only_rank0 else world.all_gather(path.resolve()).index(path.resolve()))


def weights_of(model: nn.Module, keep: bool) -> dict[str, Tensor]:
    """The state dict of a model, prepared or not."""
    return model.engine.state_dict(keep) if isinstance(model, PreparedModel) else model.state_dict()


def _write_file(path: Path, state: Any) -> None:
    if path.is_dir():
        raise CoachError(f"{path} is a folder, and this is saved as one file: give a path such as {path / 'state.pt'}")
    with files.replacing(path) as staged, staged.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # torch hides the OSError of a full disk behind one of its own
            raise error.__context__ or error from None


@contextmanager
def joining(path: Path) -> Iterator[Path]:
    """A place to write a model or adapter to. It replaces an earlier one's files in `path`, and leaves others alone."""
    if path.is_file():
        raise CoachError(f"{path} is a file, but a model is saved as a folder unless its path ends in .pt")
    staged = files.staging_path(path / "model")
    try:
        with files.writing(path):
            files.remove(staged)
            staged.mkdir(parents=True)
            yield staged
            if all((path / name).exists() or (staged / name).exists() for name in ("config.json", adapter.CONFIG_FILE)):
                raise CoachError(f"{path} would hold both a model and an adapter: give each a folder of its own")
            # A loader would take these for a part of what is written now.
            stale = {file for file in path.iterdir() if exports.WEIGHTS.fullmatch(file.name)}
            stale |= {*path.glob(statistics.ADAPTER_FILE)}
            if (staged / tokenizer_files.CONFIG_FILE).exists():
                stale |= {file for name in tokenizer_files.STATE_FILES for file in path.glob(name)}
            for new in list(staged.iterdir()):
                if new.name not in exports.PAPERS or not (path / new.name).exists():
                    files.commit(new, path / new.name)
                stale.discard(path / new.name)
            for old in stale:
                old.unlink()
    finally:
        files.remove(staged)


def scorer_of(model: nn.Module) -> Scorer:
    """The coach model in `model`. Only those have a form as a folder."""
    if not isinstance(scorer := unwrap(model), Scorer):
        raise CoachError(f"a {type(scorer).__name__} has no transformers folder: give a path that ends in .pt")
    return scorer
