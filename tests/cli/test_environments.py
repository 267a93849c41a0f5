"""`--env` in `coach eval` and `coach grpo`, on the two examples."""

import json
import subprocess
import sys

import pytest

from coach.environments import evaluate_episodes, load_environment
from coach.models import Actor
from coach.strategies import NaiveStrategy
from tests import toy
from tests.cli.test_offline import coach, jsonl, refused
from tests.environments.scripted import writing
from tests.environments.test_loading import GUESS
from tests.environments.test_tools import hermes
from tests.launch import ROOT
from tests.tiny import tiny_folder

EXAMPLE = ROOT / "examples/own_tools.py"
TOOLS = {"env": "tools", "env_args": f"{{tools: [{EXAMPLE}:multiply]}}", "reward": f"{EXAMPLE}:right"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_folder(tmp_path_factory.mktemp("model"), "llama", max_position_embeddings=1024)


@pytest.fixture
def measure(model, capsys):
    def run(**flags):
        capsys.readouterr()
        coach("eval", pretrain=model, **flags)
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture(scope="module")
def products():
    printed = subprocess.check_output([sys.executable, EXAMPLE], text=True, timeout=120)
    return [json.loads(line) for line in printed.splitlines()]


def test_eval_plays_a_split_of_ones_own_environment(measure, tokenizer):
    flags = {"env": GUESS, "env_args": "{highest: 10}", "max_turns": 3, "max_new_tokens": 4}
    with writing(tokenizer, "hm<eos>", "4<eos>", "3<eos>"):
        test = measure(**flags)
        validation = measure(**flags, split="validation", max_rows=1, num_samples=2, invalid_penalty=0.25)
    assert (test["reward"], test["reward_standard_error"], test["turns"], test["invalid_actions"]) == (0.5, 0.5, 2.5, 1)
    assert test["endings"] == {"done": 1, "turns": 1, "context": 0, "error": 0}
    assert [validation[name] for name in ("reward", "reward_interval", "tasks", "episodes")] == [0.75, None, 1, 2]


def test_eval_is_the_library_under_the_same_seed(measure, model, tokenizer):
    settings = {"max_new_tokens": 8, "max_turns": 2, "invalid_penalty": 1, "temperature": 0.7}
    options = {"tokenizer": tokenizer, "strategy": NaiveStrategy(3, "fp32")}
    library = evaluate_episodes(Actor.from_pretrained(model), load_environment(GUESS), **options, **settings)
    assert measure(env=GUESS, seed=3, **settings) == library != measure(env=GUESS, **settings)


def test_eval_with_tools_pays_for_the_answer_and_not_for_a_result(measure, products, tokenizer, tmp_path):
    a, b = (int(word.strip("?")) for word in products[0]["prompt"].split()[2::2])
    flags = TOOLS | {"data": jsonl(tmp_path / "a.jsonl", products[:3]), "max_rows": 2}
    with writing(tokenizer, hermes("multiply", a=a, b=b) + "<eos>", f"It is {a * b:,}.<eos>"):
        answered, cut = measure(**flags), measure(**flags, max_turns=1)
    assert (answered["reward"], answered["turns"], answered["tasks"], answered["endings"]["done"]) == (0.5, 2, 2, 2)
    assert (cut["reward"], cut["endings"]["turns"]) == (0, 2)


def test_grpo_with_tools_logs_its_episodes(model, products, tokenizer, tmp_path):
    flags = TOOLS | {"data": jsonl(tmp_path / "a.jsonl", products[:4]), "eval_ratio": 0.25, "kl_coef": 0}
    with writing(tokenizer, "<tool_call><eos>", "0<eos>"):
        sizes = {"max_steps": 1, "batch_size": 1, "num_samples": 2, "entropy_coef": 0.01, "stall_timeout": 600}
        coach("grpo", pretrain=model, output=tmp_path / "run", invalid_penalty=0.5, **sizes, **flags)
    (step,) = toy.logged(tmp_path / "run")
    assert [step[name] for name in ("reward", "eval_reward", "turns", "invalid_actions")] == [-0.5, -0.5, 2, 1]
    sample = toy.logged(tmp_path / "run", "samples.jsonl")[-1]
    assert [turn["role"] for turn in sample["response"]] == ["assistant", "user", "assistant"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "give rows with --data, or an environment with --env"),
        ({"data": "a", "max_turns": 2}, "max_turns has no effect without env"),
        ({"env": GUESS, "data": "a"}, "data has no effect with the environment"),
        ({"env": GUESS, "reward": "a"}, "reward has no effect with the environment"),
        ({"env": GUESS, "reference": "a"}, "keep one"),
        ({"env": GUESS, "env_args": "{lowest: 1}"}, "takes highest, but got an unexpected keyword argument 'lowest'"),
        ({"env": GUESS, "env_args": "{highest: 3}"}, "has no test tasks"),
        ({"env": GUESS, "env_threads": 0}, "env_threads must be at least 1"),
        (TOOLS, "takes its tasks from --data"),
        (TOOLS | {"split": "train"}, "split has no effect with the environment tools"),
        ({"env": "tools", "data": "a"}, "takes its functions alone"),
    ],
)
def test_eval_refuses(given, message, model):
    refused(message, "eval", pretrain=model, **given)
