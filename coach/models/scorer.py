"""What actors, critics and reward models share: a transformers model, and one pass through it over groups."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers import Cache, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from coach.config.model import TuningConfig
from coach.data.groups import Continuation, Group
from coach.errors import CoachError
from coach.models import attention, families, last_layer, llama_like, norm, origin, rope, stored, tensors, tuning
from coach.models.experts import Routing
from coach.models.forwards import Forward, function_of
from coach.models.head import plain
from coach.models.layout import lay_out
from coach.models.transfer import to_device


class Scorer(nn.Module):
    """A model whose forward takes groups. Dropout is off, whatever `train()` says."""

    per_token: ClassVar[bool] = True
    """Whether there is an output for each weighted token, or one for each continuation."""

    def __init__(self, model: PreTrainedModel, settings: TuningConfig, checkpoint: bool) -> None:
        super().__init__()
        if not isinstance(model, PreTrainedModel):
            raise CoachError(f"{type(self).__name__} takes a transformers model, not {type(model).__name__}")
        if method := tensors.quantization_of(model.config).get("quant_method"):
            raise tensors.quantized(f"this {type(model).__name__}", method)
        origin.of(model)  # while its weights are as they came
        self.model = model.eval()
        if self.per_token:
            families.make_causal(model)
        families.fuse_activations(model)
        norm.fuse_norms(model)
        rope.separate_rows(model)
        if self.packs:
            llama_like.fuse_blocks(model)
            last_layer.enable(model)
            model.set_attn_implementation(attention.IMPLEMENTATION)
        elif families.needs_eager_attention(model.config):
            model.set_attn_implementation("eager")
        self.router_aux_loss_coef = tuning.router_coefficient(model, settings)
        tuning.apply(model, settings)
        stored.to_fp32(model)  # the strategy sets the precision
        if checkpoint:
            _checkpoint_layers(model)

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

    def run(self, **inputs: Any) -> Any:
        """transformers' output for `inputs`: the states come first, and it has the cache if one was asked for."""
        return self.model.base_model(**inputs)

    def states(self, **inputs: Any) -> Tensor:
        """One pass through the body: [rows, tokens, width]."""
        return self.run(**inputs)[0]

    def scored_states(self, groups: Sequence[Group], routing: Routing | None = None) -> Tensor:
        """The state before each weighted token, or after each continuation: [outputs, width].

        `routing` gets what a mixture's routers did with every token of every row, the last one included.
        """
        if self.model.training:
            self.model.eval()
        layout = lay_out(self.model, groups, self.device, feed_last=routing is not None or not self.per_token)
        picked = layout.predicting if self.per_token else layout.last
        inputs = layout.inputs | last_layer.wanted_inputs(self.model, picked, self.device)
        output = self.run(**inputs, **{} if routing is None else {"output_router_logits": True})
        states = plain(output[0]).flatten(0, 1)
        if routing is not None:
            chosen = self.model.config.get_text_config().num_experts_per_tok
            routing.record(output.router_logits, to_device(layout.row_counts, states.device), chosen)
        return states.index_select(0, to_device(picked, states.device, torch.long))

    def _probe_ids(self) -> tuple[int, ...]:
        usable = [i for i in range(min(self.vocab_size, 64)) if i != getattr(self.model.config, "pad_token_id", None)]
        return tuple(usable[-1 - i % len(usable)] for i in range(8))

    @torch.enable_grad()
    @stored.briefly()
    def _freeze_unused(self) -> None:
        """Freeze what text never reaches, such as a vision tower. The engines wait for a gradient for all else."""
        ids = self._probe_ids()
        with saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):  # the graph would keep fp32 weights
            pending, reached = [self([Group(ids[:2], (Continuation.of(ids[2:4]),))]).grad_fn], set()
        while pending:
            if (node := pending.pop()) is not None and node not in reached:
                reached.add(node)
                pending += (earlier for earlier, _ in node.next_functions)
        used = {id(node.variable) for node in reached if hasattr(node, "variable")}
        for name, parameter in self.named_parameters():
            if id(parameter) not in used and "expert" not in name:  # other tokens reach other experts
                parameter.requires_grad_(False)

    @torch.no_grad()
    @stored.briefly()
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
        if not self._agree(self.scored_states(groups), torch.cat(expected)):
            raise CoachError(
                f"this {self.model.config.model_type} model scores a sequence differently in a batch than alone, or "
                "looks at later tokens, so coach cannot train it"
            )

    def _agree(self, found: Tensor, expected: Tensor) -> bool:
        rounding = 2e-3  # TF32 keeps ten bits
        if found.shape != expected.shape:
            return False
        return bool((found.float() - expected.float()).norm() <= rounding * expected.float().norm())


def given_weights(model: nn.Module) -> dict[str, Tensor]:
    """The weights that say where `model` starts, a loaded adapter's included.

    A head or an adapter that trains is left out. It is often drawn at random, which differs between processors.
    """
    weights = {
        name: stored.data_of(parameter)
        for name, parameter in model.named_parameters()
        if not (parameter.requires_grad and (name.startswith("value_head.") or ".lora_" in name))
    }
    telling = (".start_A", ".start_B", ".start_rows", ".scales")  # the last are those of a quantised weight
    return weights | {name: buffer for name, buffer in model.named_buffers() if name.endswith(telling)}


def shortest_limit(models: Iterable[Any]) -> int | None:
    """The longest row that all `models` take."""
    return min(filter(None, (model.position_limit for model in models)), default=None)


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks of the transformers models in `model`."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def _checkpoint_layers(model: PreTrainedModel) -> None:
    """transformers checkpoints only in training mode, which also turns dropout on."""
    if not (layers := layers_of(model)):
        raise CoachError(f"{type(model).__name__} has no layers that can be checkpointed: turn checkpointing off")
    for layer in layers:
        layer.forward = Forward(partial(_checkpointed, function_of(layer)), layer)


def _checkpointed(forward: Callable[..., Any], layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # Running a layer again would write to a cache twice. Only a direct call of the transformers model passes one.
    if not torch.is_grad_enabled() or any(isinstance(value, Cache) for value in (*args, *kwargs.values())):
        return forward(layer, *args, **kwargs)
    # Never reentrant: that crashes under Gemini when one weight is in two checkpointed calls.
    return checkpoint(forward, layer, *args, use_reentrant=False, **kwargs)
