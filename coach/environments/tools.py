"""The environment `tools`: tasks from data, Python functions to call, and the outcome from rewards."""

import errno
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase
from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from coach.config.data import DataConfig
from coach.config.rollouts import RewardConfig
from coach.data import Prompt, Rows, load_prompts
from coach.data.columns import snake_case, template_kwargs_of
from coach.data.messages import to_messages
from coach.environments.base import EnvironmentFactory, Message, Step, Task
from coach.environments.episode import Episode
from coach.errors import CoachError
from coach.plugins import cause_of, load_plugin, redacted
from coach.rewards.answers import last_message
from coach.rewards.base import DecodedTurn, Reward, RewardResult, TrainerState
from coach.rewards.reward_set import (
    PromptCompletions,
    RewardSet,
    RewardSpec,
    check_rows,
    decoded_turns,
    load_rewards,
    rules_for,
)
from coach.rewards.timeouts import AsyncCall
from coach.strategies import Strategy
from coach.strategies.base import world_and_seed
from coach.strategies.world import World

Tool = Callable[..., Any]
Tools = Sequence[str | Tool] | str | Tool

_BAD_ARGUMENTS = (
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
    ValueError,
)
_OUTAGE_STATUSES = (401, 408, 429, *range(500, 600))
"""The HTTP statuses that no other arguments would have avoided."""


