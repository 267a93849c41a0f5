"""The process that runs a model's SQL: a JSON request on each line of its input, and a reply on each of its output.

SQLite cannot interrupt one slow function call, and its memory limit is a whole process's. So each request runs in a
fork with limits of its own. This file is run as a script and imports only the standard library, for cheap forks.
"""

import functools
import hashlib
import json
import os
import random
import re
import resource
import signal
import sqlite3
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

MAX_ROWS = 1_000_000
NOW = "2025-01-01 00:00:00"

_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE)
_SCHEMA_PRAGMAS = ("table_info", "table_xinfo", "table_list", "foreign_key_list", "index_list", "index_info")
_NATIVE_CODE = ("load_extension", "fts3_tokenizer")
_DENIED = "not authorized: the database is read-only, and nothing outside it can be reached"
_OUT_OF_MEMORY = 3
"""The exit status of a fork that has passed its limit."""

_COMMENT = r"--[^\n]*|/\*.*?(?:\*/|\Z)"
_TOKENS = re.compile(rf"""{_COMMENT}|'[^']*'?|"[^"]*"?|`[^`]*`?|\[[^]]*]?|;|[^-/'"`[;]+|.""", re.DOTALL)
_TABLE = r"""\s+[`"']?([^`"']+?)[`"']?"""
_MYSQL = {
    r"show\s+tables": """
        SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'
        ORDER BY name COLLATE NOCASE""",
    rf"(?:desc|describe|show\s+(?:columns|fields)\s+(?:from|in)){_TABLE}": """
        SELECT name, lower(type), iif("notnull" OR pk, 'NO', 'YES'),
            iif(pk, 'PRI', iif(name COLLATE NOCASE IN (SELECT "from" FROM pragma_foreign_key_list(:table)), 'MUL', '')),
            dflt_value, ''
        FROM pragma_table_info(:table)""",
    rf"show\s+create\s+table{_TABLE}": """
        SELECT name, sql FROM sqlite_master WHERE type IN ('table', 'view') AND name = :table COLLATE NOCASE""",
}
_MYSQL_FORMS = {re.compile(form, re.IGNORECASE): sql for form, sql in _MYSQL.items()}


def _authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    allowed = (
        action in _READING
        or (action == sqlite3.SQLITE_FUNCTION and second not in _NATIVE_CODE)
        or (action == sqlite3.SQLITE_PRAGMA and str(first).lower() in _SCHEMA_PRAGMAS)
        # SQLite asks this to set up a table-valued function. It refuses a real update of that table by itself.
        or (action == sqlite3.SQLITE_UPDATE and first == "sqlite_master")
    )
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def _at_fixed_time(name: str, plain: sqlite3.Connection, *arguments: Any) -> Any:
    """SQLite's date function `name`, with its clock stopped."""
    values = [NOW if str(value).lower() == "now" else value for value in arguments]
    if len(values) == (name == "strftime"):
        values.append(NOW)
    return plain.execute(f"SELECT {name}({', '.join('?' * len(values))})", values).fetchone()[0]


def _random_blob(draws: random.Random, limit: int, size: Any) -> bytes:
    """Python makes this value, so SQLite's limit on memory does not see it."""
    if int(size) > limit:
        raise MemoryError
    return draws.randbytes(max(int(size), 1))


def _make_repeatable(connection: sqlite3.Connection, limit: int) -> None:
    draws, plain = random.Random(0), sqlite3.connect(":memory:")
    connection.create_function("random", 0, lambda: draws.getrandbits(64) - 2**63)
    connection.create_function("randomblob", 1, functools.partial(_random_blob, draws, limit))
    names = {name: name for name in ("date", "time", "datetime", "julianday", "unixepoch", "strftime", "timediff")}
    names |= {"current_date": "date", "current_time": "time", "current_timestamp": "datetime"}
    for name, function in names.items():
        connection.create_function(name, -1, functools.partial(_at_fixed_time, function, plain), deterministic=True)


