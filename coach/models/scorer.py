"""What actors, critics and reward models share: a transformers model, and one pass through it over groups."""

import logging
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from copy import copy
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations import hub_kernels
from transformers.utils import ModelOutput

from coach.config.model import TuningConfig, loading_from
from coach.data.groups import Continuation, Group
from coach.errors import CoachError
from coach.models import (
    attention,
    families,
    forwards,
    fusions,
    loading,
    lora,
    narrow,
    origin,
    packing,
    quantize,
    stored,
)
from coach.models.parallel import context, pipeline
from coach.models.parallel.collectives import Axis, all_reduce
from coach.models.parallel.vocabulary import VocabularyShard
from coach.models.transfer import plain_tensor, to_device

log = logging.getLogger(__name__)

SMALL_MODEL = 2**24
"""Up to so many weights, checking the model itself is quicker than building a narrow copy of it."""


class Verdict(NamedTuple):
    """What the self-checks found out about a model that passed them."""

    head_is_known: bool
    unused: frozenset[str]
    """The parameters of the transformers model that text never reaches, such as a vision tower's."""


_verdicts: dict[tuple[Any, ...], Verdict] = {}


class Routing:
    """Passed to the forward of a mixture of experts, this records where its routers sent the tokens."""

    sums: Tensor
    """Over all layers and tokens, how often each expert was chosen, and its probability: fp32 [2, experts]."""

    def record(self, logits: Sequence[Tensor], row_counts: Tensor, top_k: int, experts: int) -> None:
        """`logits` are each layer's [positions, experts], and a position counts as often as `row_counts` says.

        A stage of a pipeline may have no such layer.
        """

        def sums(layer: Tensor) -> Tensor:
            probabilities = plain_tensor(layer).flatten(0, -2).float().softmax(dim=1)
            choices = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k, dim=1).indices, 1)
            return (torch.stack([choices, probabilities]) * row_counts[:, None]).sum(dim=1)

        self.sums = sum(map(sums, logits), torch.zeros(2, experts, device=row_counts.device))


