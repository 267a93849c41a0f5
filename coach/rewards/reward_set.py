"""A run's rewards: loading what the user names, checking it against the data, and scoring batches on all ranks."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from transformers import PreTrainedTokenizerBase

from coach.config.model import loading_from
from coach.config.rollouts import RewardConfig, ScoringConfig, check_weights
from coach.data import Group, Prompt
from coach.errors import CoachError
from coach.models import RewardModel
from coach.plugins import is_plugin, load_plugin
from coach.rewards.base import (
    TIMED_OUT,
    Content,
    DecodedTurn,
    FunctionReward,
    Reward,
    RewardCaller,
    RewardInputs,
    RewardResult,
    TrainerState,
    check_score,
    first_error,
)
from coach.rewards.maths import Math
from coach.rewards.models import ClassifierReward, ModelReward, check_reward_model, load_model_reward, saved_tokenizer
from coach.rewards.rules import GSM8K, TAGS, KnightsAndKnaves, ReasoningGym, Rule, rule_of
from coach.strategies import Strategy
from coach.strategies.prepared import PreparedModel, unwrap
from coach.strategies.signals import abandonable
from coach.strategies.world import World
from coach.threads import DaemonExecutor

RULES: dict[str, type[Rule]] = {rule.name: rule for rule in (KnightsAndKnaves, GSM8K, Math, ReasoningGym)}

RewardSpec = str | Path | Callable[..., Any]
"""A rule's name, `file.py:function`, a model's name or folder, a function, a `RewardModel` or a `Reward`."""


def load_reward(
    spec: RewardSpec,
    *,
    strategy: Strategy | None = None,
    label: str | int | None = None,
    whole: bool = True,
    tokenizer: PreTrainedTokenizerBase | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Reward:
    """The reward that `spec` is or names: a function, `file.py:function`, a rule, a reward model or a classifier.

    With `strategy` a model gets its device and precision. A classifier scores with the probability of `label`.
    With `whole=False` the strategy may shard a reward model, which all ranks must then run together, as trainers do.
    `tokenizer` is that of a `RewardModel` object: by default the one that it was trained or stored with.
    """
    if tokenizer is not None:
        if not _is_reward_model(spec):
            raise CoachError("tokenizer has no effect, since the reward is no RewardModel object: leave it out")
        spec = ModelReward(spec, tokenizer)
    name = spec if isinstance(spec, str | Path) else ""
    with loading_from(name, revision=revision, trust_remote_code=trust_remote_code):
        return load_rewards([spec], strategy=strategy, label=label, whole=whole)[0]


def load_rewards(
    specs: RewardSpec | Sequence[RewardSpec],
    *,
    strategy: Strategy | None = None,
    label: str | int | None = None,
    whole: bool = False,
) -> list[Reward]:
    """As `load_reward`, for one reward or a list of them. By default the strategy may shard their models."""
    listed: Sequence[Any] = specs if isinstance(specs, list | tuple) else [specs]
    rewards = []
    for spec in listed:
        rewards.append(reward := _to_reward(spec, strategy, label))
        if strategy is not None and reward.model is not None and not isinstance(reward.model, PreparedModel):
            reward.model = strategy.prepare(reward.model, whole=whole)
    if label is not None and not any(isinstance(r, ClassifierReward) and r not in listed for r in rewards):
        raise CoachError("reward_label has no effect, since no reward names a classifier: leave it out")
    return rewards


def _to_reward(spec: RewardSpec, strategy: Strategy | None, label: str | int | None) -> Reward:
    if isinstance(spec, Reward):
        return spec
    if _is_reward_model(spec):
        return ModelReward(spec, saved_tokenizer(unwrap(spec)))
    if callable(spec):
        return FunctionReward(spec)
    if not isinstance(spec, str | Path):
        raise CoachError(f"a reward is a function, a RewardModel or a name, not {type(spec).__name__}")
    if spec in RULES:
        return RULES[str(spec)]()
    if is_plugin(str(spec)):
        return FunctionReward(load_plugin(str(spec)))
    return load_model_reward(spec, strategy, label)


def _is_reward_model(spec: Any) -> TypeGuard[RewardModel | PreparedModel]:
    return isinstance(unwrap(spec), RewardModel)


def model_rewards(config: RewardConfig) -> list[str]:
    """The rewards of `config` that are models. Each reward is checked as far as it can be without loading weights."""
    models = [spec for spec in config.reward if spec not in RULES and not is_plugin(spec)]
    for spec in config.reward:
        if spec in models:
            check_reward_model(spec, config.reward_label)
        else:
            load_reward(spec)
    config.check_normalizing(models)
    return models


def rules_for(prompts: Iterable[Prompt]) -> list[str]:
    """The names of the rules that the rows' `data_source` picks. There are none if no row has that column."""
    sources = {str(prompt.columns.get("data_source") or "") for prompt in prompts}
    if not any(sources):
        return []
    if unknown := sorted(source for source in sources if rule_of(source) is None):
        problem = f"no rule is known for the data_source {unknown[0]!r}" if unknown[0] else "a row has no data_source"
        raise CoachError(
            f"no reward is given, and {problem}. Give --reward: a reward model, a classifier, file.py:function, or "
            f"one of the rules {', '.join(RULES)}"
        )
    picked = set(map(rule_of, sources))
    return [name for name in RULES if name in picked]


