"""Everything that public.yaml lists still holds."""

import inspect
import json
import pkgutil
import re
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

import coach
from coach import trainers
from coach.callbacks import Callback, PerformanceEvaluator
from coach.cli.main import main
from coach.data import DataConfig, load_groups
from coach.environments import EpisodeConfig, EpisodeRunner, Start, evaluate_episodes
from coach.models import Actor, Critic, RewardModel
from coach.rewards import load_reward
from coach.strategies import HybridAdam, NaiveStrategy
from tests.agents import lock
from tests.tiny import tiny_folder, tiny_model

PUBLIC = yaml.safe_load(Path(__file__).with_name("public.yaml").read_text(encoding="utf-8"))

TEXTS = [{"prompt": f"the {word}", "completion": " was good"} for word in ("film", "story", "answer")]
PAIRS = [{"prompt": row["prompt"], "chosen": " was good", "rejected": " was bad"} for row in TEXTS]
QUESTIONS = [{"prompt": row["prompt"], "answer": "4", "data_source": "gsm8k"} for row in TEXTS]


def expanded(*entries):
    """The entries, with `{a,b}` expanded as a shell does it."""
    for entry in entries:
        if braces := re.search(r"{(.*?)}", entry):
            yield from expanded(*(entry.replace(braces[0], part, 1) for part in braces[1].split(",")))
        else:
            yield entry


def by_name(section):
    """For each name in the section's keys, the values of all keys that have it."""
    names = dict.fromkeys(name for key in PUBLIC[section] for name in key.split())
    return {name: [value for key, value in PUBLIC[section].items() if name in key.split()] for name in names}


def keeps_default(promised, actual):
    if promised.default is ...:
        return actual.default is not actual.empty
    return promised.default in (promised.empty, actual.default)


