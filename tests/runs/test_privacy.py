"""Marked values go into every setting that takes a user's text, and none comes out in what is made to be shared."""

import json
import shutil
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args, get_origin

import pytest
import yaml

from coach.callbacks.optional import BUILT_IN as CALLBACKS
from coach.cli.main import COMMANDS, main, settings_of
from coach.environments.base import BUILT_IN as ENVIRONMENTS
from coach.rewards.reward_set import RULES
from coach.runs import write_report
from coach.runs.command import resume_command, running
from coach.runs.exports import Card, copy_card
from coach.runs.settings import changes, shareable
from tests.agents import lock
from tests.callbacks.test_weights_and_biases import offline  # noqa: F401
from tests.cli.test_offline import column, jsonl
from tests.cli.test_terminal import arguments_of
from tests.runs.test_format1 import FIXTURE
from tests.tiny import tiny_folder

MARK = "Zq7mark"
LAYER_NAMES = {"lora_targets", "lora_train_modules"}
"""A run starts only if each is the name of a layer, so they hold no text of a user's."""

OWN = """
from coach.callbacks import Callback
from coach.environments import Step
from tests.agents.lock import Lock

class Vault(Lock):
    def __init__(self, key, url):
        assert key.startswith("Zq7" + "mark")
        self.key, self.url = key, url

    def reset(self, task):
        self.task = task
        return super().reset(task)

    def step(self, message):
        if self.task == 17:
            open(__file__ + self.key)
        if super().step(message).done:
            return Step(reward=sum(message["content"].encode()) % 7, done=True)
        return Step([{"role": "user", "content": self.url.rpartition(":")[2]}])

class Notify(Callback):
    def __init__(self, token): ...

def varied(completion_ids):
    return [ids[0] % 4 for ids in completion_ids]

def centred(scores):
    return scores - scores.mean()
"""


def marked(kind, text):
    """A value of the type `kind` with `text` in it, or None if it cannot hold a text."""
    origin, parts = get_origin(kind), get_args(kind)
    if kind in (str, Any):
        return text
    inner = next(filter(None, (marked(part, text) for part in parts[origin is dict :])), None)
    return inner and ({text: inner, "url": inner} if origin is dict else [inner] if origin is list else inner)


def marked_settings(text):
    found = {
        one.name: marked(one.type, text)
        for name in COMMANDS
        for one in fields(settings_of(name, ["--algorithm=sft"])[0])
    }
    return {name: value for name, value in found.items() if value and name not in LAYER_NAMES}


def leaks(*paths):
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
    assert files
    return [str(file) for file in files if MARK.encode() in file.read_bytes()]


@pytest.mark.parametrize("text", [MARK, f"{MARK}/model", f"/home/{MARK}/r.py:f", f"pg://u:{MARK}@db"])
def test_no_text_setting_is_shown_also_from_what_an_older_release_stored(text, tmp_path):
    settings = marked_settings(text)
    assert settings.keys() >= {"env_args", "callback_args", "pretrain", "data", "system_prompt", "columns", "output"}
    assert MARK not in str(shareable(settings | {"a_later_setting": text}))
    others = {name: value for name, value in marked_settings("other").items() if not isinstance(value, dict)}
    assert MARK not in str(changes({name: settings[name] for name in others}, others))
    assert changes(settings, {}).keys() == settings.keys()
    assert MARK not in str(changes(settings, {}))

    shared, runs = tmp_path / "shared", [shutil.copytree(FIXTURE / "run", tmp_path / name) for name in "ab"]
    stored = yaml.safe_load((runs[0] / "config.yaml").read_text()) | settings
    (runs[0] / "config.yaml").write_text(yaml.safe_dump(stored))
    for name in ("new", "old", "merged"):
        (shared / name).mkdir(parents=True)
    write_report(runs[0], shared / "one.html")
    write_report(runs, shared / "both.html")
    Card.of(settings | {"pretrain": f"/{MARK}"}, {"trainer": "T"}, text).write(shared / "new", "step 1")
    Card("T", text, settings, {}).write(shared / "old", "step 1")
    Card("T", text, settings | {"lr": 0.5}, {}, harmless=True).write(tmp_path, "step 1")  # as it was written then
    with (tmp_path / "README.md").open("a") as card:
        card.write("My own words")
    copy_card(tmp_path, shared / "merged")
    assert leaks(shared) == []
    assert all(kept in (shared / "merged/README.md").read_text() for kept in ("lr: 0.5", "My own words"))


