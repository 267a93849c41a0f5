"""The three roles of a model: the actor gives log-probabilities, the critic values, and the reward model scores."""

import logging
from collections.abc import Collection, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from coach.data import Encoder
from coach.data.groups import Group
from coach.errors import CoachError
from coach.models import attention, families, lora, origin
from coach.models.head import (
    Entropy,
    ReduceLogits,
    ToLogits,
    log_probabilities,
    output_layer,
    reduce_in_chunks,
    score_chunk,
)
from coach.models.loading import load_tokenizer
from coach.models.lora_layers import add_token_rows, output_token_rows, untrained_tokens
from coach.models.packing import target_ids
from coach.models.parallel import context
from coach.models.parallel.collectives import sum_gradients
from coach.models.score_heads import ScoreStatistics, set_statistics, statistics_of
from coach.models.scorer import Routing, Scorer, unreached
from coach.models.transfer import plain_tensor, to_device

log = logging.getLogger(__name__)


class Actor(Scorer):
    """Any causal transformers model. The further keywords are the `lora_*` settings, `quantize` and so on.

    `stop_ids` are the tokens that will end its replies in training, by default those of the base's own tokenizer.
    Under LoRA, the embeddings of those that the base never learned train too.
    """

    kind = "actor"
    score_chunk = staticmethod(score_chunk)
    """From a chunk of states to their log-probabilities. Compiling replaces it."""

    def __init__(
        self,
        model: PreTrainedModel,
        lora_rank: int = 0,
        lora_train_bias: str = "none",
        *,
        checkpoint: bool = False,
        stop_ids: Collection[int] | None = None,
        **lora_options: Any,
    ) -> None:
        super().__init__(model, lora_rank=lora_rank, lora_train_bias=lora_train_bias, **lora_options)
        if not model.can_generate():
            raise CoachError(f"an Actor needs a model with a language-modelling head, not {type(model).__name__}")
        self._unlearnable: set[int] = set()
        if lora.adapters(model) and lora_options.get("lora_train_tokens") is None:
            self._train_unlearned_stops(stop_ids)
        self._finish(checkpoint)
        if not self._head_is_known:
            log.info("%s has a head of its own, so its logits are computed for every position", type(model).__name__)

    @property
    def stop_ids(self) -> frozenset[int]:
        """Every token with which the model ends a response."""
        return families.stop_ids(self.model)

    def add_stop_ids(self, ids: Collection[int]) -> None:
        """Make `ids` end a response too, here and in an exported model."""
        if unlearnable := sorted(self._unlearnable.intersection(ids)):
            raise CoachError(
                f"replies are to end with the token {unlearnable[0]}, which the base never learned and LoRA cannot "
                f"teach it: build the actor with stop_ids={sorted(ids)}, so that its embedding trains too"
            )
        if not self.stop_ids.issuperset(ids):
            self.model.generation_config.eos_token_id = sorted(self.stop_ids.union(ids))

    @property
    def holds_reference(self) -> bool:
        """Whether only adapters train, so that the model before training needs no second copy."""
        trained = [name for name, parameter in self.named_parameters() if parameter.requires_grad]
        return bool(lora.adapters(self)) and all(
            name.endswith((".lora_A", ".lora_B", ".lora_rows")) for name in trained
        )

    def forward(
        self,
        groups: Sequence[Group],
        temperature: float = 1.0,
        reference: bool = False,
        entropy: Entropy = False,
        routing: Routing | None = None,
        reduce_logits: ReduceLogits | None = None,
        lazy_logits: bool = False,
    ) -> Any:
        """The log-probability of every weighted token, in order: fp32 [tokens].

        With `reference`, the adapters are as they were before training. With `entropy` the output is [tokens, 2]: the
        log-probability, and the entropy of the distribution that it comes from. A "logged" one has no gradient.

        Two options serve losses over the whole vocabulary. With `reduce_logits` the output is what that makes of each
        token's logits. With `lazy_logits` it is a function from a slice of the tokens to their logits. Both give
        the logits before `temperature`.
        """
        with lora.as_reference(self) if reference else nullcontext():
            states = self.scored_states(groups, routing)
            if not self.has_head:
                return states
            states, shard = self._before_logits(states), self.vocabulary
            to_logits = self._to_logits(copy=lazy_logits, whole=lazy_logits or reduce_logits is not None)
        if lazy_logits:
            return lambda positions: to_logits(states[positions])
        if reduce_logits:
            return self._joined(reduce_in_chunks(to_logits, states, reduce_logits, self.vocab_size), groups)
        ids = context.share_of(target_ids(groups), self.context) if self.context else target_ids(groups)
        targets = to_device(ids, states.device, torch.long)
        width, score = (
            (self.vocab_size // shard.axis.size, shard.score_chunk) if shard else (self.vocab_size, self.score_chunk)
        )
        return self._joined(log_probabilities(to_logits, states, targets, temperature, width, entropy, score), groups)

    @property
    def head(self) -> nn.Module:
        return self.model.get_output_embeddings()

    def run(self, **inputs: Any) -> ModelOutput:
        if self._head_is_known:
            return super().run(**inputs)
        with attention.without_cudnn():
            output = self.model(**inputs)
        # A mixture's output has its auxiliary loss before the logits.
        return type(output)(**{name: value for name, value in output.items() if not name.endswith("loss")})

    def logits(self, states: Tensor) -> Tensor:
        """The next token's logits for `states`: fp32 [rows, vocabulary]."""
        return self._to_logits()(self._before_logits(states))

    def _train_unlearned_stops(self, stop_ids: Collection[int] | None) -> None:
        model, added = self.model, list[int]()
        if (output := model.get_output_embeddings()) is None or output.weight.requires_grad:
            return
        if stop_ids is None and (base := origin.of(model).name):
            with suppress(CoachError):  # a model needs no tokenizer of its own
                tokenizer = load_tokenizer(base)
                added, stop_ids = list(tokenizer.added_tokens_decoder), Encoder(tokenizer).stop_ids
        if unlearned := untrained_tokens(model, {*self.stop_ids, *(stop_ids or ())}):
            log.info("the base never learned to end a reply, so the embeddings of %d tokens train too", len(unlearned))
            add_token_rows(model, unlearned)
        rows = output_token_rows(model)
        self._unlearnable = set(untrained_tokens(model, added)).difference(rows.tokens if rows else ())

    def _before_logits(self, states: Tensor) -> Tensor:
        states = plain_tensor(families.before_output_layer(self.model, states)) if self._head_is_known else states
        return sum_gradients(states, self.vocabulary.axis) if self.vocabulary else states

    def _to_logits(self, copy: bool = False, whole: bool = True) -> ToLogits:
        """Without `whole`, it gives only this rank's columns of a split vocabulary."""
        if not self._head_is_known:
            return Tensor.float
        own, shard = output_layer(self.model, copy, self.vocabulary), self.vocabulary
        return (lambda states: shard.whole(own(states))) if shard and whole else own

    def _probe(self, groups: Sequence[Group]) -> Tensor:
        return self(groups)

    @torch.no_grad()
    def _check_head(self) -> bool:
        """Whether the model's forward is its body, then what `families` puts around its output layer."""
        layer = self.model.get_output_embeddings()
        if type(layer) is not nn.Linear or self.model.base_model is self.model:
            return False
        seen: list[Tensor] = []

        def magnify(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            # A new model's logits are too small to show a soft cap.
            seen.extend([inputs[0], output / output.abs().max() * 100])
            return seen[-1].clone()

        ids = torch.tensor([self._probe_ids()], device=self.device)
        with layer.register_forward_hook(magnify):
            logits = self.model(input_ids=ids, use_cache=False).logits
        hidden = families.before_output_layer(self.model, self.model.base_model(input_ids=ids, use_cache=False)[0])
        return (
            len(seen) == 2
            and self._agree(hidden, seen[0])
            and self._agree(families.after_output_layer(self.model.config, seen[1]), logits)
        )


class ValueModel(Scorer):
    """The body of a transformers model under `value_head`, by default a new linear layer.

    The further keywords are the `lora_*` settings, `quantize` and so on.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        value_head: nn.Module | None = None,
        lora_rank: int = 0,
        lora_train_bias: str = "none",
        *,
        checkpoint: bool = False,
        **lora_options: Any,
    ) -> None:
        super().__init__(families.body_of(model), lora_rank=lora_rank, lora_train_bias=lora_train_bias, **lora_options)
        self.value_head = _new_head(self.model) if value_head is None else value_head.float()
        self._finish(checkpoint)
        states = torch.zeros(1, families.hidden_width(self.model.config), device=self.device)
        for name in unreached(self.value_head, lambda: self.value_head(states)):
            self.value_head.get_parameter(name).requires_grad_(False)

    def forward(self, groups: Sequence[Group], routing: Routing | None = None) -> Tensor:
        """The head's outputs, in order: fp32 [weighted tokens] for a critic, [continuations] for a reward model."""
        states = self.scored_states(groups, routing)
        if not self.has_head:
            return states
        outputs = plain_tensor(self.value_head(states.to(next(self.value_head.parameters()).dtype)))
        return self._joined(outputs.float().flatten().clone(), groups)  # FSDP's hooks need a tensor that is no view

    @property
    def head(self) -> nn.Module:
        return self.value_head


class Critic(ValueModel):
    """Gives the value of the state just before each weighted token."""

    kind = "critic"


class RewardModel(ValueModel):
    """Gives each continuation a score, read at its last token."""

    kind = "reward"
    per_token = False

    @property
    def statistics(self) -> ScoreStatistics | None:
        """The mean and the standard deviation of its scores on the pairs that it was trained on, if they are known."""
        return statistics_of(self.model.config)

    def set_statistics(self, statistics: ScoreStatistics | None) -> None:
        """Store them, to be exported with the model. None drops them, for weights that have changed."""
        set_statistics(self.model.config, statistics)


def _new_head(body: PreTrainedModel) -> nn.Linear:
    # Without a bias, like transformers' `score` layer. Nearly zero, so that early advantages are the rewards.
    width = families.hidden_width(body.config)
    head = nn.Linear(width, 1, bias=False, device=body.device)
    nn.init.normal_(head.weight, std=0.1 / width)
    return head
