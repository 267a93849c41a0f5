"""Runs that the first release stopped by SIGTERM after one of three steps. Never write these fixtures again.

Both are `coach grpo` with `FLAGS`: older/grpo with the reward `evens`, and older/rule with gsm8k beside it.
older/unbroken.jsonl has the metrics of the first without the stop.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from coach.cli.main import main
from coach.runs.folder import RunFolder
from tests import toy

FIXTURE = Path(__file__).parent / "older"
FLAGS = (
    "--pretrain base --data prompts.jsonl --lora_rank 2 --max_steps 3 --batch_size 2 --num_samples 2 --precision fp32 "
    "--report false --callback own.py:Preempt --reward own.py:evens"
)


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))


def grpo(more):
    flags = FLAGS.replace("--data prompts.jsonl", "") if "--data" in more else FLAGS
    main(["grpo", *flags.split(), *more.split()])


def test_it_goes_on_with_that_releases_defaults_and_adopts_fingerprints(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setenv("PREEMPT_AT", "2")
        grpo("--output grpo")
    grpo("--output grpo")
    for found, expected in zip(toy.logged(Path("grpo")), toy.logged(FIXTURE, "unbroken.jsonl"), strict=True):
        # A response's KL is a sum of 128 differences, each with the rounding of the processor that recorded it.
        assert found["kl"] == pytest.approx(expected.pop("kl"), abs=1e-5)
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)
    config = yaml.safe_load(Path("grpo/config.yaml").read_text())
    assert (config["lr"], config["max_new_tokens"]) == (1e-5, 128)
    Path("own.py").write_text(Path("own.py").read_text().replace("% 2", "% 3"))
    with pytest.raises(SystemExit, match="differ in the code of reward"):
        grpo("--output grpo --max_steps 4")


@pytest.mark.parametrize("change", ["--lr 1e-4", "--max_new_tokens 64", "--kl_coef 0.5"])
def test_a_changed_setting_is_still_refused(change):
    with pytest.raises(SystemExit, match=f"differ in {change.split()[0][2:]}: "):
        grpo(f"--output grpo {change}")


def test_a_corrected_rule_is_named_with_the_command_that_goes_on():
    before = toy.logged(Path("rule"))
    with pytest.raises(SystemExit, match="differ in the corrected rule gsm8k") as refusal:
        grpo("gsm8k --output rule")
    main(shlex.split(re.search(r"weights, moments and step: .*?(grpo .*)", str(refusal.value))[1]))
    log = toy.logged(Path("rule"))
    assert (log[:1], [(line["step"], line["lr"]) for line in log[1:]]) == (before, [(2, 1e-5), (3, 1e-5)])
    assert RunFolder("rule").read_record()["accepted_changes"] == [{"step": 1, "changes": ["the corrected rule gsm8k"]}]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--data rows", {"data": ["rows#train"]}),
        ("--data rows/prompts.jsonl rows/heldout.jsonl", {"data": ["rows/prompts.jsonl"]}),
        ("--eval_data prompts.jsonl --eval_steps 1", {"eval_data": [], "eval_ratio": 0.1}),
        ("--data rows/heldout.jsonl --eval_data rows/heldout.jsonl --eval_steps 1", {"eval_steps": None}),
        ("--eval_data rows/heldout.jsonl --pretrain moved", {"pretrain": "moved"}),
    ],
)
def test_data_that_is_now_refused_or_overlaps_comes_with_a_command_that_goes_on(flags, expected):
    first, *rest = Path("prompts.jsonl").read_text().splitlines(keepends=True)
    Path("rows").mkdir()
    Path("rows/heldout.jsonl").write_text(first)
    Path("rows/prompts.jsonl").write_text("".join(rest))
    Path("base").rename(expected.get("pretrain", "base"))
    before = toy.logged(Path("grpo"))
    with pytest.raises(SystemExit, match="An earlier release began") as refusal:
        grpo(f"--output grpo {flags}")
    assert Path("grpo/migrated.yaml").stat().st_mode & 0o077 == 0
    main(shlex.split(re.search(r"weights, moments and step: .*?(grpo .*)", str(refusal.value))[1]))
    log, config = toy.logged(Path("grpo")), yaml.safe_load(Path("grpo/config.yaml").read_text())
    assert (log[:1], [(line["step"], line["lr"]) for line in log[1:]]) == (before, [(2, 1e-5), (3, 1e-5)])
    assert {name: config[name] for name in expected} == expected