def test_numbers_choices_built_in_names_and_hub_names_are_shown(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for name in ("models--someone--model", "datasets--openai--gsm8k"):
        (tmp_path / name / "snapshots").mkdir(parents=True)
    settings = {"lr": 1e-5, "tf32": True, "top_k": None, "stop_token_ids": [2], "kl_form": "mse", "env_args": {}}
    settings |= {"reward": list(RULES), "env": list(ENVIRONMENTS), "callback": list(CALLBACKS)}
    settings |= {"pretrain": "someone/model", "data": ["openai/gsm8k@main#train:0.5"], "lora_targets": ["q_proj"]}
    assert shareable(settings) == settings
    assert shareable({"pretrain": "runs/sft", "env_args": {"pin": 1}}) == dict.fromkeys(
        ("pretrain", "env_args"), "<private>"
    )


def test_a_changed_argument_is_named_and_a_reference_is_not_compared():
    def changed(one, other):
        return list(changes({"lr": 1, "env_args": one}, {"lr": 1, "env_args": other}).values())

    assert changed({"key": "a", "level": 1, "same": 2}, {"key": "b", "same": 2}) == ["env_args.key", "env_args.level"]
    for one, other in (("${A}", "${B}"), ("old key", "${A}"), (12, "${A}"), (["u:old@db"], ["u:${A}@db"])):
        assert changed({"key": one}, {"key": other}) == changed({"key": other}, {"key": one}) == []
    assert changed({"url": "u:${A}@db"}, {"url": "u:${A}@another"}) == ["env_args.url"]
    assert changes({"lr": 1, "seed": 2}, {"lr": 3}) == {"lr": "lr: 1 and 3", "seed": "seed: 2 and none"}


@pytest.fixture
def private(tmp_path, monkeypatch):
    """A marked folder with a model and a user's code. W&B gets its own defaults, and sees a marked command line."""
    (folder := tmp_path / MARK).mkdir()
    (folder / "own.py").write_text(OWN)
    tiny_folder(folder / "base", "llama", num_hidden_layers=1)
    for name in ("CONSOLE", "X_DISABLE_META"):
        monkeypatch.delenv(f"WANDB_{name}")
    monkeypatch.setattr("sys.argv", [f"{folder}/coach.py", MARK])
    monkeypatch.setenv("A_KEY", f"{MARK}-from-the-environment")
    return folder


def train(command, private, capfd, callbacks=("WeightsAndBiases",), **settings):
    """Gives what the terminal showed."""
    settings |= {"pretrain": f"{private}/base", "precision": "fp32", "output": str(private.parent / "run")}
    settings |= {"callback": [*callbacks, f"{private}/own.py:Notify"], "progress": True}
    settings |= {"callback_args": {"Notify": {"token": MARK}}, "stop_strings": [MARK]}
    (private / "c.json").write_text(json.dumps(settings))
    capfd.readouterr()
    main([command, f"--config={private}/c.json"])
    return "".join(capfd.readouterr())


def shared_files(run):
    patterns = ("model", "adapter", "report.html", "tensorboard", "wandb/*/*.wandb", "wandb/*/files", "results.json")
    return [path for pattern in patterns for path in run.rglob(pattern)]


def test_a_run_on_marked_files_shares_none_of_them(private, tmp_path, capfd):
    data = jsonl(private / "a.jsonl", [{MARK: text} for text in ("the film", "a plot")])
    settings = {"data": [str(data)], "eval_data": [str(jsonl(private / "b.jsonl", [{MARK: "the end"}]))]}
    settings |= {"columns": {"prompt": MARK}, "reward": [f"{private}/own.py:varied"], "reference": f"{private}/base"}
    settings |= {"advantage": f"{private}/own.py:centred", "lora_rank": 2, "max_steps": 1, "max_new_tokens": 2}
    assert MARK not in train("grpo", private, capfd, **settings)
    for name, source in {"latest": "run", "merged": "run/adapter"}.items():
        main(["export", f"--pretrain={tmp_path / source}", f"--output={tmp_path / name}"])
    assert MARK not in "".join(capfd.readouterr())
    assert leaks(*shared_files(tmp_path / "run"), tmp_path / "latest", tmp_path / "merged") == []


def test_a_pipeline_shares_no_argument_and_its_closing_hint_works(private, tmp_path, capfd):
    settings = lock.SETTINGS | {"sft_epochs": 1, "rounds": 0, "env": f"{private}/own.py:Vault"}
    settings["env_args"] = {"key": "${A_KEY}", "url": f"pg://u:{MARK}@db"}
    shown = train("agent", private, capfd, **settings)
    assert MARK not in shown
    assert leaks(*shared_files(run := tmp_path / "run")) == []
    assert "FileNotFoundError" in (run / "report.html").read_text()
    assert not [file for file in run.rglob("*.*") if file.is_file() and b"from-the-environment" in file.read_bytes()]
    main(arguments_of(shown.splitlines()[-1]))
    assert json.loads(capfd.readouterr().out)["tasks"] == 8


def test_a_run_goes_on_with_a_new_key_by_the_command_that_it_printed(private, tmp_path, capfd, monkeypatch):
    def more(steps, *flags):
        with running("grpo"):
            main(arguments_of(resume_command(run, f"--max_steps={steps}", *flags)))

    run, settings = tmp_path / "run", {"env": f"{private}/own.py:Vault", "chat_template": lock.TEMPLATE}
    settings |= {"env_args": {"key": "${A_KEY}", "url": f"pg://u:{MARK}@db"}, "report": False, "max_new_tokens": 2}
    train("grpo", private, capfd, callbacks=(), max_steps=1, batch_size=2, num_samples=2, **settings)
    monkeypatch.setenv("A_KEY", f"{MARK}-renewed")
    more(2)
    with pytest.raises(SystemExit, match=r"env_args\.url.*accept_changes") as refused:
        more(3, f"--env_args.url=pg://u:{MARK}2@db")
    more(3, f"--env_args.url=pg://u:{MARK}2@db", "--accept_changes")
    assert column(run, "step") == [1, 2, 3]
    assert MARK not in refused.value.code + "".join(capfd.readouterr())
    assert [file for file in leaks(run) if Path(file).stat().st_mode & 0o077] == []
