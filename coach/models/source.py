"""The files of a model, in a folder or on the hub."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers.dynamic_module_utils import get_relative_imports
from transformers.utils.hub import cached_file, cached_files

from coach.config.model import source_of
from coach.errors import CoachError


def locate(name: str | Path) -> tuple[str, str | None]:
    """The folder or the repository that `name` stands for, and the revision that is meant."""
    revision = source_of(name).revision
    if Path(name).is_dir():
        if revision and not Path(name, "adapter_config.json").exists():  # an adapter's is that of its base
            raise CoachError(f"revision has no effect on the folder {name}, only on a hub name: leave it out")
        return str(name), None
    repository, _, own = str(name).partition("@")
    if own and revision and own != revision:
        raise CoachError(f"{name} names a revision, and revision is {revision}: keep one")
    return repository, own or revision


def pinned(name: str | Path) -> str:
    """A name that means the same model later and elsewhere: an absolute path, or NAME@COMMIT."""
    if Path(name).is_dir():
        return str(Path(name).resolve())
    config = find(name, "config.json")
    return f"{locate(name)[0]}@{config.parent.name}" if config else str(name)


def find(name: str | Path, file: str) -> Path | None:
    """One of the model's files, downloaded if need be, or None if it has none of that name."""
    place, revision = locate(name)
    if Path(place).is_dir():
        return Path(place, file) if Path(place, file).is_file() else None
    try:
        return Path(cached_file(place, file, revision=revision))
    except (OSError, ValueError):
        return None


def read_files(name: str | Path, files: tuple[str, ...]) -> dict[str, bytes]:
    """Those of `files` that the model has, and the Python code that their `auto_map` names."""
    found, pending = dict[str, bytes](), list(files)
    while pending:
        if (file := pending.pop()) in found or (path := find(name, file)) is None:
            continue
        found[file] = path.read_bytes()
        if file.endswith(".py"):
            modules = get_relative_imports(path)
        else:
            modules = _named_modules(read_json(path)) if file.endswith("config.json") else []
        # One that is in another repository, as in owner/name--module.Class, is fetched from there.
        pending += (f"{module}.py" for module in modules if module.isidentifier())
    return found


def read_json(path: Path) -> dict[str, Any]:
    """A file with one JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise CoachError(f"{path} is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise CoachError(f"{path} must hold a JSON object, not {type(content).__name__}")
    return content


def write_json(path: Path, content: Any) -> None:
    """Write it as transformers would."""
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_tensors(name: str | Path) -> dict[str, Tensor]:
    """All tensors of a model, under their names in its files. They are mapped, so only their use reads them."""
    for whole in ("model.safetensors", "pytorch_model.bin"):
        if path := find(name, whole):
            return read_tensor_file(path)
        if index := find(name, f"{whole}.index.json"):
            parts = sorted(set(read_json(index).get("weight_map", {}).values()))
            place, revision = locate(name)
            try:
                paths = cached_files(place, parts, revision=revision)  # several at a time
            except OSError as error:
                raise CoachError(f"{name} lacks some of its weights: {str(error).splitlines()[0]}") from error
            return {key: tensor for path in paths for key, tensor in read_tensor_file(Path(path)).items()}
    return {}


def read_tensor_file(path: Path) -> dict[str, Tensor]:
    """A safetensors file, or a torch file of plain tensors."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with path.open("rb") as file:
            mapped = file.read(2) == b"PK"  # torch's first format cannot be mapped
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except (OSError, RuntimeError, EOFError, SafetensorError, pickle.UnpicklingError) as error:
        raise CoachError(f"cannot read {path} as a file of tensors: {str(error).partition(chr(10))[0]}") from error


def _named_modules(config: dict[str, Any]) -> list[str]:
    entries = config.get("auto_map") or ()
    entries = entries.values() if isinstance(entries, dict) else entries
    classes = [name for entry in entries for name in (entry if isinstance(entry, list) else [entry]) if name]
    return [name.rpartition(".")[0] for name in classes]
