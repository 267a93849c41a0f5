"""A folder of text games as an environment: one command a turn, and a reward of 1 for winning."""

import copy
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from coach.environments import react
from coach.environments.base import Message, Step, Task, check_split, drawn_split
from coach.environments.textworld.games import LOCK, Game, PddlGame, ZMachineGame, require
from coach.errors import CoachError

_FORMAT = "Reply with Thought: and your reasoning if you need it, then Action: and the command."
_INVALID_ACTION = "Error: write Action: and then one command."

_SUFFIXES = (".z8", ".tw-pddl")

_ALFWORLD = "json_2.1.1"
_FOLDERS = {"train": ("train",), "validation": ("validation", "valid", "valid_seen"), "test": ("test", "valid_unseen")}


class TextWorldEnvironment:
    """The games under the folder `path`: TextWorld's `.z8` and ALFWorld's `.tw-pddl`.

    A task is a game's path under that folder. `splits` names the subfolder of each split, where the usual names do not.
    """

    max_turns = 20
    stop_strings = react.STOP_STRINGS

    def __init__(
        self, path: str | Path, *, splits: Mapping[str, str] | None = None, instructions: str | None = None
    ) -> None:
        if splits is not None and not (isinstance(splits, Mapping) and all(type(n) is str for n in splits.values())):
            raise CoachError(f"splits must give a folder for each split, as in {{test: valid_seen}}, not {splits!r}")
        with LOCK:
            self._root, self._games = find_games(Path(path).resolve(), tuple((splits or {}).items()))
            if any(game.endswith(".tw-pddl") for game in self._games):
                require("fast_downward", "textworld[pddl]")
            require("textworld", "textworld")
        self._instructions = instructions
        self._game: Game | None = None

    def tasks(self, split: str) -> list[Task]:
        """The games of `split`, in the order of their paths."""
        check_split(split)
        return [game for game, its_split in self._games.items() if its_split == split]

    def reset(self, task: Task) -> list[Message]:
        """Start `task`."""
        with LOCK:
            self._game = game = self._start(task)
        default = f"{game.instructions}\n{_FORMAT}"
        return react.opening(default if self._instructions is None else self._instructions, game.intro)

    def step(self, message: Message) -> Step:
        """Play the turn's command."""
        if not self._game:
            raise CoachError("call reset before step")
        if not (command := react.action_of(message)):
            return Step(react.observation(_INVALID_ACTION), invalid=True)
        with LOCK:
            feedback = self._game.send(command)
        done = feedback.won or feedback.lost
        return Step(react.observation(feedback.text), float(feedback.won), done, invalid=feedback.refused)

    def expert(self, task: Task) -> list[str] | None:
        """The game's walkthrough, or None if that does not win within the limit of turns."""
        turns = []
        with LOCK:
            game = self._start(task)
            for command in game.walkthrough()[: self.max_turns]:
                turns.append(f"Action: {command}")
                if game.send(command).won:
                    return turns
        return None

    def copy(self) -> Self:
        """Another environment in the same state."""
        other = copy.copy(self)
        with LOCK:
            other._game = self._game.copy() if self._game else None
        return other

    def close(self) -> None:
        """Let go of the game, which unloads its interpreter."""
        with LOCK:
            self._game = None

    def _start(self, task: Task) -> Game:
        if task not in self._games:
            raise CoachError(f"there is no game {task!r}: a task is a game's path under {self._root}")
        file = self._root / str(task)
        try:
            return ZMachineGame(file) if file.suffix == ".z8" else PddlGame(file)
        except (Exception, SystemExit) as error:  # The PDDL translator exits on some faults.
            cause = error if isinstance(error, CoachError) else f"{type(error).__name__}: {error}"
            raise CoachError(f"{file}: cannot start the game: {cause}") from error


@functools.cache
def find_games(path: Path, chosen: tuple[tuple[str, str], ...]) -> tuple[Path, dict[str, str]]:
    """The folder that holds the splits, and the split of each game by its path under that folder."""
    root = path / _ALFWORLD if (path / _ALFWORLD).is_dir() else path
    if not root.is_dir():
        raise CoachError(f"there is no folder {path}")
    folders = dict(chosen) or {
        split: name for split, names in _FOLDERS.items() for name in reversed(names) if (root / name).is_dir()
    }
    draw = functools.partial(drawn_split, "textworld", validation_share=0.1, test_share=0.2)
    games = {} if folders else {game: draw(game) for game in _games(root, root)}
    for split, name in folders.items():
        check_split(split)
        if not (paths := _games(root, root / name)):
            raise CoachError(f"{root / name} holds no game: a game's name ends in {' or '.join(_SUFFIXES)}")
        if shared := games.keys() & paths:
            raise CoachError(f"{min(shared)} is in two splits: give each split a folder of its own")
        games |= dict.fromkeys(paths, split)
    if not games:
        raise CoachError(f"{root} holds no game: a game's name ends in {' or '.join(_SUFFIXES)}")
    return root, games


def _games(root: Path, folder: Path) -> list[str]:
    files = (file for file in folder.rglob("*") if file.suffix in _SUFFIXES and not file.name.startswith("."))
    return sorted(file.relative_to(root).as_posix() for file in files if file.suffix == ".z8" or _is_played(file))


def _is_played(file: Path) -> bool:
    """ALFWorld leaves out the games that it could not solve, and the tasks with a movable receptacle or slicing."""
    task = file.parent.parent.name
    if file.name == "game.tw-pddl" and ("movable" in task or "Sliced" in task):
        return False
    try:
        game = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise CoachError(f"{file}: cannot read the game: {error}") from None
    if not isinstance(game, dict) or not {"pddl_domain", "pddl_problem", "grammar"} <= game.keys():
        raise CoachError(f"{file}: a game needs pddl_domain, pddl_problem and grammar")
    return bool(game.get("solvable", True))