def check_rows(
    rewards: Sequence[Reward], data: Mapping[str, Sequence[Prompt] | None], config: ScoringConfig
) -> list[str]:
    """Refuse a ground truth that would stop the run, and data that no reward scores. Gives warnings about the rest."""
    rules = [reward for reward in rewards if isinstance(reward, Rule)]
    warnings: list[str] = []
    for name, prompts in data.items():
        if not rules or not prompts:
            continue
        errors: list[str] = []
        unscored: Counter[str] = Counter()
        for prompt in prompts:
            results = [rule.check_row(prompt.content, prompt.columns) for rule in rules]
            if error := first_error(results):
                errors.append(error)
            elif len(rules) == len(rewards) and all(result.score is None for result in results):
                unscored[str(prompt.columns.get("data_source"))] += 1
        problems = [f"{len(errors):,} rows of {name} cannot be scored, the first because {errors[0]}"] if errors else []
        if unscored:
            problems.append(
                f"no reward applies to {unscored.total():,} rows of {name}, whose data_source is "
                f"{' or '.join(sorted(unscored))}: add the rule for that, or leave --reward out to have it picked"
            )
        if len(errors) + unscored.total() == len(prompts):
            raise CoachError("\n".join(problems))
        if errors and config.on_reward_error == "stop":
            raise CoachError(f"{problems[0]}. To leave such rows out, set on_reward_error to skip")
        warnings += problems
    return warnings


EarlyResults = dict[int, list[RewardResult]]
"""The results of some functions and rules on a batch, by each one's place among the functions and rules."""


class PromptCompletions(NamedTuple):
    """All samples of one prompt."""

    prompt: Prompt
    completions: Sequence[Content]
    completion_ids: Sequence[list[int]]
    finished: Sequence[bool]
    turns: Sequence[DecodedTurn] = ()
    """From `decoded_turns`. Only rules read them."""


def decoded_turns(
    tokenizer: PreTrainedTokenizerBase, context: Sequence[int], responses: Sequence[Sequence[int]]
) -> list[DecodedTurn]:
    """The responses to one context, as rules read them: without the special token that ends one."""
    added, text = tokenizer.backend_tokenizer.get_added_tokens_decoder(), tokenizer.decode(context)
    stops = {index for index, token in added.items() if token.special and token.content not in TAGS}
    return [DecodedTurn(text, tokenizer.decode(ids[:-1] if ids[-1] in stops else ids)) for ids in responses]


