"""Which edits of a user's code change its fingerprint."""

import os
import runpy
import subprocess
import sys
from functools import partial
from itertools import count
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest

import coach
from coach.plugins import load_plugin, with_arguments
from coach.runs import definitions
from coach.runs.fingerprints import argument_fingerprints, code_fingerprint

ROOT = Path(__file__).parents[2]
FILES = {
    "r.py": '''
import contextlib, functools, os, re
from pathlib import Path
import near_N
from pack_N.inner import deep

KEY = os.environ.get("A_KEY")
HERE = Path(__file__).parent
WEIGHTS = {"short": 0.25}
WEIGHTS["long"] = 0.75
WORDS = {"yes", "no", "maybe"}
CACHE, RULES = {}, []
MAX_STEPS = 10
if KEY:
    FLOOR = 0.1
else:
    FLOOR = 0.2

with contextlib.nullcontext(17) as file:
    READ = file
with contextlib.nullcontext("a log") as file:
    pass

def set_up():
    global LATE
    LATE = 19
set_up()

def rule(function):
    RULES.append(function)
    return function

@rule
def polite(text):
    return "please" in text

@functools.cache
def helper(text, cut=3):
    return len(text) > cut

class Base:
    scale = 2.0
    def judge(self, text):
        return self.scale * helper(text)

class Judge(Base):
    def __call__(self, completions):
        return [self.judge(one) for one in completions]

def unused():
    return "unused"

def reward(completions):
    """A docstring."""
    # a comment
    from late_N import bonus
    MAX_STEPS = len(RULES)
    CACHE[len(CACHE)] = HERE, KEY, MAX_STEPS
    base = WEIGHTS["long"] + FLOOR + near_N.clean(1) + deep() + bonus + READ + LATE
    return [base + score + (one in WORDS) for one, score in zip(completions, Judge()(completions))]

if __name__ == "__main__":
    settings = dict(reward=reward, max_steps=MAX_STEPS, lr=1e-5)
''',
    "near_N.py": "LIMIT = 7\ndef clean(x): return min(x, LIMIT)\ndef other(): return 'other'",
    "late_N.py": "bonus = 11",
    "pack_N/__init__.py": "",
    "pack_N/inner.py": "from .leaf import *\ndef deep(): return depth",
    "pack_N/leaf.py": "depth = 13",
}
MATTER = [
    ("base + score", "base - score"),
    ("0.75", "0.5"),
    ("0.25", "0.5"),
    ("0.2\n", "0.3\n"),
    ("maybe", "never"),
    ("cut=3", "cut=4"),
    ("> cut", ">= cut"),
    ("2.0", "3.0"),
    ("please", "thanks"),
    ("LIMIT = 7", "LIMIT = 8"),
    ("11", "12"),
    ("13", "14"),
    ("17", "18"),
    ("19", "20"),
]
DO_NOT = [
    ("# a comment", "# another\n\n    # comment"),
    ("A docstring", "Another"),
    ("MAX_STEPS = 10", "MAX_STEPS = 20"),
    ("1e-5", "1e-6"),
    ('"unused"', '"changed"'),
    ("'other'", "'changed'"),
    ("import contextlib,", "import json, contextlib,"),
    ("a log", "another log"),
    ("zip(completions, ", "zip(\n        completions,\n        "),
]
NUMBERS = count()


@pytest.fixture
def written(tmp_path, monkeypatch):
    """The files in a folder of their own, which alone is on the path."""
    path = list(sys.path)

    def write(old="", new=""):
        assert any(old in text for text in FILES.values())
        folder = tmp_path / str(next(NUMBERS))
        for name, text in FILES.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text.replace(old, new))
            sys.modules.pop(name.removesuffix(".py").removesuffix("/__init__").replace("/", "."), None)
        monkeypatch.setattr(sys, "path", [*path, str(folder)])
        return folder / "r.py"

    return write


def in_a_notebook(text, name="reward"):
    exec(text, namespace := {"__name__": "__main__"})
    return namespace[name]


FORMS = {
    "spec": lambda file: f"{file}:reward",
    "script": lambda file: runpy.run_path(file, run_name="__main__")["reward"],
    "notebook": lambda file: in_a_notebook(file.read_text().replace("__file__", repr(str(file)))),
}


@pytest.mark.parametrize("form", FORMS)
def test_what_the_code_uses_counts_and_nothing_else_does(form, written):
    def fingerprint(*edit):
        return code_fingerprint(FORMS[form](written(*edit)))

    first = fingerprint()
    assert [edit for edit in MATTER if fingerprint(*edit) == first] == []
    assert [edit for edit in DO_NOT if fingerprint(*edit) != first] == []


@pytest.mark.parametrize("form", FORMS)
def test_calls_and_the_environment_do_not_count(form, written, monkeypatch):
    found = set()
    for key in ("the first key", "the second key"):
        monkeypatch.setenv("A_KEY", key)
        code = FORMS[form](written())
        found.add(code_fingerprint(code))
        (load_plugin(code) if form == "spec" else code)(["yes"])
        found.add(code_fingerprint(code))
    assert len(found) == 1


def test_a_name_its_function_and_a_wrapper_agree_and_an_edit_after_loading_is_not_the_code_that_runs(written):
    function = load_plugin(spec := f"{(file := written())}:reward")
    first = code_fingerprint(spec)
    file.write_text(file.read_text().replace("0.75", "0.55"))
    assert code_fingerprint(function) == code_fingerprint([partial(function)]) == first != code_fingerprint(spec)


