"""Several rewards as one: their shares of the ranks, normalisation, and the weighted sum."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from coach.config.rollouts import ScoringConfig, check_weights
from coach.data import Group, Prompt
from coach.rewards.base import TIMED_OUT, Call, Content, Reward, Turn, Verdict, checked, first_error
from coach.rewards.calling import Caller
from coach.rewards.models import ModelReward
from coach.rewards.rule import TAGS, Rule
from coach.strategies.signals import abandonable
from coach.strategies.world import World


class Answers(NamedTuple):
    """All samples of one prompt."""

    prompt: Prompt
    completions: Sequence[Content]
    completion_ids: Sequence[list[int]]
    finished: Sequence[bool]
    turns: Sequence[Turn] = ()


def decoded_turns(tokenizer: Any, context: Sequence[int], responses: Sequence[Sequence[int]]) -> list[Turn]:
    """The responses to one context, as rules read them: without the special token that ends one."""
    added, text = tokenizer.backend_tokenizer.get_added_tokens_decoder(), tokenizer.decode(context)
    stops = {index for index, token in added.items() if token.special and token.content not in TAGS}
    return [Turn(text, tokenizer.decode(ids[:-1] if ids[-1] in stops else ids)) for ids in responses]


class Judgement(NamedTuple):
    """What all rewards make of one sample."""

    scores: dict[str, float | None]
    score: float | None = None
    """The weighted sum of `scores`, or None if no reward applies or one failed."""
    level: int | None = None
    error: str | None = None
    incidents: tuple[str, ...] = ()


class RewardSet:
    """Scores samples with all `rewards`. Every rank makes the same calls.

    A reward model gets the sampled ids if `reads_ids` says that it can read them, and otherwise the text.
    """

    def __init__(
        self,
        rewards: Sequence[Reward],
        weights: Sequence[float],
        config: ScoringConfig,
        world: World,
        *,
        reads_ids: Callable[[ModelReward], bool] = lambda _: False,
        micro_batch_tokens: int | None = None,
    ) -> None:
        check_weights(rewards, weights)
        names = [reward.name for reward in rewards]
        named = {name if names.count(name) == 1 else f"{name}_{i}": rewards[i] for i, name in enumerate(names)}
        self._weights = dict(zip(named, weights or [1.0] * len(rewards), strict=True))
        self._models = models = {name: reward for name, reward in named.items() if isinstance(reward, ModelReward)}
        self._on_ids = {name for name, model in models.items() if reads_ids(model)}
        config.check_normalizing(models)
        self._statistics = {name: model.statistics() for name, model in models.items() if config.normalize_reward}
        self._caller = Caller({name: reward for name, reward in named.items() if name not in models}, config)
        self._world, self._budget = world, micro_batch_tokens
        self.rewards = list(rewards)
        self.has_rule = any(isinstance(reward, Rule) for reward in rewards)
        """Whether any reward reads the `turns` of answers."""

    def judge(self, answers: Sequence[Answers], groups: Sequence[Group] = ()) -> list[Judgement]:
        """On every rank, one for each sample. `groups` are the same samples as ids."""
        calls, rank, size = _calls(answers), self._world.rank, self._world.size
        mine = calls[len(calls) * rank // size : len(calls) * (rank + 1) // size]
        shares = self._world.each(lambda: self._by_caller(mine))
        verdicts = {name: [one for share in shares for one in share.get(name, ())] for name in self._weights}
        verdicts |= {name: self._by_model(name, calls, groups) for name in self._models}
        count = sum(len(call.completions) for call in calls)
        judged = [self._joined({name: own[row] for name, own in verdicts.items()}) for row in range(count)]
        if costly := sum(TIMED_OUT in one.incidents for one in judged):
            self._world.warn(f"{costly} of {count} answers were too costly for math-verify to check, and score 0")
        return judged

    @abandonable()
    def _by_caller(self, calls: Sequence[Call]) -> dict[str, list[Verdict]]:
        return self._caller.judge(calls)

    def _by_model(self, name: str, calls: Sequence[Call], groups: Sequence[Group]) -> list[Verdict]:
        """All ranks run a reward model together, since its weights may be sharded."""
        model = self._models[name]
        texts = [text for call in calls for text in zip(call.prompts, call.completions, strict=True)]
        read = groups if name in self._on_ids else [model.group(*text) for text in texts]
        scores = model.score_groups(read, self._world, self._budget)
        if statistics := self._statistics.get(name):
            scores = [(score - statistics["mean"]) / (statistics["std"] + 1e-8) for score in scores]
        return [Verdict(checked(name, score, *text)) for score, text in zip(scores, texts, strict=True)]

    def _joined(self, verdicts: dict[str, Verdict]) -> Judgement:
        scores = {name: verdict.score for name, verdict in verdicts.items()}
        incidents = tuple(sorted({name for verdict in verdicts.values() for name in verdict.incidents}))
        if error := first_error(verdicts.values()):  # the other rewards' sum would be on another scale
            return Judgement(scores, error=error, incidents=incidents)
        parts = [self._weights[name] * score for name, score in scores.items() if score is not None]
        level = max((verdict.level for verdict in verdicts.values() if verdict.level), default=None)
        return Judgement(scores, sum(parts) if parts else None, level, incidents=incidents)


def _calls(answers: Sequence[Answers]) -> list[Call]:
    """A call for each prompt. Each has the columns of all, so that what a reward gets does not depend on its rank."""
    names = dict.fromkeys(name for one in answers for name in one.prompt.columns)
    calls = []
    for prompt, completions, ids, finished, turns in answers:
        count = len(completions)
        columns = {name: [prompt.columns.get(name)] * count for name in names}
        columns |= {"completion_ids": list(ids), "completion_finished": list(finished)}
        calls.append(Call([prompt.content] * count, completions, columns, turns))
    return calls
