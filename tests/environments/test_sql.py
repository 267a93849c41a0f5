import itertools
import json
import random
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from coach import CoachError
from coach.environments.sql import SQLEnvironment, sandbox
from coach.environments.sql.environment import is_ordered, reward

SPIDER = Path(__file__).parents[3] / "shared/data/spider"
SPLITS = ("train", "validation", "test")
SCHEMA = """
    CREATE TABLE owner (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL);
    CREATE TABLE Pet (name TEXT DEFAULT 'Rex', submitted INT, owner INT REFERENCES owner (id));
    INSERT INTO owner VALUES (1, 'Ann'), (2, 'Bo'), (3, 'Cy');
    INSERT INTO Pet VALUES (CAST(x'52ff' AS TEXT), 7, 1);
"""
GOLD = [
    "SELECT name FROM owner ORDER BY id",
    "SELECT name FROM owner",
    "SELECT name FROM owner WHERE id > 9",
    "SELECT o.name FROM pet JOIN owner AS o ON o.id = pet.owner",
    "SELECT missing FROM owner",
]
COUNT = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n{}) "
FOREVER, THOUSAND = COUNT.format(""), COUNT.format(" LIMIT 1000")


def write_questions(file, queries, database="pets"):
    rows = [{"db_id": database, "question": f"Question {n}?", "query": query} for n, query in enumerate(queries)]
    file.write_text(json.dumps(rows))


def make_spider(folder, journal="DELETE"):
    (folder / "database/pets").mkdir(parents=True)
    with closing(sqlite3.connect(folder / "database/pets/pets.sqlite")) as connection:
        connection.executescript(f"PRAGMA journal_mode = {journal}; {SCHEMA}")
    write_questions(folder / "dev.json", GOLD)
    return folder


@pytest.fixture
def folder(tmp_path):
    return make_spider(tmp_path / "a b?c#%41")


def started(folder, task=0, **settings):
    env = SQLEnvironment(folder, **settings)
    env.reset(task)
    return env


def say(env, text):
    return env.step({"role": "assistant", "content": text})


def query(env, sql):
    step = say(env, f"Thought: hm.\nAction: \n```sql\n{sql}\n```")
    assert (step.reward, step.done, step.invalid) == (0, False, False)
    return step.messages[0]["content"].removeprefix("Observation: ")


def submit(env):
    step = say(env, "Thought: done.\nAction: submit.")
    assert step.done
    return step.reward


def files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("rows", "gold", "ordered", "expected"),
    [
        ("", "", True, 1),
        ("a", "", False, 0),
        ("aab", "abbc", False, 0.4),
        ("cba", "abc", False, 1),
        ("cba", "abc", True, -1),
        ("acb", "abc", True, 0.33),
        ("bacx", "abcd", True, 0.2),
        ("ax", "ba", True, 0.33),
        ("baab", "baab", True, 1),
        ("aba", "aab", True, 0.33),
    ],
)
def test_reward(rows, gold, ordered, expected):
    assert reward(rows, gold, ordered) == expected


def test_tau_of_many_rows():
    rows = sorted(range(300), key=lambda row: row + random.Random(row).gauss(0, 90))
    signs = [1 if first < second else -1 for first, second in itertools.combinations(rows, 2)]
    assert reward(rows, range(300), True) == round(sum(signs) / len(signs), 2) != 1


def test_order_by_in_a_string_is_no_order():
    assert is_ordered("select a from b order\n by a")
    assert not is_ordered("SELECT a FROM b WHERE c = 'order by'")


@pytest.mark.parametrize(
    ("task", "queries", "expected"),
    [
        (0, ["SELECT name\nFROM owner"], 1),
        (0, ["SELECT name FROM owner ORDER BY id DESC"], -1),
        (1, ["SELECT name FROM owner ORDER BY id DESC"], 1),
        (1, ["SELECT 'a;b'; -- it's; fine\nSELECT name FROM owner LIMIT 2; /* ; */"], 0.67),
        (1, [GOLD[1], "SELECT submitted FROM pet"], 0),
        (1, [GOLD[1], "SELECT nothing"], 0),
        (2, ["SELECT 1 WHERE 0"], 1),
        (2, ["-- only a comment"], 0),
        (2, [], 0),
    ],
)
def test_submit_pays_for_the_last_result(folder, task, queries, expected):
    env = started(folder, task)
    for sql in queries:
        query(env, sql)
    assert submit(env) == expected


