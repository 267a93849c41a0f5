"""Finding, before any training, the rows that the rules would fail on or pass over."""

from collections import Counter
from collections.abc import Mapping, Sequence

from coach.config.rollouts import ScoringConfig
from coach.data import Prompt
from coach.errors import CoachError
from coach.rewards.base import Reward, first_error
from coach.rewards.rule import Rule


def check_rows(
    rewards: Sequence[Reward], data: Mapping[str, Sequence[Prompt] | None], config: ScoringConfig
) -> list[str]:
    """Refuse a ground truth that would stop the run, and data that no reward scores. Gives warnings about the rest."""
    rules = [reward for reward in rewards if isinstance(reward, Rule)]
    warnings: list[str] = []
    for name, prompts in data.items():
        if rules and prompts:
            warnings += _check(name, prompts, rules, config, only_rules=len(rules) == len(rewards))
    return warnings


def _check(
    name: str, prompts: Sequence[Prompt], rules: Sequence[Rule], config: ScoringConfig, *, only_rules: bool
) -> list[str]:
    errors: list[str] = []
    unscored: Counter[str] = Counter()
    for prompt in prompts:
        verdicts = [rule.preview(prompt.content, prompt.columns) for rule in rules]
        if error := first_error(verdicts):
            errors.append(error)
        elif only_rules and all(verdict.score is None for verdict in verdicts):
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
    return problems
