"""The benchmarks run, on tiny models. Nothing here is timed."""

import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from benchmarks import random_prompts
from benchmarks.against_trl import episodes, report
from benchmarks.against_trl.floor import Rates, floor
from benchmarks.against_trl.in_coach import ScriptedEnvironment
from benchmarks.against_trl.turns import ROOT
from benchmarks.against_trl.workloads import WORKLOADS, rounds_of, rows_of
from coach.config.rollouts import EpisodeConfig
from coach.data import Continuation, Group
from coach.environments.episode import Start
from coach.environments.runner import EpisodeRunner
from coach.models import Actor, load_tokenizer
from tests import launch
from tests.tiny import VOCAB, tiny_folder, tiny_model, tiny_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}<eos>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    return tiny_folder(tmp_path, "llama", max_position_embeddings=1024)


def result(name, seconds, warmup=1, **figures):
    return report.Result(name, 1.0, [{"seconds": one, **figures} for one in seconds], warmup)


def cells(row):
    return [cell.strip() for cell in row.split("|")[1:-1]]


def test_the_floor_by_hand():
    model, body, head = tiny_model("llama"), 2 * 32 * (32 + 16 + 16 + 32 + 3 * 48), 32 * VOCAB
    groups = [Group((1,) * 10, (Continuation.of((2,) * 3), Continuation.of((2,))))]
    prompt = 2 * 10 * (body - 32 * 3 * 48)
    rates, forward = Rates(operations=1, weights=1 / 5), prompt + 2 * 4 * (body + head)
    sampling = prompt + 2 * 5 * (body + head)  # one row goes on for two steps, which wait for the weights
    expected = {"sft": 3 * forward, "dpo": 4 * forward, "grpo": sampling + 4 * forward, "sampler": sampling}
    assert {name: floor(WORKLOADS[name], model, groups, rates) for name in expected} == expected
    assert floor(replace(WORKLOADS["sft"], lora_rank=8), model, groups, rates) == 2 * forward
    # Four tokens of the prompt become an observation, which costs the same.
    played = [Group((1,) * 6, (Continuation((2,) * 7, (1, 0, 0, 0, 0, 1, 1)), Continuation.of((2,))))]
    assert floor(WORKLOADS["episodes"], model, played, rates) == expected["grpo"]


def test_a_comparison_leaves_out_the_warm_up():
    ours = result("coach", [50, 50, 2, 4], warmup=2, tokens=100, floor=1, peak_bytes=2**30)
    peer = result("TRL", [9, 9, 6, 20], warmup=2, peak_bytes=2**32)
    times = ["3.0 (2.0 to 4.0)", "13.0 (6.0 to 20.0)", "4.00 (3.00 to 5.00)"]
    expected = ["sft", "coach", "TRL", *times, "38 and 11", "1.0", "3.00", "1.0", "4.0", "0.25"]
    assert cells(report.comparison("sft", ours, peer)) == expected
    assert cells(report.comparison("sft", ours, None))[2:7] == ["", times[0], "", "", "38"]


@pytest.mark.parametrize(
    ("seconds", "extra", "paid"),
    [
        ([16, 3, 3], "13.0", "by step 6"),
        ([17, 3, 3], "14.0", "by step 7"),
        ([4, 3, 3], "1.0", "by step 1"),
        ([16, 5, 5], "11.0", "never"),
    ],
)
def test_when_compiling_is_paid_back(seconds, extra, paid):
    row = report.start_up("sft", result("compiled", seconds), result("eager", [6, 5, 5]))
    assert cells(row)[-2:] == [extra, f"{paid}, against eager"]


def test_a_round_of_the_sampler_workload():
    for one in rounds_of(WORKLOADS["sampler"], tiny_tokenizer(), steps=2):
        assert [len(prompt) for prompt in one.prompts] == [128] * 64
        assert len(set(map(tuple, one.prompts))) == 8
        assert 16 <= min(one.limits) < 64 < 192 < max(one.limits) <= 256
        with pytest.raises(ValueError, match="the responses have"):
            one.check([[0] * 16] * 64)


def test_both_sides_learn_from_the_same_tokens_of_an_episode(folder):
    from benchmarks.against_trl.in_trl import play  # TRL takes seconds to import

    tokenizer, workload = load_tokenizer(folder), WORKLOADS["episodes"]
    row, config = rows_of(workload, tokenizer, 1)[0], EpisodeConfig(max_new_tokens=3)
    env = partial(ScriptedEnvironment, [row])
    with EpisodeRunner(Actor.from_pretrained(folder), env, tokenizer=tokenizer, config=config) as runner:
        (episode,) = runner.run([Start(0, key=0)])
    ((prefix, (continuation,)),) = [(group.prefix, group.continuations) for group in episode.rows]
    sampled = [continuation.ids[position] for position in continuation.trained]
    assert (episode.turns, episode.ending, len(sampled)) == (4, "done", 12)
    actions = iter(sampled[start : start + 3] for start in range(0, 12, 3))
    trainer = SimpleNamespace(processing_class=tokenizer, _generate_single_turn=lambda *_: ([next(actions)], None))
    played = play(workload.turns, {row["prompt"]: row}, [episodes.opening(row)], trainer)
    assert played["prompt_ids"] == [list(prefix)]
    assert played["completion_ids"] == [list(continuation.ids)]
    assert played["env_mask"] == [list(continuation.weights)]
    assert played["outcome"] == [pytest.approx(episode.reward)]


@pytest.mark.parametrize("flags", ["--model gpt2-tiny", "--model opt-tiny --lora_rank 2 --trainer grpo"])
def test_random_prompts_prints_a_row(monkeypatch, capsys, flags):
    monkeypatch.setattr(sys, "argv", ["", *f"{flags} --batch_size 1 --steps 1 --max_new_tokens 2".split()])
    random_prompts.main()
    model, strategy, _, ranks, batch, *figures = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert (model, strategy, ranks, batch) == (flags.split()[1], "naive", "1", "1")
    assert [float(figure) > 0 for figure in figures] == [True] * 4


@pytest.mark.slow
def test_all_sides_take_turns(folder):
    names, command = (
        ["sft_lora", "dpo", "grpo", "episodes", "sampler"],
        [sys.executable, "-m", "benchmarks.against_trl"],
    )
    status, output = launch.run([*command, *names, "--pretrain", folder, "--steps", "1", "--profile"])
    assert status == 0, output
    rows = [cells(row) for row in output.splitlines() if row.startswith("| ")]
    assert [row[0] for row in rows[1:6]] == names
    assert {"generate", "generate_batch"} <= {row[1] for row in rows[7:]}
    assert output.count("Self CPU time total") == len(names)


@pytest.mark.slow
def test_decoding_in_two_trees(folder):
    flags = ["--against", str(ROOT), "--precision", "fp32", "--pretrain", folder, "--rounds", "1"]
    status, output = launch.run([sys.executable, "-m", "benchmarks.decoding", *flags])
    assert status == 0, output
    assert [cells(row)[0] for row in output.splitlines() if row.startswith("| /")] == [str(ROOT)] * 2
    assert "In fp32, a step takes" in output
