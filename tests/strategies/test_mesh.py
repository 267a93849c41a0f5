"""The data axis, shards that are any slice of a tensor, and the table of strategies."""

import json
from typing import get_args

import pytest
import torch
from transformers import AutoModelForCausalLM

from coach.config.strategy import SPLITTING, StrategyName
from coach.strategies.base import STRATEGIES
from coach.strategies.engine import Shard
from tests import toy
from tests.models.reference import distance
from tests.strategies.mesh_cases import alone, load, state, step


@pytest.fixture
def case(on_ranks):
    return on_ranks("tests.strategies.mesh_cases", 2)


@pytest.mark.parametrize(
    ("block", "offset", "positions"),
    [
        ((), 3, [3, 4, 5, 6]),
        ((slice(1, 3),), 0, [4, 5, 6, 7, 8, 9, 10, 11]),
        ((slice(None), slice(1, 3)), 0, [1, 2, 5, 6, 9, 10]),
        ((slice(1, 3), slice(1, 4)), 2, [7, 9, 10]),
    ],
    ids=["interval", "rows", "columns", "interval of a block"],
)
def test_a_shard_reads_and_writes_its_slice(block, offset, positions):
    whole, written = torch.arange(12).view(3, 4), torch.zeros(3, 4)
    shard = Shard("weight", offset, master := torch.ones(len(positions)), master, block)
    shard.write_into(written, master)
    assert shard.of(whole).tolist() == whole[written == 1].tolist() == positions
    assert shard.span(whole.shape) == slice(positions[0], positions[-1] + 1)


def test_column_blocks_clip_and_step_as_one_process_does(case):
    strategy, model, optimizer = alone()
    expected_norms = [step(strategy, model, optimizer) for _ in range(2)]
    for norms, whole in case("from_columns"):
        assert norms == pytest.approx(expected_norms, rel=1e-5)
        assert distance(whole, state(model, optimizer)) < 1e-5


def test_a_checkpoint_of_column_blocks_has_format_1_and_loads_in_one_process(case):
    (_, whole), _ = case("from_columns")
    strategy, model, optimizer = alone(seed=1)
    load(case.folder / "checkpoint", strategy, optimizer)
    assert toy.same_bits(state(model, optimizer), whole)
    manifest = json.loads((case.folder / "checkpoint" / "manifest.json").read_text())
    stored = sum(length for file in manifest["models"]["actor"]["files"].values() for _, length in file.values())
    assert (manifest["format"], stored) == (1, sum(parameter.numel() for parameter in model.parameters()))


def test_the_export_of_column_blocks_is_whole(case):
    (_, whole), _ = case("from_columns")
    exported = AutoModelForCausalLM.from_pretrained(case.folder / "export").state_dict()
    assert all(weight.equal(whole[f"model.{name}"]) for name, weight in exported.items())


def test_one_processs_checkpoint_and_state_dicts_load_into_column_blocks(case):
    for saved, loaded, (next_norm, expected_norm) in case("into_columns"):
        assert all(toy.same_bits(whole, saved) for whole in loaded)
        assert next_norm == pytest.approx(expected_norm, rel=1e-5)


def test_batches_are_dealt_over_the_data_axis_and_control_stays_on_the_world(case):
    ranks = case("axes")
    dealt_rows = []
    for rank, ((both, part), _) in enumerate(ranks):
        assert both[0] == (rank, 2, [1, 2], 3, [1, 2])
        assert part[0] == (0, 1, [rank + 1], rank + 1, [1, 2])
        torch.testing.assert_close(both[2], part[2])
        dealt_rows += both[1]
        assert 0 < len(both[1]) < len(part[1])
    assert sorted(dealt_rows) == part[1]


def test_rank_0_alone_has_a_data_axis_that_sends_nothing(case):
    assert case("axes")[0][1] == (1, [7], 7)


@pytest.mark.parametrize("name", toy.STRATEGIES)
def test_gradients_are_split_and_averaged_over_the_data_axis_only(case, name):
    assert case("not_averaged", name) == [[1.0] * 64, [2.0] * 64]


def test_the_settings_name_the_strategies_of_the_table():
    """They repeat this much of it, since they import no torch."""
    assert set(get_args(StrategyName)) == {"auto", *STRATEGIES}
    assert set(SPLITTING) == {name for name, entry in STRATEGIES.items() if entry.engine.splits_weights}
