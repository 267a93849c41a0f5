"""What to run after a training command. A private setting is not shown, but taken from the run's config.yaml."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from coach.cli.terminal import note
from coach.config.commands.training import AgentCommand, RMCommand, SFTCommand, TrainCommand
from coach.config.rollouts import EnvironmentConfig
from coach.runs.command import coach_program
from coach.runs.settings import shown
from coach.strategies import Strategy

_EPISODE_SETTINGS = ("env", "env_args", "max_new_tokens", "max_turns", "max_length")


def say_next(settings: TrainCommand | AgentCommand, strategy: Strategy, chat: bool = True) -> None:
    """Suggest commands for the model that a run wrote. With `chat` it was trained on conversations."""
    if strategy.rank == 0 and settings.progress:
        commands = (shlex.join([*coach_program(ranks=False), *command]) for command in _commands(settings, chat))
        note("\n  ".join(["Next:", *commands]))


def _commands(settings: TrainCommand | AgentCommand, chat: bool) -> Iterator[list[str]]:
    model = str(Path(str(settings.output), "adapter" if getattr(settings, "adapter_only", False) else "model"))
    trust = ["--trust_remote_code"] * settings.trust_remote_code
    if isinstance(settings, RMCommand):
        yield ["eval", "--pretrain", model, "--data", "PAIRS", *trust]
        yield ["ppo", *_flags(settings, "pretrain", "revision", "base"), "--reward", model, "--data", "PROMPTS", *trust]
    elif isinstance(settings, EnvironmentConfig) and settings.env and settings.env != "tools":
        greedy = ["--temperature=0"] if isinstance(settings, AgentCommand) else []  # as a pipeline plays its tests
        yield ["eval", "--pretrain", model, *_flags(settings, *_EPISODE_SETTINGS), *greedy, *trust]
    else:
        yield ["generate", "--pretrain", model, *(["--chat"] if chat else ["--prompt", "TEXT"]), *trust]
    if isinstance(settings, SFTCommand):
        yield ["dpo", "--pretrain", model, "--data", "PAIRS", *trust]


def _flags(settings: TrainCommand | AgentCommand, *names: str) -> list[str]:
    given = {name: value for name in names if (value := getattr(settings, name))}
    private = [name for name, value in given.items() if shown(name, value) != value]
    config = ["--config", f"{Path(str(settings.output), 'config.yaml')}:{','.join(private)}"] if private else []
    return [*config, *(f"--{name}={value}" for name, value in given.items() if name not in private)]
