"""The interface between an algorithm and the loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar, get_args

import torch
from torch import Tensor

from coach.config.training import OnlineConfig, TrainConfig
from coach.data import Group
from coach.errors import CoachError
from coach.experience import Batch, Experience, Rollout, Sample

if TYPE_CHECKING:
    from coach.trainers.trainer import Trainer

C = TypeVar("C", bound=TrainConfig)
OnlineC = TypeVar("OnlineC", bound=OnlineConfig)

RowKind = Literal["supervised", "pairs", "unpaired", "prompts"]
Per = Literal["token", "completion"]


@dataclass(frozen=True)
class Trained:
    """A model that learns. The first is `pretrain`, and is exported. Any other gets flags under its role's name."""

    kind: Literal["actor", "critic", "reward"] = "actor"
    """It gives each token's log-probability, each token's value, or each completion's score."""
    help: str = ""


@dataclass(frozen=True)
class Frozen:
    """A language model that does not learn. A flag of its role's name says which.

    The role `reference` is by default the actor as training starts. Any other must be given.
    """

    help: str = "The model that the policy is kept close to. By default, the one that it starts as."
    same_vocabulary: bool = False
    """Whether its logits must match the actor's column by column. Otherwise it only has to read the same ids."""


@dataclass(frozen=True)
class Term:
    """A sum over the batch, which is divided by `count` and logged. With a coefficient of 0 it is only logged."""

    count: float
    coefficient: float = 1.0

    def __post_init__(self) -> None:
        for name in ("count", "coefficient"):  # a tensor would end up in the metrics and the checkpoint
            object.__setattr__(self, name, value.item() if hasattr(value := getattr(self, name), "item") else value)
        if not self.count > 0:
            raise CoachError(f"a term's count must be above 0, not {self.count}: leave out a term with nothing to sum")


@dataclass(frozen=True)
class Objective:
    """What one model learns from one batch. Every rank builds the same."""

    groups: Sequence[Group]
    loss: Callable[..., Mapping[str, Tensor]]
    """From the model's outputs on a micro-batch, and its part of `inputs` as keywords, to each term's summands."""
    terms: Mapping[str, Term]
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
    """Each has a value for every output of the whole batch. The loop cuts them up and moves them to the device."""
    _: KW_ONLY
    per: Per = "token"
    """There is an output for each trained token, or their weighted sum for each completion. Then a micro-batch has
    whole groups, so the loss may compare a group's completions."""
    role: str | None = None
    """The model that learns. By default, the first."""
    temperature: float = 1.0
    """Divides the logits."""
    entropy: bool | Literal["logged"] = False
    """Pass `entropy` to the loss too. A "logged" one has no gradient, and costs less."""
    from_logits: Callable[..., Tensor] | None = None
    """Gives the tokens' outputs in place of their log-probabilities, from a chunk of [tokens, vocabulary] logits."""
    frozen: str | None = None
    """The role of a frozen model, whose logits for the same chunk are the second argument of `from_logits`."""


def cross_entropy(groups: Sequence[Group], name: str = "loss", coefficient: float = 1.0) -> Objective:
    """The weighted negative log-likelihood, divided by the number of trained tokens."""

    def loss(log_probs: Tensor, weights: Tensor) -> dict[str, Tensor]:
        return {name: -weights * log_probs}

    batch = Batch(groups)
    return Objective(groups, loss, {name: Term(batch.tokens, coefficient)}, {"weights": batch.weights})