@pytest.mark.parametrize("text", ["submit", "Action: SELECT 1", "Action: ```sql\n```", "Action: ```sql\nSELECT 1"])
def test_a_turn_that_does_not_parse_keeps_the_last_result(folder, text):
    env = started(folder)
    query(env, GOLD[0])
    step = say(env, text)
    assert step.invalid and not step.done and "Error" in step.messages[0]["content"]
    assert submit(env) == 1


def test_observations(folder):
    env = started(folder)
    assert query(env, "SELECT * FROM pet") == "[('R\ufffd', 7, 1)]"
    assert query(env, "SELECT x FROM pet") == "Error executing query: no such column: x"
    assert query(env, THOUSAND + "SELECT i FROM n") == str([(i,) for i in range(1, 1001)])[:350] + "..."
    assert query(env, f"SELECT '{'x' * 343}'") == str([("x" * 343,)])
    assert query(env, f"SELECT '{'x' * 344}'") == str([("x" * 344,)])[:350] + "..."
    assert query(env, "SELECT '\ud800'").startswith("Error") and query(env, "SELECT '\0'").startswith("Error")


def test_mysql_commands(folder):
    env = started(folder)
    assert query(env, "-- look\nshow  tables;") == "[('owner',), ('Pet',)]"
    assert (
        query(env, "DESC owner") == "[('id', 'integer', 'NO', 'PRI', None, ''), ('name', 'text', 'NO', '', None, '')]"
    )
    for sql in ("DESCRIBE `pet`;", "SHOW COLUMNS FROM Pet"):
        assert query(env, sql).endswith("('owner', 'int', 'YES', 'MUL', None, '')]")
    assert "CREATE TABLE Pet" in query(env, "SHOW CREATE TABLE pet")
    assert query(env, "DESC cat") == "Error executing query: no such table: cat"
    assert query(env, "PRAGMA table_info(owner)").startswith("[(0, 'id'")


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_sql_changes_and_reaches_no_file(tmp_path, journal):
    env = started(make_spider(tmp_path / "spider", journal))
    other = make_spider(tmp_path / "other") / "database/pets/pets.sqlite"
    before = files(tmp_path)
    assert len(before) == 4
    for sql in (
        "DELETE FROM owner",
        "SELECT 1; DROP TABLE owner",
        "WITH x AS (SELECT 1) UPDATE owner SET name = 'x' RETURNING name",
        "REPLACE INTO owner VALUES (1, 'x')",
        "ALTER TABLE owner ADD x",
        "UPDATE sqlite_master SET sql = ''",
        "CREATE TEMP TABLE owner (name)",
        "CREATE TEMP VIEW owner AS SELECT 1",
        "CREATE VIRTUAL TABLE temp.words USING fts5(x)",
        "BEGIN EXCLUSIVE",
        "ANALYZE",
        "VACUUM",
        f"VACUUM INTO '{tmp_path}/copy.sqlite'",
        f"ATTACH '{other}' AS other",
        f"ATTACH '{tmp_path}/' || 'new.sqlite' AS other",
        f"SELECT LOAD_EXTENSION('{other}')",
        "SELECT fts3_tokenizer('simple')",
        "PRAGMA journal_mode = WAL",
        "PRAGMA writable_schema = ON",
        "PRAGMA temp_store = FILE",
        f"PRAGMA temp_store_directory = '{tmp_path}'",
        "SELECT * FROM pragma_database_list",
    ):
        assert any(cause in query(env, sql) for cause in ("not authorized", "may not be modified")), sql
    assert query(env, GOLD[0]) == "[('Ann',), ('Bo',), ('Cy',)]"
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    "sql",
    [
        FOREVER + "SELECT count(*) FROM n",
        THOUSAND + "SELECT count(*) FROM n, n AS b, n AS c, n AS d",
        "SELECT instr(hex(zeroblob(2000000)), hex(zeroblob(1000000)) || 'x')",
    ],
    ids=["recursion", "cross join", "one call"],
)
def test_time_limit(folder, sql):
    env, start = started(folder, time_limit=0.2), time.monotonic()
    assert query(env, sql) == "Error executing query: the query ran past the limit of 0.2 seconds"
    assert time.monotonic() - start < 10
    query(env, GOLD[0])
    assert submit(env) == 1


