"""Results go to standard output, and all else to standard error."""

import io
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterable
from types import TracebackType

from tqdm import tqdm


class _TqdmHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(self.format(record))


def escape_unencodable_output() -> None:
    """A terminal may lack a character that a config, a row or a response has."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def set_up_warnings() -> None:
    """Show each warning once, as a plain line. Call it before the libraries are imported."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.basicConfig(format="%(message)s", handlers=[_TqdmHandler()])
    if os.environ.get("RANK", "0") != "0":  # rank 0 gives the same warnings
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")


def show_traceback(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """For `sys.excepthook`. An error in a user's code may quote one of its arguments."""
    from coach.plugins import redacted  # it imports numpy, for which `--help` should not wait

    sys.stderr.write(redacted("".join(traceback.format_exception(kind, error, trace))))


def show(lines: Iterable[str]) -> None:
    """Print results. The command ends once their reader, such as `head`, has what it wants."""
    try:
        sys.stdout.writelines(f"{line}\n" for line in lines)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again as it flushes at exit
        sys.exit(0)


def note(text: str) -> None:
    """Print a remark on standard error."""
    tqdm.write(text, file=sys.stderr)
