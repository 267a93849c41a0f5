"""The shell command that resumes a run."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_running: list[str | None] = []


@contextmanager
def running(command: str | None) -> Iterator[None]:
    """The block is the work of `coach COMMAND`. With None, no command would resume it."""
    _running.append(command)
    try:
        yield
    finally:
        _running.pop()


def resume_command(run: str | Path, *flags: str, config: str = "config.yaml") -> str | None:
    """What starts the run in the folder `run` again as this process was started, with `flags`.

    A command takes its settings from the run's file `config`, so it shows no private value. A script's own command is
    given only if it needs no `flags`, and holds nothing but flags, numbers and `run`. Otherwise there is None.
    """
    if _running and not _running[-1]:
        return None
    if _running:
        words = [*coach_program(), _running[-1], "--config", Path(run, config), "--output", run]
        return shlex.join(map(str, [*words, *flags]))
    if flags or not hasattr(sys.modules["__main__"], "__file__") or hasattr(sys, "ps1"):
        return None
    harmless = re.compile(rf"--?[a-z][\w-]*|(--[a-z][\w-]*=)?({re.escape(str(run))}|-?\d{{,5}}(\.\d+)?(e-?\d+)?)")
    if not all(map(harmless.fullmatch, sys.argv[1:])):
        return None
    return shlex.join([*(_torchrun() or [_short(sys.orig_argv[0])]), *_script(), *sys.argv[1:]])


def coach_program(*, ranks: bool = True) -> list[str]:
    """The words before a command's name: `coach`, `python -m coach`, or with `ranks` this process's torchrun."""
    if ranks and (launcher := _torchrun()):
        return [*launcher, "-m", "coach"]
    if Path(sys.argv[0]).name == "coach":
        return [_short(sys.argv[0])]
    beside = Path(sys.executable).with_name("coach")
    return ["coach"] if _short(str(beside)) == "coach" else [_short(sys.orig_argv[0]), "-m", "coach"]


def _script() -> list[str]:
    """`file.py` or `-m module`, without the interpreter's own options."""
    words = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    return words[-2:] if words[-2:-1] == ["-m"] else words[-1:]


def _torchrun() -> list[str]:
    """The launcher with its options, or nothing if this process is none of its ranks."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return []
    with suppress(OSError):
        parent = os.fsdecode(Path(f"/proc/{os.getppid()}/cmdline").read_bytes()).split("\0")[:-1]
        arguments = [*_script(), *sys.argv[1:]]
        words = parent[: -len(arguments)]
        if parent[-len(arguments) :] == arguments and any(
            word.endswith(("torchrun", ".distributed.run", "coach.launch")) for word in words[1:3]
        ):
            program, *options = words[1:] if Path(words[1]).name == "torchrun" else words
            return [_short(program), *options]
    # Without /proc, or behind a wrapper, the variables that torchrun sets say the same.
    hosts, ranks = os.environ.get("GROUP_WORLD_SIZE", "1"), os.environ.get("LOCAL_WORLD_SIZE", "1")
    rendezvous = {"node_rank": "GROUP_RANK", "master_addr": "MASTER_ADDR", "master_port": "MASTER_PORT"}
    options = [f"--nnodes={hosts}", *(f"--{flag}={os.environ.get(name)}" for flag, name in rendezvous.items())]
    program = _short(str(Path(sys.executable).with_name("torchrun")))
    return [program, *(["--standalone"] if hosts == "1" else options), f"--nproc_per_node={ranks}"]


def _short(program: str) -> str:
    """The program's bare name if the PATH leads to it, and otherwise its path."""
    on_path = shutil.which(name := Path(program).name)
    return name if on_path and Path(on_path).parent.resolve() == Path(program).parent.resolve() else program
