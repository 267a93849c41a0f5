"""`coach COMMAND`: parses the command's settings and runs it."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence
from typing import NamedTuple

from coach.cli import terminal
from coach.cli.flags import parse_settings
from coach.config.base import Config, suggestion
from coach.config.commands import files, inference, training
from coach.config.model import loading_pretrain
from coach.config.strategy import naming_savings
from coach.errors import CoachError, exit_on_error


class Command(NamedTuple):
    """`function` is only named. It imports torch, for which `--help` and a misspelt flag should not wait."""

    settings: type[Config]
    function: str
    summary: str


COMMANDS = {
    "sft": Command(training.SFTCommand, "offline:sft", "fine-tune a model on texts or conversations"),
    "rm": Command(training.RMCommand, "offline:rm", "train a reward model on pairs"),
    "dpo": Command(training.DPOCommand, "offline:dpo", "train a policy on pairs with DPO"),
    "ppo": Command(training.PPOCommand, "online:ppo", "train a policy with PPO against a reward"),
    "grpo": Command(
        training.GRPOCommand, "online:grpo", "train a policy with GRPO against a reward, or in an environment"
    ),
    "trpa": Command(training.TRPACommand, "online:trpa", "train a policy with TRPA on the levels of its responses"),
    "agent": Command(
        training.AgentCommand,
        "agent:run",
        "train an agent with IPR: SFT, then rounds of exploring and learning from pairs",
    ),
    "eval": Command(
        inference.EvalCommand,
        "eval:run",
        "measure a model: its loss, pair accuracy, reward, or the similarity of its summaries",
    ),
    "generate": Command(
        inference.GenerateCommand, "generate:run", "respond to a prompt, to a file of prompts, or in a chat"
    ),
    "export": Command(files.ExportCommand, "export:run", "write a checkpoint or an adapter as a transformers folder"),
    "data": Command(files.DataCommand, "data:run", "show what a file will be trained on as"),
    "report": Command(
        files.ReportCommand, "report:run", "write one HTML page about a run, or about several side by side"
    ),
}


@exit_on_error()
def main(argv: Sequence[str] | None = None) -> None:
    """Run the command that `argv` names."""
    argv = sys.argv[1:] if argv is None else argv
    terminal.escape_what_cannot_be_shown()
    name = _command_name(argv[0] if argv else "--help")
    command = COMMANDS[name]
    settings = parse_settings(command.settings, argv[1:], prog=f"coach {name}", description=command.summary)
    terminal.set_up_warnings()
    sys.excepthook = terminal.show_traceback
    from coach.runs.command import running  # its package is slow to import

    with naming_savings(settings), loading_pretrain(settings), running(name):
        pkgutil.resolve_name(f"coach.cli.{command.function}")(settings)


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