class Scorer(nn.Module):
    """A model whose forward takes groups. Dropout is off, whatever `train()` says."""

    kind: ClassVar[str]
    """The model's role, as checkpoints name it: "actor", "critic" or "reward"."""
    per_token: ClassVar[bool] = True
    """Whether there is an output for each weighted token, or one for each continuation."""
    _head_is_known = False
    # A strategy sets those over which it splits the model.
    context: Axis | None = None
    pipeline: Axis | None = None
    vocabulary: VocabularyShard | None = None

    def __init__(self, model: PreTrainedModel, **tuning: Any) -> None:
        super().__init__()
        settings = TuningConfig(**tuning)
        if not isinstance(model, PreTrainedModel):
            raise CoachError(f"{type(self).__name__} takes a transformers model, not {type(model).__name__}")
        if method := quantize.quantization_of(model.config).get("quant_method"):
            raise quantize.quantized_error(f"this {type(model).__name__}", method)
        origin.of(model)  # fingerprint it before any weight changes
        self._adopt(model)
        self.router_aux_loss_coef = families.router_coefficient(model, settings.router_aux_loss_coef)
        lora.apply_tuning(model, settings)
        stored.to_fp32(model)  # the strategy sets the precision

    def _adopt(self, model: PreTrainedModel) -> None:
        """Make `model` the one that scores, with coach's attention and fused parts."""
        self.model = model.eval()
        if self.per_token:
            families.make_causal(model)
        families.fuse_activations(model)
        fusions.fuse_norms(model)
        forwards.scale_rope_per_row(model)
        if self.packs:
            fusions.fuse_blocks(model)
            forwards.trim_last_layer(model)
            model.set_attn_implementation(packing.IMPLEMENTATION)
        elif families.needs_eager_attention(model.config):
            model.set_attn_implementation("eager")

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        from_scratch: bool = False,
        *,
        revision: str | None = None,
        base: str | Path | None = None,
        trust_remote_code: bool = False,
        **options: Any,
    ) -> Self:
        """Load a hub model, a transformers folder, or a LoRA adapter with its base, to go on training it.

        A critic or reward model keeps the scalar head that it was saved with, or else gets a new one. With
        `from_scratch` only the config is read, and the weights are random. `base` names an adapter's moved base.
        """
        with loading_from(name, revision=revision, base=base, trust_remote_code=trust_remote_code):
            return cls(*cls._load_parts(name, from_scratch, bool(options.get("quantize"))), **options)

    @classmethod
    def _load_parts(cls, name: str | Path, from_scratch: bool, quantized: bool) -> tuple[Any, ...]:
        """The constructor's first arguments. A model that will be quantised is never in fp32 as a whole."""
        with stored.keeping() if quantized else nullcontext():
            if cls.kind == "actor":
                return (loading.load_language_model(name, from_scratch),)
            return loading.load_body_and_head(name, from_scratch)

    @property
    def packs(self) -> bool:
        """Whether groups are laid end to end, with no padding and each prefix computed once."""
        return families.packs(self.model.config)

    @property
    def position_limit(self) -> int | None:
        """The longest sequence that the model takes."""
        return families.position_limit(self.model.config)

    @property
    def vocab_size(self) -> int:
        """The number of token ids that the model takes."""
        return self.model.config.get_text_config().vocab_size

    @property
    def device(self) -> torch.device:
        """Where the model's inputs belong."""
        return next(self.parameters()).device

    @property
    def head(self) -> nn.Module:
        """What follows the body."""
        raise NotImplementedError

    @property
    def has_head(self) -> bool:
        """False in a pipeline before its last stage. The outputs are then empty."""
        return self.pipeline is None or self.pipeline.rank == self.pipeline.size - 1

    @property
    def has_plain_head(self) -> bool:
        """Whether coach runs the head apart from the body."""
        return self._head_is_known or self.kind != "actor"

    def run(self, **inputs: Any) -> ModelOutput:
        """transformers' output for `inputs`: the states come first, and it has the cache if one was asked for."""
        with attention.without_cudnn():
            return self.model.base_model(**inputs)

    def states(self, **inputs: Any) -> Tensor:
        """One pass through the body: [rows, tokens, width]."""
        return self.run(**inputs)[0]

    def scored_states(self, groups: Sequence[Group], routing: Routing | None = None) -> Tensor:
        """The state before each weighted token, or after each continuation: [outputs, width].

        `routing` gets what a mixture's routers did with every token of every row, the last one included. Under
        context parallelism a rank gets its share of the outputs' states.
        """
        if self.model.training:
            self.model.eval()
        layout = packing.lay_out(self.model, groups, self.device, feed_last=routing is not None or not self.per_token)
        positions = layout.predicting if self.per_token else layout.last
        shard = context.TokenShard(layout, positions, self.context) if self.context else None
        own, positions = shard or layout, shard.positions if shard else positions
        inputs = own.inputs | forwards.last_layer_inputs(self.model, positions, self.device)
        output = self.run(**inputs, **{} if routing is None else {"output_router_logits": True})
        states = plain_tensor(output[0])
        if routing is not None:
            counts = self.model.config.get_text_config().num_experts_per_tok, families.expert_count(self.model)
            routing.record(output.router_logits or (), to_device(own.row_counts, states.device), *counts)
            routing.sums = all_reduce(routing.sums, self.context, self.context.size) if self.context else routing.sums
        if self.pipeline and not self.has_head:
            return pipeline.send_on(states, self.pipeline)
        states = states.flatten(0, 1).index_select(0, to_device(positions, states.device, torch.long))
        return shard.deal(states) if shard else states

    def _joined(self, outputs: Tensor, groups: Sequence[Group]) -> Tensor:
        """All outputs, from those of the states that `scored_states` gave this rank."""
        if not self.context:
            return outputs
        count = sum(len(one.trained) if self.per_token else 1 for group in groups for one in group.continuations)
        return context.joined(outputs, count, self.context)

    def _probe_ids(self) -> tuple[int, ...]:
        usable = [i for i in range(min(self.vocab_size, 64)) if i != getattr(self.model.config, "pad_token_id", None)]
        return tuple(usable[-1 - i % len(usable)] for i in range(8))

    def _finish(self, checkpoint: bool) -> None:
        """The end of a role's constructor: run the self-checks, and freeze what text never reaches.

        The engines wait for a gradient for all else.
        """
        # transformers 5.17 would send the host's tensors to the CUDA kernels of causal_conv1d and fla, if those are
        # installed. It runs torch's own operations for an export.
        with mock.patch.object(hub_kernels, "is_torchdynamo_exporting", lambda: True, create=True):
            large = narrow.count_weights(self.model) > SMALL_MODEL
            self._head_is_known, unused = (large and self._check_narrow_copy()) or self._check()
        for name, parameter in self.model.named_parameters():
            if name in unused:
                parameter.requires_grad_(False)
        self.checkpoints = checkpoint
        """Whether the layers' activations are computed again in the backward pass."""
        if checkpoint:
            forwards.checkpoint_layers(self.model)

    def _check_narrow_copy(self) -> Verdict | None:
        """The verdict on a narrow copy that passes. If none does, only the model itself can tell."""
        model, structure = self.model, narrow.structure(self.model)
        if any(stored.data_of(weight).sum().isnan() for weight in model.parameters()):
            return None
        key = (
            type(self),
            structure,
            repr(model.config.to_dict() | {"_name_or_path": ""}),
            model.config._attn_implementation,
        )
        failure: Exception | None = None
        for config in narrow.configs_of(model):
            if key not in _verdicts:
                try:
                    with torch.random.fork_rng(devices=[]):
                        torch.default_generator.manual_seed(0)
                        _verdicts[key] = self._narrow_copy(config, structure)._check()
                except Exception as error:  # a model's own code may raise anything at sizes that it was not made for
                    failure = error
        if key not in _verdicts:
            log.warning(
                "checking the whole %s, which is slow, since a narrow copy failed: %s", type(model).__name__, failure
            )
        return _verdicts.get(key)

    def _narrow_copy(self, config: PreTrainedConfig, structure: Hashable) -> Self:
        scorer = copy(self)
        scorer._modules = dict(self._modules)
        scorer._adopt(narrow.build(self.model, config))
        narrow.tune_like(scorer.model, self.model)
        if narrow.structure(scorer.model) != structure:
            raise ValueError("the model has other modules or hooks than its config describes")
        return scorer

    @stored.upcast_per_operation()
    def _check(self) -> Verdict:
        self._head_is_known = self._check_head()
        self._check_scoring_path()
        ids = self._probe_ids()
        unused = unreached(self.model, lambda: self._probe([Group(ids[:2], (Continuation.of(ids[2:4]),))]))
        # Other tokens reach other experts.
        return Verdict(self._head_is_known, frozenset(name for name in unused if "expert" not in name))

    def _check_head(self) -> bool:
        return False

    def _probe(self, groups: Sequence[Group]) -> Tensor:
        """An output that depends on all of the transformers model that the forward uses."""
        return self.scored_states(groups)

    @torch.no_grad()
    def _check_scoring_path(self) -> None:
        """Refuse a model that gives other states through `scored_states` than on one sequence at a time."""
        ids = self._probe_ids()
        groups = [
            Group(ids[:2], (Continuation.of(ids[2:4]), Continuation.of(ids[4:7]))),
            Group(ids[7:], (Continuation.of(ids[:2]),)),
        ]
        expected = []
        for group in groups:
            for continuation in group.continuations:
                row = torch.tensor([group.prefix + continuation.ids], device=self.device)
                states = self.states(input_ids=row, use_cache=False)[0]
                expected.append(states[len(group.prefix) - 1 : -1] if self.per_token else states[-1:])
        if not torch.cat(expected).isfinite().all():
            raise CoachError(
                f"this {self.model.config.model_type} model gives NaN or infinite states: check its weights"
            )
        if not self._agree(self.scored_states(groups), torch.cat(expected)):
            raise CoachError(
                f"this {self.model.config.model_type} model scores a sequence differently in a batch than alone, or "
                "looks at later tokens, so coach cannot train it"
            )

    @staticmethod
    def _agree(actual: Tensor, expected: Tensor) -> bool:
        rounding = 2e-3  # TF32 keeps ten bits
        if actual.shape != expected.shape:
            return False
        return bool((actual.float() - expected.float()).norm() <= rounding * expected.float().norm())