class RewardSet:
    """Scores samples with the weighted sum of `rewards`. Every rank makes the same calls.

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
        self._reading_ids = {name for name, model in models.items() if reads_ids(model)}
        config.check_normalizing(models)
        self._statistics = {name: model.statistics() for name, model in models.items() if config.normalize_reward}
        self._classifiers = {name: r for name, r in named.items() if r.model is not None and name not in models}
        self._called = [name for name, reward in named.items() if reward.model is None]
        self._caller, self._threads = (
            RewardCaller({name: named[name] for name in self._called}, config),
            DaemonExecutor(),
        )
        self._world, self.micro_batch_tokens = world, micro_batch_tokens
        self.rewards = list(rewards)
        self.has_rule = any(isinstance(reward, Rule) for reward in rewards)
        """Whether any reward reads the `turns` of `PromptCompletions`."""

    def call_ahead(
        self, samples: Sequence[PromptCompletions], columns: Iterable[str], state: TrainerState | None, plain: bool
    ) -> Future[EarlyResults]:
        """Begin the async functions in the background. It talks to no other rank.

        With `plain` the others are called too, now: only in the main thread can they be interrupted, or use signals.
        """
        by_prompt, caller = _to_inputs(samples, columns, state), self._caller
        waiting = self._threads.submit(caller.evaluate, by_prompt, list(filter(caller.is_async, self._called)))
        with abandonable():
            done = caller.evaluate(by_prompt, [name for name in self._called if plain and not caller.is_async(name)])
        return self._threads.submit(
            lambda: {self._called.index(name): results for name, results in (done | waiting.result()).items()}
        )

    def close(self) -> None:
        """End the threads that are idle."""
        self._threads.shutdown()

    def evaluate(
        self,
        samples: Sequence[PromptCompletions],
        groups: Sequence[Group] = (),
        early: EarlyResults | None = None,
        state: TrainerState | None = None,
    ) -> list[RewardResult]:
        """A result for each completion, on every rank. `groups` are the same samples as token ids."""
        columns = dict.fromkeys(name for sample in samples for name in sample.prompt.columns)
        by_prompt, rank, size = _to_inputs(samples, columns, state), self._world.rank, self._world.size
        done = {self._called[number]: results for number, results in (early or {}).items()}
        local = by_prompt[len(by_prompt) * rank // size : len(by_prompt) * (rank + 1) // size]
        gathered = self._world.each(
            lambda: self._evaluate_local(local, [name for name in self._called if name not in done])
        )
        by_reward = {name: [result for part in gathered for result in part.get(name, ())] for name in self._weights}
        by_reward |= done | {name: self._evaluate_model(name, by_prompt, groups) for name in self._models}
        count = sum(len(inputs.completions) for inputs in by_prompt)
        totals = [self._combine({name: results[i] for name, results in by_reward.items()}) for i in range(count)]
        if costly := sum(TIMED_OUT in total.incidents for total in totals):
            self._world.warn(f"{costly} of {count} answers were too costly for math-verify to check, and score 0")
        return totals

    @abandonable()
    def _evaluate_local(self, by_prompt: Sequence[RewardInputs], called: list[str]) -> dict[str, list[RewardResult]]:
        """Classifiers, functions and rules score only this rank's share of the prompts."""
        if not by_prompt:
            return {}
        results = {}
        for name, classifier in self._classifiers.items():
            inputs = RewardInputs.concatenate(by_prompt)
            scores = classifier(**{**inputs.columns, "prompts": inputs.prompts, "completions": inputs.completions})
            scored = zip(scores, inputs.prompts, inputs.completions, strict=True)
            results[name] = [RewardResult(check_score(classifier.name, *sample)) for sample in scored]
        return results | self._caller.evaluate(by_prompt, called)

    def _evaluate_model(
        self, name: str, by_prompt: Sequence[RewardInputs], groups: Sequence[Group]
    ) -> list[RewardResult]:
        """All ranks run a reward model together, since its weights may be sharded."""
        model = self._models[name]
        texts = [text for inputs in by_prompt for text in zip(inputs.prompts, inputs.completions, strict=True)]
        if name not in self._reading_ids:
            groups = [model.group(*text) for text in texts]
        scores = model.score_groups(groups, self._world, self.micro_batch_tokens)
        if statistics := self._statistics.get(name):
            scores = [(score - statistics["mean"]) / (statistics["std"] + 1e-8) for score in scores]
        return [RewardResult(check_score(name, score, *text)) for score, text in zip(scores, texts, strict=True)]

    def _combine(self, results: Mapping[str, RewardResult]) -> RewardResult:
        """One sample's weighted sum over the rewards that apply to it, and its worst level."""
        scores = {name: result.score for name, result in results.items()}
        incidents = tuple(sorted({name for result in results.values() for name in result.incidents}))
        if error := first_error(results.values()):  # the sum of the other rewards would be on another scale
            return RewardResult(error=error, incidents=incidents, scores=scores)
        terms = [self._weights[name] * score for name, score in scores.items() if score is not None]
        level = max((result.level for result in results.values() if result.level), default=None)
        return RewardResult(sum(terms) if terms else None, level, incidents=incidents, scores=scores)


def _to_inputs(
    samples: Sequence[PromptCompletions], names: Iterable[str], state: TrainerState | None
) -> list[RewardInputs]:
    """Each prompt gets all the batch's columns, so that a reward's arguments do not depend on which rank calls it."""
    by_prompt = []
    for prompt, completions, ids, finished, turns in samples:
        count = len(completions)
        columns = {name: [prompt.columns.get(name)] * count for name in names}
        columns |= {"completion_ids": list(ids), "completion_finished": list(finished)}
        by_prompt.append(RewardInputs([prompt.content] * count, completions, columns, turns, state))
    return by_prompt
