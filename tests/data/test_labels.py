"""Unpaired preference rows: a completion with a label, as KTO reads them."""

from dataclasses import replace

import pytest

from coach import CoachError
from coach.data import Continuation, DataConfig, Group, load_groups, sources
from coach.data.dataset import natural_kind
from tests.data.helpers import chat, chat_tokenizer, groups, jsonl, shown

ROW = {"prompt": "the film was", "completion": " good"}
GROUP = Group([1, 2], [Continuation.of([3, 4])])
PAIR = Group([1, 2], [Continuation.of([3, 4]), Continuation.of([5])])


def labelled(data, tokenizer, **settings):
    return load_groups(data, None, tokenizer, DataConfig(**settings), seed=0, labels=True)[0]


def counts(rows):
    labels = [label for group in rows for label in group.labels]
    assert (rows.report.desirable, rows.report.undesirable) == (labels.count(True), labels.count(False))
    return labels.count(True), labels.count(False)


@pytest.mark.parametrize("column", ["label", "Label", "kto_tag"])
def test_labels_in_each_spelling(plain, column):
    cells = [True, 1, 1.0, "TRUE", " 1 ", False, 0, 0.0, "False", "0"]
    rows = labelled([ROW | {column: cell} for cell in cells], plain)
    assert [group.labels for group in rows] == [(True,)] * 5 + [(False,)] * 5
    assert {shown(plain, group) for group in rows} == {"the film was« good<eos>»"}
    assert not rows.report.dropped and not rows.report.unread
    assert rows.report.summary.endswith("10 read; 5 desirable and 5 undesirable completions")


@pytest.mark.parametrize("style", ["chatml", "qwen3"])
@pytest.mark.parametrize("settings", [{}, {"max_length": 24}, {"max_length": 8}, {"max_prompt_length": 5}])
def test_a_completion_is_tokenised_and_cut_as_a_side_of_a_pair(style, settings):
    tokenizer, prompt, reply = chat_tokenizer(style), chat("a", "b", "the film"), "was good and the story was bad"
    said = [{"role": "assistant", "content": reply}]
    rows = [
        {"prompt": prompt, "completion": said},
        {"prompt": prompt, "completion": reply},
        {"messages": prompt + said},
    ]
    found = labelled([row | {"label": False} for row in rows], tokenizer, **settings)
    # A pair of two such sides would be dropped, so the side is cut as the longer of two.
    whole = groups([{"prompt": prompt, "chosen": reply, "rejected": "x"}], tokenizer, pairs=True)[0]
    side = whole.continuations[0]
    pair = groups([Group(whole.prefix, [side, Continuation.of([1])])], tokenizer, pairs=True, **settings)[0]
    assert list(found) == [Group(pair.prefix, pair.continuations[:1], labels=[False])] * 3


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "the film was", "chosen": " good", "rejected": " bad", "label": False},
        {"chosen": chat("a", "b", "c", "d"), "rejected": chat("a", "e")},
        {"chosen": "the film was good " * 9 + "a", "rejected": "the film was good " * 9 + "b"},
        {"chosen": "a b", "rejected": "a c", "input_ids": [1, 2]},
        {"prompt_ids": [1, 2], "chosen_ids": [3, 4], "rejected_ids": [5]},
        PAIR,
    ],
)
def test_a_pair_is_a_desirable_and_an_undesirable_completion(row):
    tokenizer = chat_tokenizer("qwen3")
    found, pairs = labelled([row], tokenizer, max_length=30), groups([row], tokenizer, pairs=True, max_length=30)
    assert list(found) == [replace(pairs[0], labels=(True, False))]
    assert found.report.unread == pairs.report.unread


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [1, 2, 3, 4], "labels": [-100, -100, 3, 4], "label": 0},
        {"prompt_ids": [1, 2], "completion_ids": [3, 4], "kto_tag": "false"},
        replace(GROUP, labels=(False,)),
    ],
)
def test_tokenised_rows(plain, row):
    assert list(labelled([row], plain)) == [replace(GROUP, labels=(False,))]


