"""The automatic settings: what is chosen, what is stored, and what a resume keeps."""

import json
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
import yaml

import coach
from coach.cli.main import main
from coach.config.model import TuningConfig
from coach.jobs import disk
from coach.memory import estimate_memory
from coach.models import Actor, RewardModel
from coach.models.sizes import sizes_of, sizes_of_loaded
from coach.rewards.models import ModelReward
from coach.runs import files
from coach.sampling import ActorSampler
from coach.trainers import choosing
from coach.trainers.memory import GIB, Choices, Lengths, Machine
from coach.trainers.migration import defaults_of
from tests import toy
from tests.tiny import tiny_folder, tiny_model

TEXTS = [{"prompt": "the film", "completion": " was good" * count} for count in range(1, 9)]


def dry_run(capsys, folder, tmp_path, *flags):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "the film", "answer": "4"}))
    data = ["--pretrain", folder, "--data", tmp_path / "rows.jsonl", "--reward", "gsm8k", "--max_new_tokens", 4096]
    main(["grpo", *map(str, [*data, "--dry_run", "--dry_run_ranks", 8, "--dry_run_gpu_gib", 80, *flags])])
    text = capsys.readouterr().out
    return text, float(re.search(r"key-value cache +([\d.]+)", text)[1])


def test_8b_grpo_with_long_responses_fits_eight_80_gib_gpus_with_a_large_cache(llama_8b, tmp_path, capsys):
    text, cache_gib = dry_run(capsys, llama_8b, tmp_path, "--batch_size", 64)
    print(text)
    assert "This run fits" in text and "under fsdp, in bf16" in text and cache_gib >= 25


def test_the_cache_is_no_larger_than_a_batch_can_use(llama_8b, tmp_path, capsys):
    text, _ = dry_run(capsys, llama_8b, tmp_path)
    assert "--cache_tokens 33792" in text, "8 responses a rank, of 65 pages each, rounded up to 1,024 tokens"


@pytest.mark.parametrize(
    ("ranks", "gib", "settings", "expected"),
    [
        (8, 640, {}, ("ddp", False, 16384)),
        (8, 80, {"lora_rank": 16}, ("ddp", False, 8192)),
        (8, 80, {}, ("fsdp", False, 4096)),
        (8, 80, {"row_tokens": 16384}, ("fsdp", True, 16384)),
        (1, 40, {"lora_rank": 16}, ("naive", False, 2048)),
        (1, 28, {"lora_rank": 16}, ("naive", True, 8192)),
        (8, 16, {"lora_rank": 16, "quantize": "nf4"}, ("ddp", True, 2048)),
    ],
)
def test_the_fastest_that_fits_is_chosen(llama_8b, ranks, gib, settings, expected):
    estimate = estimate_memory("sft", llama_8b, ranks=ranks, gpu_gib=gib, **settings)
    choices = estimate.choices
    assert (choices.strategy, choices.gradient_checkpointing, choices.micro_batch_tokens) == expected
    assert estimate.device_bytes <= (gib - 2) * GIB


def test_replicas_give_way_when_they_leave_too_small_a_cache(llama_8b):
    def strategy(**settings):
        return estimate_memory("grpo", llama_8b, ranks=8, gpu_gib=320, row_tokens=131072, **settings).choices.strategy

    assert (strategy(), strategy(cache_tokens=131072)) == ("fsdp", "ddp")


def test_an_explicit_value_wins_even_if_it_does_not_fit(llama_8b):
    given = {"strategy": "ddp", "gradient_checkpointing": False, "micro_batch_tokens": 4096, "cache_tokens": 32768}
    estimate = estimate_memory("grpo", llama_8b, ranks=8, gpu_gib=80, **given)
    assert estimate.choices == Choices(**given) and not estimate.fits


def test_a_cpu_keeps_its_values_unless_they_do_not_fit(llama_8b):
    workload = estimate_memory("grpo", llama_8b, lora_rank=16).workload
    roomy, tight = (choosing.choose(workload, Machine(1, 1, None, gib * GIB), {}) for gib in (1000, 36))
    assert roomy.choices == Choices("naive", False, 4096, 32768)
    assert tight.choices.micro_batch_tokens < 4096 and tight.fits


def test_stored_choices_hold_while_they_fit_on_as_many_ranks(llama_8b):
    first = estimate_memory("grpo", llama_8b, ranks=8, gpu_gib=80)
    stored = choosing.chosen(first, first.plan.settings) | choosing.layout_of(first.machine)

    def again(gib, ranks=8, **fixed):
        return choosing.choose(first.workload, Machine(ranks, 1, gib * GIB, None), fixed, stored)

    assert again(79).choices == again(640).choices == first.choices
    assert again(80, micro_batch_tokens=100).choices == replace(first.choices, micro_batch_tokens=100)
    assert again(640, ranks=4).choices.strategy == "ddp"
    smaller = again(48)
    assert smaller.fits and smaller.choices.cache_tokens < first.choices.cache_tokens
    (line,) = choosing.announcement(choosing.chosen(smaller, first.plan.settings), stored)
    assert re.search(f"in place of .*--cache_tokens {first.choices.cache_tokens}", line)


