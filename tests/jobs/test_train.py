"""`coach.train`, as a script and a notebook use it."""

import json
import os
import signal
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy
import pandas
import peft
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, LlamaForCausalLM, LlamaForSequenceClassification

import coach
from coach import CoachError
from coach.callbacks import Callback
from coach.cli.main import main
from coach.plugins import load_plugin
from coach.registry import ALGORITHMS
from tests import launch, toy
from tests.environments.scripted import TEMPLATE, Count
from tests.jobs import keywords
from tests.tiny import tiny_folder, tiny_model, tiny_tokenizer

PAIRS = [{"prompt": f"the film {n}", "chosen": " was good" * (1 + n % 2), "rejected": " is bad"} for n in range(8)]
QUIET = {"precision": "fp32", "progress": False, "report": False, "batch_size": 4, "lr": 1e-2}
SAMPLING = {"max_new_tokens": 4, "num_samples": 2}
IDS = torch.tensor([[5, 6, 7, 8]])


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_folder(Path("base"), "llama")


def train(name, pretrain="base", **settings):
    return coach.train(name, **QUIET | {"pretrain": pretrain, "data": PAIRS, "max_steps": 2} | settings)


def metrics(run):
    return [toy.without_times(row) for row in run.metrics]


def same_weights(one, other):
    return toy.same_bits(one.state_dict(), other.state_dict())


class CtrlC(Callback):
    def on_step_end(self, metrics):
        if metrics["step"] == 2 and not self.trainer.resumed:
            os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize("name", [*ALGORITHMS, "distill --on_policy"])
def test_it_gives_the_commands_metrics_and_can_resume_its_run(name):
    name, *flags = name.split()
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PAIRS))
    Path("even.py").write_text("def even(completion_ids):\n    return [ids[0] % 2 for ids in completion_ids]\n")
    settings = {key: value for key, value in QUIET.items() if key != "lr"} | {"pretrain": "base", "eval_ratio": 0.25}
    settings |= SAMPLING if flags or name in toy.REWARDED else {}
    settings |= {"teacher": tiny_folder(Path("teacher"), "llama", seed=1)} if name == "distill" else {}
    flags += ["--data=pairs.jsonl", *(f"--{key}={value}" for key, value in settings.items())]
    flags += ["--reward=even.py:even"] * (name in toy.REWARDED)
    main([name, *flags, "--output=command", "--max_steps=3"])
    main([name, *flags, "--output=begun", "--max_steps=1"])
    settings |= {"reward": load_plugin("even.py:even")} if name in toy.REWARDED else {}
    settings |= {"on_policy": True} if "--on_policy" in flags else {}
    run = coach.train(name, data=PAIRS, output="python", max_steps=3, **settings)
    assert metrics(run) == toy.logged(Path("command"))
    assert run.output == Path("python").absolute()
    assert (
        metrics(coach.train(name, data="pairs.jsonl", output="begun", max_steps=3, **settings))[1:] == metrics(run)[1:]
    )


def test_stages_chain_through_the_model_and_each_has_its_own_reference():
    sft = train("sft", tiny_model("llama"), tokenizer=tiny_tokenizer(), data=pandas.DataFrame(PAIRS))
    dpo = train("dpo", sft.model, data=Dataset.from_list(PAIRS), lora_rank=2)
    grpo = train("grpo", dpo.model, data=["the film", "a story"], reward=toy.even_share, **SAMPLING)
    assert dpo.metrics[0]["loss"] == pytest.approx(0.693147, abs=1e-5) != dpo.metrics[1]["loss"]
    assert grpo.metrics[0]["kl"] == pytest.approx(0, abs=1e-5) != grpo.metrics[1]["kl"]
    assert metrics(dpo) == metrics(train("dpo", sft.output / "model", lora_rank=2))
    assert type(grpo.model) is LlamaForCausalLM
    assert same_weights(grpo.model, AutoModelForCausalLM.from_pretrained(grpo.output / "model"))
    assert [(run.output / "inputs").exists() for run in (sft, dpo, grpo)] == [True, False, False]


