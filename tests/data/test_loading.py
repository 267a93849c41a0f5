"""What may be passed as data, and how sources are mixed and split."""

import re
import subprocess
import sys
from collections import Counter
from fractions import Fraction
from functools import partial

import datasets
import numpy as np
import pandas
import pytest
import torch

from coach import CoachError
from coach.config.training import TrainConfig
from coach.data import DataConfig, Prompt, load_groups, load_prompts, sources
from coach.data.inputs import Source
from coach.keys import permutation
from tests.data.helpers import chat, chat_tokenizer, groups, jsonl, prompts


def numbered(folder, name, count):
    (folder / f"{name}.txt").write_text("".join(f"{name}{number}\n" for number in range(count)))
    return str(folder / f"{name}.txt")


def contents(rows):
    return [row.content for row in rows]


@pytest.mark.parametrize(
    ("spec", "parts"),
    [
        ("a.jsonl:0.25", ("a.jsonl", None, None, Fraction(1, 4))),
        ("a.jsonl:1/3", ("a.jsonl", None, None, Fraction(1, 3))),
        ("C:/data/a.csv", ("C:/data/a.csv", None, None, 1)),
        ("me/set@main#train[:10]:2", ("me/set", "main", "train[:10]", 2)),
    ],
)
def test_specs(spec, parts):
    source = Source(spec)
    assert (source.name, source.subset, source.split, source.proportion) == parts


def test_a_file_may_have_the_separators_in_its_name(plain, tmp_path):
    path = numbered(tmp_path, "a@b#c:1", 2)
    assert len(prompts(f"{path}:2", plain)) == 4


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("data/missing.jsonl", "data/missing.jsonl: no such file"),
        ("missing", "missing: no such file"),
        ("a.txt:-1", "the proportion must be a number of at least 0"),
        ("a.txt:1/0", "the proportion must be"),
        ("a.txt:0", "there is no data"),
        (None, "there is no data"),
        ([], "data is empty"),
        ({"train": ["a"]}, "data is a mapping of train"),
        (7, "data must be the name of a file"),
    ],
)
def test_data_that_is_not_there(plain, data, message):
    with pytest.raises(CoachError, match=message):
        prompts(data, plain)


def test_a_list_of_strings_is_texts_even_if_they_name_files(plain, tmp_path):
    path = numbered(tmp_path, "a", 3)
    assert contents(prompts([path], plain)) == [path]


def test_a_folder_is_its_files_in_order_and_its_splits_are_never_pooled(plain, tmp_path):
    for name in ("b_train", "a_train", ".hidden"):
        numbered(tmp_path, name, 1)
    assert contents(prompts(tmp_path, plain)) == ["a_train0", "b_train0"]
    numbered(tmp_path, "test", 1)
    with pytest.raises(CoachError, match="has the splits test, train: name one"):
        prompts(tmp_path, plain)
    assert contents(prompts(f"{tmp_path}#test", plain)) == ["test0"]


def test_a_hub_name_is_loaded_with_its_subset_and_split(plain, monkeypatch):
    def load_dataset(name, subset, split, streaming):
        if name != "me/set":
            raise ConnectionError("offline")
        rows = datasets.Dataset.from_dict({"text": [f"{subset} {split}"]})
        return rows.to_iterable_dataset() if streaming else rows

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    train, evaluation = load_prompts("me/set", "me/set@main#test", plain, DataConfig(), seed=0)
    assert (contents(train), contents(evaluation)) == (["None train"], ["main test"])
    streamed, _ = load_prompts("me/set", None, plain, TrainConfig(streaming=True, max_steps=1), seed=0)
    assert streamed.stream[2].content == "None train"
    with pytest.raises(CoachError, match="needs a #SPLIT"):
        load_prompts("me/set", "me/set", plain, DataConfig(), seed=0)
    with pytest.raises(CoachError, match=r"me/other: no such file or folder, .* offline"):
        prompts("me/other", plain)