def takes_the_same_calls(listed, function):
    """Whether `function` takes every call that the parameters in the text `listed` allow, with the same defaults."""
    promised = inspect.signature(eval(f"lambda {listed}: None")).parameters.values()
    actual = {name: p for name, p in inspect.signature(function).parameters.items() if name != "self"}
    in_order = [p for p in actual.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    kept = []
    for place, p in enumerate(promised):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            candidates = [other for other in actual.values() if other.kind == p.kind]
        else:
            candidates = actual.values() if p.kind == p.KEYWORD_ONLY else in_order[place : place + 1]
            candidates = [other for other in candidates if other.name == p.name or p.kind == p.POSITIONAL_ONLY]
        kept += [other for other in candidates if keeps_default(p, other)]
    required = [p for p in actual.values() if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return len(kept) == len(promised) and all(p in kept for p in required)


@pytest.mark.parametrize(
    ("listed", "function", "holds"),
    [
        ("a, b=1", lambda a, b=1, c=2, *, d=3, **more: None, True),
        ("a, *, b, c=...", lambda a=0, c=1, *, b=2: None, True),
        ("a, /, *these, **those", lambda renamed, *args, **settings: None, True),
        ("a, b=1", lambda a, **settings: None, False),
        ("a, b=1", lambda a, b=2: None, False),
        ("a, b=...", lambda a, b: None, False),
        ("a, b=1", lambda a, c=0, b=1: None, False),
        ("a, b=1", lambda a, *, b=1: None, False),
        ("a", lambda a, *, b: None, False),
        ("a, **settings", lambda a: None, False),
    ],
)
def test_a_signature_is_refused_if_it_breaks_a_call(listed, function, holds):
    assert takes_the_same_calls(listed, function) == holds


@pytest.mark.parametrize("module", PUBLIC["python"])
def test_names_and_signatures(module):
    broken = []
    for entry in expanded(*PUBLIC["python"][module]):
        name, bracket, listed = entry.partition("(")
        function = pkgutil.resolve_name(f"{module}:{name}")
        if bracket and not takes_the_same_calls(listed.removesuffix(")"), function):
            broken.append(f"{entry} is now {inspect.signature(function)}")
    assert broken == []


@pytest.mark.parametrize(("name", "groups"), by_name("trainer_keywords").items(), ids=by_name("trainer_keywords"))
def test_trainer_keywords(name, groups, tokenizer, gpt2_folder):
    strategy, models = NaiveStrategy(), (Actor(tiny_model("gpt2")), Critic.from_pretrained(gpt2_folder))
    (actor, optim), (critic, critic_optim) = strategy.prepare(*((m, HybridAdam(m.parameters())) for m in models))
    arguments = (actor, critic, "gsm8k", None, optim, critic_optim) if name == "PPOTrainer" else (actor, optim)
    for keywords in groups:
        getattr(trainers, name)(strategy, *arguments, tokenizer=tokenizer, **keywords)


@pytest.mark.parametrize(("command", "groups"), by_name("flags").items(), ids=by_name("flags"))
def test_flags_defaults_and_choices(command, groups, capsys):
    def printed(*arguments):
        with suppress(SystemExit):
            main([command, *arguments])
        return capsys.readouterr().out

    flags = {name: default for group in groups for name, default in group.items()}
    help_lines = dict(re.findall(r"^  --(\w+)(.*)", printed("--help"), re.MULTILINE))
    assert {"config", "print_config", *flags} - help_lines.keys() == set()
    for name in flags.keys() & PUBLIC["choices"].keys():
        assert set(PUBLIC["choices"][name]) <= set(re.findall(r"\w+", help_lines[name])), name

    defaults = {name: default for name, default in flags.items() if default != "required"}
    arguments = [f"--{name}=x" for name in flags.keys() - defaults.keys()]
    # These commands need one of several flags.
    arguments += {"report": ["x"], "agent": ["--env=x"]}.get(command, ["--data=x"] if "data" in defaults else [])
    settings = yaml.safe_load(printed(*arguments, "--print_config"))
    untouched = {name: default for name, default in defaults.items() if f"--{name}=x" not in arguments}
    assert {name: settings[name] for name in untouched} == untouched


class Recorder(Callback):
    """Keeps what the hooks are given."""

    def __init__(self):
        self.objects = {}

    def on_make_experience_end(self, experience):
        self.objects.setdefault("experience", experience)

    def on_fit_end(self):
        self.objects |= {"callback.trainer": self.trainer, "strategy": self.trainer.strategy}

    def on_round_end(self, metrics):
        self.objects["callback.pipeline"] = self.pipeline


def sum_of_ids(completion_ids):
    return [sum(ids) / 1000 for ids in completion_ids]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, gpt2_folder):
    """The folder of one step of each method, with the options that add metrics, and the objects seen on the way."""
    folder, recorder, evaluator = tmp_path_factory.mktemp("runs"), Recorder(), PerformanceEvaluator()

    def split(rows):
        return {"data": rows[:2], "eval_data": rows[2:]}

    sampling = {"max_new_tokens": 2, "batch_size": 2}
    with_rule = sampling | split(QUESTIONS) | {"reward": ["gsm8k", sum_of_ids], "num_samples": 2}
    mixture = {"pretrain": tiny_folder(folder / "mixture", "qwen3_moe"), "precision": "fp16", "initial_scale": 1}
    settings = {
        "sft": split(TEXTS) | mixture | {"lora_rank": 2, "report": True, "callbacks": [evaluator]},
        "rm": split(PAIRS),
        "dpo": split(PAIRS),
        "kto": split(PAIRS),
        "distill": sampling
        | split(QUESTIONS)
        | {"teacher": tiny_folder(folder / "teacher", seed=1), "on_policy": True},
        "ppo": with_rule | {"ptx_data": TEXTS, "callbacks": [recorder]},
        "grpo": with_rule | {"entropy_coef": 0.1},
        "trpa": with_rule,
        "episodes": sampling | {"env": lock.Lock, "chat_template": lock.TEMPLATE, "entropy_coef": 0.1},
    }
    for name, changes in settings.items():
        common = {"pretrain": gpt2_folder, "output": folder / name, "max_steps": 1, "report": False}
        run = coach.train("grpo" if name == "episodes" else name, **common | changes)
    short = {"rounds": 1, "sft_epochs": 1, "max_steps": 1, "num_samples": 1, "ipr_loss": "paper", "report": False}
    lock.run(lock.base_model(folder / "base"), folder / "agent", callbacks=[recorder], **short)
    return folder, recorder.objects | {"run": run, "performance_evaluator": evaluator}


def names_in(value):
    """The keys of JSON data, with those of nested objects after a dot."""
    if isinstance(value, list):
        return set().union(*map(names_in, value))
    entries = value.items() if isinstance(value, dict) else ()
    return {name for key, inner in entries for name in (key, *(f"{key}.{more}" for more in names_in(inner)))}


def test_files_and_metrics(runs):
    folder, _ = runs
    missing = []
    for run, groups in by_name("files").items():
        for file, names in ((f, names) for group in groups for key, names in group.items() for f in expanded(key)):
            path = folder / run / file
            if not path.exists():
                missing.append(f"{run}: {file}")
            elif names:
                text = path.read_text(encoding="utf-8")
                present = names_in([*map(json.loads, text.splitlines() if path.suffix == ".jsonl" else [text])])
                missing += [f"{run}: {name} in {file}" for name in expanded(*names) if name not in present]
    assert missing == []


def test_learning_rates(runs):
    folder, _ = runs
    rates = {name: json.loads((folder / name / "metrics.jsonl").read_text())["lr"] for name in PUBLIC["learning_rates"]}
    rates["sft"] /= 10  # that run has LoRA
    assert rates == pytest.approx(PUBLIC["learning_rates"])


def test_attributes(runs, tokenizer):
    config = EpisodeConfig(max_new_tokens=1, chat_template=lock.TEMPLATE)
    with EpisodeRunner(Actor(tiny_model("gpt2")), lock.Lock, tokenizer=tokenizer, config=config) as runner:
        (episode,) = runner.run([Start(0, key=0)])
    rows, _ = load_groups(TEXTS, None, tokenizer, DataConfig(), seed=0, pairs=False)
    objects = runs[1] | {"episode": episode, "rows": rows, "rule": load_reward("gsm8k")}
    objects["rollout"] = objects["experience"].rollouts[0]
    objects["sample"] = objects["rollout"].sample
    listed = [(owner, name) for owner, names in PUBLIC["attributes"].items() for name in names]
    assert [(owner, name) for owner, name in listed if not hasattr(objects[owner], name)] == []


def test_measurements(tokenizer):
    class Embedder:
        def encode(self, texts):
            return [[1.0, len(text)] for text in texts]

    actor, sampling = Actor(tiny_model("gpt2")), {"tokenizer": tokenizer, "max_new_tokens": 1}
    results = {
        "evaluate_loss": trainers.evaluate_loss(actor, TEXTS, tokenizer=tokenizer),
        "evaluate_pairs": trainers.evaluate_pairs(RewardModel(tiny_model("gpt2")), PAIRS, tokenizer=tokenizer),
        "evaluate_reward": trainers.evaluate_reward(actor, QUESTIONS, sum_of_ids, **sampling),
        "evaluate_similarity": trainers.evaluate_similarity(actor, TEXTS, Embedder(), **sampling),
        "evaluate_episodes": evaluate_episodes(actor, lock.Lock, chat_template=lock.TEMPLATE, max_rows=1, **sampling),
    }
    listed = [(function, name) for function, names in PUBLIC["measurements"].items() for name in names]
    assert [(function, name) for function, name in listed if name not in results[function]] == []
