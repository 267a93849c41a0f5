"""A user's file, and the arguments of its code."""

import multiprocessing

import pytest

from coach import CoachError, plugins
from coach.cli.terminal import show_traceback
from coach.plugins import load_plugin, users_code, with_arguments


@pytest.fixture(autouse=True)
def _own_labels(monkeypatch):
    monkeypatch.setattr(plugins, "_labels", {})


def given(**arguments):
    return with_arguments(lambda **found: found, arguments, "the environment", "env_args")


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "at_home.py").write_text("def seven(): return 7")
    assert load_plugin("~/at_home.py:seven")() == 7
    with pytest.raises(CoachError, match=r"there is no file ~nobody_here/a\.py"):
        load_plugin("~nobody_here/a.py:f")


def test_a_spawned_process_can_call_a_function_of_the_file(tmp_path):
    (tmp_path / "for_a_pool.py").write_text("def twice(x): return 2 * x")
    twice = load_plugin(f"{tmp_path}/for_a_pool.py:twice")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map_async(twice, [1, 2]).get(120) == [2, 4]


def test_a_file_with_a_librarys_name_does_not_take_its_place(tmp_path):
    (tmp_path / "json.py").write_text("import json\ndef own(): return json.dumps([1])")
    assert load_plugin(f"{tmp_path}/json.py:own")() == "[1]"


def test_a_reference_is_resolved_only_in_the_call(monkeypatch):
    monkeypatch.setenv("A_KEY", "007")
    arguments = {"key": "${A_KEY}", "more": {"urls": ["u:${A_KEY}@db", "$${A_KEY}", "$A_KEY", 3]}}
    build = given(**arguments)
    assert build.keywords == arguments
    assert build() == {"key": "007", "more": {"urls": ["u:007@db", "${A_KEY}", "$A_KEY", 3]}}


def test_an_unset_variable_is_refused_at_once(monkeypatch):
    monkeypatch.delenv("A_KEY", raising=False)
    with pytest.raises(CoachError, match=r"^env_args\.db\.url refers to the environment variable A_KEY, which is not"):
        given(db={"url": "u:${A_KEY}@db"})


@pytest.mark.parametrize("kind", [OSError, CoachError])
def test_an_error_quotes_no_argument_nor_a_part_of_one(kind, monkeypatch, capsys):
    monkeypatch.setenv("A_KEY", "from-the-environment")
    given(url="postgres://u:letmein@db/x", header="Bearer sk-12345678", key="a ${A_KEY}", path="C:\\my files", n=3)
    error = kind("3 tries: postgres://u:letmein@db/x letmein sk-12345678 from-the-environment 'C:\\\\my files'")
    shown = "3 tries: <env_args.url> <env_args.url> <env_args.header> <env_args.key> '<env_args.path>'"
    show_traceback(kind, error, None)
    assert capsys.readouterr().err.endswith(f"Error: {shown}\n")
    with pytest.raises(CoachError, match=shown), users_code("it failed"):
        raise error