def test_the_same_rows_have_the_same_fingerprint_from_anywhere(plain, tmp_path):
    rows = [{"question": "a", "answer": "007", "info": {"n": 1}}, {"question": "b", "answer": "c", "info": {"n": 2}}]
    dataset = datasets.Dataset.from_list(rows)
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "saved")
    halves = sources(jsonl(tmp_path / "1.jsonl", rows[:1]), jsonl(tmp_path / "2.jsonl", rows[1:]))
    expected = prompts(rows, plain)
    for data in (
        dataset,
        dataset.with_format("torch"),
        f"{tmp_path}/saved#train",
        pandas.DataFrame(rows),
        halves,
        iter(rows),
    ):
        loaded = prompts(data, plain)
        assert (list(loaded), loaded.fingerprint) == (list(expected), expected.fingerprint)
    changed = [rows[::-1], [rows[0], rows[1] | {"info": {"n": 3}}], [rows[0], rows[1] | {"question": "B"}]]
    assert len({prompts(data, plain).fingerprint for data in (rows, *changed)}) == 4


def test_a_column_of_a_list_in_memory_reaches_the_reward_as_it_is(plain):
    target = np.arange(3)
    assert prompts([{"target": target, "prompt": "a"}], plain)[0].columns["target"] is target


def test_rows_are_a_sequence_and_pass_through_unchanged(plain):
    rows = prompts(["a", "b", "c"], plain)
    assert (rows[-1].content, contents(rows[1:]), rows[np.int64(0)].content) == ("c", ["b", "c"], "a")
    assert prompts(rows, None) is rows
    with pytest.raises(IndexError):
        rows[3]
    with pytest.raises(CoachError, match="not loaded as supervised"):
        groups(rows, plain)


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_ids_need_no_tokenizer_and_keep_every_token(plain, convert):
    assert list(prompts(convert([[0, 5], [6, 0]]), None)) == [Prompt((0, 5), [0, 5]), Prompt((6, 0), [6, 0])]
    assert prompts(convert([plain("the film").input_ids]), plain)[0].content == "the film"


def test_ids_that_are_not_whole_numbers_are_refused():
    with pytest.raises(CoachError, match="row 1: a prompt of ids must be a list of whole numbers"):
        prompts(torch.rand(2, 3), None)


def test_a_callable_that_stacks_tensors():
    def preprocess_batch(samples):
        input_ids = torch.stack(samples) + 1
        return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}

    assert [row.ids for row in prompts(torch.tensor([[1, 2], [3, 4]]), preprocess_batch)] == [(2, 3), (4, 5)]
    with pytest.raises(CoachError, match="system_prompt need a transformers tokenizer"):
        prompts(torch.tensor([[1, 2]]), preprocess_batch, system_prompt="s")


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_callable_that_pads_is_stripped_by_its_mask(side):
    tokenizer = chat_tokenizer.__wrapped__(None)
    tokenizer.pad_token = tokenizer.eos_token

    def tokenize(texts):
        return tokenizer(texts, padding="max_length", max_length=9, padding_side=side, return_tensors="pt")

    texts = ["<eos>the film<eos>", "a"]
    assert [list(row.ids) for row in prompts(texts, tokenize)] == tokenizer(texts).input_ids


def test_a_prompt_that_leaves_no_room_is_an_error_with_its_place(plain, tmp_path):
    (tmp_path / "p.txt").write_text("the\nthe was and is\n")
    assert len(prompts(tmp_path / "p.txt", plain, limit=5)) == 2
    with pytest.raises(CoachError, match=r"p\.txt, row 2: the prompt has 4 tokens.* the model's limit of 4"):
        prompts(tmp_path / "p.txt", plain, limit=4)
    with pytest.raises(CoachError, match="max_length 9 is more than the model's 8 positions"):
        prompts(tmp_path / "p.txt", plain, limit=8, max_length=9)