@pytest.mark.parametrize("row", [ROW, {"input_ids": [1, 2]}])
def test_a_mapped_label_comes_before_one_of_that_name(plain, row):
    rows = labelled([row | {"good": 1, "label": False}], plain, columns={"label": "good"})
    assert rows[0].labels == (True,)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROW, "no label.*--columns"),
        (ROW | {"label": None}, "no label"),
        (ROW | {"label": ""}, "no label"),
        ({"input_ids": [1, 2]}, "no label"),
        (ROW | {"label": 3}, "label must be true or 1.*not 3"),
        (ROW | {"label": -1}, "not -1"),
        (ROW | {"label": 0.5}, "not 0.5"),
        (ROW | {"label": "maybe"}, "not 'maybe'"),
        (ROW | {"label": True, "kto_tag": False}, "label and kto_tag disagree"),
        ({"prompt": "a", "label": True}, "no completion"),
        ({"text": "a", "label": True}, "no completion"),
        ({"messages": chat("a", "b", "c"), "label": True}, "no completion"),
        ({"input_ids": [1, 2, 3, 4], "seq_lengths": [2, 2], "label": True}, "several sequences"),
        (GROUP, "no labels"),
    ],
)
def test_an_unclear_row_is_refused_by_its_place(plain, row, message):
    with pytest.raises(CoachError, match=f"data, row 2: .*{message}"):
        labelled([ROW | {"label": True}, row], plain)


@pytest.mark.parametrize("labels", [(True, False), ("false",), (3,)])
def test_a_group_needs_a_true_or_false_label_for_each_completion(labels):
    with pytest.raises(CoachError, match="True or False for each of its 1 completions"):
        replace(GROUP, labels=labels)


def test_sft_drops_a_false_label_and_other_marks_still_drop_rows(plain, tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [ROW | {"label": True}, ROW | {"label": False}, ROW | {"label": 1, "weight": 0}])
    assert [group.labels for group in groups(path, plain)] == [()]
    assert [group.labels for group in labelled(path, plain)] == [(True,), (False,)]
    assert natural_kind(path, DataConfig()) == "supervised"


def test_rows_of_one_kind_are_not_taken_for_another(plain):
    for pairs in (False, True):
        with pytest.raises(CoachError, match="not loaded as"):
            groups(labelled([PAIR], plain), plain, pairs=pairs)
        with pytest.raises(CoachError, match="not loaded as unpaired"):
            labelled(groups([PAIR], plain, pairs=pairs), plain)


def test_labels_survive_the_cache_mixing_and_holding_out(plain, tmp_path):
    table = tmp_path / "a.csv"
    table.write_text(
        "prompt,completion,label\n" + "".join(f"a {n},{'good,TRUE' if n % 3 else 'bad,FALSE'}\n" for n in range(12))
    )
    pairs = jsonl(tmp_path / "b.jsonl", [{"prompt": f"b {n}", "chosen": "good", "rejected": "bad"} for n in range(4)])
    for _ in range(2):
        config = DataConfig(eval_ratio=0.25)
        train, held = load_groups(sources(f"{table}:2", pairs), None, plain, config, seed=0, labels=True)
        for group in (*train, *held):
            assert group.labels == tuple("good" in plain.decode(each.ids) for each in group.continuations)
        assert len(held) == 4 and sum(counts(train)) > len(train) and sum(counts(held)) >= 4
    assert counts(labelled(table, plain)) == (8, 4)
    flipped = [replace(group, labels=(not group.labels[0],)) for group in labelled(table, plain)]
    assert labelled(flipped, plain).fingerprint != labelled(table, plain).fingerprint
    assert labelled(list(labelled(table, plain)), plain).fingerprint == labelled(table, plain).fingerprint
