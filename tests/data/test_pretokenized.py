"""Rows that are tokenised already."""

import json

import numpy as np
import pytest

from coach import CoachError
from coach.data import Continuation, Group
from coach.data.cells import Dropped
from coach.data.pretokenized import groups_of_ids, ids_of, is_id_pair, other_columns
from tests.data.helpers import chat_tokenizer, groups, prompts

IDS = [1, 2, 3, 4]


def group(prefix, *sides):
    return Group(tuple(prefix), tuple(Continuation(tuple(ids), tuple(weights)) for ids, weights in sides))


def forms(row):
    """As a list, as a table's cell, and as an array."""
    return [{name: convert(cell) for name, cell in row.items()} for convert in (list, json.dumps, np.array)]


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, [group([1], ([2, 3, 4], [1, 1, 1]))]),
        ({"labels": [-100, 2, -100, 4]}, [group([1], ([2, 3, 4], [1, 0, 1]))]),
        ({"completion_mask": [0, 0, 1, 1]}, [group([1, 2], ([3, 4], [1, 1]))]),
        ({"completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 0, 1]}, [group([1, 2, 3], ([4], [1]))]),
        ({"labels": [-100, -100, 3, 4], "assistant_masks": [0, 0, 0, 1]}, [group([1, 2], ([3, 4], [1, 1]))]),
        ({"labels": IDS, "attention_mask": [0, 1, 1, 0]}, [group([2], ([3], [1]))]),
        ({"seq_lengths": [2, 2]}, [group([1], ([2], [1])), group([3], ([4], [1]))]),
    ],
)
def test_supervised_ids(more, expected):
    for row in forms({"input_ids": IDS} | more):
        assert groups_of_ids(row, pairs=False) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"prompt_ids": [1, 2], "chosen_ids": [3, 4], "rejected_ids": [5]},
        {"prompt_input_ids": [1, 2], "chosen_input_ids": [3, 4], "rejected_input_ids": [5]},
        {"chosen_ids": IDS, "rejected_ids": [1, 2, 5]},
        {"input_ids_chosen": IDS, "input_ids_rejected": [1, 2, 5, 0], "attention_mask_rejected": [1, 1, 1, 0]},
        {"chosen_input_ids": IDS, "chosen_loss_mask": [0, 0, 1, 1]}
        | {"rejected_input_ids": [1, 2, 5], "rejected_loss_mask": [0, 0, 1]},
    ],
)
def test_pairs_of_ids(row):
    for form in forms(row):
        assert is_id_pair(form)
        assert groups_of_ids(form, pairs=True) == [group([1, 2], ([3, 4], [1, 1]), ([5], [1]))]
        assert groups_of_ids(form, pairs=False) == [group([1, 2], ([3, 4], [1, 1]))]
        assert other_columns(form | {"margin": 0.5, "note": None}, pairs=True) == (["margin"], False)


def test_other_rows_are_left_to_the_layouts():
    for row in ("a", {"text": "a"}, {"text": "a", "input_ids": ""}, {"text": "a", "input_ids": None}):
        assert groups_of_ids(row, pairs=False) is None
    assert groups_of_ids({"input_ids": IDS, "chosen": "a", "rejected": "b"}, pairs=True) is None


def test_a_prompt_of_ids_in_a_cell():
    assert ids_of("[0, 5, 6]", "[0, 1, 1]") == (5, 6)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, 2.5]}, "input_ids must be a list of whole numbers"),
        ({"input_ids": IDS, "labels": [2, 3, 4, -100]}, "labels has 2 at position 0, where input_ids has 1.*shift"),
        ({"input_ids": IDS, "completion_mask": [1]}, "completion_mask has 1 entries for 4 ids"),
        ({"input_ids": IDS, "seq_lengths": [3]}, "seq_lengths must be the lengths"),
        ({"chosen_ids": [1, 2], "rejected_ids": [3, 4]}, "start with different ids"),
    ],
)
def test_ids_that_do_not_fit_together_are_refused(row, message):
    with pytest.raises(CoachError, match=message):
        groups_of_ids(row, pairs=False)


def test_one_id_teaches_nothing():
    with pytest.raises(Dropped, match="no trained token"):
        groups_of_ids({"input_ids": [1]}, pairs=False)


def test_a_row_of_ids_may_be_marked_as_not_to_be_trained_on():
    marks = [{"label": False}, {"kto_tag": 0}, {"weight": 0}, {"train": "false"}, {"label": True}, {"label": 0}]
    rows = groups([{"input_ids": IDS} | mark for mark in marks], chat_tokenizer(None))
    assert (len(rows), rows.report.dropped, rows.report.unread) == (
        2,
        {"marked as not to be trained on": 4},
        {"label": 1},
    )


@pytest.mark.parametrize("mask", ["completion_mask", "loss_mask", "response_mask", "action_mask"])
def test_a_mask_says_where_the_prompt_ends(mask):
    row, tokenizer = {"input_ids": IDS, mask: [0, 0, 1, 1]}, chat_tokenizer(None)
    assert groups([row], tokenizer)[0] == group([1, 2], ([3, 4], [1, 1]))
    assert prompts([row], tokenizer)[0].ids == (1, 2)
