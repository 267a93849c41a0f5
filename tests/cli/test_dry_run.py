"""`--dry_run`, and the check at the start of a real run."""

import json
import logging
from unittest import mock

import pytest

from coach.cli.main import main
from coach.models import RewardModel, loading
from coach.strategies import NaiveStrategy
from coach.trainers import memory
from tests.tiny import tiny_model

ROWS = {
    "sft": {"prompt": "the film", "completion": " was good"},
    "pairs": {"prompt": "the film", "chosen": " was good", "rejected": " was bad"},
    "prompts": {"prompt": "the film", "answer": "4"},
}


@pytest.fixture
def command(tmp_path, gpt2_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, *flags):
        kind = "pairs" if name in ("rm", "dpo") else name if name == "sft" else "prompts"
        (tmp_path / "rows.jsonl").write_text((json.dumps(ROWS[kind]) + "\n") * 3)
        source = ["--env", "shop"] if name == "agent" else ["--data", "rows.jsonl"]
        main([name, "--pretrain", gpt2_folder, *source, *map(str, flags)])

    return run


@pytest.mark.parametrize(
    ("name", "flags", "models"),
    [
        ("sft", [], {"actor"}),
        ("rm", [], {"reward"}),
        ("dpo", [], {"actor", "reference"}),
        ("dpo", ["--lora_rank", 2], {"actor"}),
        ("ppo", ["--reward", "MODEL"], {"actor", "critic", "reference", "reward"}),
        ("grpo", ["--reward", "gsm8k", "--kl_coef", 0], {"actor"}),
        ("trpa", ["--reward", "gsm8k"], {"actor", "reference"}),
        ("agent", [], {"actor", "reference"}),
    ],
)
def test_a_dry_run_loads_no_weights_and_writes_nothing(
    command, tmp_path, tmp_path_factory, capsys, name, flags, models
):
    if "MODEL" in flags:
        NaiveStrategy().save_model(RewardModel(tiny_model("gpt2")), scorer := tmp_path_factory.mktemp("rm") / "model")
        flags = ["--reward", scorer]
    with mock.patch.object(loading, "load_weights", side_effect=AssertionError):
        command(name, *flags, "--dry_run", "--dry_run_ranks", 8, "--dry_run_gpu_gib", 24)
    printed = capsys.readouterr().out
    assert [file.name for file in tmp_path.iterdir()] == ["rows.jsonl"]
    assert "under ddp, in bf16, on 8 x GPU" in printed and "This run fits" in printed
    assert {line.partition(":")[0] for line in printed.splitlines() if ": weights " in line} == models
    assert ("the whole actor in the working precision" in printed) == (name not in ("sft", "rm", "dpo"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dry_run", "--eval_steps", 2], "nothing to evaluate on"),
        (["--dry_run", "--lora_rank", 2, "--lora_targets", "query"], "no module 'query'"),
        (["--dry_run", "--offload_parts", "frozen"], "no reference or reward model"),
        (["--dry_run", "--data", "none.jsonl"], "none.jsonl"),
        (["--dry_run_ranks", 2], "no effect without dry_run"),
    ],
)
def test_a_dry_run_finds_mistakes(command, capsys, flags, message):
    with pytest.raises(SystemExit) as error:
        command("sft", *flags)
    assert message in f"{error.value} {capsys.readouterr().err}"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--reward gsm8k --reward_weights 1 2", "1 rewards but 2 reward_weights"),
        ("--reward gsm8k --normalize_reward", "no reward is a reward model"),
        ("--reward gsm8k --eval_greedy", "no effect without eval_data"),
        ("--reward gsm8k --max_turns 3", "no effect without an environment"),
        ("--reward kk", "3 rows of data cannot be scored"),
        ("--reward kk {}", "3 rows of data cannot be scored"),
        ("--reward {}", "has no head weights"),
    ],
)
def test_a_dry_run_finds_mistakes_in_rewards(command, gpt2_folder, flags, message):
    with pytest.raises(SystemExit, match=message):
        command("grpo", "--dry_run", *flags.format(gpt2_folder).split())


@pytest.mark.parametrize("flag", ["--dry_run", "--max_steps=1"])
def test_rows_that_no_rule_scores_get_one_warning(command, tmp_path, caplog, flag):
    (tmp_path / "more.jsonl").write_text(json.dumps({"prompt": "the film", "data_source": "kk"}))
    flags = ["--max_new_tokens", 1, "--entropy_coef", 0.01, "--report", "false"]  # every cut response scores 0
    command("grpo", flag, "--data", "more.jsonl", "--reward", "gsm8k", *flags)
    assert caplog.text.count("no reward applies to 1 rows of data, whose data_source is kk") == 1


def test_a_run_that_cannot_fit_stops_at_once_and_one_that_may_not_goes_on(command, tmp_path, capsys, caplog):
    with mock.patch.object(memory, "host_bytes", return_value=2**28):
        with pytest.raises(SystemExit) as error:
            command("sft", "--output", "run")
        assert "This run cannot fit" in f"{error.value} {capsys.readouterr().err}"
        assert not (tmp_path / "run").exists()
        command("sft", "--output", "run", "--check_memory", "false", "--max_steps", 1)
    with mock.patch.object(memory, "host_bytes", return_value=0.45 * 2**30), caplog.at_level(logging.WARNING):
        command("sft", "--output", "run", "--max_steps", 2, "--offload")
    assert "This run may not fit" in caplog.text
    assert len((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()) == 2