AS_ON_MACOS = """
import resource, runpy
def setrlimit(kind, limits, real=resource.setrlimit):
    if kind == resource.RLIMIT_AS:
        raise ValueError("current limit exceeds maximum limit")
    real(kind, limits)
resource.setrlimit = setrlimit
runpy.run_path({!r}, run_name="__main__")
"""


@pytest.fixture(params=["Linux", "macOS"])
def _system(request, tmp_path, monkeypatch):
    if request.param == "macOS":
        (tmp_path / "worker.py").write_text(AS_ON_MACOS.format(str(sandbox._WORKER)))
        monkeypatch.setattr(sandbox, "_WORKER", tmp_path / "worker.py")
    sandbox._stop_idle()
    yield
    sandbox._stop_idle()


@pytest.mark.usefixtures("_system")
@pytest.mark.parametrize(
    "sql",
    [
        "SELECT zeroblob(900000000)",
        "SELECT zeroblob(15000000)",
        "SELECT length(randomblob(100000000))",
        "WITH RECURSIVE s(x) AS (SELECT 'x' UNION ALL SELECT x || x FROM s) SELECT max(length(x)) FROM s",
        FOREVER + "SELECT i, hex(zeroblob(5000)) FROM n ORDER BY -i",
        FOREVER + "SELECT count(DISTINCT i || hex(zeroblob(5000))) FROM n",
    ],
    ids=["blob", "blob as text", "random blob", "doubling", "sort", "distinct"],
)
def test_memory_limit(folder, sql):
    env = started(folder, memory_limit=64)
    assert query(env, sql) == "Error executing query: the query needs more than the limit of 64 MB of memory"
    query(env, GOLD[0])
    assert submit(env) == 1


def test_a_query_that_overflows_the_stack_gets_an_error(folder):
    chain = ", ".join(f"c{n} AS (SELECT * FROM c{n + 1})" for n in range(3000))
    limits = {"uri": (folder / "database/pets/pets.sqlite").as_uri(), "characters": 99, "seconds": 5, "megabytes": 512}
    queries = f"WITH {chain}, c3000 AS (SELECT 1) SELECT * FROM c0", "SELECT 1"
    requests = "\n".join(json.dumps(limits | {"sql": sql}) for sql in queries)
    small_stack = ["sh", "-c", 'ulimit -s 256; exec "$@"', "sh", sys.executable, "-I", "-S", sandbox._WORKER]
    crashed, after = map(json.loads, subprocess.check_output(small_stack, input=requests, text=True).splitlines())
    assert "rows" not in crashed and "deep" in crashed["text"]
    assert after["text"] == "[(1,)]"


@pytest.mark.slow
def test_row_limit(folder):
    assert "limit of 1,000,000 rows" in query(started(folder, time_limit=60), FOREVER + "SELECT i FROM n")


def test_results_do_not_depend_on_chance_or_the_clock(folder):
    env = started(folder)
    assert query(env, "SELECT random(), randomblob(4)") == query(env, "SELECT random(), randomblob(4)")
    assert query(env, "SELECT random() = random()") == "[(0,)]"
    dates = "SELECT date(), strftime('%Y'), datetime('NOW', '+1 day'), CURRENT_TIME, strftime('%m', '1999-07-04')"
    assert query(env, dates) == "[('2025-01-01', '2025', '2025-01-02 00:00:00', '00:00:00', '07')]"


def test_threads_get_their_own_results(folder):
    def play(number):
        return query(started(folder), f"SELECT {number}")

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(play, range(48))) == [f"[({number},)]" for number in range(48)]


def test_a_worker_that_was_killed_is_replaced(folder):
    env = started(folder)
    for worker in [sandbox._idle.get() for _ in range(sandbox._idle.qsize())]:
        worker.kill()
        worker.wait()
        sandbox._idle.put(worker)
    assert query(env, "SELECT 1") == "[(1,)]"


def test_a_copy_goes_its_own_way(folder):
    env = started(folder)
    query(env, GOLD[0])
    same, other = env.copy(), env.copy()
    query(other, "SELECT 1")
    env.reset(0)
    assert [submit(one) for one in (env, same, other)] == [0, 1, 0]


