"""The numbers in results.json, and trajectories as text."""

import json
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from coach.agents.trajectories import Row, Trajectory
from coach.environments.evaluation import standard_error
from coach.errors import CoachError

_HEADLINE = ("test_reward", "test_standard_error", "test_gain", "test_gain_standard_error")


def measures(split: str, played: Sequence[Trajectory]) -> dict[str, Any]:
    """The metrics of one evaluation."""
    rewards = [episode.reward for episode in played if episode.scored]
    metrics = {
        "reward": fmean(rewards),
        "standard_error": standard_error(rewards),
        "turns": fmean(len(episode.action_indices) for episode in played),
        "invalid_actions": sum(episode.invalid for episode in played),
        "left_out": len(played) - len(rewards),
        "endings": _counts([episode.ending for episode in played]),
    }
    return {f"{split}_{name}": value for name, value in metrics.items()}


def gain(played: Sequence[Trajectory], baseline: Sequence[Trajectory]) -> dict[str, Any]:
    """The gain in reward over `baseline`. It is paired by task, so its error excludes the variance between tasks."""
    gains = [
        episode.reward - other.reward
        for episode, other in zip(played, baseline, strict=True)
        if episode.scored and other.scored
    ]
    if not gains:
        raise CoachError(
            "no test task was played without a failure of the environment both after SFT and in this round"
        )
    return {"test_gain": fmean(gains), "test_gain_standard_error": standard_error(gains)}


def counts(explored: Sequence[Row], scored: Sequence[Row], pairs: Sequence[Row]) -> dict[str, Any]:
    """What a round played, and the pairs that came of it."""
    return {
        "explored": len(explored),
        "explored_endings": _counts([row["ending"] for row in explored]),
        "rollouts": sum(len(row["endings"]) for row in scored),
        "rollout_endings": _counts([ending for row in scored for ending in row["endings"]]),
        "outcome_pairs": sum(pair["step"] == 0 for pair in pairs),
        "step_pairs": sum(pair["step"] > 0 for pair in pairs),
        "agent_wins": sum(pair["winner"] == "agent" for pair in pairs),
    }


def summary(rounds: list[Row], **about: Any) -> dict[str, Any]:
    """results.json. The best round is the first with the highest validation reward; test rewards play no part."""
    best = max(rounds, key=lambda row: row["validation_reward"])
    return {"best_round": best["round"]} | {name: best[name] for name in _HEADLINE} | about | {"rounds": rounds}


def round_line(row: Row) -> str:
    """The progress line of a finished round."""
    validation = _figure(row["validation_reward"], row["validation_standard_error"])
    return f"Round {row['round']}: validation reward {validation}, {_test_figures(row, row['round'])}"


def best_line(results: Row) -> str:
    """The progress line that names the best round."""
    best = results["best_round"]
    return f"Round {best} is the best on validation tasks: {_test_figures(results, best)}"


def _test_figures(row: Row, number: int) -> str:
    reward, reward_error, gained, gain_error = (row[name] for name in _HEADLINE)
    over_sft = f", gain over SFT {_figure(gained, gain_error)}" if number else ""
    return f"test reward {_figure(reward, reward_error)}{over_sft}"


def _figure(value: float, error: float | None) -> str:
    return f"{value:.4f}" + ("" if error is None else f" +/- {error:.4f}")


def readable(played: Sequence[Trajectory]) -> str:
    """The episodes as plain text. What they all start with is there once."""
    first = played[0].messages
    shared = 0
    while all(shared < episode.start - 1 and episode.messages[shared] == first[shared] for episode in played):
        shared += 1
    parts = ["=== Every episode starts with", *map(_turn, first[:shared])] if shared else []
    for episode in played:
        parts.append(
            f"=== Task {episode.task}: reward {episode.reward:.4g}, turns {len(episode.action_indices)}, "
            f"ended by: {episode.ending}"
        )
        parts += [*map(_turn, episode.messages[shared:]), *([f"[error]\n{episode.error}"] if episode.error else [])]
    return "\n\n".join(parts) + "\n"


def _turn(message: Row) -> str:
    calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message.get("tool_calls", ())]
    texts = filter(None, [message.get("reasoning_content"), message["content"], *calls])
    return "\n".join([f"[{message['role']}]", *texts])


def _counts(names: list[str]) -> dict[str, int]:
    return dict(sorted(Counter(names).items()))
