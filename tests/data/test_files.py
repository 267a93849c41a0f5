"""Files as people save them, and the messages for broken ones."""

import gzip
import io
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coach import CoachError
from coach.data import json_files
from coach.data.cells import MAX_CHARACTERS
from tests.data.helpers import chat, groups, prompts, texts

ROWS = [
    {"prompt": "007", "completion": "NA"},
    {"prompt": "1,50", "completion": "2024-01-02"},
    {"prompt": 'café "x"\ny', "completion": " null"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,completion\n007,NA\n"1,50",2024-01-02\n"café ""x""\ny", null\n'
SEMICOLONS = 'prompt;completion\n007;NA\n1,50;2024-01-02\n"café ""x""\ny"; null\n'
SAVED = {
    "clean.jsonl": LINES,
    "bom.jsonl": "\ufeff" + LINES,
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "blank.jsonl": "\n" + LINES.replace("\n", "\n \n"),
    "list.jsonl": json.dumps(ROWS, indent=2),
    "list.json": json.dumps(ROWS),
    "lines.json": LINES.rstrip(),
    "case.JSONL": LINES.replace("prompt", "Prompt"),
    "packed.jsonl.gz": LINES,
    "clean.csv": CSV,
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons.csv": SEMICOLONS,
    "hint.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
    "case.csv": CSV.replace("prompt,completion", "PROMPT ,Completion"),
    "blank.csv": CSV.replace("NA\n", "NA\n\n,\n") + "\n",
    "title.csv": "Prompt\nExported on Monday, by me\n\n" + CSV,
    "packed.csv.gz": CSV,
}


def save(folder, name, content):
    content = content.encode() if isinstance(content, str) else content
    (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return folder / name


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_tokens_of_a_clean_one(plain, tmp_path, name):
    rows = groups(save(tmp_path, name, SAVED[name]), plain)
    assert list(rows) == list(groups(ROWS, plain))
    assert rows.fingerprint == groups(ROWS, plain).fingerprint
    assert rows.report.read == 3 + rows.report.dropped.total()


def test_lines_that_are_no_rows_are_counted(plain, tmp_path):
    path = save(tmp_path, "a.csv", "My data\n\n" + CSV + ",\n" + CSV)
    assert groups(path, plain).report.dropped == {"above the header": 2, "blank": 1, "repeated header": 1}


@pytest.mark.parametrize("name", ["a.parquet", "a.parquet.gz"])
def test_parquet(plain, tmp_path, name):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), buffer)
    assert list(groups(save(tmp_path, name, buffer.getvalue()), plain)) == list(groups(ROWS, plain))


def test_the_nulls_that_parquet_adds_to_tool_calls_are_not_trained_on(plain, tmp_path):
    calls = [{"name": "f", "arguments": {name: 1}} for name in "xy"]
    rows = [{"messages": [*chat("a"), {"role": "assistant", "content": "", "tool_calls": [call]}]} for call in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert texts(tmp_path / "a.parquet", plain) == texts(rows, plain)


def test_a_number_in_json_is_trained_on_as_it_was_written(plain, tmp_path):
    path = save(tmp_path, "a.jsonl", '{"prompt": "a=", "completion": 1.50}')
    assert texts(path, plain) == ["a=«1.50<eos>»"]
    assert prompts(path, plain)[0].columns == {"completion": 1.5}


def test_each_line_of_a_text_file_is_a_prompt(plain, tmp_path):
    rows = prompts(save(tmp_path, "a.txt", "\ufeff007\r\n\r\n NA \u2028x\n1,50"), plain)
    assert [row.content for row in rows] == ["007", " NA \u2028x", "1,50"]
    assert rows.report.dropped == {"blank": 1}


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 4), ("utf-16", 1), ("utf-16-le", 1)])
def test_another_encoding_is_refused_with_its_line_until_it_is_named(plain, tmp_path, encoding, line):
    path = save(tmp_path, "a.csv", CSV.encode(encoding))
    with pytest.raises(CoachError, match=rf"a\.csv, line {line}: the byte 0x.. is not text.*--encoding"):
        groups(path, plain)
    assert list(groups(path, plain, encoding=encoding)) == list(groups(ROWS, plain))


BROKEN = {
    "empty.jsonl": ("", "is empty"),
    "empty.json": ("[ ]", "is empty"),
    "empty.txt": ("\n\n", "is empty"),
    "empty.parquet": ("", "is empty"),
    "header.csv": ("prompt,completion\n", "is empty"),
    "quotes.jsonl": (LINES + "\n{'text': 'a'}\n", r"row 4 \(line 5\): broken JSON on line 5: Expecting property name"),
    "cut.jsonl": (LINES[:-9], "row 3: broken JSON"),
    "cut.json": (json.dumps(ROWS)[:-1], "row 4 .*the file ends before its list does"),
    "comma.json": ('[{"text": "a"}\n{"text": "b"}]', "row 2: broken JSON: a comma is missing"),
    "twice.jsonl": ('{"text": "a", "text": "b"}', "row 1: the key 'text' occurs twice"),
    "latin.jsonl": (LINES.encode("cp1252"), "line 3: the byte 0xe9"),
    "deep.jsonl": ('{"text": "a", "x": ' + "[" * 70 + "]" * 70 + "}", "row 1: .*limit of 64 levels"),
    "deeper.json": ("[" * 200_000, "row 1: .*limit of 64 levels"),
    "large.jsonl": ('{"text": "' + "a" * MAX_CHARACTERS + '"}', "row 1: the row is longer than the limit"),
    "endless.json": ('[{"text": "' + "a" * 3 * MAX_CHARACTERS, "row 1: the row is longer than the limit"),
    "large.txt": ("a\n" + "a" * (MAX_CHARACTERS + 1), "line 2: the row is longer than the limit"),
    "more.csv": (CSV + "1,50,x\n", r"row 4 \(line 6\): the row has 3 cells and the header 2"),
    "fewer.csv": (CSV + "x\n", r"row 4 \(line 6\): the row has 1 cells"),
    "quote.csv": ('prompt,completion\n"a,b\nc,d\n', r"row 1 \(line 2\): broken quoting"),
    "headless.csv": ("a,b\nc,d\n", "no header with a known column.*'a,b'"),
    "label.csv": ("body,kind\nwhy,question\nso,other\n", "no header with a known column.*'body,kind'"),
    "twice.csv": ("text,text\na,b\n", "line 1: the header has 'text' twice"),
    "text.parquet": (LINES, "not a whole Parquet file"),
    "sheet.xlsx": ("PK", "cannot tell the format"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_the_row_and_the_cause(plain, tmp_path, cache, name):
    content, message = BROKEN[name]
    with pytest.raises(CoachError, match=f"{name}.*{message}"):
        groups(save(tmp_path, name, content), plain)
    assert not any(path.is_dir() for path in cache.iterdir())


def test_a_cut_off_archive_is_refused(plain, tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(LINES.encode())[:-12])
    with pytest.raises(CoachError, match=r"a\.jsonl\.gz: cannot read the file"):
        groups(tmp_path / "a.jsonl.gz", plain)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.fixed_dictionaries({"a": VALUES}), max_size=4), st.integers(1, 9), st.sampled_from([None, 1]))
def test_json_reads_the_same_wherever_a_chunk_ends(rows, chunk, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_CHUNK", chunk)
        for text in (json.dumps(rows, indent=indent), "\n".join(map(json.dumps, rows))):
            assert [record.value for record in json_files.read_json(io.StringIO(text), Path("a"))] == rows
