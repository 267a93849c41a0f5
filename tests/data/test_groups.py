"""Tokens are arrays that behave as tuples."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from coach import CoachError
from coach.data import Continuation, Group, Prompt, Tokens
from coach.data.rows import to_json

IDS = (5, 70_000, 5, 2)


@pytest.mark.parametrize("convert", [tuple, list, iter, np.array, np.int32, np.uint32, torch.tensor, Tokens])
def test_ids_come_in_any_container(convert):
    group = Group(convert(IDS), [Continuation(convert(IDS), convert((0, 1, 0, 3)))])
    assert group == Group(IDS, (Continuation(IDS, (0.0, 1.0, 0.0, 3.0)),))
    for ids in (group.prefix, group.continuations[0].ids, Prompt(convert(IDS), "").ids):
        assert isinstance(ids, Tokens) and ids == IDS and {type(token) for token in ids} == {int}


@pytest.mark.parametrize("ids", [[1.5], [2**31], np.array([2**32 + 1]), np.array([1.0]), np.int32([[1, 2]]), "ab", 3])
def test_what_is_no_id_is_refused(ids):
    with pytest.raises(CoachError, match="token ids must be"):
        Tokens(ids)


def test_tokens_behave_as_their_tuple():
    tokens = Tokens(IDS)
    for use in (len, list, hash, repr, bool, max, sorted, copy.deepcopy, lambda ids: [*reversed(ids)]):
        assert use(tokens) == use(IDS)
    assert (tokens + tokens, tokens + (1,), (1,) + tokens, tokens * 2) == (IDS * 2, (*IDS, 1), (1, *IDS), IDS * 2)  # noqa: RUF005
    assert (tokens[-1], tokens[np.int64(1)], tokens[1:3], tokens[::-1]) == (2, 70_000, IDS[1:3], IDS[::-1])
    assert (tokens.count(5), tokens.index(5, 1), 2 in tokens, bool(tokens[:0])) == (2, 2, True, False)
    assert tokens != list(IDS) and tokens != IDS[1:] and {IDS: 1}[tokens] == 1
    assert sorted([tokens, (6,), Tokens([5]), (5, 1)]) == [(5,), (5, 1), IDS, (6,)]
    extended = same = [1]
    extended += tokens
    assert extended is same and extended == [1, *IDS]
    with pytest.raises(TypeError):
        tokens[0] = 1
    with pytest.raises(TypeError):
        tokens + 1


def test_libraries_read_tokens(plain):
    ids = plain("the film").input_ids
    tokens = Tokens(ids)
    assert plain.decode(tokens) == "the film"
    assert plain.convert_ids_to_tokens(tokens) == plain.convert_ids_to_tokens(ids)
    assert torch.tensor([tokens]).tolist() == [ids] and torch.tensor(tokens).dtype == torch.int64
    view = np.asarray(tokens)
    assert view.dtype == np.int32 and np.shares_memory(view, np.asarray(tokens)) and not view.flags.writeable
    assert np.array(tokens).flags.writeable and np.asarray(tokens, np.int64).tolist() == ids


def test_an_array_that_changes_later_does_not_change_the_tokens():
    ids = np.int32(IDS)
    tokens = Tokens(ids)
    ids[0] = 9
    assert tokens == IDS


def test_trained_positions_are_found_once():
    continuation = Continuation(IDS, (0, 0.1, 0, 1))
    assert continuation.trained.tolist() == [1, 3] and continuation.trained is continuation.trained


def test_the_json_of_a_row_is_what_stored_fingerprints_hashed():
    group = Group([1], [Continuation([2, 3, 4], [0, 0.1, 1])])
    text = '{"prefix": [1], "continuations": [{"ids": [2, 3, 4], "weights": [0.0, 0.1, 1.0]}]'
    assert to_json(group) == text + "}" == to_json(pickle.loads(pickle.dumps(group)))
    assert to_json(replace(group, labels=(False,))) == text + ', "labels": [false]}'
    assert to_json(Prompt([1], "a")) == '{"prefix": [1], "continuations": [], "content": "a", "columns": {}}'


def test_a_big_group_pickles_to_five_bytes_a_token():
    ids = np.random.default_rng(0).integers(150_000, size=(17, 16_000), dtype=np.int32)
    group = Group(ids[0], [Continuation(row, row % 2) for row in ids[1:]])
    assert all(len(continuation.trained) for continuation in group.continuations)
    pickled = pickle.dumps(group)
    assert len(pickled) < 5 * ids.size and pickle.loads(pickled) == group
