"""The environment `tools`: tasks from data, Python functions to call, and the outcome from rewards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from coach.config.data import DataConfig
from coach.config.rollouts import RewardConfig
from coach.data import Prompt, Rows, load_prompts
from coach.data.columns import snake_case
from coach.data.messages import to_messages
from coach.data.prompt_parts import template_kwargs_of
from coach.environments.base import EnvironmentFactory, Message, Step, Task
from coach.environments.records import Episode
from coach.environments.toolbox import Toolbox, Tools
from coach.errors import CoachError
from coach.rewards.base import Reward, Turn, Verdict
from coach.rewards.coverage import check_rows
from coach.rewards.loading import load_rewards, rules_for
from coach.rewards.panel import Answers, RewardSet, decoded_turns
from coach.rewards.replies import last_message
from coach.strategies import Strategy
from coach.strategies.base import world_and_seed
from coach.strategies.world import World


@dataclass(frozen=True, kw_only=True)
class ToolSettings(RewardConfig, DataConfig):
    """How the tasks are read and scored."""


def load_tools(
    tools: Tools,
    data: Any,
    *,
    tokenizer: Any,
    reward: Any = (),
    eval_data: Any = None,
    strategy: Strategy | None = None,
    **settings: Any,
) -> EnvironmentFactory:
    """Read the tasks and load the rewards once, for all environments. The keywords are data and reward settings."""
    toolbox = Toolbox(tools)
    config, (world, seed) = ToolSettings().with_keywords(settings), world_and_seed(strategy)
    # The runner applies these two, also to rows of plain text, for which loading would refuse them.
    reading = replace(config, system_prompt=None, chat_template_kwargs={})
    train, held_out = load_prompts(data, eval_data, tokenizer, reading, seed=seed)
    for name, rows in (("data", train), ("eval_data", held_out)):
        if rows:
            _check_tasks(name, rows, world)
    if not (specs := reward or rules_for([*train, *(held_out or ())])):
        raise CoachError(
            "the environment tools needs a reward: a model, file.py:function, or the rule kk, gsm8k or math"
        )
    rewards = load_rewards(specs, strategy=strategy, label=config.reward_label, whole=True)
    panel = RewardSet(rewards, config.reward_weights, config, world)
    world.warn(*check_rows(rewards, {"data": train, "eval_data": held_out}, config))
    splits = {"train": train} | ({"validation": held_out} if held_out else {})
    return partial(ToolEnvironment, toolbox, splits, panel, tokenizer)


def rewards_of(make_env: EnvironmentFactory) -> list[Reward]:
    """The rewards behind what `load_tools` gave. Any other environment has none."""
    return make_env.args[2].rewards if isinstance(make_env, partial) and make_env.func is ToolEnvironment else []


def _check_tasks(name: str, rows: Rows[Prompt], world: World) -> None:
    """A run names only its tasks, so what became of the rows is said here."""
    if any(last_message(prompt.content).get("role") == "assistant" for prompt in rows):
        raise CoachError(
            f"a prompt of {name} ends in the start of a reply, which an episode cannot continue: remove it"
        )
    if count := rows.report.with_tools:
        world.warn(f"{count:,} rows of {name} list their own tools. The model is offered the environment's instead")
    if rows.report.remarks or rows.report.dropped:
        world.warn(f"{name}: {rows.report}")


class ToolEnvironment:
    """A turn with tool calls gets their results. One without is the answer, and ends the episode."""

    def __init__(self, toolbox: Toolbox, splits: Mapping[str, Rows[Prompt]], panel: RewardSet, tokenizer: Any) -> None:
        self._toolbox, self._splits, self._rewards, self._tokenizer = toolbox, splits, panel, tokenizer
        self.tools = toolbox.schemas

    def tasks(self, split: str) -> list[Task]:
        """A task is named after its row and all the rows' hash, so that a run does not resume on other data."""
        rows = self._splits.get(split)
        return [f"{split}-{number}-{rows.fingerprint[:8]}" for number in range(len(rows))] if rows else []

    def reset(self, task: Task) -> list[Message]:
        prompt = self._prompt(task)
        cells = {snake_case(name): cell for name, cell in prompt.columns.items()}
        self.row_template_kwargs = template_kwargs_of(cells, set())
        return list(prompt.content)

    def step(self, message: Message) -> Step:
        if calls := message.get("tool_calls"):
            return self._toolbox.answer(calls)
        if message.get("invalid_tool_call"):
            problem = (
                "Error: the tool call does not parse. Write it in the form that was shown, with a name and arguments."
            )
            return Step([{"role": "user", "content": problem}], invalid=True)
        return Step(done=True)

    def score(self, episodes: Sequence[Episode]) -> list[float | CoachError | None]:
        """The rewards' sum for each episode."""
        return [CoachError(one.error) if one.error else one.score for one in self.judge(episodes)]

    def judge(self, episodes: Sequence[Episode]) -> list[Verdict]:
        """As `score`, with what is counted about each. The episodes of one task reach a reward in one call."""
        places: dict[Task, list[int]] = {}
        for place, episode in enumerate(episodes):
            places.setdefault(episode.task, []).append(place)
        answers = [self._answers(self._prompt(task), [episodes[at] for at in own]) for task, own in places.items()]
        judged = dict(zip(chain.from_iterable(places.values()), self._rewards.judge(answers), strict=True))
        return [Verdict(one.score, None, one.error, one.incidents) for _, one in sorted(judged.items())]

    def close(self) -> None:
        pass

    def _prompt(self, task: Task) -> Prompt:
        match str(task).split("-"):
            case [split, number, _] if split in self._splits and number.isdigit():
                prompt = self._splits[split][int(number)]
            case _:
                raise CoachError(f"there is no task {task!r}: take one from tasks(split)")
        turns = [{"role": "user", "content": prompt.content}] if isinstance(prompt.content, str) else prompt.content
        return replace(prompt, content=to_messages(turns, "the prompt"))

    def _answers(self, prompt: Prompt, episodes: Sequence[Episode]) -> Answers:
        """A completion is all messages after the prompt, results of tools included. Its ids are those sampled."""
        completions = [episode.messages[len(prompt.content) :] for episode in episodes]
        ids = [[own.ids[at] for row in one.rows for own in row.continuations for at in own.trained] for one in episodes]
        finished = [one.ending == "done" and one.turns not in one.cut_turns for one in episodes]
        return Answers(prompt, completions, ids, finished, [self._last_turn(one) for one in episodes])

    def _last_turn(self, episode: Episode) -> Turn:
        if not episode.rows or not self._rewards.has_rule:
            return Turn()
        prefix, (own,) = episode.rows[-1].prefix, episode.rows[-1].continuations
        start = max((at + 1 for at, weight in enumerate(own.weights) if not weight), default=0)
        return decoded_turns(self._tokenizer, prefix + own.ids[:start], [own.ids[start:]])[0]