@pytest.mark.parametrize(
    ("proportion", "copies"), [("0.25", {1: 5}), ("1/4", {1: 5}), ("0.001", {1: 1}), ("2.5", {2: 10, 3: 10}), ("0", {})]
)
def test_a_proportion_applies_to_its_own_source(plain, tmp_path, proportion, copies):
    rows = prompts(sources(f"{numbered(tmp_path, 'a', 20)}:{proportion}", numbered(tmp_path, "b", 3)), plain)
    assert contents(rows[-3:]) == ["b0", "b1", "b2"]
    assert Counter(Counter(contents(rows[:-3])).values()) == copies
    assert rows.report.read - rows.report.left_out + rows.report.repeated == rows.report.kept == len(rows)


def test_the_seed_picks_the_share(plain, tmp_path):
    spec = numbered(tmp_path, "a", 20) + ":0.5"
    first, again, other = (contents(prompts(spec, plain, seed=seed)) for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize(("ratio", "held"), [(0.2, 4), (0.001, 1), (0.999, 19)])
def test_held_out_rows_are_never_among_the_copies(plain, tmp_path, ratio, held):
    train, evaluation = load_prompts(
        numbered(tmp_path, "a", 20) + ":3", None, plain, DataConfig(eval_ratio=ratio), seed=0
    )
    assert (len(evaluation), len(train), train.report.held_out) == (held, 3 * (20 - held), held)
    assert not set(contents(train)) & set(contents(evaluation))


def test_the_pieces_of_a_conversation_stay_on_one_side():
    tokenizer = chat_tokenizer("qwen3")
    data = [chat(str(number), "b", "c", "d") for number in range(10)]
    sides = load_groups(data, None, tokenizer, DataConfig(eval_ratio=0.3), seed=0, pairs=False)
    train, evaluation = (Counter(tokenizer.decode(row.prefix).split("\n")[1] for row in side) for side in sides)
    assert (list(train.values()), list(evaluation.values())) == ([2] * 7, [2] * 3)


REPLY = "\n\nAssistant: b"
TURN = f"{REPLY}\n\nHuman: c"


def asked(tokenizer, rows):
    return Counter(tokenizer.decode(row.prefix) if hasattr(row, "prefix") else str(row.content) for row in rows)


@pytest.mark.parametrize(
    "row",
    [
        lambda question, number: {"prompt": question, "completion": f" {number}"},
        lambda question, number: {"question": question, "chosen": f"{number}", "rejected": "no"},
        lambda question, number: {"chosen": f"{question} {number} yes", "rejected": f"{question} {number} no"},
        lambda question, number: dict.fromkeys(["chosen", "rejected"], f"Human: {question}" + TURN * number + REPLY),
        lambda question, number: {"messages": chat(question, str(number), f"and {number}?", "d")},
    ],
)
@pytest.mark.parametrize("load", [load_prompts, partial(load_groups, pairs=False)])
def test_no_prompt_is_on_both_sides(load, row, plain, tmp_path):
    rows = [row(f"q{question:02}?", number) for number in range(4) for question in range(40)]
    sides = load(jsonl(tmp_path / "a.jsonl", rows), None, plain, DataConfig(eval_ratio=0.1), seed=0)
    train, evaluation = (Counter(re.search(r"q\d+", one)[0] for one in asked(plain, side).elements()) for side in sides)
    assert (list(train.values()), list(evaluation.values())) == ([4] * 36, [4] * 4)


def test_an_opening_that_most_conversations_share_is_not_their_prompt(plain):
    rows = [chat("Follow the rules.", "OK", f"task {number // 2}", str(number)) for number in range(20)]
    train, evaluation = load_prompts(rows, None, plain, DataConfig(eval_ratio=0.2), seed=0)
    assert (list(asked(plain, train).values()), list(asked(plain, evaluation).values())) == ([2] * 8, [2] * 2)


def test_distinct_prompts_are_held_out_by_the_seed_alone(plain):
    evaluation = load_prompts([str(number) for number in range(20)], None, plain, DataConfig(eval_ratio=0.2), seed=3)[1]
    assert contents(evaluation) == [str(number) for number in sorted(permutation(20, 3, "held out")[:4])]


def test_training_rows_with_a_prompt_of_the_evaluation_data_are_dropped_and_counted(plain):
    data = [{"question": question, "answer": answer} for question in "abc" for answer in "12"]
    held = [chat(" b ", "3"), chat("d", "4")]
    train, evaluation = load_groups(data, held, plain, DataConfig(), seed=0, pairs=False)
    assert (asked(plain, train), len(evaluation)) == ({"User: a\n\nAssistant:": 2, "User: c\n\nAssistant:": 2}, 2)
    assert str(train.report) == "4 rows of question and answer: 6 read, 2 dropped (its prompt is in eval_data)"
    assert load_groups(train, evaluation, plain, DataConfig(), seed=0, pairs=False)[0] is train
    with pytest.raises(CoachError, match="eval_data has every prompt of data"):
        load_groups(data, data[::2], plain, DataConfig(), seed=0, pairs=False)


def test_what_is_not_read_is_named_once(plain):
    rows = [{"messages": [{"role": "user", "content": "a", "mood": 1}, *chat("", "b")[1:]], "topic": "x"}] * 2
    assert str(groups(rows, plain).report).endswith("2 read\n  Not read: topic (2 rows), messages.mood (2 rows)")
    assert prompts(rows, plain).report.remarks == [
        ("Not read", "messages.mood (2 rows)"),
        ("For rewards only", "topic (2 rows)"),
    ]


def test_tokenised_rows_are_trained_on_as_their_labels_say(plain):
    (group,) = groups([{"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]}], plain)
    assert (group.prefix, group.continuations[0].ids) == ((5, 6), (7, 8))
    with pytest.raises(CoachError, match="row 1: the row has the id 9999, but the tokenizer has"):
        groups([{"input_ids": [5, 9999]}], plain)


def test_the_prompt_of_a_tokenised_row_has_no_answer(plain):
    marks = [{"labels": [-100, -100, 7, 8]}, {"completion_mask": [0, 0, 1, 1]}, {"labels": [0, 1]}]
    rows = prompts([{"input_ids": [5, 6, 7, 8]} | one for one in marks], plain)
    assert [row.ids for row in rows] == [(5, 6), (5, 6), (5, 6, 7, 8)]


def test_a_test_file_that_a_shells_pattern_took_along_is_refused(plain, tmp_path):
    chats, test = numbered(tmp_path, "chats", 1), numbered(tmp_path, "test", 1)
    with pytest.raises(CoachError, match=r"test\.txt is held out, by its name.* name it as \S+test\.txt:1"):
        prompts(sources(chats, test), plain)
    assert contents(prompts(sources(chats, f"{test}:1"), plain)) == ["chats0", "test0"]


def test_evaluation_data_and_a_ratio_exclude_each_other(plain):
    assert load_prompts(["a"], None, plain, DataConfig(), seed=0)[1] is None
    with pytest.raises(CoachError, match="both given"):
        load_prompts(["a", "b"], ["c"], plain, DataConfig(eval_ratio=0.5), seed=0)
    with pytest.raises(CoachError, match="at least two rows"):
        load_prompts(["a"], None, plain, DataConfig(eval_ratio=0.5), seed=0)


def test_max_rows_stops_reading_and_says_so(plain, tmp_path):
    rows = prompts(numbered(tmp_path, "a", 5), plain, max_rows=2)
    assert (contents(rows), str(rows.report)) == (["a0", "a1"], "2 rows of text: 2 read (stopped at max_rows)")


def test_importing_the_package_is_cheap():
    check = "import sys, coach.data; print([*{'torch', 'transformers', 'datasets', 'pyarrow'} & {*sys.modules}])"
    assert subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, check=True).stdout == "[]\n"
