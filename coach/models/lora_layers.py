"""The layers that train under LoRA: adapters on linear layers and on fused experts, and single tokens' embeddings."""

from collections.abc import Collection, Sequence
from copy import copy
from functools import partial
from typing import Any

import loralib
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from coach.errors import CoachError
from coach.models import families, prepacking, stored
from coach.models.forwards import Forward
from coach.models.quantize import Nf4
from coach.models.transfer import materialize, plain_tensor

ADAPTER_SUFFIX = "_lora"
"""The adapter of the experts' weight `w` is their submodule `w_lora`."""

TOKEN_ADAPTER = "token_adapter"
"""The submodule of an embedding or an output layer that has its rows, as in PEFT."""

_ALIKE_DISTANCE = 0.1
"""Two rows are alike if their distance is below this share of a usual one. For the end of a turn it is 0.02 in
SmolLM2-135M, and about 0.15 in its Instruct model."""

_SAMPLED_COLUMNS = 64


class Adapter(nn.Module):
    """The matrices `lora_A` and `lora_B`, in PEFT's shapes, and what they were before training."""

    r: int
    lora_alpha: float
    scaling: float
    lora_A: nn.Parameter
    lora_B: nn.Parameter
    start_A: Tensor | None
    start_B: Tensor | None
    fan_in_fan_out = False
    block: tuple[slice, ...] = ()
    """Under tensor parallelism, this rank's part of the weight that it adapts. The matrices stay whole."""

    def _initialize(self) -> None:
        self._shapes = self.lora_A.shape, self.lora_B.shape  # a stage of a pipeline empties the others' matrices
        self.lora_A.data, self.lora_B.data = self.new_matrices(self.lora_A.device)
        self.as_reference = False
        self.register_buffer("start_A", None, persistent=False)
        self.register_buffer("start_B", None, persistent=False)

    def new_matrices(self, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
        """The A and B of an adapter that changes nothing yet."""
        a = nn.init.kaiming_uniform_(torch.empty(self._shapes[0], device=device), a=5**0.5)
        return a, torch.zeros(self._shapes[1], device=device)

    def mark_start(self, a: Tensor, b: Tensor) -> None:
        """Make the adapter with these two matrices part of the reference."""
        self.start_A, self.start_B = (matrix.detach().to(self.lora_A.device, copy=True) for matrix in (a, b))

    def added_to(self, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """`weight` with the change that the matrices `a` and `b` stand for."""
        raise NotImplementedError

    def _matrices(self, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
        if not self.as_reference:
            return self.lora_A, self.lora_B
        if self.start_A is None or self.start_B is None:
            return None
        return self.start_A.to(dtype), self.start_B.to(dtype)


class LoraLinear(Adapter, loralib.Linear):
    """A `Linear`, or GPT-2's transposed `Conv1D`, with an adapter.

    loralib merges in `eval()` and multiplies by transposed views. Both would read memory that an engine has freed.
    """

    def __init__(self, layer: nn.Linear | Conv1D, rank: int, alpha: float) -> None:
        transposed = isinstance(layer, Conv1D)
        inputs, outputs = layer.weight.shape if transposed else layer.weight.shape[::-1]
        super().__init__(inputs, outputs, rank, alpha, fan_in_fan_out=transposed, merge_weights=False, device="meta")
        self.to_empty(device=layer.weight.device)
        self.weight, self.bias = layer.weight, layer.bias
        self.lora_dropout = nn.Identity()
        self._initialize()

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        if isinstance(self.weight, Nf4):
            result = self.weight.linear(rows, self.bias, self.fan_in_fan_out)
        elif self.fan_in_fan_out:
            result = torch.addmm(self.bias, rows, self.weight)
        else:
            result = prepacking.linear(rows, self.weight, self.bias)
        if (matrices := self._matrices(x.dtype)) is not None:
            matrices = (matrices[0][:, self.block[1]], matrices[1][self.block[0]]) if self.block else matrices
            low_rank = plain_tensor(nn.functional.linear(rows, matrices[0]))
            add = Tensor.addmm_ if type(result) is Tensor else torch.addmm  # an engine's result may be a view
            result = add(plain_tensor(result), low_rank, materialize(matrices[1]).T, alpha=self.scaling)
        return result.view(*x.shape[:-1], result.shape[-1])

    def added_to(self, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        change = b @ a * self.scaling
        return weight + (change.T if self.fan_in_fan_out else change)


class LoraExperts(Adapter):
    """An adapter for each expert in `weight`, which is [experts, outputs, inputs] unless it is `transposed`."""

    def __init__(self, weight: Tensor, transposed: bool, rank: int, alpha: float) -> None:
        super().__init__()
        experts, *sizes = weight.shape
        inputs, outputs = sizes if transposed else sizes[::-1]
        self.r, self.lora_alpha, self.scaling, self._transposed = rank, alpha, alpha / rank, transposed
        self.lora_A = nn.Parameter(torch.empty(experts * rank, inputs, device=weight.device))
        self.lora_B = nn.Parameter(torch.empty(outputs, rank * experts, device=weight.device))
        self._initialize()

    def forward(self, weight: Tensor) -> Tensor:
        """The adapted `weight`."""
        matrices = self._matrices(weight.dtype)
        if matrices is None:
            return weight
        return self._added(weight, materialize(matrices[0]), materialize(matrices[1]), self.block)

    def added_to(self, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return self._added(weight, a, b, ())

    def _added(self, weight: Tensor, a: Tensor, b: Tensor, experts: tuple[slice, ...]) -> Tensor:
        a, b = a.unflatten(0, (-1, self.r))[experts], b.unflatten(1, (self.r, -1)).permute(2, 0, 1)[experts]
        left, right = (a.mT, b.mT) if self._transposed else (b, a)
        return torch.baddbmm(weight.to(a.dtype), left, right, alpha=self.scaling)


def patch_experts(model: PreTrainedModel) -> None:
    """Let the fused experts of `model` run on weights that are adapted, quantised or wrapped by an engine."""
    for module, _ in families.expert_weights(model).values():
        module.forward = Forward(_experts_forward, module)


def _experts_forward(experts: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    children = experts.named_children()
    derived = any(isinstance(child, Nf4) or name.endswith(ADAPTER_SUFFIX) for name, child in children)
    if not derived and all(type(parameter) is nn.Parameter for parameter in experts.parameters()):
        return type(experts).forward(experts, *args, **kwargs)
    if not torch.is_grad_enabled():
        return _on_full_weights(experts, *args, **kwargs)
    # Otherwise the full weights of every layer would be kept until backward.
    return checkpoint(_on_full_weights, experts, *args, use_reentrant=False, **kwargs)


def _on_full_weights(experts: nn.Module, hidden_states: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """transformers' own forward, with each weight read once: ranks that send tokens to other experts stay in step."""
    weights = {name: materialize(parameter) for name, parameter in experts.named_parameters(recurse=False)}
    weights |= {name: child(hidden_states.dtype) for name, child in experts.named_children() if isinstance(child, Nf4)}
    stand_in = copy(experts)
    for name, weight in weights.items():
        adapter = getattr(experts, name + ADAPTER_SUFFIX, None)
        vars(stand_in)[name] = weight if adapter is None else adapter(weight)
    options = {name: plain_tensor(value) for name, value in kwargs.items()}
    return type(experts).forward(stand_in, plain_tensor(hidden_states), *map(plain_tensor, args), **options)


class TokenRows(nn.Module):
    """Trainable embeddings for a few tokens of a frozen `weight`. If `tied`, they serve the output layer too.

    A base model's end-of-turn token often has the same untrained embedding as hundreds of unused ones. No hidden state
    can then make it likelier than they are, so adapters alone never learn to end a reply. The rows of all those tokens
    train, which is quicker than its row alone.
    """

    ids: Tensor
    start_rows: Tensor | None

    def __init__(self, weight: Tensor, ids: Sequence[int], tied: bool) -> None:
        super().__init__()
        self.tokens, self.tied, self.as_reference = list(ids), tied, False
        self.lora_rows = nn.Parameter(stored.data_of(weight)[self.tokens].float())
        self.register_buffer("ids", torch.tensor(self.tokens, device=weight.device), persistent=False)
        self.register_buffer("start_rows", None, persistent=False)

    def mark_start(self, rows: Tensor) -> None:
        """Make `rows` part of the reference."""
        self.start_rows = rows.detach().to(self.ids.device, copy=True)

    def current(self, copy: bool = False) -> Tensor | None:
        """The rows to compute with, or None for those of the base. `copy` is that of `materialize`."""
        return self.start_rows if self.as_reference else materialize(self.lora_rows, copy)


def add_token_rows(
    model: PreTrainedModel, ids: Sequence[int], layers: Collection[nn.Embedding | nn.Linear] = ()
) -> None:
    """Train the rows `ids` of `layers`, by default of the embedding and the output layer unless they train in full."""
    embedding, output = model.get_input_embeddings(), model.get_output_embeddings()
    if unknown := [token for token in ids if not 0 <= token < len(embedding.weight)]:
        raise CoachError(f"lora_train_tokens: the model has no token {unknown[0]}, only {len(embedding.weight)} ids")
    tied = families.has_tied_embeddings(model)
    for layer in [embedding] if tied else layers or filter(None, (embedding, output)):
        if not layer.weight.requires_grad and not hasattr(layer, TOKEN_ADAPTER):
            layer.add_module(TOKEN_ADAPTER, rows := TokenRows(layer.weight, ids, tied))
            if layer is embedding:
                embedding.register_forward_hook(partial(_embedding_hook, rows))
            if layer is output or tied:
                output.register_forward_hook(partial(_output_layer_hook, rows))


def token_rows_of(model: nn.Module) -> dict[str, TokenRows]:
    """All rows that train, by the name of their module."""
    return {name: module for name, module in model.named_modules() if isinstance(module, TokenRows)}


def output_token_rows(model: PreTrainedModel) -> TokenRows | None:
    """The rows that the output layer uses."""
    shared = getattr(model.get_input_embeddings(), TOKEN_ADAPTER, None)
    return shared if shared is not None and shared.tied else getattr(model.get_output_embeddings(), TOKEN_ADAPTER, None)


@torch.no_grad()
def untrained_tokens(model: PreTrainedModel, ids: Collection[int]) -> list[int]:
    """Those of `ids` that the output layer cannot tell from other tokens, and those others."""
    if not isinstance(layer := model.get_output_embeddings(), nn.Linear):
        return []
    weight = stored.data_of(layer.weight)
    sample, tokens = weight[:, :: max(1, weight.shape[1] // _SAMPLED_COLUMNS)].float(), set[int]()
    for part in torch.tensor([token for token in ids if 0 <= token < len(weight)], dtype=torch.long).split(64):
        distances = torch.cdist(sample[part], sample)
        usual = distances.kthvalue(len(weight) * 9 // 10 + 1, keepdim=True).values  # the unused tokens may be many
        alike = distances < _ALIKE_DISTANCE * usual
        tokens.update(alike[alike.sum(dim=1) > 1].nonzero()[:, 1].tolist())
    return sorted(tokens)


def _embedding_hook(token_rows: TokenRows, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    if (rows := token_rows.current()) is None:
        return output
    chosen = inputs[0][..., None] == token_rows.ids
    replaced = chosen.to(output.dtype) @ rows.to(output.dtype) * getattr(layer, "embed_scale", 1)
    return torch.where(chosen.any(dim=-1, keepdim=True), replaced.to(output.dtype), output)


def _output_layer_hook(token_rows: TokenRows, layer: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    if (rows := token_rows.current()) is None:
        return output
    bias = None if layer.bias is None else layer.bias[token_rows.ids]
    return output.index_copy(-1, token_rows.ids, nn.functional.linear(inputs[0], rows.to(output.dtype), bias))
