"""From what a user names to a `Reward`."""

from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from transformers import AutoModelForSequenceClassification

from coach.config.model import loading_from
from coach.config.rollouts import RewardConfig
from coach.data import Prompt
from coach.errors import CoachError
from coach.models import RewardModel, adapter, families, loading, origin
from coach.plugins import is_plugin, load_plugin
from coach.rewards.base import Reward
from coach.rewards.classifier import ClassifierReward, label_index
from coach.rewards.function import FunctionReward
from coach.rewards.gsm8k import GSM8K
from coach.rewards.kk import KnightsAndKnaves
from coach.rewards.maths import Math
from coach.rewards.models import ModelReward
from coach.rewards.rule import Rule, rule_of
from coach.strategies import Strategy
from coach.strategies.prepared import PreparedModel, unwrap

RULES: dict[str, type[Rule]] = {rule.name: rule for rule in (KnightsAndKnaves, GSM8K, Math)}


def load_reward(
    spec: Any,
    *,
    strategy: Strategy | None = None,
    label: str | int | None = None,
    whole: bool = True,
    tokenizer: Any = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Reward:
    """The reward that `spec` is or names: a function, `file.py:function`, a rule, a reward model or a classifier.

    With `strategy` a model gets its device and precision. A classifier scores with the probability of `label`.
    With `whole=False` the strategy may shard a reward model, which all ranks must then run together, as trainers do.
    `tokenizer` is that of a `RewardModel` object: by default the one that it was trained or stored with.
    """
    if tokenizer is not None:
        if not isinstance(unwrap(spec), RewardModel):
            raise CoachError("tokenizer has no effect, since the reward is no RewardModel object: leave it out")
        spec = ModelReward(spec, tokenizer)
    name = spec if isinstance(spec, str | Path) else ""
    with loading_from(name, revision=revision, trust_remote_code=trust_remote_code):
        return load_rewards([spec], strategy=strategy, label=label, whole=whole)[0]


def load_rewards(
    specs: Any, *, strategy: Strategy | None = None, label: str | int | None = None, whole: bool = False
) -> list[Reward]:
    """As `load_reward`, for one reward or a list of them. By default the strategy may shard their models."""
    listed = specs if isinstance(specs, list | tuple) else [specs]
    rewards = [_load(spec, strategy, label, whole) for spec in listed]
    if label is not None and not any(isinstance(one, ClassifierReward) and one not in listed for one in rewards):
        raise CoachError("reward_label has no effect, since no reward names a classifier: leave it out")
    return rewards


def _load(spec: Any, strategy: Strategy | None, label: str | int | None, whole: bool) -> Reward:
    def placed(model: Any) -> Any:
        return model if strategy is None or isinstance(model, PreparedModel) else strategy.prepare(model, whole=whole)

    if isinstance(spec, Reward):
        if spec.model is not None:
            spec.model = placed(spec.model)
        return spec
    if isinstance(unwrap(spec), RewardModel):
        return ModelReward(placed(spec), _tokenizer_of(unwrap(spec)))
    if callable(spec):
        return FunctionReward(spec)
    if not isinstance(spec, str | Path):
        raise CoachError(f"a reward is a function, a RewardModel or a name, not {type(spec).__name__}")
    if spec in RULES:
        return RULES[str(spec)]()
    if is_plugin(str(spec)):
        return FunctionReward(load_plugin(str(spec)))
    if not is_classifier(spec):
        with strategy.model_init_context() if strategy else nullcontext():
            model = _reward_model(spec)
        return ModelReward(placed(model), loading.load_tokenizer(spec), str(spec))
    weights = loading.load_weights(AutoModelForSequenceClassification, spec)
    return ClassifierReward(placed(weights), loading.load_tokenizer(spec), Path(spec).name, label)


def is_classifier(name: str | Path) -> bool:
    """Whether the model `name` scores through transformers' own classifier, and not as a `RewardModel`."""
    config = loading.load_config(name)
    if not loading.is_classifier(config) or adapter.is_adapter(name):
        return False
    return not (config.num_labels == 1 and families.score_classifier(config))


def _tokenizer_of(model: RewardModel) -> Any:
    """The one that it was trained with in this process, or else the one beside the weights that it was loaded from."""
    tokenizer, source = getattr(model, "tokenizer", None), origin.of(model.model).name
    if tokenizer is None and source:
        with suppress(CoachError):  # a folder of weights alone, which reads the actor's ids
            return loading.load_tokenizer(source)
    return tokenizer


def _reward_model(name: str | Path) -> RewardModel:
    body, head = loading.load_body_and_head(name)
    if head is None:
        raise _no_head(name)
    return RewardModel(body, head)


def _no_head(name: str | Path) -> CoachError:
    return CoachError(f"{name} has no head weights, so its scores would be random: train it with `coach rm`")


def model_rewards(config: RewardConfig) -> list[str]:
    """The rewards of `config` that are models. Each reward is checked as far as it can be without loading weights."""
    models = [spec for spec in config.reward if spec not in RULES and not is_plugin(spec)]
    for spec in config.reward:
        if spec not in models:
            load_reward(spec)
        elif is_classifier(spec):
            label_index(loading.load_config(spec), Path(spec).name, config.reward_label)
    if headless := [spec for spec in models if not loading.has_head(spec)]:
        raise _no_head(headless[0])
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


def critic_source(pretrain: str, reward_models: Iterable[str]) -> str:
    """What a critic starts from: the first reward model that reads the actor's ids, or the actor. Loads no weights."""
    return next((name for name in reward_models if not is_classifier(name) and _reads_ids(name, pretrain)), pretrain)


def _reads_ids(name: str, actor: str) -> bool:
    own, theirs = (loading.load_config(one).get_text_config().vocab_size for one in (name, actor))
    try:
        return own >= theirs and loading.load_tokenizer(name).get_vocab() == loading.load_tokenizer(actor).get_vocab()
    except CoachError:  # a memory estimate may have nothing but configs
        return own == theirs
