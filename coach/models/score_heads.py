"""The scalar head of a saved model. It is found by its tensors, since each library names it in its own way."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn
from transformers import PreTrainedConfig

from coach.errors import CoachError
from coach.models import families, source

HEAD_FILE = "value_head.safetensors"
"""Holds a scalar head that the family's sequence classifier has no place for."""


def is_classifier(config: PreTrainedConfig) -> bool:
    """Whether the weights were saved with a sequence classification head."""
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def correct_labels(name: str | Path, config: PreTrainedConfig) -> None:
    """A config that names no labels has two, whatever its head has."""
    if is_classifier(config) and list(config.id2label.values()) == ["LABEL_0", "LABEL_1"]:
        tensors = source.read_tensors(name)
        if scalar_heads(tensors) and not any(
            key.endswith("weight") and len(tensors[key]) == 2 for key in outer(tensors)
        ):
            config.num_labels = 1


def outer(tensors: Mapping[str, Tensor]) -> list[str]:
    """The names of the tensors that lie outside a model's body, in modules of a few tensors at the top."""
    tops = {key.partition(".")[0] for key in tensors if key.count(".") > 2}
    return [key for key in tensors if key.partition(".")[0] not in tops]


def scalar_heads(tensors: Mapping[str, Tensor]) -> list[str]:
    """The linear layers outside the body that have one output."""
    weights = (key for key in outer(tensors) if key.endswith("weight") and "embed" not in key)
    return [key.removesuffix("weight") for key in weights if tensors[key].ndim == 2 and len(tensors[key]) == 1]


def find(name: str | Path, config: PreTrainedConfig, tensors: Mapping[str, Tensor]) -> nn.Linear | None:
    """The head among `tensors`, which the body did not take. One that coach would run wrongly is refused."""
    if not (heads := scalar_heads(tensors)):
        return None
    own = {key.removeprefix(heads[0]): tensors[key] for key in tensors if key.startswith(heads[0])}
    top = heads[0].partition(".")[0]
    alone = len(heads) == 1 and all(key.startswith(heads[0]) for key in tensors if key.startswith(f"{top}."))
    on_last_token = top != "classifier" or (families.is_causal(config) and families.score_classifier(config))
    if not (alone and on_last_token and own.keys() <= {"weight", "bias"}) or (
        own["weight"].shape[1] != families.hidden_width(config)
    ):
        raise CoachError(
            f"the head of {name} ({top}) is not one linear layer on the last token, so coach cannot train it or start "
            "a critic from it. If transformers opens it as a classifier, it can be given as a reward. To train a new "
            "head on its body, save that alone: `AutoModel.from_pretrained(name).save_pretrained(folder)`"
        )
    head = nn.Linear(own["weight"].shape[1], 1, bias="bias" in own, device="meta")
    head.load_state_dict({key: weight.float().clone() for key, weight in own.items()}, assign=True)
    return head


def read_file(name: str | Path) -> dict[str, Tensor]:
    """The tensors of the head that lies beside a model or an adapter, if one does."""
    path = source.find(name, HEAD_FILE)
    tensors = source.read_tensor_file(path) if path else {}
    return {f"value_head.{key}": tensors[key] for key in tensors} if "weight" in tensors else tensors