def test_expert_and_schema(folder):
    env = SQLEnvironment(folder)
    blocks = [turn.split("\n")[3] for turn in env.expert(3)[:-1]]
    assert blocks == ["SHOW TABLES", "DESC Pet", "DESC owner", GOLD[3]]
    assert env.reset(3)[-1]["content"] == "Question 3?"
    assert [say(env, turn).reward for turn in env.expert(3)] == [0, 0, 0, 0, 1]
    short = SQLEnvironment(folder, show_schema=True, instructions="Go.")
    task = "owner(id, name)\nPet(name, submitted, owner)\nQuestion 3?"
    assert [message["content"] for message in short.reset(3)] == ["Go.", "OK", task]
    assert short.expert(3) == env.expert(3)[-2:]


def test_a_broken_gold_query_is_named(folder):
    env = SQLEnvironment(folder)
    assert env.expert(4) is None
    with pytest.raises(CoachError, match=r"dev\.json, row 5.*no such column: missing"):
        env.reset(4)


def test_splits_of_one_file_keep_wordings_together(folder):
    write_questions(folder / "dev.json", [form.format(n) for n in range(200) for form in ("SELECT {}", "select  {};")])
    splits = [SQLEnvironment(folder).tasks(split) for split in SPLITS]
    assert sorted(itertools.chain(*splits)) == list(range(400))
    assert [len(tasks) for tasks in splits] == pytest.approx([280, 40, 80], abs=25)
    assert all(task ^ 1 in tasks for tasks in splits for task in tasks)


def test_splits_with_train_files(folder):
    write_questions(folder / "train_spider.json", [f"SELECT {n}" for n in range(50)])
    write_questions(folder / "train_others.json", ["SELECT 'other'"])
    env = SQLEnvironment(folder)
    train, validation, test = map(env.tasks, SPLITS)
    assert validation and sorted(train + validation) == list(range(51))
    with pytest.raises(CoachError, match="unknown split 'dev'"):
        env.tasks("dev")
    assert test == [f"test-{n}" for n in range(5)]
    assert "'other'" in env.expert(50)[-2] and GOLD[1] in env.expert("test-1")[-2]


def test_intercode_files_and_a_choice_of_databases(folder):
    rows = [{"db": name, "query": "Who?", "gold": "SELECT 1"} for name in ("absent", "pets")]
    (folder / "ic.json").write_text(json.dumps(rows))
    env = SQLEnvironment(folder, train_file="ic.json", databases=["pets"], validation_share=0)
    assert env.tasks("train") == [1] and env.reset(1)[-1]["content"] == "Who?"
    with pytest.raises(CoachError, match=r"no database .*absent\.sqlite"):
        SQLEnvironment(folder, train_file="ic.json")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"databases": ["cats"]}, "no question on 'cats'"),
        ({"databases": "pets"}, "must be a list"),
        ({"time_limit": 0}, "time_limit must be"),
        ({"memory_limit": "1G"}, "memory_limit must be"),
        ({"train_file": "none.json"}, r"none\.json: cannot read"),
        ({"train_file": "dev.json"}, "the same file"),
    ],
)
def test_bad_settings(folder, settings, message):
    with pytest.raises(CoachError, match=message):
        SQLEnvironment(folder, **settings)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("dev.json", '[{"db_id": "pets", "query": "SELECT 1"}]', "row 1: a question needs"),
        ("dev.json", "[]", "holds no question"),
        ("database/pets/pets.sqlite", "text", "not a SQLite database"),
        ("database/pets/pets.sqlite-wal", "changes", "unfinished changes"),
    ],
)
def test_bad_files(folder, file, content, message):
    (folder / file).write_text(content)
    with pytest.raises(CoachError, match=message):
        SQLEnvironment(folder)


@pytest.mark.skipif(not SPIDER.exists(), reason="needs Spider's development set")
def test_the_gold_query_scores_1_on_all_of_spider():
    env = SQLEnvironment(SPIDER)
    scores = []
    for task, row in enumerate(json.loads((SPIDER / "dev.json").read_text())):
        assert env.reset(task)[-1]["content"] == row["question"].strip()
        query(env, row["query"])
        scores.append(submit(env))
    assert scores == [1] * 1034
