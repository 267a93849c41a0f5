"""What a user reads: mistakes, the opening and the closing of a run, and its progress."""

import io
import os
import re
import shlex
import sys
from itertools import takewhile
from unittest import mock

import pytest
import torch

from coach import errors
from coach.agents.config import AgentCommand
from coach.cli.flags import parse_settings
from coach.cli.main import main, settings_of
from coach.cli.settings import EvalCommand
from coach.cli.train import say_next
from coach.models import Actor
from tests import launch, toy
from tests.cli.test_offline import coach, jsonl
from tests.tiny import tiny_model
from tests.trainers.test_offline import ROWS


def parsed(*flags):
    return parse_settings(
        settings_of("ppo")[0], ["--pretrain", "a", "--data", "b", *map(str, flags)], prog="", description=""
    )


def error_of(*argv):
    with pytest.raises(SystemExit) as stopped:
        main(list(map(str, argv)))
    return stopped.value.code.removeprefix("coach: error: ")


def arguments_of(command):
    """The words after `coach` or `python -m coach`."""
    words = shlex.split(command)
    return words[3:] if words[1:3] == ["-m", "coach"] else words[1:]


@pytest.fixture
def sft(gpt2_folder, tmp_path):
    flags = {"pretrain": gpt2_folder, "data": jsonl(tmp_path / "a.jsonl", ROWS), "output": tmp_path / "my run"}
    return lambda **more: coach("sft", max_steps=2, batch_size=4, **flags | more)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("stf", "unknown command 'stf': did you mean sft?"),
        ("sft", "coach sft needs --pretrain and --data: see `coach sft --help`"),
        ("report", "coach report needs RUN: see `coach report --help`"),
        ("sft --batchsize 3", "unknown flag --batchsize: did you mean --batch_size?"),
        ("sft --max-steps=3", "unknown flag --max-steps: did you mean --max_steps?"),
        ("sft --learning_rate 1", "unknown flag --learning_rate: did you mean --lr?"),
        ("sft --zzz", "unknown flag --zzz: `coach sft --help` lists the settings"),
        ("sft --max_steps 1.5", "max_steps takes a whole number, not '1.5'"),
        ("sft --precision fp8", "precision takes one of auto, fp32, bf16, fp16, not 'fp8'"),
        ("sft --columns a", "columns takes a mapping, as in '{name: value}', not 'a'"),
        ("ppo --reward_weights 1 x", "reward_weights takes a list, each entry a number, not 'x'"),
        ("sft --config", "argument --config: expected one argument: see `coach sft --help`"),
    ],
)
def test_a_mistake_in_the_flags_is_one_line(line, message, capsys):
    assert error_of(*line.split()) == message
    assert capsys.readouterr() == ("", "")


def test_a_mistake_in_a_config_is_one_line(tmp_path):
    (path := tmp_path / "c.yaml").write_text("lora_rnak: 2")
    assert error_of("sft", "--config", path) == f"unknown setting lora_rnak in {path}: did you mean lora_rank?"
    path.write_text("lora_rank: high")
    assert error_of("sft", "--config", path) == "lora_rank takes a whole number, not 'high'"


@pytest.mark.parametrize("text", ["null", "~", "# You are a clerk", "a: b", "12", "--be brief"])
def test_a_text_is_taken_as_typed(text, tmp_path):
    (tmp_path / "c.yaml").write_text(f"system_prompt: '{text}'")
    for flags in ([f"--system_prompt={text}"], ["--config", tmp_path / "c.yaml"]):
        assert parsed(*flags).system_prompt == text