def test_the_free_memory_is_the_least_of_any_rank_without_others_tensors():
    cuda = {"is_available": True, "device_count": 2, "is_bf16_supported": True, "mem_get_info": (50, 80)}
    cuda |= {"memory_reserved": 20, "memory_allocated": 15}
    with mock.patch.multiple(torch.cuda, **{name: mock.Mock(return_value=value) for name, value in cuda.items()}):
        assert [Machine.find(1, resident=own).gpu_bytes for own in (0, 10, 99)] == [55, 65, 70]
        world = mock.Mock(size=2, all_gather=lambda machine: [machine, replace(machine, gpu_bytes=40)])
        assert Machine.of(world).gpu_bytes == 40


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_loaded_model_has_the_sizes_of_its_config(tmp_path, lora_rank):
    folder = tiny_folder(tmp_path, "llama")
    actor, _ = toy.strategy_named("fsdp").prepare(toy.with_adam(Actor.from_pretrained(folder, lora_rank=lora_rank)))
    counts = {name: shape.numel() for name, shape in actor.engine.shapes.items()}
    expected = sizes_of(folder, TuningConfig(lora_rank=lora_rank), actor=True)
    assert sizes_of_loaded(actor.model, counts, actor.engine.trained, actor=True) == expected


def test_a_run_says_and_stores_its_choices_and_resumes_bit_for_bit(gpt2_folder, tmp_path, capsys):
    def train(name, steps):
        options = {"max_steps": steps, "batch_size": 8, "report": False, "lr": 1e-3}
        return coach.train("sft", pretrain=gpt2_folder, data=TEXTS, output=tmp_path / name, **options)

    with mock.patch.object(choosing, "_ON_CPU", [(True, (16,))]):  # as on a machine with little memory
        whole, _ = train("whole", 2), train("broken", 1)
    capsys.readouterr()
    resumed = train("broken", 2)
    assert (
        "--strategy naive --gradient_checkpointing true --micro_batch_tokens 16 --compile false\n"
        in capsys.readouterr().err
    )
    assert toy.same_bits(whole.model.state_dict(), resumed.model.state_dict())
    chosen = json.loads((resumed.output / "run.json").read_text())["chosen"]
    assert (chosen["micro_batch_tokens"], chosen["gradient_checkpointing"]) == (16, True)
    config = yaml.safe_load((resumed.output / "config.yaml").read_text())
    assert (config["strategy"], config["micro_batch_tokens"], config["gradient_checkpointing"]) == ("auto", None, None)


def test_a_trainer_class_gives_its_sampler_the_cache_that_it_chose():
    trainer, fit = toy.toy_run("grpo", toy.strategy_named("naive"), max_steps=1, batch_size=8)
    with mock.patch.object(ActorSampler, "sampling", autospec=True, side_effect=ActorSampler.sampling) as sampling:
        fit()
    assert sampling.call_args.args[1].cache_tokens == 2048, "24 responses of one page each, rounded up"
    assert trainer.budgets.micro_batch_tokens == 4096 and trainer.config.cache_tokens is None


def test_a_reward_model_gets_the_size_of_a_micro_batch_that_was_chosen():
    reward = RewardModel(tiny_model("gpt2"))
    _, fit = toy.toy_run("grpo", toy.strategy_named("naive"), max_steps=1, reward=reward)
    with (
        mock.patch.object(choosing, "_ON_CPU", [(False, (48,))]),
        mock.patch.object(ModelReward, "score_groups", autospec=True, side_effect=ModelReward.score_groups) as scoring,
    ):
        fit()
    assert scoring.call_args.args[3] == 48


@pytest.mark.parametrize(("family", "cache_tokens"), [("llama", range(10**5, 10**7)), ("bloom", [32768])])
def test_only_a_paged_cache_grows_with_the_gpu(tmp_path, family, cache_tokens):
    workload = estimate_memory("grpo", tiny_folder(tmp_path, family)).workload
    workload = replace(workload, lengths=Lengths(2000, sampled_tokens=10**6))
    assert choosing.choose(workload, Machine(1, 1, 80 * GIB, None), {}).choices.cache_tokens in cache_tokens


def test_a_run_of_the_first_release_keeps_its_values(llama_8b):
    plan, record = estimate_memory("grpo", llama_8b).plan, {"identity": {}}
    plan = replace(plan, settings=plan.settings.with_defaults(defaults_of(record, plan.settings)))
    assert plan.estimate(Machine.find(8, 80), record).choices == Choices("ddp", False, 4096, 32768)


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_the_disk_estimate_is_near_a_real_runs_peak(tmp_path, capsys, lora_rank):
    folder, output, peaks = tiny_folder(tmp_path / "base", "llama", hidden_size=256), tmp_path / "run", []
    options = {"pretrain": folder, "data": TEXTS, "output": output, "max_steps": 4, "save_steps": 1, "report": False}
    with mock.patch.object(disk.shutil, "disk_usage", return_value=mock.Mock(free=2**19)):
        coach.train("sft", dry_run=True, lora_rank=lora_rank, **options)
    text = capsys.readouterr().out
    assert "for 3 checkpoints of" in text and "has 0.5 MiB free. That is too little" in text

    def size(name):
        return sum(file.stat().st_size for file in (output / name).rglob("*.safetensors"))

    def commit(*arguments, real=files.commit):
        peaks.append(size("checkpoints"))
        real(*arguments)

    with mock.patch.object(files, "commit", commit):
        coach.train("sft", lora_rank=lora_rank, **options)
    estimated = float(re.search(r"needs about ([\d.]+) MiB on disk", text)[1]) * 2**20
    assert estimated == pytest.approx(max(peaks) + size("model") + size("adapter"), rel=0.05)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "null auto"),
        (["--gradient_checkpointing", "--compile"], "true true"),
        (["--gradient_checkpointing", "false", "--compile", "false"], "false false"),
        (["--gradient_checkpointing", "null", "--compile", "auto"], "null auto"),
    ],
)
def test_switches_that_can_be_automatic(capsys, flags, expected):
    with pytest.raises(SystemExit):
        main(["sft", *flags, "--print_config"])
    printed = dict(re.findall(r"^(\w+): (.*)", capsys.readouterr().out, re.MULTILINE))
    assert f"{printed['gradient_checkpointing']} {printed['compile']}" == expected