@torch.enable_grad()
def unreached(module: nn.Module, forward: Callable[[], Tensor]) -> set[str]:
    """The names of the parameters of `module` that get no gradient from what `forward` returns."""
    with saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):  # the graph would keep fp32 weights
        pending, reached = [forward().grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in reached:
            reached.add(node)
            pending += (earlier for earlier, _ in node.next_functions)
    used = {id(node.variable) for node in reached if hasattr(node, "variable")}
    return {name for name, parameter in module.named_parameters() if id(parameter) not in used}


def initial_weights(model: nn.Module) -> dict[str, Tensor]:
    """The weights that identify where `model` starts, a loaded adapter's included.

    A head or an adapter that trains is left out. It is often drawn at random, which differs between processors.
    """
    weights = {
        name: stored.data_of(parameter)
        for name, parameter in model.named_parameters()
        if not (parameter.requires_grad and (name.startswith("value_head.") or ".lora_" in name))
    }
    identifying = (".start_A", ".start_B", ".start_rows", ".scales")  # scales identify a quantised weight
    return weights | {name: buffer for name, buffer in model.named_buffers() if name.endswith(identifying)}


def shortest_limit(models: Iterable[Any]) -> int | None:
    """The longest row that all `models` take."""
    return min(filter(None, (model.position_limit for model in models)), default=None)
