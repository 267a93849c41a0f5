"""Whose fault a tool's failure is, what the rules make of an episode's last turn, and a step that hangs."""

import signal
import subprocess
import sys
import urllib.error
from copy import deepcopy
from types import SimpleNamespace

import pytest

from coach import CoachError
from coach.environments import Start
from coach.rollouts.responders import sample_of
from coach.rollouts.statistics import RolloutWarnings, summarise
from tests.data.helpers import chat_tokenizer
from tests.environments.scripted import actor_for, play, play_script, writing
from tests.environments.test_tools import episode_of, hermes, tools_env


def raising(error):
    def add(a: int) -> int:
        """Adds.

        Args:
            a: One.
        """
        raise error

    return add


def wrapped(cause):
    error = RuntimeError("the client failed")
    error.__cause__ = cause
    return error


def with_status(status):
    error = RuntimeError("the service said no")
    error.response = SimpleNamespace(status_code=status)
    return error


def test_a_tool_that_always_raises_is_shown_and_counted(caplog):
    call = hermes("add", a=3) + "<|im_end|>"
    episode, _ = episode_of(chat_tokenizer("chatml"), call, call, tools=raising(KeyError("no such key")))
    assert (episode.ending, episode.scored, episode.reward) == ("turns", True, 0)
    assert summarise([sample_of(0, episode)])["tool_errors"] == 2
    RolloutWarnings(lambda _: False, False).check(1, [sample_of(0, episode)])
    assert caplog.text.count("the tool add raised KeyError: 'no such key'") == 2
    assert "max_turns" not in caplog.text


@pytest.mark.parametrize(
    ("error", "outage"),
    [
        (ValueError("bad"), False),
        (FileNotFoundError("a.txt"), False),
        (with_status(404), False),
        (urllib.error.HTTPError("", 400, "bad", None, None), False),
        (with_status(503), True),
        (ConnectionRefusedError(), True),
        (wrapped(TimeoutError()), True),
    ],
)
def test_a_failure_of_the_infrastructure_is_left_out_unless_it_has_a_penalty(error, outage):
    tokenizer = chat_tokenizer("chatml")
    tool = raising(error)
    make, actor = tools_env(tools=tool), actor_for("llama", len(tokenizer), 4096)
    task, answer = make().tasks("train")[0], {"role": "assistant", "content": "7"}
    with writing(tokenizer, hermes("add", a=3) + "<|im_end|>", "7<|im_end|>"):
        for penalty in (None, 2):
            wanted = [Start(task, 0), Start(task, 0, (answer,))]
            episode, _ = play(make, wanted, actor, tokenizer, max_new_tokens=99, error_penalty=penalty)
            metrics = summarise([sample := sample_of(0, episode)])
            assert sample.score == ((penalty and -penalty) if outage else 1)
            assert (metrics["ending/error"], metrics["tool_errors"]) == (outage, not outage)
            assert (metrics["left_out"], metrics["reward_failures"]) == (outage and not penalty, 0)


@pytest.mark.parametrize(
    ("style", "turn", "limit", "reward"),
    [
        ("chatml", "It is 7<|im_end|>", 99, 1),
        ("chatml", "7 at first and then we must<|im_end|>", 3, 0),
        ("chatml", f"I think 7 {hermes('add', a=6)}<|im_end|>", 99, 0),
        ("r1", "maybe 7<eos>", 99, 0),
        ("r1", "maybe 8</think>7<eos>", 99, 1),
    ],
    ids=["answer", "cut off", "out of turns", "thought that the template opened", "closed"],
)
def test_a_rule_grades_only_a_finished_last_turn(style, turn, limit, reward):
    tokenizer = chat_tokenizer(style)
    make = tools_env(tokenizer, reward="gsm8k")
    episode, _ = play_script(make, tokenizer, turn, task=make().tasks("train")[0], max_turns=1, max_new_tokens=limit)
    assert (episode.reward, episode.cut_turns) == (reward, (1,) if limit == 3 else ())


HOLDS_THE_LOCK = """
import re
from coach import watchdog
from coach.environments import EpisodeConfig
from coach.environments.pool import EnvironmentPool, State
from types import SimpleNamespace

watchdog.REMINDER_SECONDS = 0.5
env = SimpleNamespace(tasks=print, reset=print, close=print, step=lambda _: re.match("(a+)+b", "a" * 99))
pool, state = EnvironmentPool(lambda: env, EpisodeConfig(stall_timeout=0.5)), State(env)
pool.wait_for_step(pool.step(state, {}), state)
"""


def test_a_step_that_holds_the_interpreters_lock_is_named_and_ends_the_process():
    done = subprocess.run([sys.executable, "-c", HOLDS_THE_LOCK], capture_output=True, text=True, timeout=120)
    assert done.returncode == -signal.SIGKILL
    assert "still waiting for the environment's step" in done.stderr
    assert "coach: error: the environment's step completed nothing" in done.stderr


def test_what_the_rows_and_the_template_lack_is_said(caplog):
    tokenizer = deepcopy(chat_tokenizer("chatml"))
    for _ in range(2):
        episode_of(tokenizer, "7<|im_end|>", data=[{"prompt": "3 and 4?", "hint": "add"}])
    assert caplog.text.count("In episodes: ") == 1
    assert "For rewards only: hint (1 row)" in caplog.text
    begun = [{"role": "user", "content": "3 and 4?"}, {"role": "assistant", "content": "It is"}]
    with pytest.raises(CoachError, match="ends in the start of a reply"):
        tools_env(data=[{"prompt": begun}])
