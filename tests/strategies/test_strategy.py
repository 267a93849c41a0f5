"""What needs no second rank."""

import importlib.util
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

import coach
from coach import CoachError
from coach.algorithms import cross_entropy
from coach.models import Actor, Critic, RewardModel
from coach.runs import files
from coach.strategies import ColossalAIStrategy, HybridAdam, NaiveStrategy, StrategyConfig
from coach.strategies.hardware import ProductsInFp32, patient_threads
from coach.strategies.prepared import LossScale
from coach.trainers.gradients import run_objectives
from tests import launch, toy
from tests.models.reference import distance, some_groups
from tests.tiny import tiny_model


def test_without_colossalai_its_strategies_say_how_to_install_it(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "colossalai" else find_spec(name))
    for stage in (2, 3):
        with pytest.raises(CoachError, match=r"pip install colossalai==0\.3\.6"):
            ColossalAIStrategy(stage)


def test_the_others_work_without_colossalai_and_without_torchrun():
    program = """
import sys
sys.modules["colossalai"] = None
from tests import toy
for name in ("naive", "ddp", "fsdp"):
    trainer, fit = toy.toy_run("ppo", toy.strategy_named(name), max_steps=1)
    fit()
    print(name, trainer.step)
"""
    status, output = launch.run([sys.executable, "-c", program])
    assert (status, output.split()[-6:]) == (0, ["naive", "1", "ddp", "1", "fsdp", "1"]), output


def test_only_strategies_know_of_torch_distributed():
    root = Path(coach.__file__).parent
    knowing = [file for file in root.rglob("*.py") if re.search(r"torch\.distributed\b(?!\.\W)", file.read_text())]
    assert {file.relative_to(root).parts[0] for file in knowing} == {"strategies", "launch.py"}


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_no_half_precision_product_reaches_a_processor_without_them(family):
    types = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, _, args=(), kwargs=None):
            if re.search("mm|attention", func.__name__):
                types.add(args[0].dtype)
            return func(*args, **kwargs or {})

    actor = Actor(tiny_model(family)).bfloat16()
    with Spy(), ProductsInFp32():
        actor(some_groups()).sum().backward()
    assert types == {torch.float32}


def test_the_loss_scale_halves_down_to_1_and_doubles_after_a_long_good_run():
    scale = LossScale(4.0, adapts=True)
    assert [(scale.update(False), scale.value) for _ in range(3)] == [(True, 2), (True, 1), (False, 1)]
    for _ in range(2 * LossScale.GROWTH_INTERVAL - 1):
        scale.update(True)
    assert scale.value == 2


def test_many_micro_batches_in_bf16_are_summed_in_fp32():
    strategy, found = NaiveStrategy(precision="bf16"), []
    actor, optim = strategy.prepare(toy.with_adam(Actor(tiny_model("llama"))))
    for copies in (1, 256):
        run_objectives(actor, [cross_entropy(some_groups()[1:2] * copies, "nll")], strategy.world, 1, optim)
        found.append(toy.whole_gradients(optim))
        optim.zero_grad()
    assert distance(*found) < 5e-3


def test_plain_adam_keeps_its_coupled_weight_decay():
    plain = torch.nn.Linear(3, 1)
    strategy, copy, inputs = NaiveStrategy(precision="fp32"), deepcopy(plain), torch.ones(2, 3)
    model, optim = strategy.prepare((copy, torch.optim.Adam(copy.parameters(), lr=0.1, weight_decay=5.0)))
    theirs = torch.optim.Adam(plain.parameters(), lr=0.1, weight_decay=5.0)
    for _ in range(3):
        theirs.zero_grad()
        plain(inputs).sum().backward()
        theirs.step()
        strategy.backward(model(inputs).sum(), model, optim)
        strategy.optimizer_step(optim)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_saving_into_a_folder_leaves_other_files_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "model-00001-of-00002.safetensors").write_text("an older model")
    (tmp_path / "value_head.safetensors").write_text("an older model's head")
    NaiveStrategy().save_model(actor := Actor(tiny_model("gpt2"), lora_rank=2), tmp_path)
    with pytest.raises(CoachError, match="both a model and an adapter"):
        NaiveStrategy().save_adapter(actor, tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {
        "notes.txt",
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }


def test_mistakes_are_named(tmp_path):
    strategy, actor, critic = NaiveStrategy(), Actor(tiny_model("gpt2")), Critic(tiny_model("gpt2"))
    model, optim = strategy.prepare(toy.with_adam(critic))
    torch.save({"model.wte.weight": torch.zeros(1)}, tmp_path / "other.pt")
    before = model.state_dict()
    for mistake, message in (
        (lambda: StrategyConfig(strategy="zero9"), "unknown strategy 'zero9': choose from auto, naive, ddp"),
        (lambda: ColossalAIStrategy(placement_policy="auto"), "placement_policy 'auto' is not supported"),
        (lambda: strategy.prepare((actor, torch.optim.SGD(actor.parameters()))), "not SGD"),
        (lambda: strategy.prepare((actor, HybridAdam(torch.nn.Linear(1, 1).parameters()))), "of another model"),
        (lambda: strategy.prepare(RewardModel(critic.model, critic.value_head)), "prepared already"),
        (lambda: deepcopy(model), "copy it before"),
        (lambda: strategy.optimizer_step(optim), "before each step"),
        (lambda: strategy.load_model(model, tmp_path / "other.pt"), "do not fit this model"),
        (lambda: strategy.load_model(model, tmp_path / "none.pt"), "cannot read .*none.pt"),
        (lambda: strategy.load_optimizer(optim, tmp_path / "other.pt"), "not from `save_optimizer`"),
    ):
        with pytest.raises(CoachError, match=message):
            mistake()
    assert toy.same_bits(model.state_dict(), before)


def test_a_file_never_replaces_a_folder(tmp_path):
    strategy = NaiveStrategy()
    model, optim = strategy.prepare(toy.with_adam(Actor(tiny_model("gpt2"))))
    strategy.save_model(model, tmp_path / "both")
    with pytest.raises(CoachError, match="is a folder"):
        strategy.save_optimizer(optim, tmp_path / "both")
    with pytest.raises(CoachError, match="cannot write"), files.replacing(tmp_path / "both") as staged:
        staged.touch()
    assert (tmp_path / "both" / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("mamba", {"hidden_size": 16, "state_size": 4, "num_hidden_layers": 1}),
        ("xglm", {"d_model": 16, "ffn_dim": 16, "num_layers": 1, "attention_heads": 2}),
    ],
)
@pytest.mark.parametrize("kind", [Actor, Critic])
def test_families_with_fp32_states_or_tables_run_in_bf16(kind, family, sizes):
    torch.manual_seed(0)
    model = kind(AutoModelForCausalLM.from_config(AutoConfig.for_model(family, vocab_size=300, **sizes)))
    expected = model(some_groups())
    torch.testing.assert_close(
        NaiveStrategy(precision="bf16").prepare(model)(some_groups()), expected, atol=5e-2, rtol=0
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this policy")
def test_only_threads_started_inside_are_patient():
    before = os.sched_getscheduler(0)
    with patient_threads(), ThreadPoolExecutor() as pool:
        assert pool.submit(os.sched_getscheduler, 0).result() == os.SCHED_BATCH
    assert os.sched_getscheduler(0) == before
