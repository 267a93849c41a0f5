"""Input past a limit is refused by a process that has too little memory and time to read it."""

import gzip
import json
import os
import re
import subprocess
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from tests.data.helpers import jsonl

READ = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from coach import CoachError
from coach.data import DataConfig
from coach.data.inputs import inputs_of
from coach.data.layouts import RowParser
from coach.data.cells import Dropped, check_size
for spec in sys.argv[1:]:
    layouts, outcome = RowParser(DataConfig()), "read"
    try:
        for _, value in inputs_of(spec, "data")[0].records(DataConfig(), layouts.is_column):
            if not isinstance(value, Dropped):
                check_size(value)
                layouts.read(value)
    except CoachError as error:
        outcome = str(error)
    print(json.dumps(outcome), flush=True)
"""
TOO_LONG, TOO_WIDE, TOO_DEEP = "limit of 8,388,608 characters", "limit of 10,000", "limit of 64 levels"
REFUSALS = {
    "shared.parquet": "past the limit of 10,000 times its size",
    "shared_snappy.parquet": TOO_LONG,
    "shared_in_a_list.parquet": TOO_LONG,
    "shared_json.parquet": "past the limit of 10,000 times its size",
    "wide.parquet": TOO_WIDE,
    **dict.fromkeys(["ends.txt.gz", "ends.csv.gz", "ends.jsonl.gz"], "limit of 500 times its size"),
    "ends.txt": "limit of 1,048,576 blank rows",
    "ends.jsonl": "limit of 8,388,608 blank characters",
    **dict.fromkeys(["wide.csv", "titled_wide.csv", "wide.jsonl"], TOO_WIDE),
    "wide_twice.jsonl": "the key 'c49999' occurs twice",
    **dict.fromkeys(["deep.csv", "deeper.csv", "deep_arguments.jsonl"], TOO_DEEP),
    "deep_literal.csv": "must be JSON",
    **{f"fine.jsonl:{many}": "at most 1,000" for many in ("1000000000", "1e9", "1E+999999999", "1e-999999999")},
    "fine.jsonl:1000": "^read$",
    "shared_prompt.parquet": "^read$",
}


def shared(text, count):
    return pyarrow.DictionaryArray.from_arrays(np.zeros(count, np.int32), [text])


def write_parquet(folder):
    def write(name, compression="zstd", **columns):
        table = pyarrow.table(columns)
        pyarrow.parquet.write_table(table, folder / f"{name}.parquet", compression=compression, store_schema=False)

    texts = shared("a" * 20_000_000, 256)
    write("shared", text=texts)
    write("shared_snappy", "snappy", text=texts)
    write("shared_in_a_list", "snappy", text=["a"], more=pyarrow.ListArray.from_arrays([0, 256], texts))
    write("shared_prompt", system=shared("a" * 10_000, 1000), question=[*map(str, range(1000))])
    write("wide", **{f"c{number}": [1] for number in range(10_001)})
    written = pyarrow.chunked_array([pyarrow.array([json.dumps("a" * 2**20)], pyarrow.json_())] * 300)
    pyarrow.parquet.write_table(
        pyarrow.table({"text": written}),
        folder / "shared_json.parquet",
        compression="zstd",
        dictionary_pagesize_limit=2**30,
    )


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    write_parquet(folder)
    for name in ("ends.txt.gz", "ends.csv.gz", "ends.jsonl.gz"):
        (folder / name).write_bytes(gzip.compress(b"\n" * 10**6) * 1000)
    names = ["text", *(f"c{number}" for number in range(1, 50_000))]
    texts = {
        "ends.txt": "\n" * 10**7,
        "ends.jsonl": "\n" * 10**7,
        "wide.csv": f"{','.join(names)}\n" * 2,
        "titled_wide.csv": f"My data\n{','.join(names)}\n",
        "wide_twice.jsonl": json.dumps(dict.fromkeys(names, 1))[:-1] + ', "c49999": 2}',
        "deep.csv": "messages\n" + "[" * 100 + "]" * 100,
        "deeper.csv": "messages\n" + "[" * 5000 + "]" * 5000,
        "deep_literal.csv": "messages\n{'a': " + "[" * 5000 + "]" * 5000 + "}",
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    call = {"name": "f", "arguments": '{"a":' * 500 + "1" + "}" * 500}
    jsonl(folder / "deep_arguments.jsonl", [{"messages": [{"role": "assistant", "tool_calls": [call]}]}])
    jsonl(folder / "wide.jsonl", [dict.fromkeys(names, "a")])
    jsonl(folder / "fine.jsonl", [{"text": "a"}])
    # Arrow's own allocator, and each thread of numpy's, reserve memory that they never use.
    env = os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system", "OMP_NUM_THREADS": "1"}
    specs = [str(folder / name) for name in REFUSALS]
    done = subprocess.run([sys.executable, "-c", READ, *specs], capture_output=True, text=True, env=env, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return dict(zip(REFUSALS, map(json.loads, done.stdout.splitlines()), strict=True))


@pytest.mark.parametrize("name", REFUSALS)
def test_the_refusal_names_the_limit(outcomes, name):
    assert re.search(REFUSALS[name], outcomes[name]), outcomes[name]