def _connect(uri: str, limit: int) -> sqlite3.Connection:
    # `mode=ro` alone still takes locks, and leaves -shm and -wal files beside a database in WAL mode.
    connection = sqlite3.connect(f"{uri}?mode=ro&immutable=1", uri=True, isolation_level=None)
    # Some of Spider's text is not UTF-8.
    connection.text_factory = functools.partial(str, encoding="utf-8", errors="replace")
    connection.execute("PRAGMA temp_store = MEMORY")
    connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    connection.set_authorizer(_authorize)
    _make_repeatable(connection, limit)
    return connection


def _statements(block: str) -> Iterator[str]:
    """The statements of a block, without their comments."""
    parts: list[str] = []
    for token in [*_TOKENS.findall(block), ";"]:
        if token != ";":
            parts.append(" " if token.startswith(("--", "/*")) else token)
            continue
        if statement := "".join(parts).strip():
            yield statement
        parts = []


def _rows(connection: sqlite3.Connection, statement: str) -> Iterator[tuple[Any, ...]]:
    for form, sql in _MYSQL_FORMS.items():
        if match := form.fullmatch(statement):
            rows = connection.execute(sql, {"table": match[1]} if form.groups else {}).fetchall()
            if form.groups and not rows:
                raise sqlite3.OperationalError(f"no such table: {match[1]}")
            return iter(rows)
    return connection.execute(statement)


def _summary(rows: Iterator[tuple[Any, ...]], characters: int) -> dict[str, Any]:
    """The start of the rows as text, and a digest of each, so that the trainer never holds a large result."""
    text = ""
    digests: list[str] = []
    for row in map(repr, rows):
        if len(digests) == MAX_ROWS:
            raise sqlite3.OperationalError(f"the result has more than the limit of {MAX_ROWS:,} rows")
        if len(text) < characters:
            text += (", " if digests else "") + row[:characters]
        digests.append(hashlib.blake2b(row.encode(), digest_size=8).hexdigest())
    return {"text": f"[{text}]"[:characters], "rows": digests}


@contextmanager
def _memory_limit(limit: int) -> Iterator[None]:
    """Raise `MemoryError` past `limit` bytes, or exit with `_OUT_OF_MEMORY`.

    macOS refuses to limit the address space. There SQLite limits its own heap. A thread watches the whole process too,
    since that heap holds no Python objects, and since Apple builds SQLite without the count that its limit needs.
    """
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) > limit:
                os._exit(_OUT_OF_MEMORY)

    watcher = None
    try:
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    except (ValueError, OSError):
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.execute(f"PRAGMA hard_heap_limit = {limit}")
        (watcher := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        if watcher:  # or it might end the process after the reply, and a second reply would follow
            watcher.join()


def _answer(uri: str, sql: str, characters: int, seconds: float, megabytes: int) -> str:
    """The reply to one request. A CPU timer, unlike a wall clock, gives the same reply on a busy machine."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    reply: dict[str, Any] = {"text": "the block holds no statement"}
    try:
        with _memory_limit(megabytes << 20):
            connection = _connect(uri, megabytes << 20)
            for statement in _statements(sql):
                reply = _summary(_rows(connection, statement), characters)
            return json.dumps(reply)
    except MemoryError:
        os._exit(_OUT_OF_MEMORY)
    except (sqlite3.Error, ValueError) as error:
        message = _DENIED if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_AUTH else str(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return json.dumps({"text": message[:characters]})


def main() -> None:
    """Answer until the input closes, which it also does when the trainer is killed."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for request in map(json.loads, sys.stdin):
        if not os.fork():
            print(_answer(**request), flush=True)
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.wait()[1])
        if code == -signal.SIGPROF:
            print(json.dumps({"text": f"the query ran past the limit of {request['seconds']:g} seconds"}), flush=True)
        elif code == _OUT_OF_MEMORY:
            text = f"the query needs more than the limit of {request['megabytes']} MB of memory"
            print(json.dumps({"text": text[: request["characters"]]}), flush=True)
        elif code in (-signal.SIGSEGV, -signal.SIGBUS):  # macOS reports a full stack with the second
            print(json.dumps({"text": "the query crashed SQLite: it may be nested too deeply"}), flush=True)
        elif code:
            sys.exit(f"coach: a query's process ended with status {code}")


if __name__ == "__main__":
    main()
