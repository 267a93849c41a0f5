"""Tensor parallelism as in Megatron-LM, by the plan in a transformers config. A rank has plain slices of the weights.

A block's first linear layers are split by their outputs, and its last by its inputs, so the block needs one all-reduce
in each direction. Experts are dealt out whole, and the embeddings by tokens. LoRA's small matrices stay whole.
"""

import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from coach.models import families
from coach.models.forwards import Forward
from coach.models.lora_layers import Adapter, LoraLinear
from coach.models.parallel.collectives import Axis, all_reduce, join_columns, part_of, sum_gradients
from coach.models.parallel.vocabulary import VocabularyShard

_COLUMNS, _GATHERED = "colwise", "colwise_gather_output"
_ROWS, _SCATTERED = "rowwise", "rowwise_split_input"
_PER_HEAD = "replicated_with_grad_allreduce"
_DIMENSIONS = {_COLUMNS: 0, _GATHERED: 0, _ROWS: 1, _SCATTERED: 1}
_LARGEST = 64


def sizes_for(model: PreTrainedModel) -> tuple[int, ...]:
    """The numbers of ranks over which `model` can be split."""
    plan, experts = list(_plan(model)), _experts(model)
    if not families.packs(model.config) or not (plan or experts):
        return (1,)
    if any(weight.ndim > 1 for weight in _per_head_weights(model)):  # such a norm has a row for each head
        return (1,)
    counts = [block.num_experts for block in experts]
    for block, layer, style in plan:
        if style in _DIMENSIONS and (families.is_linear(layer) or isinstance(layer, LoraLinear)):
            by_head = style == _COLUMNS and hasattr(block, "layer_idx")
            counts.append((layer.out_features, layer.in_features)[_DIMENSIONS[style]])
            counts += [_key_heads(model)] * by_head
        elif style != _PER_HEAD:
            return (1,)
    # transformers counts the tokens of a lone expert wrongly.
    most = min([_LARGEST, *(block.num_experts // 2 for block in experts)])
    return (1, *(size for size in range(2, most + 1) if not math.gcd(*counts) % size))


def split_dimensions(model: PreTrainedModel) -> dict[nn.Parameter, int]:
    """For each weight that is split, the dimension of which a rank has its `part_of`."""
    dimensions = {weight: 0 for block in _experts(model) for weight in block.parameters(recurse=False)}
    layers = [(layer, _DIMENSIONS[style]) for _, layer, style in _plan(model) if style in _DIMENSIONS]
    layers += [(layer, 0) for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer]
    for layer, dimension in layers:
        dimensions[layer.weight] = dimension
        if not dimension and getattr(layer, "bias", None) is not None:
            dimensions[layer.bias] = 0
    return dimensions


def partial_gradients(model: PreTrainedModel) -> set[nn.Parameter]:
    """The whole weights that each rank uses for a part of the work, so that the ranks' gradients add up."""
    inside = [layer for _, layer, _ in _plan(model)] + _experts(model)
    norms = _per_head_weights(model)
    adapters = (module for layer in inside for module in layer.modules() if isinstance(module, Adapter))
    return norms.union(*((adapter.lora_A, adapter.lora_B) for adapter in adapters))


def split_modules(model: PreTrainedModel, axis: Axis) -> VocabularyShard:
    """Make the modules compute on this rank's slices, which the caller gives them."""
    for block, layer, style in _plan(model):
        if style in _DIMENSIONS:
            _split_linear(block, layer, style, axis)
    for experts in _experts(model):
        own = part_of(experts.num_experts, axis.rank, axis.size)
        experts.num_experts, experts._is_expert_parallel = own.stop - own.start, True
        experts.register_forward_pre_hook(partial(_enter_experts, axis, own))
        experts.register_forward_hook(partial(_leave_block, axis, None))
        for adapter in (module for module in experts.children() if isinstance(module, Adapter)):
            adapter.block = (own,)
    embedding = model.get_input_embeddings()
    vocabulary = VocabularyShard(embedding.num_embeddings, axis)
    embedding.forward, padding, own = Forward(vocabulary.embed, embedding), embedding.padding_idx, vocabulary.own
    embedding.padding_idx = padding - own.start if padding is not None and own.start <= padding < own.stop else None
    return vocabulary


def _split_linear(block: nn.Module, layer: Any, style: str, axis: Axis) -> None:
    dimension = _DIMENSIONS[style]
    own = part_of((layer.out_features, layer.in_features)[dimension], axis.rank, axis.size)
    if isinstance(layer, LoraLinear):
        layer.block = (slice(None), own) if dimension else (own, slice(None))
    if dimension:  # it is the block's last
        name = next(name for name, child in block.named_children() if child is layer)
        block.register_forward_pre_hook(partial(_enter_block, axis), with_kwargs=True)
        block.register_forward_hook(partial(_leave_block, axis, name))
    if style == _GATHERED:
        layer.register_forward_hook(lambda layer, _, output: join_columns(output, axis, layer.out_features))
    elif style == _SCATTERED:
        layer.register_forward_pre_hook(lambda _, inputs: sum_gradients(inputs[0], axis)[..., own])


def _enter_block(axis: Axis, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if args:
        return (sum_gradients(args[0], axis), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": sum_gradients(kwargs["hidden_states"], axis)}


def _leave_block(axis: Axis, last_layer: str | None, block: nn.Module, _: object, output: Any) -> Any:
    """Every rank has added the last layer's bias."""
    part, bias = output[0] if isinstance(output, tuple) else output, last_layer and getattr(block, last_layer).bias
    total = all_reduce(part - bias, axis) + bias if isinstance(bias, Tensor) else all_reduce(part, axis)
    return (total, *output[1:]) if isinstance(output, tuple) else total


def _enter_experts(axis: Axis, own: slice, experts: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """transformers skips a token whose expert is the one after the last."""
    states, chosen, weights = inputs
    is_own = (chosen >= own.start) & (chosen < own.stop)
    local = torch.where(is_own, chosen - own.start, experts.num_experts)
    return sum_gradients(states, axis), local, sum_gradients(weights, axis) * is_own


def _plan(model: PreTrainedModel) -> Iterator[tuple[nn.Module, Any, str]]:
    """Each module that the config's plan names within a layer, with its parent and its style."""
    body, plan = families.text_body(model), model.config.get_text_config().base_model_tp_plan or {}
    for name, module in body.named_modules():
        if "." in name and ".experts" not in name and (style := plan.get(re.sub(r"\.\d+\.", ".*.", name))):
            yield body.get_submodule(name.rpartition(".")[0]), module, style


def _per_head_weights(model: PreTrainedModel) -> set[nn.Parameter]:
    """Those of the norms in an attention that is split by heads. Some plans leave them out."""
    plan = list(_plan(model))
    blocks = {block for block, _, style in plan if style == _COLUMNS and hasattr(block, "layer_idx")}
    split = {layer for _, layer, style in plan if style in _DIMENSIONS}
    norms = [child for block in blocks for child in block.children() if child not in split]
    norms += [layer for _, layer, style in plan if style == _PER_HEAD]
    return {weight for norm in norms for weight in norm.parameters()}


def _experts(model: PreTrainedModel) -> list[Any]:
    blocks = dict.fromkeys(block for block, _ in families.expert_weights(model).values())
    return [block for block in blocks if hasattr(block, "num_experts")]


def _key_heads(model: PreTrainedModel) -> int:
    text = model.config.get_text_config()
    return getattr(text, "num_key_value_heads", None) or text.num_attention_heads