class Toolbox:
    """One tool or several, each a function or `file.py:function`."""

    def __init__(self, tools: Tools) -> None:
        self._functions: dict[str, Tool] = {}
        for spec in tools if isinstance(tools, list | tuple) else [tools]:
            function = load_plugin(spec) if isinstance(spec, str) else spec
            if not callable(function) or not hasattr(function, "__name__"):
                raise CoachError(f"a tool is a function or file.py:function, not {spec!r}")
            if self._functions.setdefault(function.__name__, function) is not function:
                raise CoachError(f"two tools are named {function.__name__}: rename one")
        if not self._functions:
            raise CoachError("the environment tools needs a tool: --env_args '{tools: [file.py:function]}'")
        self.schemas = [_schema(function) for function in self._functions.values()]

    def call(self, tool_calls: Sequence[dict[str, Any]]) -> Step:
        """A result for each call. The step is invalid if one names no tool, or not the tool's parameters.

        The model reads what a tool raises, unless that is a failure of the infrastructure, which ends the episode.
        """
        results: list[Message] = []
        errors: list[str] = []
        invalid = False
        for call in tool_calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            mistake = self._check_call(name, arguments)
            invalid |= mistake is not None
            try:
                content = mistake or self._result(name, arguments)
            except (Exception, SystemExit) as error:  # a tool that runs the model's code may meet exit()
                errors.append(f"the tool {name} raised {cause_of(error, skip_frames=2)}")
                if _is_outage(error):
                    raise CoachError(errors[-1]) from error
                content = redacted(f"Error: {type(error).__name__}: {error}")
            results.append({"role": "tool", "name": name, "content": content})
        return Step(results, invalid=invalid, errors=errors)

    def _check_call(self, name: str, arguments: dict[str, Any]) -> str | None:
        if name not in self._functions:
            return f"Error: there is no tool {name}. The tools are {', '.join(self._functions)}."
        try:
            inspect.signature(self._functions[name]).bind(**arguments)
        except TypeError as error:
            return f"Error: {name}: {error}"
        return None

    def _result(self, name: str, arguments: dict[str, Any]) -> str:
        value = self._functions[name](**arguments)
        if inspect.isawaitable(value):
            value = AsyncCall(lambda: value).result()
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _is_outage(error: BaseException | None) -> bool:
    """Whether a network, a service or the system failed. Clients wrap such errors in their own, so causes count."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        response = getattr(error, "response", None)
        statuses = (getattr(source, name, None) for source in (error, response) for name in ("status_code", "status"))
        if status := next((code for code in statuses if isinstance(code, int) and 400 <= code < 600), None):
            return status in _OUTAGE_STATUSES
        if isinstance(error, OSError):
            return not isinstance(error, _BAD_ARGUMENTS) and error.errno not in (errno.ENAMETOOLONG, errno.EINVAL)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return False


def _schema(function: Tool) -> dict[str, Any]:
    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException, NameError) as error:
        raise CoachError(
            f"the tool {function.__name__} needs type hints, and a docstring whose `Args:` describe each parameter: "
            f"{error}"
        ) from None


@dataclass(frozen=True, kw_only=True)
class ToolSettings(RewardConfig, DataConfig):
    """How the tasks are read and scored."""


def load_tools(
    tools: Tools,
    data: Any,
    *,
    tokenizer: PreTrainedTokenizerBase,
    reward: RewardSpec | Sequence[RewardSpec] = (),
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
    reward_set = RewardSet(rewards, config.reward_weights, config, world)
    world.warn(*check_rows(rewards, {"data": train, "eval_data": held_out}, config))
    splits = {"train": train} | ({"validation": held_out} if held_out else {})
    return partial(ToolEnvironment, toolbox, splits, reward_set, tokenizer)


def rewards_of(make_env: EnvironmentFactory) -> list[Reward]:
    """The rewards behind what `load_tools` gave. Any other environment has none."""
    return make_env.args[2].rewards if isinstance(make_env, partial) and make_env.func is ToolEnvironment else []


def _check_tasks(name: str, rows: Rows[Prompt], world: World) -> None:
    """Warn of what loading did to the rows, since the run itself sees only the names of tasks."""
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

    def __init__(
        self,
        toolbox: Toolbox,
        splits: Mapping[str, Rows[Prompt]],
        reward_set: RewardSet,
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        self._toolbox, self._splits, self.rewards, self._tokenizer = toolbox, splits, reward_set, tokenizer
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
            return self._toolbox.call(calls)
        if message.get("invalid_tool_call"):
            problem = (
                "Error: the tool call does not parse. Write it in the form that was shown, with a name and arguments."
            )
            return Step([{"role": "user", "content": problem}], invalid=True)
        return Step(done=True)

    def score(self, episodes: Sequence[Episode]) -> list[float | CoachError | None]:
        """The rewards' sum for each episode."""
        return [CoachError(result.error) if result.error else result.score for result in self.evaluate(episodes)]

    def evaluate(self, episodes: Sequence[Episode], state: TrainerState | None = None) -> list[RewardResult]:
        """As `score`, with each episode's incidents. The episodes of one task reach a reward in one call."""
        by_task: dict[Task, list[int]] = {}
        for index, episode in enumerate(episodes):
            by_task.setdefault(episode.task, []).append(index)
        samples = [self._completions(task, [episodes[i] for i in indices]) for task, indices in by_task.items()]
        scored = self.rewards.evaluate(samples, state=state)
        results = dict(zip(chain.from_iterable(by_task.values()), scored, strict=True))
        return [results[index] for index in range(len(episodes))]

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

    def _completions(self, task: Task, episodes: Sequence[Episode]) -> PromptCompletions:
        """A completion is all messages after the prompt, results of tools included. Its ids are those sampled."""
        prompt = self._prompt(task)
        return PromptCompletions(
            prompt,
            [episode.messages[len(prompt.content) :] for episode in episodes],
            [_sampled_ids(episode) for episode in episodes],
            [episode.ending == "done" and episode.turns not in episode.cut_turns for episode in episodes],
            [self._last_turn(episode) for episode in episodes],
        )

    def _last_turn(self, episode: Episode) -> DecodedTurn:
        if not episode.rows or not self.rewards.has_rule:
            return DecodedTurn()
        prefix, (continuation,) = episode.rows[-1].prefix, episode.rows[-1].continuations
        start = max((i + 1 for i, weight in enumerate(continuation.weights) if not weight), default=0)
        return decoded_turns(self._tokenizer, prefix + continuation.ids[:start], [continuation.ids[start:]])[0]


def _sampled_ids(episode: Episode) -> list[int]:
    continuations = (continuation for row in episode.rows for continuation in row.continuations)
    return [token for c in continuations for token in np.asarray(c.ids)[c.trained].tolist()]
