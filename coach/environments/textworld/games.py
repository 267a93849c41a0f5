"""The two kinds of game that TextWorld plays: Z-machine stories from `tw-make`, and ALFWorld's games in PDDL."""

import copy
import functools
import importlib
import json
import re
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

from coach.errors import CoachError

if TYPE_CHECKING:
    from textworld.envs import PddlEnv

LOCK = threading.Lock()
"""Held during every call of a game. TextWorld's parsers and the planner keep their state in globals."""


@dataclass(frozen=True)
class Feedback:
    """A game's answer to a command."""

    text: str
    won: bool = False
    lost: bool = False
    refused: bool = False


class Game(Protocol):
    """A game in progress."""

    instructions: str
    intro: str

    def send(self, command: str) -> Feedback:
        """Play one command."""

    def copy(self) -> Self:
        """Another game in the same state."""

    def walkthrough(self) -> list[str]:
        """Commands that should win a game that has just started, or none."""


def require(module: str, package: str) -> ModuleType:
    """An optional package."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise CoachError(f"these games need a package that is missing ({error}): pip install '{package}'") from None


# The interpreter reads a backslash as its own escape, a newline as more input, and punctuation as a chain of commands.
_PLAIN = re.compile(r"[a-z0-9][a-z0-9 '-]{0,150}")
# These write or read files, leave the game, reach TextWorld's own switches, or splice a word into the last command.
# The parser reads only the first nine letters of a word.
_OUTSIDE = re.compile(r"(?:(?:save|restore|restart|script|quit|q|oops|o)(?: |$)|transcrip|tw-)|.*\bthen\b")
_STATUS_LINE = re.compile(r"\n>[^\n]*\Z")


class ZMachineGame:
    """A `.z8` story with the `.json` file of the same name, in its own copy of the Frotz interpreter."""

    instructions = """You are playing a text game. Reach its goal with one command a turn, such as: look, inventory, \
go north, examine X, take X, take X from Y, drop X, put X on Y, insert X into Y, open X, close X, unlock X with Y, \
lock X with Y, eat X."""

    def __init__(self, file: Path) -> None:
        textworld = require("textworld", "textworld")
        _check_story(file)
        self._file = file
        self._commands: list[str] = []
        self._env = textworld.start(str(file), textworld.EnvInfos(extras=["walkthrough"]))
        self._env.seed(1)
        state = self._env.reset()
        self._walkthrough = list(state.get("extra.walkthrough") or ())
        # The banner is drawn with symbols alone, and would cost a thousand characters of context.
        self.intro = _clean_feedback(re.sub(r"\A[\s\\|/$_>]*\n", "", state.feedback))

    def send(self, command: str) -> Feedback:
        """Play one command, unless it is more than a move in the game."""
        command = " ".join(command.lower().removesuffix(".").split())
        if not _PLAIN.fullmatch(command) or _OUTSIDE.match(command):
            return Feedback("Error: give one command of the game, in plain words.", refused=True)
        self._commands.append(command)
        state, _, _ = self._env.step(command)
        return Feedback(_clean_feedback(state.feedback), state.won, state.lost)

    def copy(self) -> Self:
        """Another game in the same state. Playing the commands again is faster than TextWorld's own copy."""
        other = type(self)(self._file)
        for command in self._commands:
            other.send(command)
        return other

    def walkthrough(self) -> list[str]:
        """The commands that the generator stored."""
        return self._walkthrough


def _clean_feedback(feedback: str) -> str:
    return re.sub(r"\n\s*\n", "\n", _STATUS_LINE.sub("", feedback)).strip()


def _check_story(file: Path) -> None:
    """Frotz ends the whole process on a file that it cannot load."""
    story = file.read_bytes()
    # The header holds the version, the length in units of 8 bytes, and the sum of the bytes after it.
    length, checksum = 8 * int.from_bytes(story[26:28]), int.from_bytes(story[28:30])
    if story[:1] != b"\x08" or not 64 < length <= len(story) or sum(story[64:length]) % 2**16 != checksum:
        raise CoachError("it is not a whole Z-machine story of version 8")
    if not file.with_suffix(".json").is_file():
        raise CoachError(f"there is no {file.stem}.json beside it, which tw-make writes with each game")


