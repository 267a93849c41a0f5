"""Which models a run needs. The same list is sized by the dry run and loaded by the real one."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from torch.optim import Optimizer
from transformers import PreTrainedTokenizerBase

from coach.algorithms import Algorithm, Frozen
from coach.config.model import ModelConfig
from coach.config.strategy import OptimizerConfig
from coach.errors import CoachError
from coach.jobs.settings import ROLE_SETTINGS
from coach.models import Actor, load_tokenizer, loading
from coach.models.scorer import Scorer
from coach.rewards.models import critic_source
from coach.strategies import Strategy, make_optimizer
from coach.strategies.prepared import PreparedModel
from coach.trainers.trainer import MODEL_CLASSES


@dataclass(frozen=True)
class ModelSpec:
    """One model, before it is loaded."""

    role: str
    source: str
    options: dict[str, Any] = field(default_factory=dict)
    """The keywords for `from_pretrained`."""
    kind: str = "actor"
    optimizer: OptimizerConfig | None = None
    """None for a frozen model."""
    copies_actor: bool = False
    """Whether it is the actor as training starts, which under LoRA needs no second model."""

    def load(self, strategy: Strategy) -> Scorer:
        """The model, with its weights still in their files."""
        with strategy.model_init_context():
            return MODEL_CLASSES[self.kind].from_pretrained(self.source, **self.options)

    def prepare(self, model: Scorer, strategy: Strategy) -> tuple[PreparedModel, Optimizer | None]:
        """What `load` gave, in the strategy's hands, and its optimizer if it trains."""
        if self.optimizer is None:
            return strategy.prepare(model), None
        return strategy.prepare((model, make_optimizer(model, self.optimizer)))


def plan_models(algorithm: Algorithm[Any], settings: Any, reward_models: Sequence[str] = ()) -> list[ModelSpec]:
    """The models of `algorithm` under a command's `settings`. A critic may start from one of `reward_models`."""
    (first, model), *others = algorithm.models.items()
    specs = [ModelSpec(first, settings.pretrain, settings.model_options(), getattr(model, "kind", ""), settings)]
    for role, model in others:
        source = getattr(settings, role, None)
        if not isinstance(model, Frozen):
            source = source or critic_source(settings.pretrain, reward_models if model.kind == "critic" else ())
            specs.append(_further_trained(role, model.kind, source, settings))
        elif source:
            specs.append(ModelSpec(role, source, {"quantize": settings.quantize}))
        elif algorithm.needs_reference:
            options = {"from_scratch": settings.from_scratch, "quantize": settings.quantize}
            specs.append(ModelSpec(role, settings.pretrain, options, copies_actor=True))
    return specs


def _further_trained(role: str, kind: str, source: str, settings: ModelConfig) -> ModelSpec:
    """The names in the other LoRA settings are the actor's, so this model adapts all its linear layers."""
    changes = {name: value for name in ROLE_SETTINGS if (value := getattr(settings, f"{role}_{name}")) is not None}
    changed: Any = replace(settings, **changes)
    shared = ["checkpoint", "lora_rank", "lora_alpha", "quantize"]
    shared += ["from_scratch", "router_aux_loss_coef"] if source == settings.pretrain else []
    options = {name: value for name, value in changed.model_options().items() if name in shared}
    return ModelSpec(role, source, options, kind, changed)


def load_models(specs: Sequence[ModelSpec], strategy: Strategy) -> dict[str, tuple[PreparedModel, Optimizer | None]]:
    """The prepared models and their optimizers, by role."""
    first, *others = specs
    models = {first.role: (actor := first.load(strategy))}
    for spec in others:
        if not spec.copies_actor:
            models[spec.role] = spec.load(strategy)
        elif not (isinstance(actor, Actor) and actor.holds_reference):
            with strategy.model_init_context():  # the LoRA settings decide which weights are quantised
                models[spec.role] = deepcopy(actor) if spec.options["quantize"] else spec.load(strategy)
    return {spec.role: spec.prepare(models[spec.role], strategy) for spec in specs if spec.role in models}


def check_vocabulary(role: str, name: str, tokenizer: PreTrainedTokenizerBase, same_as: str | None = None) -> None:
    """Refuse a model to which the policy's ids mean other tokens.

    One may have tokens that the other lacks, unless its logits are to match those of the model `same_as`.
    """
    if same_as:
        size, wanted = (loading.load_config(model).get_text_config().vocab_size for model in (name, same_as))
        if size != wanted:
            raise CoachError(
                f"the {role} has another vocabulary than the policy, with {size:,} logits and not {wanted:,}. If they "
                "share a tokenizer and differ in padding alone, `resize_token_embeddings` makes them alike"
            )
    try:
        vocabulary = load_tokenizer(name).get_vocab()
    except CoachError:  # it needs no tokenizer of its own
        return
    tokens = {number: token for token, number in tokenizer.get_vocab().items()}
    if any(tokens.get(number, token) != token for token, number in vocabulary.items()):
        raise CoachError(f"the {role} {name} has another vocabulary than the policy: both must read the same ids")
