"""Paged attention against plain attention: in torch's operators, in Triton's interpreter, and on a GPU."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from coach.sampling.attention import by_page
from tests import launch
from tests.sampling import kernel_cases
from tests.sampling.kernel_cases import CASES, check, check_kernel

TRITON = Path(sys.prefix) / "triton-3.6"


def with_triton(mode, **variables):
    if not (find_spec("triton") or TRITON.exists()):
        pytest.skip("Triton is not installed; `make test` installs it")
    paths = [str(launch.ROOT), *([] if find_spec("triton") else [str(TRITON)])]
    env = os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}
    status, output = launch.run([sys.executable, "-m", kernel_cases.__name__, mode], env=env)
    assert status == 0, output
    return output.splitlines()


@pytest.mark.parametrize("name", CASES)
def test_attention_by_page_equals_plain_attention(name):
    check(by_page, **CASES[name])


def test_so_does_the_kernel_in_tritons_interpreter():
    assert with_triton("interpret", TRITON_INTERPRET="1")[-len(CASES) :] == list(CASES)


def test_the_kernel_builds_for_an_h100(tmp_path):
    built = [line.split() for line in with_triton("build", TRITON_CACHE_DIR=str(tmp_path))[-2:]]
    assert [name for name, *_ in built] == ["_attend", "_merge"]
    assert all(int(code) > 0 and int(shared) < 64 * 2**10 for _, code, shared in built)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        *CASES.values(),
        {"past": [3000, 129, -1, 4095], "page": 64, "size": 128, "dtype": torch.bfloat16},
        {"past": [700, 64], "page": 64, "size": 256, "window": 300},
    ],
)
def test_so_does_the_kernel_on_a_gpu(case):
    check_kernel("cuda", **case)
    check(by_page, "cuda", **case)
