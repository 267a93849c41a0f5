"""What a saved critic or reward model has beside its body: a scalar head, and the statistics of its scores."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict, cast

from torch import Tensor, nn
from transformers import PreTrainedConfig

from coach.errors import CoachError
from coach.models import families, origin

HEAD_FILE = "value_head.safetensors"
"""Holds a scalar head that the family's sequence classifier has no place for."""

STATISTICS_FILE = "score_statistics.json"
_KEY = "score_statistics"


def is_classifier(config: PreTrainedConfig) -> bool:
    """Whether the weights were saved with a sequence classification head."""
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def correct_labels(name: str | Path, config: PreTrainedConfig) -> None:
    """Set `num_labels` to 1 for a scalar head. A config that names no labels has two, whatever its head has."""
    if is_classifier(config) and list(config.id2label.values()) == ["LABEL_0", "LABEL_1"]:
        tensors = origin.read_tensors(name)
        has_two = any(key.endswith("weight") and len(tensors[key]) == 2 for key in _outside_body(tensors))
        if scalar_heads(tensors) and not has_two:
            config.num_labels = 1


def _outside_body(tensors: Mapping[str, Tensor]) -> list[str]:
    """The names of the tensors that lie outside a model's body, in modules of a few tensors at the top."""
    tops = {key.partition(".")[0] for key in tensors if key.count(".") > 2}
    return [key for key in tensors if key.partition(".")[0] not in tops]


def scalar_heads(tensors: Mapping[str, Tensor]) -> list[str]:
    """The name prefixes of the linear layers outside the body that have one output. Each library has its own."""
    weights = (key for key in _outside_body(tensors) if key.endswith("weight") and "embed" not in key)
    return [key.removesuffix("weight") for key in weights if tensors[key].ndim == 2 and len(tensors[key]) == 1]


def find_head(name: str | Path, config: PreTrainedConfig, tensors: Mapping[str, Tensor]) -> nn.Linear | None:
    """The head among `tensors`, which the body did not take. One that coach would run wrongly is refused."""
    if not (heads := scalar_heads(tensors)):
        return None
    state = {key.removeprefix(heads[0]): tensors[key] for key in tensors if key.startswith(heads[0])}
    top = heads[0].partition(".")[0]
    alone = len(heads) == 1 and all(key.startswith(heads[0]) for key in tensors if key.startswith(f"{top}."))
    on_last_token = top != "classifier" or (families.is_causal(config) and families.score_classifier(config))
    if not (alone and on_last_token and state.keys() <= {"weight", "bias"}) or (
        state["weight"].shape[1] != families.hidden_width(config)
    ):
        raise CoachError(
            f"the head of {name} ({top}) is not one linear layer on the last token, so coach cannot train it or start "
            "a critic from it. If transformers opens it as a classifier, it can be given as a reward. To train a new "
            "head on its body, save that alone: `AutoModel.from_pretrained(name).save_pretrained(folder)`"
        )
    head = nn.Linear(state["weight"].shape[1], 1, bias="bias" in state, device="meta")
    head.load_state_dict({key: weight.float().clone() for key, weight in state.items()}, assign=True)
    return head


def read_head_file(name: str | Path) -> dict[str, Tensor]:
    """The tensors of the head that lies beside a model or an adapter, if one does."""
    path = origin.find_file(name, HEAD_FILE)
    tensors = origin.read_tensor_file(path) if path else {}
    return {f"value_head.{key}": tensors[key] for key in tensors} if "weight" in tensors else tensors


class ScoreStatistics(TypedDict):
    """The mean and the standard deviation of a reward model's scores. They are kept in its config."""

    mean: float
    std: float


def statistics_of(config: PreTrainedConfig) -> ScoreStatistics | None:
    """The score statistics of the model with this config, if it has any."""
    return getattr(config, _KEY, None)


def set_statistics(config: PreTrainedConfig, statistics: ScoreStatistics | None) -> None:
    """Store `statistics`, or with None drop them, as is needed when the weights have changed."""
    vars(config).pop(_KEY, None)
    if statistics is not None:
        setattr(config, _KEY, statistics)


def write_statistics(folder: Path, config: PreTrainedConfig) -> None:
    """Write them beside the adapter in `folder`, which has no model config to keep them in."""
    if (statistics := statistics_of(config)) is not None:
        (folder / STATISTICS_FILE).write_text(json.dumps(statistics) + "\n", encoding="utf-8")


def read_statistics(folder: Path, config: PreTrainedConfig) -> None:
    """Give `config` the statistics of the adapter in `folder`. Those of its base do not hold for it."""
    path = folder / STATISTICS_FILE
    set_statistics(config, cast(ScoreStatistics, origin.read_json(path)) if path.exists() else None)