def test_a_reward_model_goes_on_to_ppo():
    reward = train("rm").model
    assert type(reward) is LlamaForSequenceClassification
    by_object = train("ppo", reward=reward, **SAMPLING)
    assert metrics(by_object) == metrics(train("ppo", reward=reward.name_or_path, **SAMPLING))


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_an_interrupted_call_goes_on_when_it_is_made_again(lora_rank):
    model, settings = tiny_model("llama", seed=3), {"tokenizer": tiny_tokenizer(), "lora_rank": lora_rank}
    before, whole = deepcopy(model), train("dpo", model, max_steps=4, **settings)
    with pytest.raises(KeyboardInterrupt):
        train("dpo", model, max_steps=4, output="run", callbacks=[CtrlC()], **settings)
    assert len(toy.logged(Path("run"))) == 2
    again = train("dpo", model, max_steps=4, output="run", callbacks=CtrlC(), **settings)
    assert metrics(again) == metrics(whole)
    assert same_weights(again.model, whole.model)
    assert same_weights(model, before)


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}, {"lora_rank": 2, "adapter_only": True}])
def test_a_run_takes_its_own_model_and_keeps_its_first_reference(settings):
    model, settings = tiny_model("llama", seed=3), settings | {"tokenizer": tiny_tokenizer()}
    whole, first = train("dpo", model, max_steps=6, **settings), train("dpo", model, output="run", **settings).model
    train("dpo", first, output="run", max_steps=4, **settings)
    assert metrics(train("dpo", first, output="run", max_steps=6, **settings)) == metrics(whole)
    first.lm_head.weight.data += 1
    with pytest.raises(CoachError, match="the starting weights of pretrain"):
        train("dpo", first, output="run", max_steps=8, **settings)
    assert len(list(Path("run/inputs").glob("pretrain*"))) == 1, "the copy of a model that was refused is gone"


def test_a_run_keeps_the_tokenizer_that_it_was_given():
    tokenizer, chats = tiny_tokenizer(), [[{"role": "user", "content": "hi"}, {"role": "assistant", "content": "good"}]]
    tokenizer.chat_template = TEMPLATE
    first = train("sft", data=chats, tokenizer=tokenizer, output="run")
    again = train("sft", first.model, data=chats, output="run", max_steps=3)
    assert metrics(again) == metrics(train("sft", data=chats, tokenizer=tokenizer, max_steps=3))
    assert again.tokenizer.chat_template == TEMPLATE


def test_an_earlier_model_of_the_run_is_itself_as_a_reference():
    early = train("dpo", output="run").model
    train("dpo", output="run", max_steps=4)
    last = train("dpo", output="run", max_steps=5, reference=early, accept_changes=True).metrics[-1]
    assert last["loss"] < 0.69, "the run's latest model as the reference would give ln 2"


def test_a_resized_model_needs_its_tokenizer_and_only_lora_is_taken():
    model = AutoModelForCausalLM.from_pretrained("base")
    tuned = peft.get_peft_model(deepcopy(model), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(CoachError, match="PROMPT_TUNING: coach takes LoRA"):
        train("sft", tuned)
    model.resize_token_embeddings(302)
    with pytest.raises(CoachError, match="has been resized: give tokenizer="):
        train("sft", model)


def test_changed_arrays_and_datasets_among_arguments_are_noticed_and_other_objects_are_not_compared():
    class Holding(Count):
        def __init__(self, **arguments):
            pass

    def play(steps, word="a", middle=0):
        array = numpy.zeros(5000)
        array[2500] = middle
        held = {"rows": Dataset.from_dict({"q": [word]}), "array": array, "client": Count()}
        return train("grpo", data=None, env=Holding, env_args=held, output="run", max_steps=steps, **SAMPLING)

    def weighted(completion_ids, weights):
        return [weights[0] * ids[0] for ids in completion_ids]

    play(1)
    assert len(play(2).metrics) == 2
    for change, name in (({"word": "b"}, "rows"), ({"middle": 1}, "array")):
        with pytest.raises(CoachError, match=f"differ in env_args.{name}"):
            play(3, **change)
    train(
        "grpo",
        reward=partial(weighted, weights=numpy.ones(2)),
        output="other",
        reward_weights=numpy.ones(1),
        **SAMPLING,
    )
    with pytest.raises(CoachError, match="the arguments of reward"):
        train("grpo", reward=partial(weighted, weights=-numpy.ones(2)), output="other", reward_weights=[1], **SAMPLING)


def test_a_loaded_model_that_was_changed_trains_as_it_is_and_not_as_its_files_are():
    model = AutoModelForCausalLM.from_pretrained("base")
    assert metrics(train("sft", model, output="same")) == metrics(train("sft"))
    model.model.norm.weight.data[7] = 3
    model.save_pretrained(tiny_folder(Path("changed"), "llama"))
    assert metrics(train("sft", model, output="other")) == metrics(train("sft", "changed")) != metrics(train("sft"))
    assert (Path("same/inputs").exists(), Path("other/inputs").exists()) == (False, True)
    Path("rows.json").write_text(json.dumps(PAIRS))
    main(["sft", "--config=other/config.yaml", "--data=rows.json", "--max_steps=3"])
    assert len(toy.logged(Path("other"))) == 3, "a command can go on with it"


@pytest.mark.parametrize("from_files", [True, False])
def test_a_peft_models_adapter_goes_on_training(from_files):
    base = AutoModelForCausalLM.from_pretrained("base") if from_files else tiny_model("llama", seed=3)
    plain, config = deepcopy(base), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base, config, adapter_name="default" if from_files else "mine")
    merged, before = deepcopy(model).merge_and_unload(), model(IDS).logits
    run = train("dpo", model, output="run", tokenizer=tiny_tokenizer())
    assert run.metrics[0]["loss"] == pytest.approx(0.693147, abs=1e-5)
    first_losses = [train("sft", start, tokenizer=tiny_tokenizer()).metrics[0]["loss"] for start in (model, merged)]
    assert first_losses[0] == pytest.approx(first_losses[1], abs=1e-5)
    trained = peft.PeftModel.from_pretrained(plain, run.output / "adapter")
    torch.testing.assert_close(run.model(IDS).logits, trained(IDS).logits, atol=1e-5, rtol=0)
    assert not run.model(IDS).logits.allclose(before) and model(IDS).logits.equal(before)
    assert len(train("dpo", model, output="run", tokenizer=tiny_tokenizer(), max_steps=3).metrics) == 3


