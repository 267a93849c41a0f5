"""Streams: their order and mix, their bookmarks in every format, and runs that stop and go on."""

import csv
import gzip
import json
from collections import Counter
from itertools import count
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coach
from coach import CoachError
from coach.config.training import TrainConfig
from coach.data import files, json_files, load_prompts, sources, streaming
from tests import toy
from tests.tiny import tiny_folder

TEXTS = [f"café {number} " + "z" * (number % 7) for number in range(230)]


@pytest.fixture(autouse=True)
def _small_parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(streaming, "CHUNK_ROWS", 16)
    monkeypatch.setattr(json_files, "_CHUNK", 100)


def write(name, texts=TEXTS, encoding="utf-8"):
    (path := Path(name)).parent.mkdir(exist_ok=True)
    rows, suffix = [{"prompt": text} for text in texts], files.format_of(path)
    if suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=33)
        return name
    with (gzip.open if name.endswith(".gz") else open)(path, "wt", encoding=encoding, newline="") as file:
        if suffix == ".csv":
            file.write("A title\r\n")
            csv.writer(file).writerows([["prompt", "note"], *([text, "two\nlines"] for text in texts)])
        elif suffix == ".json":
            json.dump(rows, file, indent=1, ensure_ascii=False)
        else:
            lines = texts if suffix == ".txt" else (json.dumps(row, ensure_ascii=False) for row in rows)
            file.writelines(f"{line}\r\n" for line in lines)
    return name


def stream_of(data, tokenizer, eval_data=None, seed=0, **settings):
    config = TrainConfig(streaming=True, max_steps=1, **{"shuffle_buffer": 40} | settings)
    return load_prompts(data, eval_data, tokenizer, config, seed=seed)[0].stream


def read(stream, first, last):
    return [stream[draw].content for draw in range(first, last)]


def in_shards():
    for shard in range(3):
        write(f"shards/{shard}.jsonl", TEXTS[shard::3])
    return "shards"


SOURCES = {
    **{
        name: lambda name=name: write(f"rows.{name}") for name in ("jsonl", "json", "csv", "txt", "parquet", "jsonl.gz")
    },
    "BOM": lambda: write("rows.jsonl", encoding="utf-8-sig"),
    "folder": in_shards,
    "list": lambda: TEXTS,
    "Dataset": lambda: datasets.Dataset.from_dict({"prompt": TEXTS}),
    "IterableDataset": lambda: datasets.Dataset.from_dict({"prompt": TEXTS}).to_iterable_dataset(num_shards=4),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_each_pass_has_every_row_once_and_it_resumes_anywhere(kind, tokenizer):
    stream, order, states = stream_of(data := SOURCES[kind](), tokenizer), [], {}
    for draw in range(500):
        order.append(stream[draw].content)
        states[draw + 1] = json.loads(json.dumps(stream.state(draw + 1)))
    assert sorted(order[:230]) == sorted(order[230:460]) == sorted(TEXTS)
    assert TEXTS != order[:230] != order[230:460]
    for draw in (1, 16, 41, 100, 170, 229, 231, 300):
        (resumed := stream_of(data, tokenizer)).seek(draw, states[draw])
        assert read(resumed, draw, 500) == order[draw:], draw


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "txt"])
def test_a_resume_does_not_read_the_earlier_rows(kind, tokenizer):
    stream = stream_of(name := SOURCES[kind](), tokenizer)
    expected, state = read(stream, 0, 230)[170:], stream.state(170)
    Path(name).write_bytes(Path(name).read_bytes().replace("café 90".encode(), b"\xff" * 8))
    (resumed := stream_of(name, tokenizer)).seek(170, state)
    assert read(resumed, 170, 230) == expected


def test_proportions_are_weights_and_held_out_prompts_are_dropped(tokenizer):
    mixed = sources(f"{write('a.txt')}:3", write("b.txt", ["b1", "b2", "b3"]))
    counts = Counter(text[0] for text in read(stream_of(mixed, tokenizer), 0, 400))
    assert counts == {"c": 300, "b": 100}
    stream = stream_of("a.txt", tokenizer, eval_data=TEXTS[100:200])
    assert sorted(read(stream, 0, 130)) == sorted(TEXTS[:100] + TEXTS[200:]) and stream.dropped(129) == 100
    assert read(stream_of("a.txt", tokenizer, seed=1), 0, 9) != read(stream_of("a.txt", tokenizer), 0, 9)


def train(name, data, output, **settings):
    base = Path("base") if Path("base").exists() else tiny_folder(Path("base"), "llama")
    usual = {"streaming": True, "shuffle_buffer": 40, "max_steps": 6, "batch_size": 12, "precision": "fp32"}
    usual |= {"reward": toy.even_share, "max_new_tokens": 2, "num_samples": 2} if name == "grpo" else {}
    return coach.train(name, pretrain=base, data=data, output=output, progress=False, report=False, **usual | settings)


@pytest.mark.parametrize(("name", "settings"), [("sft", {}), ("grpo", {"max_staleness": 2})])
def test_a_run_on_a_generator_without_end_resumes_bit_for_bit(name, settings):
    def endless():
        return (f"the film {number}" for number in count())

    whole = train(name, endless(), "whole", **settings)
    train(name, endless(), "broken", callbacks=toy.StopAt(4), **settings)
    assert toy.logged(train(name, endless(), "broken", **settings).output) == toy.logged(whole.output)
    assert len(whole.metrics) == 6 and whole.metrics[-1]["dropped_rows"] == 0


def test_a_bad_row_is_named_and_the_run_goes_on_once_it_is_mended():
    good = [json.dumps({"text": text}) for text in TEXTS]
    Path("rows.jsonl").write_text("\n".join(good))
    whole = train("sft", "rows.jsonl", "whole", max_steps=12)
    Path("rows.jsonl").write_text("\n".join([*good[:99], '{"text": broken}', *good[100:]]))
    with pytest.raises(CoachError, match=r"row 100.*broken JSON"):
        train("sft", "rows.jsonl", "run", max_steps=12)
    assert Path("run/checkpoints/step-6").exists()
    Path("rows.jsonl").write_text("\n".join(good))
    assert toy.logged(train("sft", "rows.jsonl", "run", max_steps=12).output) == toy.logged(whole.output)


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (TEXTS, {"max_steps": None}, "give max_steps"),
        (TEXTS, {"eval_ratio": 0.1}, "neither max_rows nor eval_ratio"),
        (TEXTS, {"streaming": False}, "shuffle_buffer has no effect"),
        (iter(TEXTS[:20]), {}, "no more rows"),
        ([" "] * 50, {}, "empty|dropped"),
    ],
)
def test_mistakes_are_named(data, settings, message):
    with pytest.raises(CoachError, match=message):
        train("sft", data, "run", **settings)


def test_a_second_fit_starts_its_own_stream():
    recorder = toy.Recorder()
    trainer, _ = toy.toy_run("sft", toy.strategy_named("naive"), streaming=True, max_steps=6, callbacks=[recorder])
    for seed in (0, 1):
        trainer.fit(rows := toy.rows_for("sft", 40, seed))
        assert all(group in rows for batch in recorder.batches[-6:] for group in batch)
    assert len(recorder.batches) == 12
