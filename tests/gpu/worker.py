"""A process that runs checks, and what a check is given. It imports no torch itself."""

import faulthandler
import logging
import os
import pkgutil
import signal
import sys
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path


class Skipped(Exception):
    """The check cannot run here, for the reason given."""


@dataclass
class Context:
    """A check's first argument. The check runs in an empty folder, and passes unless it raises."""

    gpu: bool
    shared: Path
    """A folder that lasts until the command ends."""
    compile: str | None
    profile: bool
    earlier: dict
    """The figures in the results file, by check."""
    connection: Connection | None = None

    @property
    def settings(self):
        """The command's options that every run gets."""
        return {} if self.compile is None else {"compile": {"true": True, "false": False}.get(self.compile, "auto")}

    def report(self, **figures):
        """These reach the results file at once, so that a later crash or hang does not lose them."""
        rounded = {name: float(f"{value:.4g}") for name, value in figures.items() if isinstance(value, float)}
        self.send("figures", figures | rounded)

    def finish(self, last_part):
        """Run `last_part` and end the process, where returning would wait for gigabytes that nobody reads."""
        self.send("ended", _outcome(last_part))
        os._exit(0)

    def send(self, kind, content):
        sys.stdout.flush()
        sys.stderr.flush()
        self.connection.send((kind, content))


class _Warnings(logging.Handler):
    """A run that goes without a kernel still passes, and only its warning shows that."""

    def __init__(self, connection):
        super().__init__(logging.WARNING)
        self._connection = connection

    def emit(self, record):
        self._connection.send(("warning", record.getMessage()[:500]))


def serve(connection, log, variables):
    """Run each check that arrives on `connection`. All output goes to the file `log`."""
    os.setsid()
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    os.environ.update(variables)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    faulthandler.enable(2)
    faulthandler.register(signal.SIGUSR1, 2)
    if "torch" in sys.modules and "OMP_NUM_THREADS" in variables:  # it was imported before the fork
        sys.modules["torch"].set_num_threads(int(variables["OMP_NUM_THREADS"]))
    logging.getLogger("coach").addHandler(_Warnings(connection))
    try:
        while True:
            _run(connection, *connection.recv())
    finally:
        os._exit(0)


def _run(connection, function, arguments, context, folder):
    context.connection = connection
    os.chdir(folder)
    context.send("ended", _outcome(lambda: pkgutil.resolve_name(function)(context, **arguments)))


def _outcome(work):
    try:
        work()
    except Skipped as reason:
        return "skipped", str(reason)
    except BaseException:
        return "failed", traceback.format_exc()
    return "passed", None
