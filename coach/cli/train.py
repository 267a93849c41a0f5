"""The commands that train. They end by saying what to run next, with private settings taken from config.yaml."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from coach.agents.config import AgentCommand
from coach.algorithms import Algorithm
from coach.cli.terminal import note, show
from coach.config.rollouts import EnvironmentConfig
from coach.jobs.job import Job
from coach.jobs.settings import TrainCommand
from coach.runs.command import coach_program
from coach.runs.settings import shown
from coach.strategies import Strategy

Settings = TrainCommand | AgentCommand

_EPISODE_SETTINGS = ("env", "env_args", "max_new_tokens", "max_turns", "max_length")


def train(algorithm: type[Algorithm[Any]], settings: TrainCommand) -> None:
    """Run `algorithm`, or print its dry run."""
    job = Job(algorithm, settings)
    show(job.dry_run_report)
    if not settings.dry_run:
        job.run()
    if not (settings.dry_run or job.samples_only):
        say_next(job.name, job.settings, job.strategy, chat=job.is_chat)


def agent(settings: AgentCommand) -> None:
    """Run the IPR pipeline, or print its dry run."""
    from coach.agents.pipeline import pipeline_for  # other commands need none of it

    pipeline, dry_run_report = pipeline_for(settings)
    show(dry_run_report)
    if not settings.dry_run:
        with pipeline:
            pipeline.run()
        say_next("agent", replace(settings, output=pipeline.config.output), pipeline.strategy)


def say_next(name: str, settings: Settings, strategy: Strategy, chat: bool = True) -> None:
    """Suggest commands for the model that a run wrote. With `chat` it was trained on conversations."""
    if strategy.rank == 0 and settings.progress:
        commands = (shlex.join([*coach_program(ranks=False), *command]) for command in _commands(name, settings, chat))
        note("\n  ".join(["Next:", *commands]))


def _commands(name: str, settings: Settings, chat: bool) -> Iterator[list[str]]:
    model = str(Path(str(settings.output), "adapter" if getattr(settings, "adapter_only", False) else "model"))
    trust = ["--trust_remote_code"] * settings.trust_remote_code
    if name == "rm":
        yield ["eval", "--pretrain", model, "--data", "PAIRS", *trust]
        yield ["ppo", *_flags(settings, "pretrain", "revision", "base"), "--reward", model, "--data", "PROMPTS", *trust]
    elif isinstance(settings, EnvironmentConfig) and settings.env and settings.env != "tools":
        greedy = ["--temperature=0"] if name == "agent" else []  # as a pipeline plays its tests
        yield ["eval", "--pretrain", model, *_flags(settings, *_EPISODE_SETTINGS), *greedy, *trust]
    else:
        yield ["generate", "--pretrain", model, *(["--chat"] if chat else ["--prompt", "TEXT"]), *trust]
    if name == "sft":
        yield ["dpo", "--pretrain", model, "--data", "PAIRS", *trust]


def _flags(settings: Settings, *names: str) -> list[str]:
    values = {name: value for name in names if (value := getattr(settings, name))}
    private = [name for name, value in values.items() if shown(name, value) != value]
    config = ["--config", f"{Path(str(settings.output), 'config.yaml')}:{','.join(private)}"] if private else []
    return [*config, *(f"--{name}={value}" for name, value in values.items() if name not in private)]