class Algorithm(ABC, Generic[C]):
    """A method of training. Subclass `Algorithm[YourConfig]`, and write `objectives`.

    Every rank builds one and makes the same calls. It is built before any model is loaded, also in a dry run.
    """

    rows: RowKind | None = "supervised"
    """How the data is read. The actor completes prompts. None is prompts if the data has no completions."""

    models: ClassVar[Mapping[str, Trained | Frozen]] = {"actor": Trained()}
    """The models that it needs, by role."""

    needs_reference = True
    """False for settings under which the role `reference` goes unused, so that no such model is loaded."""

    extra_data: ClassVar[Mapping[str, str]] = {}
    """The help for further flags that name supervised rows, each called PREFIX_data. `draw` takes from them."""

    lr: ClassVar[float] = 2e-5
    """The default learning rate. Under LoRA it is ten times this."""

    trainer: "Trainer[Any]"
    """Set before the first call of any method. It has `step`, `models`, `tokenizer` and all that a callback sees."""

    def __init__(self, config: C) -> None:
        self.config = config

    @classmethod
    def config_class(cls) -> type[TrainConfig]:
        """The class of its settings, from the brackets after its base class."""
        bases = (base for kind in cls.__mro__ for base in vars(kind).get("__orig_bases__", ()))
        named: Any = next(argument for base in bases for argument in get_args(base))
        return getattr(named, "__bound__", named)  # a type variable stands for its bound

    @classmethod
    def trainer_name(cls) -> str:
        """What run folders and model cards call it."""
        return f"{cls.__name__}Trainer"

    # What an algorithm defines.

    @abstractmethod
    def objectives(self, batch: Any) -> Iterable[Objective]:
        """What to learn from a `Batch`. Each model then takes one optimizer step on the sum of its objectives."""

    def check_run(self, steps: int) -> None:
        """Before the first step: refuse a run of so many steps, with the trainer's models, if it could not work."""

    def end_step(self) -> None:
        """Called after each step's last update, before its evaluation. `trainer.step` counts that step."""

    def finish(self) -> None:
        """Called after the last step, before its checkpoint and the export. Not after a signal."""

    def state_dict(self) -> dict[str, Any]:
        """What to keep across a resume, as JSON data."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave."""

    # What an algorithm uses.

    def score(self, role: str, groups: Sequence[Group], per: Per = "token", temperature: float = 1.0) -> Tensor:
        """A pass over all of `groups` without gradients. Every rank gets the outputs, as a loss would, on the CPU."""
        return self.trainer.score(role, groups, per, temperature)

    def draw(self, name: str, count: int) -> list[Group]:
        """The next rows of `extra_data`, or none if the run was given none. An evaluation gets the first rows."""
        stream = self.trainer.source.streams.get(name)
        return [] if stream is None else [stream.rows[number] for number in stream.take(count)]

    def sync_reference(self, alpha: float = 1.0) -> None:
        """Make the reference `alpha` of the policy as it is now, and the rest of itself. Checkpoints then hold it."""
        self.trainer.frozen["reference"].follow(alpha)

    def log(self, **metrics: float) -> None:
        """Add to the metrics of this update. A step's are the means over its updates."""
        self.trainer.logged |= {
            name: value if isinstance(value, int) else float(value) for name, value in metrics.items()
        }


class OnlineAlgorithm(Algorithm[OnlineC]):
    """A method that learns from scored responses, or episodes. `objectives` gets each mini-batch's `Experience`."""

    rows = "prompts"

    needs_old_log_probs = True
    """False saves the old policy's pass over the responses. Rollouts then have the sampler's log-probabilities."""

    whole_groups: ClassVar[bool] = False
    """Whether a mini-batch has all responses to its prompts."""

    off_policy_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that act only from a step's second update on."""

    def advantages(self, experience: Experience, samples: Sequence[Sample]) -> Iterable[Rollout]:
        """The rollouts with their advantages. `samples` are all that have a score, also those not learned from."""
        return experience.rollouts

    def prepare(self, rollouts: list[Rollout]) -> list[Rollout]:
        """All rollouts of a step, as they go into its mini-batches."""
        return rollouts

    def is_tie(self, samples: Sequence[Sample]) -> bool:
        """Whether the loss would prefer none of `samples` to another."""
        return len({self.reward(sample) for sample in samples if sample.score is not None}) < 2

    def learns_from_ties(self, samples: Sequence[Sample]) -> bool:
        """Whether the loss has an aim even if every prompt's `samples` tie. If not, such a step counts as no update."""
        return True

    def reward(self, sample: Sample) -> float:
        """The sample's score, less any penalty."""
        return sample.reward(self.config.unfinished_penalty)

    def sequence_objective(self, batch: Experience, name: str, loss: Callable[[Tensor], Tensor]) -> Objective:
        """For a `loss` from all responses' sums of log pi - log pi_ref to one number.

        It couples responses that may be in different micro-batches, or on different ranks. So a pass without gradients
        gives its derivative by each sum, and each token then backpropagates that.
        """
        temperature, tokens = self.config.temperature, batch.tokens
        log_ratios = batch.per_token(lambda rollout: rollout.log_ratios)
        if not batch.on_policy:
            now = self.score("actor", batch.groups, temperature=temperature)
            log_ratios += now - batch.per_token(lambda rollout: rollout.log_probs)
        responses = batch.per_rollout(log_ratios)
        value = loss(sums := torch.stack([response.sum() for response in responses]).requires_grad_())
        slopes = torch.autograd.grad(value, sums)[0].repeat_interleave(torch.tensor(list(map(len, responses))))
        slopes *= batch.per_token(lambda rollout: rollout.importance_weights)

        def surrogate(log_probs: Tensor, slopes: Tensor) -> dict[str, Tensor]:
            return {name: value.item() / tokens + slopes * (log_probs - log_probs.detach())}

        return Objective(batch.groups, surrogate, {name: Term(1)}, {"slopes": slopes}, temperature=temperature)