def test_the_reference_the_teacher_the_environment_and_functions_may_be_objects():
    other, name = tiny_model("llama", seed=1), tiny_folder(Path("other"), "llama", seed=1)
    assert metrics(train("dpo", reference=other)) == metrics(train("dpo", reference=name))
    assert metrics(train("distill", teacher=other)) == metrics(train("distill", teacher=name))
    episodes = train("grpo", data=None, env=Count, advantage=lambda rewards: rewards - rewards.mean(), **SAMPLING)
    by_name = train(
        "grpo", data=None, env=f"{launch.ROOT}/tests/environments/scripted.py:Count", advantage="dr_grpo", **SAMPLING
    )
    assert [row["loss"] for row in episodes.metrics] == pytest.approx(
        [row["loss"] for row in by_name.metrics], abs=1e-6
    )


def test_a_list_of_strings_is_files_if_they_look_like_it_and_otherwise_texts():
    Path("a.txt").write_text("the film was good\nthe story was bad\n")
    assert metrics(train("sft", data=["a.txt"])) == metrics(
        train("sft", data=["the film was good", "the story was bad"])
    )
    assert len(train("grpo", data=["12/4=", "9/3"], reward=toy.even_share, **SAMPLING).metrics) == 2
    with pytest.raises(CoachError, match=r"b\.jsonl"):
        train("sft", data=["a.txt", "b.jsonl"])


def test_a_dry_run_prints_its_estimate_and_writes_nothing(capsys):
    run = train("dpo", tiny_model("llama"), tokenizer=tiny_tokenizer(), dry_run=True)
    assert "reference: weights" in capsys.readouterr().out
    assert [path.name for path in Path().iterdir()] == ["base"]
    with pytest.raises(CoachError, match="a dry run trains nothing"):
        run.model  # noqa: B018


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("dop", {}, "unknown algorithm 'dop': did you mean dpo"),
        ("sft", {"learning_rate": 1}, "did you mean lr"),
        ("sft", {"beta": 1}, "unknown setting 'beta'"),
        ("sft", {"max_steps": 2.5}, "max_steps takes a whole number"),
        ("sft", {"data": None}, "needs data="),
        ("distill", {}, "needs teacher="),
        ("grpo", {}, "give --reward"),
        ("sft", {"pretrain": torch.nn.Linear(1, 1)}, "a transformers or PEFT model, not a Linear"),
        ("sft", {"pretrain": tiny_model("llama")}, "give tokenizer="),
        ("dpo", {"pretrain": tiny_model("llama"), "tokenizer": tiny_tokenizer(), "beta": 0}, "beta must be above 0"),
        ("dpo", {"sampler": object()}, "sampler"),
    ],
)
def test_mistakes_are_named_and_leave_nothing_behind(name, settings, message):
    with pytest.raises(CoachError, match=message):
        train(name, **settings)
    assert not list(Path().glob("runs/*"))


def test_the_keywords_that_editors_see_are_those_of_the_settings():
    assert keywords.STUB.read_text() == keywords.stub(), "run `python -m tests.jobs.keywords`"


@pytest.mark.slow
def test_a_type_checker_finds_wrong_keywords(tmp_path):
    calls = ['"grpo", pretrain="m", reward=len, lr=1e-5', '"sft", max_step=2', '"dpo", loss="sigmod"', '"kto", lr="1"']
    Path("use.py").write_text("\n".join(["import coach", *(f"coach.train({call}).metrics" for call in calls)]))
    _, output = launch.run(launch.python("-m", "mypy", tmp_path / "use.py"), timeout=600)
    assert {line.split(":")[1] for line in output.splitlines() if "use.py" in line and "error" in line} == {
        "3",
        "4",
        "5",
    }
