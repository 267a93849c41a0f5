"""The one rule for rows that are too long: the oldest context goes first, and the end only where that is no help."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from coach.config.data import DataConfig
from coach.data.cells import Dropped
from coach.data.groups import Continuation, Group, Tokens, shared_length
from coach.data.rows import Report
from coach.errors import CoachError


@dataclass(frozen=True)
class Lengths:
    """The most tokens in a row and in its prompt. `origin` says in messages where the row's limit comes from."""

    row: int | None
    prompt: int | None
    origin: str

    @classmethod
    def of(cls, config: DataConfig, limit: int | None) -> "Lengths":
        """The lengths for a model with `limit` positions."""
        if limit and config.max_length and config.max_length > limit:
            raise CoachError(f"max_length {config.max_length} is more than the model's {limit} positions: lower it")
        if limit and config.max_prompt_length and config.max_prompt_length >= limit:
            raise CoachError(
                f"max_prompt_length {config.max_prompt_length} fills the model's {limit} positions: lower it"
            )
        origin = "max_length" if config.max_length else "the model's limit"
        return cls(config.max_length or limit, config.max_prompt_length, origin)

    def fit_prompt(self, ids: Tokens, bos: tuple[int, ...], report: Report) -> Tokens:
        """A prompt that leaves room for a response."""
        kept = _end_of(ids, self.prompt, bos)
        if self.row and len(kept) >= self.row:
            raise CoachError(
                f"the prompt has {len(ids)} tokens, which leaves no room for a response under {self.origin} of "
                f"{self.row}. Shorten it, or set max_prompt_length to keep only the end of long prompts"
            )
        if len(kept) < len(ids):
            report.cut["prompt over max_prompt_length"] += 1
        return kept

    def fit_group(self, group: Group, bos: tuple[int, ...], report: Report, *, pair: bool) -> Group:
        """A group that fits. Raises `Dropped` if what fits teaches nothing.

        `pair` says that the completions are judged as wholes: the sides of a pair, or completions with labels.
        """
        has_sides = pair and group.labels in ((), (True, False))
        if not all(any(each.weights) for each in group.continuations):
            raise Dropped("no trained token")
        if has_sides and _has_equal_sides(group):
            raise Dropped("both sides are the same")
        fitted = group
        if self.prompt and len(group.prefix) > self.prompt:
            fitted = replace(group, prefix=_end_of(group.prefix, self.prompt, bos))
        cuts = ["prompt over max_prompt_length"] * (fitted is not group)
        if self.row and len(fitted.prefix) + max(len(each.ids) for each in fitted.continuations) > self.row:
            whole = _with_shared_context(fitted, self.row, bos, pair=has_sides)
            prefix = _end_of(whole.prefix, _context_kept(whole, self.row, bos, pair=pair), bos)
            fitted = Group.of(
                prefix, [self._start_of(each, self.row - len(prefix)) for each in whole.completions], group.labels
            )
            if has_sides and _has_equal_sides(fitted):
                raise Dropped(f"both sides are the same within {self.origin}")
            cuts += [f"oldest context, to fit {self.origin}"] * (len(prefix) < len(whole.prefix))
            cuts += [f"longer than {self.origin}"] * (fitted.continuations != whole.continuations)
        report.cut.update(cuts)
        return fitted

    def _start_of(self, completion: Sequence[Continuation], room: int) -> list[Continuation]:
        """No EOS is put on a reply that is cut: that would teach the model to stop in the middle."""
        ends = [len(each.ids) if len(each.ids) <= room else _trained_end(each, room) for each in completion]
        if not any(ends):
            raise Dropped(f"no trained token within {self.origin}")
        return [
            Continuation(each.ids[:end], each.weights[:end]) for each, end in zip(completion, ends, strict=True) if end
        ]


def _context_kept(group: Group, limit: int, bos: tuple[int, ...], *, pair: bool) -> int:
    """How many tokens of the prefix a row that is too long keeps.

    A conversation keeps its opening if its first reply fits after it, since later turns rest on it. A pair does not:
    what makes one side better may lie anywhere.
    """
    context, least = len(group.prefix), _least_context(len(group.prefix), limit, bos)
    first = max(_first_reply_end(completion[0]) for completion in group.completions)
    longest = max(_trained_end(each) for each in group.continuations)
    if not pair and context + first <= limit:
        return context
    if least + longest <= limit:
        return min(context, limit - longest)
    # The end must go whatever is done, so the context gives way only down to half of the row.
    half = min(context, max(limit // 2, least))
    return min(half, limit - first) if least + first <= limit else half


def _least_context(context: int, limit: int, bos: tuple[int, ...]) -> int:
    """A reply that is learned without the end of its question teaches to ignore questions."""
    return min(context, max(limit // 8, len(bos) + 1), limit - 1)


def _with_shared_context(group: Group, limit: int, bos: tuple[int, ...], *, pair: bool) -> Group:
    """The group with all the context that its continuations share in its prefix.

    A pair learns nothing from the start that its sides share, so that is context too where it crowds out the rest.
    """
    ends = [_trained_end(each) for each in group.continuations]
    shared = shared_length(*(each.ids[: end - 1] for each, end in zip(group.continuations, ends, strict=True)))
    crowded = _least_context(len(group.prefix), limit, bos) + max(ends) > limit
    helps = _least_context(len(group.prefix) + shared, limit, bos) + max(ends) - shared <= limit or shared > limit // 4
    if not (pair and crowded and helps):
        shared = min(shared, *(int(each.trained[0]) for each in group.continuations))
    if not shared:
        return group
    rests = tuple(Continuation(each.ids[shared:], each.weights[shared:]) for each in group.continuations)
    return replace(group, prefix=group.prefix + group.continuations[0].ids[:shared], continuations=rests)


def _end_of(ids: Tokens, length: int | None, bos: tuple[int, ...]) -> Tokens:
    """The end of a prompt holds the question and opens the reply. The BOS stays before it."""
    if not length or len(ids) <= length:
        return ids
    head = bos if ids[: len(bos)] == bos and len(bos) < length else ()
    return head + ids[len(head) - length :]


def _has_equal_sides(pair: Group) -> bool:
    chosen, rejected = ([each.ids for each in side] for side in pair.completions)
    return chosen == rejected


def _trained_end(continuation: Continuation, within: int | None = None) -> int:
    """The position after the last trained token, among all or the first `within`. It is 0 if there is none."""
    trained = continuation.trained
    count = len(trained) if within is None else trained.searchsorted(within)
    return int(trained[count - 1]) + 1 if count else 0


def _first_reply_end(continuation: Continuation) -> int:
    """The position after the first run of trained tokens."""
    return (continuation.weights + (0.0,)).index(0, continuation.trained[0])  # noqa: RUF005
