"""The cache is used when it may be, never when it may not, and survives processes that race or die."""

import copy
import gc
import multiprocessing
import os
import signal
import time

import pytest

from coach import CoachError
from coach.data import cache as arrow_cache
from coach.data.preparing import Preparer
from tests.data.helpers import CHATML, chat, chat_tokenizer, groups, jsonl, prompts, texts


@pytest.fixture
def builds(monkeypatch):
    """The names of the sources that were tokenised."""
    names, write = [], arrow_cache.write_rows
    monkeypatch.setattr(arrow_cache, "write_rows", lambda *args: names.append(args[-1]) or write(*args))
    return names


@pytest.fixture
def path(tmp_path):
    return jsonl(tmp_path / "a.jsonl", [{"messages": chat("a", "b")}, {}, {"messages": chat("c", "d")}])


def test_a_second_start_reads_the_cache_whatever_the_seed_and_the_mix(path, chatml, builds):
    first = groups(path, chatml)
    os.utime(path, (0, 0))
    second = groups(path, copy.deepcopy(chatml), seed=1)
    assert (list(second), second.report, second.fingerprint) == (list(first), first.report, first.fingerprint)
    assert len(groups(f"{path}:2", chatml, eval_ratio=0.5)) == 2
    assert builds == [str(path)]


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(path, plain):
    texts(path, plain)
    before = path.stat()
    path.write_text(path.read_text().replace('"b"', '"x"'))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert texts(path, plain)[0] == "User: a\n\nAssistant:« x<eos>»"


def test_another_tokenizer_template_or_setting_does_not_use_the_cache(path, chatml, tmp_path):
    retemplated = copy.deepcopy(chatml)
    retemplated.chat_template = "!" + CHATML
    loaded = [groups(path, tokenizer) for tokenizer in (chatml, retemplated, chat_tokenizer("chatml with bos"))]
    loaded += [
        groups(path, chatml, **one) for one in ({"system_prompt": "s"}, {"max_prompt_length": 2}, {"max_rows": 1})
    ]
    loaded.append(groups(path, chatml, limit=len(loaded[0][0].prefix) + 1))
    for mark in "?#":
        (tmp_path / "t.jinja").write_text(mark + CHATML)
        loaded.append(groups(path, chatml, chat_template=str(tmp_path / "t.jinja")))
    assert len({rows.fingerprint for rows in loaded}) == len(loaded)


@pytest.mark.parametrize("name", ["rows-0.arrow", "report.json"])
def test_a_damaged_entry_is_built_again(path, plain, cache, name):
    expected = texts(path, plain)
    (damaged,) = cache.glob(f"*/{name}")
    damaged.write_bytes(damaged.read_bytes()[:-20])
    assert texts(path, plain) == expected


def test_a_file_that_changes_while_it_is_read_is_not_cached(path, plain, monkeypatch):
    prepare = Preparer.prepare
    monkeypatch.setattr(Preparer, "prepare", lambda *args: jsonl(path, ["other"]) and prepare(*args))
    with pytest.raises(CoachError, match="changed while it was being read"):
        groups(path, plain)


def test_a_cache_that_cannot_be_written_names_the_variable(path, plain, monkeypatch):
    monkeypatch.setenv("COACH_CACHE", str(path))
    with pytest.raises(CoachError, match=r"cannot write the data cache.*COACH_CACHE"):
        groups(path, plain)


def build(path, log, die=False):
    write = arrow_cache.write_rows

    def slow(*args):
        with log.open("a") as file:
            file.write("built\n")
        report = write(*args)
        if die:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.2)
        return report

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrow_cache, "write_rows", slow)
        assert [row.content[0]["content"] for row in prompts(path, chat_tokenizer(None))] == ["a", "c"]


def exit_codes(count, *args):
    processes = [multiprocessing.get_context("fork").Process(target=build, args=args) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_of_several_processes_one_builds(path, tmp_path):
    assert exit_codes(3, path, tmp_path / "log") == [0, 0, 0]
    assert (tmp_path / "log").read_text() == "built\n"


def test_a_process_killed_halfway_neither_blocks_nor_misleads(path, tmp_path, cache):
    assert exit_codes(1, path, tmp_path / "log", True) == [-signal.SIGKILL]
    assert list(cache.glob("*.partial"))
    build(path, tmp_path / "log")
    assert not list(cache.glob("*.partial"))


@pytest.fixture
def workers(monkeypatch):
    """All but the first row go to two workers, a few rows at a time."""
    monkeypatch.setattr(arrow_cache, "SERIAL_SECONDS", 0)
    monkeypatch.setattr(arrow_cache, "_CHUNK_BYTES", 400)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)


@pytest.mark.parametrize("load", [groups, prompts])
def test_workers_give_the_rows_and_the_report_of_one_process(load, workers, tmp_path, cache):
    rows = [{"messages": chat(str(number % 7), "b", "c", "d" * (number % 5)), "id": number} for number in range(40)]
    rows[20:30] = [{}] * 10
    path, tokenizer = jsonl(tmp_path / "data", rows).rename(tmp_path / "a.jsonl"), chat_tokenizer("qwen3")
    shared, alone = load(path, tokenizer, max_rows=38), load(rows, tokenizer, max_rows=38)
    assert len(list(cache.glob("*/rows-*.arrow"))) == 3
    assert (list(shared), shared.fingerprint, str(shared.report)) == (list(alone), alone.fingerprint, str(alone.report))
    assert shared.prompts.tolist() == alone.prompts.tolist()


def test_a_worker_names_the_row_that_it_refuses(workers, plain, tmp_path, cache):
    rows = [{"text": "a"}] * 30 + [{"messages": [{"role": "nobody", "content": "a"}]}] + [{"text": "a"}] * 9
    with pytest.raises(CoachError, match=r"a\.jsonl, row 31: .*'nobody'"):
        groups(jsonl(tmp_path / "a.jsonl", rows), plain)
    assert not [entry for entry in cache.iterdir() if entry.is_dir()]


def test_the_entries_used_longest_ago_go_but_none_in_use_and_no_file_of_the_user(
    plain, tmp_path, cache, builds, monkeypatch
):
    paths = [jsonl(tmp_path / f"{name}.jsonl", [name * 30]) for name in "abcd"]
    in_use = groups(paths[0], plain)
    (cache / "mine").mkdir()
    size = sum(path.stat().st_size for path in cache.glob("*/*"))
    monkeypatch.setenv("COACH_CACHE_GIB", f"{3.5 * size / 2**30:.12f}")
    for number in (1, 2, 1, 3):
        time.sleep(0.02)
        groups(paths[number], plain)
        gc.collect()
    builds.clear()
    assert [list(groups(path, plain)) == list(in_use) for path in (*paths[:2], paths[3], paths[2])] == [True] + [
        False
    ] * 3
    assert (builds, (cache / "mine").exists()) == ([str(paths[2])], True)
    monkeypatch.setenv("COACH_CACHE_GIB", "lots")
    with pytest.raises(CoachError, match="COACH_CACHE_GIB must be"):
        groups(paths[0], plain)
