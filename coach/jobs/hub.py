"""Uploading a run's model to the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from coach.errors import CoachError
from coach.plugins import redacted


def create_repository(name: str, public: bool) -> None:
    """At a run's start, so that a missing token or right costs no training."""
    from huggingface_hub import HfApi

    with _calling(f"cannot write to {name} on the Hub, which needs a token that may write in HF_TOKEN"):
        repository = (hub := HfApi()).create_repo(name, private=not public, exist_ok=True).repo_id
        hub.auth_check(repository, write=True)
        is_private = hub.model_info(repository).private
    if not (public or is_private):
        raise CoachError(f"{name} exists on the Hub and is public: add --hub_public, or name another repository")


def upload(name: str, folder: Path) -> str:
    """The model in `folder`, in place of any other weights in the repository. Gives the commit's address."""
    from huggingface_hub import HfApi

    stale = ["model*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors", "adapter_config.json"]
    with _calling(f"the model is in {folder}, but its upload to {name} failed. The same command tries again"):
        options = {"ignore_patterns": [".*"], "delete_patterns": stale}
        return HfApi().upload_folder(repo_id=name, folder_path=folder, **options).commit_url  # type: ignore[call-overload]


@contextmanager
def _calling(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the errors of the Hub's client have no common base
        raise CoachError(f"{problem}: {redacted(str(error))}") from error
