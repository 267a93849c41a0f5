"""An update that runs out of memory starts again in smaller micro-batches, and gives the same gradient."""

from functools import cache

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

from coach.data import Continuation, Group
from tests import toy
from tests.memory.recovery_cases import PLACES, RECOVERING, gradients, out_of_memory

RESETS = pytest.mark.skipif(not hasattr(FSDPModule, "reset_iter_state"), reason="this torch cannot reset FSDP")


@cache
def undisturbed(**options):
    return gradients("naive", **options)[0]


def check(result, budget=4096, **options):
    found, size = result
    assert size <= budget // 2
    torch.testing.assert_close(found, undisturbed(**options), atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "place", "budget"),
    [*RECOVERING, *(pytest.param("fsdp", place, budget, marks=RESETS) for place in PLACES for budget in (50, 4096))],
)
def test_on_one_rank(name, place, budget, caplog):
    check(result := gradients(name, place, budget), budget)
    assert caplog.text.count(f"starts again with micro_batch_tokens {result[1]}") == 1


@pytest.mark.parametrize("place", PLACES)
def test_gradients_that_were_accumulated_before_the_failure_are_dropped(place):
    check(gradients("naive", place, 80, nth=1), 80)


@pytest.mark.parametrize("case", RECOVERING, ids=str)
def test_on_one_of_two_ranks(on_ranks, case):
    first, second = on_ranks("tests.memory.recovery_cases", 2)(*case)
    check(first, case[2])
    assert first[1] == second[1] and all(map(toy.same_bits, first[0], second[0]))


def test_routers_and_scoring_passes_stay_in_step_on_two_ranks(on_ranks):
    results = on_ranks("tests.memory.recovery_cases", 2)
    for place in PLACES:
        check(results("experts", place)[0], family="qwen3_moe")
    check(results("scoring")[0], kind="grpo")


def test_ranks_that_choose_fsdp_train_as_if_it_had_been_named(on_ranks):
    results = on_ranks("tests.memory.recovery_cases", 2)
    assert results("chooses") == [(True, True)] * 2
    assert '"strategy": "fsdp"' in (results.folder / "auto/run.json").read_text()


@pytest.mark.parametrize(
    ("name", "place"), [("colossalai_zero2", "backward"), *(("colossalai_gemini", place) for place in PLACES)]
)
def test_where_a_pass_cannot_be_repeated_the_error_names_the_setting(name, place):
    with pytest.raises(torch.OutOfMemoryError, match=r"cannot be tried again.*--micro_batch_tokens \d+"):
        gradients(name, place)


def test_a_single_row_that_does_not_fit_ends_the_run():
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)Tried to allocate.*single row"):
        gradients("naive", "forward", budget=1)


def test_a_resume_goes_on_at_the_smaller_size_bit_for_bit(tmp_path):
    def run(name, steps, place):
        options = {"output": str(tmp_path / name), "max_steps": steps, "batch_size": 8}
        trainer, fit = toy.toy_run("sft", toy.strategy_named("naive"), **options)
        with out_of_memory(trainer.model, place):
            fit()
        return trainer

    whole, _, resumed = run("whole", 3, "backward"), run("broken", 1, "backward"), run("broken", 3, None)
    assert resumed.budgets.micro_batch_tokens == whole.budgets.micro_batch_tokens < 4096
    assert toy.same_bits(toy.weights_of(whole), toy.weights_of(resumed))


@pytest.mark.gpu
def test_a_real_lack_of_memory_on_a_gpu():
    trainer, _ = toy.toy_run("sft", toy.strategy_named("naive"), max_steps=1, batch_size=8192, micro_batch_tokens=2**20)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**28
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        trainer.fit([Group((2,), (Continuation.of((3,) * 60),))] * 8192)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert trainer.step == 1 and trainer.budgets.micro_batch_tokens < 8192 * 60