def test_a_config_prints_on_a_terminal_that_lacks_its_characters(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii", write_through=True))
    with pytest.raises(SystemExit, match="0"):
        main(["sft", "--system_prompt", "caf\xe9", "--print_config"])
    assert rb"system_prompt: caf\xe9" in printed.getvalue()


def test_a_reader_that_has_enough_ends_the_command_quietly(gpt2_folder, tmp_path, monkeypatch):
    flags = [f"--pretrain={gpt2_folder}", f"--data={jsonl(tmp_path / 'a.jsonl', ROWS)}"]
    for command in (["data", "--json"], ["sft", "--dry_run"], ["generate", "--max_new_tokens=1"]):
        reader, writer = os.pipe()
        os.close(reader)
        with os.fdopen(writer, "w") as pipe, pytest.raises(SystemExit, match=r"^0$"):
            monkeypatch.setattr(sys, "stdout", pipe)
            main([*command, *flags])


def test_null_still_clears_a_setting(tmp_path):
    (tmp_path / "c.yaml").write_text("system_prompt: null\nreference: c")
    settings = parsed("--config", tmp_path / "c.yaml", "--reference", "null")
    assert (settings.system_prompt, settings.reference) == (None, None)


def test_a_repeated_list_adds_up_and_replaces_the_configs(tmp_path):
    (tmp_path / "c.yaml").write_text("data: [z]\neval_data: one.jsonl")
    flags = ["--data=c", "--reward", "kk", "--reward_weights", 1, "--reward", "math", "--reward_weights=-2"]
    settings = parsed(*flags, "--config", tmp_path / "c.yaml")
    assert (settings.data, settings.eval_data) == (["b", "c"], ["one.jsonl"])
    assert (settings.reward, settings.reward_weights) == (["kk", "math"], [1, -2])


def test_a_run_opens_with_a_summary_and_closes_with_what_it_wrote_and_a_command_that_works(sft, tmp_path, capsys):
    sft()
    lines, run = capsys.readouterr().err.splitlines(), tmp_path / "my run"
    assert lines[0] == f"actor: GPT2LMHeadModel, with {tiny_model('gpt2').num_parameters():,} parameters to train"
    assert lines[1].startswith(f"data: {len(ROWS)} rows of ")
    assert lines[2] == f"2 steps under naive, in fp32, on 1 x cpu, into {run}"
    lead, _, command = lines.pop(3).partition(": ")
    assert lead == "If it ends early, to go on"
    assert arguments_of(command) == ["sft", "--config", f"{run}/config.yaml", "--output", str(run)]
    assert lines.pop(3).endswith(
        ": --strategy naive --gradient_checkpointing false --micro_batch_tokens 4096 --compile false"
    )
    assert re.fullmatch(r"step 1/2: loss [\d.]+, \d\d:\d\d left", lines[3])
    written = [f"  {run / name}" for name in ("model", "metrics.jsonl", "report.html", "checkpoints/step-2")]
    assert lines[5:11] == ["Finished at step 2. Wrote:", *written, "Next:"]
    main([*arguments_of(lines[11]), "--max_new_tokens=2"])
    assert capsys.readouterr().out


def test_the_command_after_a_pipeline_plays_as_its_test_did(capsys):
    say_next(
        "agent", AgentCommand(pretrain="m", env="shop", output="run", max_new_tokens=16, max_turns=7), mock.Mock(rank=0)
    )
    found = parse_settings(
        EvalCommand, arguments_of(capsys.readouterr().err.splitlines()[1])[1:], prog="", description=""
    )
    assert (found.env, found.greedy, found.max_new_tokens, found.max_turns) == ("shop", True, 16, 7)


def test_a_terminal_gets_one_bar_which_ends_before_an_error(sft, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    terminal.isatty = lambda: True
    with (
        mock.patch("coach.algorithms.sft.SFT.finish", side_effect=errors.CoachError("no")),
        pytest.raises(SystemExit),
    ):
        sft()
    (bar,) = [line for line in terminal.getvalue().split("\n") if "\r" in line]
    assert re.search(r"2/2 \[\d\d:\d\d<\d\d:\d\d.*loss", bar.split("\r")[-1])
    assert f"{bar}\nThe run ends on an error" in terminal.getvalue()


def test_a_terminal_without_a_size_gets_lines(sft, monkeypatch):
    reader, writer = os.openpty()
    with os.fdopen(reader, "rb", 0) as screen, os.fdopen(writer, "w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        sft(report="false")
        monkeypatch.undo()
        terminal.flush()
        assert any(line.startswith(b"step 1/2: ") for line in takewhile(lambda line: b"Next:" not in line, screen))


@pytest.mark.parametrize("where", ["from_pretrained", "forward"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_running_out_of_memory_names_the_settings_that_help(sft, monkeypatch, where, device):
    def exhaust(*_, **__):
        if device == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(Actor, where, exhaust)
    with pytest.raises(SystemExit, match=r"^coach: error: out of memory \(.*allocate") as stopped:
        sft(micro_batch_tokens=512)
    message = stopped.value.code
    assert message.count("micro_batch_tokens (now 512): ") == message.count("  lora_rank: ") == 1
    assert "cache_tokens" not in message, "SFT samples nothing"


def test_a_script_gets_the_error_itself_with_a_note():
    trainer, fit = toy.toy_run("grpo", toy.strategy_named("naive"))
    with (
        mock.patch.object(trainer.source, "batches", side_effect=MemoryError),
        pytest.raises(MemoryError, match="cache_tokens"),
    ):
        fit()


def test_an_error_of_one_rank_alone_is_told_by_that_rank(tmp_path, monkeypatch):
    monkeypatch.setattr(errors, "_PATIENCE", 0.1)

    def told(rank, message):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / f"{rank}/error.json"))
        with pytest.raises(SystemExit) as stopped, errors.exit_on_error():
            raise errors.CoachError(message)
        return stopped.value.code

    assert [told(0, "all"), told(1, "all"), told(1, "mine")] == ["coach: error: all", 1, "coach: error: mine"]


def test_on_two_ranks_each_thing_is_said_once(gpt2_folder, tmp_path):
    (tmp_path / "own.py").write_text(
        "import logging\nlogging.warning('a warning')\ndef nan(completions): return [float('nan')] * len(completions)"
    )
    flags = ["--pretrain", gpt2_folder, "--data", jsonl(tmp_path / "a.jsonl", ROWS), "--output", tmp_path / "run"]
    flags += ["--reward", f"{tmp_path}/own.py:nan", "--max_new_tokens", 2, "--batch_size", 2, "--precision", "fp32"]
    status, output = launch.run(launch.torchrun(2, "-m", "coach", "grpo", *flags))
    assert status
    assert [output.count(text) for text in ("a warning", "under ddp", "coach: error: ", "gave NaN")] == [1] * 4, output
    assert "]: Traceback" not in output
