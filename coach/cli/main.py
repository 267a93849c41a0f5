"""`coach COMMAND`: parses the command's settings and runs it."""

import argparse
import gc
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from coach.cli import terminal
from coach.cli.flags import find_setting, parse_settings
from coach.config.base import Config, suggestion
from coach.config.model import loading_pretrain
from coach.config.strategy import with_memory_advice
from coach.errors import CoachError, exit_on_error
from coach.registry import ALGORITHMS

if TYPE_CHECKING:
    from coach.algorithms import Algorithm


class Command(NamedTuple):
    """Its settings and its function are only named, so that `--help` and a misspelt flag wait for few imports."""

    summary: str
    settings: str = ""
    """Empty where they follow from an algorithm."""
    function: str = "train:train"


COMMANDS = {name: Command(summary) for name, (_, summary) in ALGORITHMS.items()} | {
    "train": Command("train with an algorithm of your own: --algorithm file.py:Name"),
    "agent": Command(
        "train an agent with IPR: SFT, then rounds of exploring and learning from pairs",
        "coach.agents.config:AgentCommand",
        "train:agent",
    ),
    "eval": Command(
        "measure a model: its loss, pair accuracy, reward, or the similarity of its summaries",
        "coach.cli.settings:EvalCommand",
        "inference:evaluate",
    ),
    "generate": Command(
        "respond to a prompt, to a file of prompts, or in a chat",
        "coach.cli.settings:GenerateCommand",
        "inference:generate",
    ),
    "export": Command(
        "write a checkpoint or an adapter as a transformers folder", "coach.cli.settings:ExportCommand", "files:export"
    ),
    "data": Command("show what a file will be trained on as", "coach.cli.settings:DataCommand", "data:run"),
    "report": Command(
        "write one HTML page about a run, or about several side by side",
        "coach.cli.settings:ReportCommand",
        "files:report",
    ),
}


@exit_on_error()
def main(argv: Sequence[str] | None = None) -> None:
    """Run the command that `argv` names."""
    argv = sys.argv[1:] if argv is None else argv
    terminal.escape_unencodable_output()
    name = _command_name(argv[0] if argv else "--help")
    terminal.set_up_warnings()
    with _importing("torch"):
        settings_class, algorithm = settings_of(name, argv[1:])
    description = algorithm.__doc__ if algorithm and name == "train" else None
    settings = parse_settings(
        settings_class, argv[1:], prog=f"coach {name}", description=description or COMMANDS[name].summary
    )
    sys.excepthook = terminal.show_traceback
    from coach.runs.command import running  # its package is slow to import

    with _importing("transformers"):
        function = pkgutil.resolve_name(f"coach.cli.{COMMANDS[name].function}")
    with with_memory_advice(settings), loading_pretrain(settings), running(name):
        function(*filter(None, [algorithm]), settings)


@contextmanager
def _importing(module: str) -> Iterator[None]:
    """Around the first import of `module`. Its objects last as long as the process, so collections only cost time."""
    if module in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def settings_of(name: str, argv: Sequence[str] = ()) -> tuple[type[Config], "type[Algorithm[Any]] | None"]:
    """The class of a command's settings, and its algorithm if it has one. That of `train` is named in `argv`."""
    if COMMANDS[name].settings:
        return pkgutil.resolve_name(COMMANDS[name].settings), None
    from coach.jobs.settings import AlgorithmSetting, command_settings, load_algorithm  # it imports torch

    if name != "train":
        return command_settings(algorithm := load_algorithm(name)), algorithm
    if spec := find_setting("algorithm", argv):
        return command_settings(algorithm := load_algorithm(spec), AlgorithmSetting), algorithm
    if {"--help", "-h"}.isdisjoint(argv):
        raise CoachError("coach train needs --algorithm file.py:Name")
    return AlgorithmSetting, None


def _command_name(word: str) -> str:
    if not word.startswith("-") and word not in COMMANDS:
        advice = suggestion(word, COMMANDS) or f": choose from {', '.join(COMMANDS)}"
        raise CoachError(f"unknown command {word!r}{advice}")
    epilog = "`coach COMMAND --help` explains a command's flags."
    parser = argparse.ArgumentParser(prog="coach", description="Post-training for language models.", epilog=epilog)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        commands.add_parser(name, help=command.summary)
    return parser.parse_args([word]).command
