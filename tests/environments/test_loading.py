import subprocess
import sys

import pytest

from coach import CoachError
from coach.environments import load_environment
from coach.environments.base import build_environment
from tests.environments.scripted import Count, said
from tests.launch import ROOT

GUESS = f"{ROOT}/examples/own_environment.py:Guess"
OWN = """
from tests.environments.scripted import Count

class Needs(Count):
    def __init__(self, size, colour="red"):
        self.size = 10 // size

class Half:
    def reset(self, task): ...
    def step(self, message): ...

def make(size):
    return Needs(size) if size else "nothing"
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "broken.py").write_text("import no_such_package")
    return tmp_path


def test_the_example_plays_with_its_arguments():
    make = load_environment(GUESS, highest=10)
    env = make()
    assert env is not make()
    assert [env.tasks(split) for split in ("train", "validation", "test")] == [[1, 2, 5, 6, 7, 10], [3, 8], [4, 9]]
    assert "from 1 to 10" in env.reset(4)[0]["content"]
    low, high, none, right = map(env.step, said("2", "Is it 7?", "hm", "4"))
    assert [step.messages[0]["content"] for step in (low, high)] == ["Higher.", "Lower."]
    assert (none.invalid, none.done, right.reward, right.done) == (True, False, 1, True)


def test_a_class_a_function_or_a_name(own):
    assert build_environment(load_environment(f"{own}/own.py:make", size=2)).size == 5
    assert isinstance(build_environment(load_environment(Count)), Count)
    shop = build_environment(load_environment("shop", products=40, goals=20, test=3, validation=2))
    assert len(shop.tasks("test")) == 3


@pytest.mark.parametrize(
    ("spec", "args", "message"),
    [
        (
            "shopp",
            {},
            "unknown environment 'shopp': choose from sql, shop, textworld, openenv, tools, or give file.py:Class",
        ),
        ("@own.py", {}, "must name a file and something in it"),
        ("@other.py:Needs", {}, "there is no file"),
        ("@own.py:Need", {}, "has no function or class 'Need'; it has Needs, Half, make"),
        ("@broken.py:Needs", {}, "failed as it was imported: ModuleNotFoundError"),
        ("@own.py:Half", {}, "lacks tasks and close"),
        ("@own.py:Needs", {}, "takes size, colour, but missing a required argument: 'size': check env_args"),
        ("@own.py:Needs", {"sise": 1}, "takes size, colour, but got an unexpected keyword argument 'sise'"),
        ("@own.py:Needs", {"size": 0}, r"(?s)cannot be built: ZeroDivisionError.*own\.py\", line 6"),
        ("@own.py:make", {"size": 0}, "the environment str lacks tasks and reset and step and close"),
        ("sql", {}, "missing a required argument: 'path'"),
        (Count(), {}, "give a class or a function that builds one, not Count"),
    ],
)
def test_what_cannot_be_loaded_is_named(own, spec, args, message):
    with pytest.raises(CoachError, match=message):
        build_environment(load_environment(spec.replace("@", f"{own}/") if isinstance(spec, str) else spec, **args))


def test_an_environment_is_written_without_importing_torch():
    code = f"import sys, coach.environments as e; e.load_environment({GUESS!r})(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, timeout=120)