def test_a_class_counts_when_an_installed_tool_runs_the_script(written, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", pytest.__file__, raising=False)
    assert code_fingerprint(FORMS["notebook"](written())) != code_fingerprint(FORMS["notebook"](written("2.0", "3.0")))


def test_other_processes_agree(written):
    script = f"from {__name__} import *; print([code_fingerprint(f(Path(sys.argv[1]))) for f in FORMS.values()])"
    file = written()
    env = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": f"{ROOT}:{file.parent}"}
    theirs = subprocess.check_output([sys.executable, "-c", script, file], env=env, text=True)
    assert theirs.strip() == str([code_fingerprint(form(file)) for form in FORMS.values()])


def test_an_installed_function_counts_if_it_is_the_one_given(written, monkeypatch):
    monkeypatch.setattr(definitions, "_library_folders", lambda: [Path("/")])
    edits = [(), ("0.75", "0.5"), ("13", "14")]
    first, own, of_another_package = (code_fingerprint(load_plugin(f"{written(*edit)}:reward")) for edit in edits)
    assert of_another_package == first != own


BASE = """
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

S = TypeVar("S")

@dataclass(frozen=True, kw_only=True)
class Config:
    lr: float = 1e-5

class Algorithm(ABC, Generic[S]):
    @abstractmethod
    def loss(self, batch): ...
    def evaluate(self, batch):
        return self.loss(batch)

def logsigmoid(x):
    return min(x, 0)
"""
ALGORITHM = """
from dataclasses import dataclass, field
from coach.stand_in import Algorithm, Config, logsigmoid

@dataclass(frozen=True, kw_only=True)
class Settings(Config):
    beta: float = 0.1
    kinds: list = field(default_factory=list)

    def scale(self):
        return 2 * self.beta

class Hinge(Algorithm[Settings]):
    roles = {"actor", "reference", "critic"}

    def loss(self, batch):
        return -logsigmoid(self.settings.scale() * batch) if batch not in {"a", "b", "c"} else 0

    def evaluate(self, batch):
        return super().evaluate(batch) + 5
"""


def algorithm_fingerprint(form, folder, old="", new=""):
    """Of a user's algorithm on a base class that is part of coach, after an edit of either."""
    assert old in BASE + ALGORITHM
    (folder := Path(folder, str(next(NUMBERS)))).mkdir()
    (library := folder / "library").mkdir()
    (library / "stand_in.py").write_text(BASE.replace(old, new))
    (file := folder / "hinge.py").write_text(ALGORITHM.replace(old, new))
    main = ModuleType("__main__")
    with (
        mock.patch.object(coach, "__path__", [*coach.__path__, str(library)]),
        mock.patch.object(definitions, "_library_folders", return_value=[library, *definitions._library_folders()]),
        mock.patch.object(sys, "path", list(sys.path)),
        mock.patch.dict(sys.modules, __main__=main),
    ):
        if form == "spec":
            return code_fingerprint(load_plugin(f"{file}:Hinge"))
        if form == "script":
            main.__file__ = str(file)
        exec(file.read_text(), vars(main))
        return code_fingerprint(main.Hinge)


@pytest.mark.parametrize("form", FORMS)
def test_an_algorithm_counts_with_its_settings_but_without_coachs_base_classes(form, tmp_path):
    fingerprint = partial(algorithm_fingerprint, form, tmp_path)
    users = [("-logsigmoid", "logsigmoid"), ("+ 5", "+ 6"), ("critic", "teacher"), ("2 *", "3 *"), ("0.1", "0.2")]
    coachs = [("1e-5", "1e-6\n    added: int = 3"), ("return self.loss(batch)", "return 0"), ("min(", "max(")]
    first = fingerprint()
    assert [edit for edit in users if fingerprint(*edit) == first] == []
    assert [edit for edit in coachs if fingerprint(*edit) != first] == []


def test_other_processes_agree_on_an_algorithm(tmp_path):
    script = f"from {__name__} import *; print([algorithm_fingerprint(form, sys.argv[1]) for form in FORMS])"
    env = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": str(ROOT), "RANK": "1"}
    (elsewhere := tmp_path / "elsewhere").mkdir()
    printed = subprocess.check_output([sys.executable, "-c", script, elsewhere], env=env, text=True)
    assert printed.strip() == str([algorithm_fingerprint(form, tmp_path) for form in FORMS])


class Judge:
    def __init__(self, threshold, log=None, key=None):
        self._threshold, self.log, self.key, self.started = threshold, log, key, next(NUMBERS)

    def __call__(self, completions):
        self.log.append(completions)
        return [len(one) > self._threshold for one in completions]


def closure(threshold):
    calls, seen = 0, {}

    def reward(completions):
        nonlocal calls
        calls += 1
        seen[calls] = completions
        return [len(one) > threshold for one in completions]

    return reward


@pytest.mark.parametrize(
    "build",
    [
        lambda threshold: Judge(threshold, []),
        lambda threshold: Judge(threshold, []).__call__,
        closure,
        lambda threshold: partial(lambda completions, threshold: [], threshold=threshold),
    ],
)
def test_an_argument_has_a_fingerprint_of_its_own_and_state_has_none(build):
    used, fresh, other = build(3), build(3), build(4)
    used(["a"])
    assert code_fingerprint(used) == code_fingerprint(fresh) == code_fingerprint(other)
    assert argument_fingerprints(used) == argument_fingerprints(fresh)
    assert {name for name, one in argument_fingerprints(other).items() if one != argument_fingerprints(used)[name]} == {
        "threshold"
    }


def test_an_argument_from_the_environment_has_no_fingerprint(monkeypatch):
    monkeypatch.setenv("A_KEY", "the first key")
    for judge in (
        Judge(3, key=os.environ["A_KEY"]),
        with_arguments(Judge, {"threshold": 3, "key": "${A_KEY}"}, "", ""),
    ):
        assert list(argument_fingerprints(judge)) == ["threshold"]
