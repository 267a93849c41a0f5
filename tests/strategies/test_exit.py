"""gloo's workers abort a process that shuts down before they have let go of their tensors."""

import sys

import pytest

from tests import launch

SCRIPT = "tests/strategies/exit_script.py"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows what threads do")


@pytest.mark.parametrize(
    "case",
    [
        ("colossalai_gemini",),
        ("colossalai_zero2", "error"),
        ("fsdp", "own group", "destroyed"),
        ("ddp", "own group", "busy"),
    ],
    ids=", ".join,
)
def test_a_process_outlasts_gloos_workers(case):
    status, output = launch.run(launch.python(SCRIPT, *case))
    output = output.partition("nanobind: leaked")[0]  # Triton 3.9 says so at every exit
    assert (status, output.splitlines()[-1]) == (3 if "error" in case else 0, "let go"), output


def test_ranks_outlast_the_workers_of_every_group():
    status, output = launch.run(launch.torchrun(2, SCRIPT, "naive"))
    assert (status, output.count("let go")) == (0, 2), output