_ARRIVAL = re.compile(r"\AYou arrive at loc \d+\. ")
_WELCOME = re.compile(r"\A-= Welcome.*\s*")
_PUT = re.compile(r"\Aput (.+) in/on (.+)\Z")


class PddlGame:
    """A `.tw-pddl` game: its facts, and the planner's operators that led to them.

    TextWorld gives each game its own 34 MB copy of the planner's library and never unloads it, and translates the game
    four times to start it. Here all games take turns on one library, and start as copies of one that has started.
    """

    instructions = """You are in a household. Do the task with one command a turn: go to Y, take X from Y, \
put X in/on Y, open Y, close Y, use X, clean X with Y, heat X with Y, cool X with Y, examine X, look, inventory. \
X is an object and Y a receptacle, each with its number. "Nothing happens" means that the command was not possible."""

    _loaded: ClassVar[tuple[str, tuple[int, ...]] | None] = None
    """The game and the operators that the library holds now."""

    def __init__(self, file: Path) -> None:
        self._env = _copy_env(_started_env(file))
        self._operators: tuple[int, ...] = ()
        self.intro = _WELCOME.sub("", self._env.state.feedback).replace("\n\n", "\n")

    def send(self, command: str) -> Feedback:
        """Play one command."""
        if command not in self._env.state.admissible_commands:
            # ALFWorld 0.4 renamed this command, and the published trajectories have the old words.
            command = _PUT.sub(r"move \1 to \2", command)
        self._load()
        PddlGame._loaded = None
        state, _, _ = self._env.step(command)
        if action := state["_last_action"]:
            self._operators += (action.id,)
        PddlGame._loaded = self._env._pddl_state.sas, self._operators
        return Feedback(_ARRIVAL.sub("", state.feedback), bool(state.won))

    def copy(self) -> Self:
        """Another game in the same state."""
        other = copy.copy(self)
        other._env = _copy_env(self._env)
        return other

    def walkthrough(self) -> list[str]:
        """The commands that the file holds, or else the planner's."""
        if self._env.walkthrough:
            return list(self._env.walkthrough)
        self._load()
        self._env.downward_lib.load_sas_replan(self._env._pddl_state.sas_replan.encode())
        return self._env._pddl_state.replan(self._env._entity_infos)

    def _load(self) -> None:
        sas, library = self._env._pddl_state.sas, self._env.downward_lib
        if PddlGame._loaded != (sas, self._operators):
            library.load_sas(sas.encode())
            for operator in self._operators:
                library.apply_operator(operator, None)
            PddlGame._loaded = sas, self._operators


def demangled(ids: Iterable[str]) -> dict[str, str]:
    """ALFWorld's names: `mug_bar_` and a position becomes `mug 1`, numbered from the last id in sorted order."""
    names: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for id_ in sorted(ids, reverse=True):
        kind, mangled, _ = id_.partition("_bar_")
        if mangled:
            kind += "basin" * ("basin" in id_)
            counts[kind] += 1
            names[id_] = f"{kind} {counts[kind]}"
    return names


@functools.cache
def _blank_env() -> "PddlEnv":
    require("fast_downward", "textworld[pddl]")
    return require("textworld.envs", "textworld[pddl]").PddlEnv()


@functools.lru_cache(maxsize=64)
def _started_env(file: Path) -> "PddlEnv":
    env, arguments = copy.copy(_blank_env()), sys.argv
    PddlGame._loaded = None
    try:
        env.load(json.loads(file.read_bytes()))
        for id_, name in demangled(env._entity_infos).items():
            env._entity_infos[id_].name = name
        env.reset()
    finally:
        sys.argv = arguments  # The translator puts its own there.
    return env


def _copy_env(env: "PddlEnv") -> "PddlEnv":
    """A step changes the facts in place, and replaces all else that it changes."""
    other = copy.copy(env)
    other._pddl_state = state = copy.copy(env._pddl_state)
    state._vars_by_name, state._var_counts = state._vars_by_name.copy(), state._var_counts.copy()
    state._facts, state._vars_by_type = _copy_sets(state._facts), _copy_sets(state._vars_by_type)
    return other


def _copy_sets(sets: dict[Any, set[Any]]) -> defaultdict[Any, set[Any]]:
    return defaultdict(set, {key: set(values) for key, values in sets.items()})
