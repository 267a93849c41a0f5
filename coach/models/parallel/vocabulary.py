"""An embedding and an output layer of which each rank has some of the rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from coach.models.parallel.collectives import Axis, all_gather, all_reduce, join_columns, part_of, sum_gradients
from coach.models.transfer import to_device


@dataclass(frozen=True)
class VocabularyShard:
    """This rank's part of `size` tokens."""

    size: int
    axis: Axis

    @property
    def own(self) -> slice:
        """Its ids."""
        return part_of(self.size, self.axis.rank, self.axis.size)

    def embed(self, layer: nn.Embedding, ids: Tensor) -> Tensor:
        """The forward of the embedding."""
        local, is_own = self._localized(ids)
        return all_reduce(type(layer).forward(layer, local) * is_own[..., None], self.axis)

    def whole(self, logits: Tensor) -> Tensor:
        """All ranks' columns of `logits`."""
        return join_columns(logits, self.axis, self.size)

    def own_rows(self, rows: Tensor, tokens: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Of `rows`, one for each of `tokens`: those of this rank's tokens, and their columns in its logits."""
        own = [
            (row, token - self.own.start) for row, token in enumerate(tokens) if self.own.start <= token < self.own.stop
        ]
        numbers, columns = to_device(own, rows.device, torch.long).view(-1, 2).T
        return sum_gradients(rows, self.axis).index_select(0, numbers), columns

    def score_chunk(
        self, to_logits: Callable[[Tensor], Tensor], states: Tensor, targets: Tensor, temperature: float, entropy: Any
    ) -> Tensor:
        """As `head.score_chunk`. The ranks exchange three numbers for each position, and no logits."""
        logits, (local, is_own) = to_logits(states) / temperature, self._localized(targets)
        log_total = logits.logsumexp(dim=1)
        parts = [log_total, logits.gather(1, local[:, None])[:, 0] * is_own]
        if entropy:
            with torch.set_grad_enabled(entropy is True and torch.is_grad_enabled()):
                log_probs = logits - log_total[:, None]
                parts.append(-torch.linalg.vecdot(log_probs.exp(), log_probs))
        log_totals, chosen, *entropies = all_gather(torch.stack(parts), self.axis).unbind(1)
        scores = chosen.sum(dim=0) - log_totals.logsumexp(dim=0)
        if not entropy:
            return scores
        # The entropy of which rank has the token, and then of which of that rank's it is.
        log_shares = (log_totals if entropy is True else log_totals.detach()).log_softmax(dim=0)
        return torch.stack([scores, (log_shares.exp() * (entropies[0] - log_shares)).sum(dim=0)], dim=1)

    def _localized(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        local = (ids - self.own.start).clamp(0, self.own.stop - self.own.start - 1)
        return local, local + self.own.start == ids
