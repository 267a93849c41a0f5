"""Signs that a step of an online trainer could teach nothing."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from coach.experience.records import Sample, by_prompt

log = logging.getLogger(__name__)

_REMINDERS = {1, 10, 100, 1000}


def all_equal(samples: Sequence[Sample], unfinished_penalty: float) -> bool:
    """Whether no sample scores better than another."""
    return len({sample.penalised(unfinished_penalty) for sample in samples if sample.score is not None}) < 2


class Doubts:
    """Warns of each sign when it first shows, and again at its 10th, 100th and 1000th step."""

    def __init__(self, alike: Callable[[Sequence[Sample]], bool], compares_within_groups: bool) -> None:
        self._alike, self._grouped = alike, compares_within_groups
        self._seen = Counter[str]()

    def check(self, step: int, samples: Sequence[Sample]) -> None:
        """Look at the samples of `step`."""
        for sign, message in self._signs(samples):
            self._seen[sign] += 1
            if (count := self._seen[sign]) in _REMINDERS:
                log.warning("step %d: %s%s", step, message, f" (so far in {count} steps)" if count > 1 else "")

    def _signs(self, samples: Sequence[Sample]) -> Iterator[tuple[str, str]]:
        size, scored = len(samples), [sample for sample in samples if sample.score is not None]
        episodes = [sample.episode for sample in samples if sample.episode]
        if episodes and all(one.tool_errors for one in episodes):
            yield "tools", f"an action raised an error in all {size} episodes: {episodes[0].tool_errors[0]}"
        elif not any(sample.finished for sample in samples):
            limit = "max_turns or max_length" if samples[0].episode else "max_new_tokens"
            yield "cut off", f"all {size} responses were cut off. If they should end by themselves, raise {limit}"
        elif not episodes and (cut := sum(not one.finished for one in samples if one.level)) > size / 4:
            yield "many cut", f"{cut} of {size} responses were cut off, and so have no answer: raise max_new_tokens"
        if not scored:
            cause = f"{'the environment or ' * bool(episodes)}a reward failed or did not apply"
            yield "failed", f"{cause} on all {size} samples, so nothing can be learned"
        elif len(scored) > 1 and self._alike(scored):
            yield "equal", f"all {len(scored)} rewards are equal ({scored[0].score:g}), so nothing can be learned"
        elif self._grouped and all(map(self._alike, by_prompt(scored))):
            yield (
                "equal groups",
                "the rewards are equal within every group, so nothing can be learned: raise num_samples or "
                "the temperature, or use prompts that the model sometimes gets right and sometimes wrong",
            )
