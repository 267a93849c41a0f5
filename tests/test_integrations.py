"""The Hub against a stand-in server. MLflow, reasoning-gym and OpenEnv are the real ones: `make test-integrations`."""

import base64
import json
import os
import subprocess
import sys
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import pytest
from huggingface_hub import constants

import coach
from coach import CoachError
from coach.callbacks import MLflow, trackers
from coach.data import reasoning_gym
from coach.environments import load_environment
from coach.rewards import load_reward
from tests import toy
from tests.tiny import tiny_folder


def needs(package):
    skip = pytest.mark.skipif(not find_spec(package), reason="`make test-integrations` runs it")
    return lambda test: pytest.mark.slow(skip(test))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_folder(Path("base"), "llama", max_position_embeddings=2048)


def train(name="sft", **settings):
    usual = {"pretrain": "base", "data": ["the film", "was good"], "output": "run", "max_steps": 2, "batch_size": 2}
    return coach.train(name, precision="fp32", progress=False, report=False, **usual | settings)


class Hub(BaseHTTPRequestHandler):
    """One repository, whose files all come within the commit."""

    def do_GET(self):
        repository = self.server.repository
        if self.headers["Authorization"] != "Bearer hf_good":
            self.reply({"error": "refused"}, 403)
        elif "/tree/" in self.path:
            self.reply([{"type": "file", "path": path, "size": 1, "oid": "0"} for path in repository["files"]])
        else:
            self.reply({"id": "me/model", "private": repository["private"]})

    def do_POST(self):
        repository, text = self.server.repository, self.rfile.read(int(self.headers["Content-Length"])).decode()
        if self.headers["Authorization"] != "Bearer hf_good" or (repository.get("full") and "commit" in self.path):
            self.reply({"error": "refused"}, 403)
        elif self.path == "/api/repos/create":
            body = json.loads(text)
            repository.setdefault("private", body.get("private", body.get("visibility") == "private"))
            self.reply({"url": f"{constants.ENDPOINT}/me/model"})
        elif "/preupload/" in self.path:
            files = [
                {"path": one["path"], "uploadMode": "regular", "shouldIgnore": False}
                for one in json.loads(text)["files"]
            ]
            self.reply({"files": files})
        else:
            for line in map(json.loads, text.splitlines()) if "/commit/" in self.path else ():
                if line["key"] == "file":
                    repository["files"][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del repository["files"][line["value"]["path"]]
            self.reply({"commitUrl": f"{constants.ENDPOINT}/me/model/commit/1", "commitOid": "1"})

    def reply(self, content, status=200):
        self.send_response(status)
        self.send_header("Content-Length", len(body := json.dumps(content).encode()))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def repository(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repository = {"files": {}}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "hf_good")
        yield server.repository
        server.shutdown()


def test_the_model_alone_is_pushed_to_a_private_repository(repository):
    repository["files"] |= {"model-00001-of-00002.safetensors": b"", "notes.txt": b""}
    model = train(push_to_hub="me/model").output / "model"
    expected = {path.name: path.read_bytes() for path in model.iterdir() if not path.name.startswith(".")}
    assert repository == {"private": True, "files": expected | {"notes.txt": b""}}
    assert not any(os.getcwd().encode() in content for content in expected.values())  # noqa: PTH109


def test_a_public_repository_or_a_bad_token_is_refused_before_training(repository, monkeypatch):
    repository["private"] = False
    with pytest.raises(CoachError, match="is public: add --hub_public"):
        train(push_to_hub="me/model")
    with monkeypatch.context() as patch, pytest.raises(CoachError, match="needs a token"):
        patch.setenv("HF_TOKEN", "hf_bad")
        train(push_to_hub="me/model")
    assert not Path("run/metrics.jsonl").exists()
    train(push_to_hub="me/model", hub_public=True)
    assert "model.safetensors" in repository["files"]


def test_the_same_command_repeats_an_upload_that_failed(repository):
    repository["full"] = True
    with pytest.raises(CoachError, match=r"the model is in run/model, but its upload"):
        train(push_to_hub="me/model")
    repository["full"] = False
    assert len(train(push_to_hub="me/model").metrics) == 2 and "model.safetensors" in repository["files"]


@needs("mlflow")
def test_mlflow_gets_one_run_across_a_resume_and_no_local_path(tmp_path):
    uri, settings = f"sqlite:///{tmp_path}/mlflow.db", {"max_steps": 4, "eval_data": ["a story"]}
    train(callbacks=[MLflow(uri), toy.StopAt(2)], **settings)
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    [stopped] = client.search_runs([experiment := client.get_experiment_by_name("coach").experiment_id])
    run = train(callback=["MLflow"], callback_args={"MLflow": {"tracking_uri": uri}}, **settings)
    [logged] = client.search_runs([experiment])
    assert (stopped.info.status, logged.info.status, logged.info.run_name) == ("KILLED", "FINISHED", "run")
    history = {name: client.get_metric_history(logged.info.run_id, name) for name in ("loss", "eval_loss")}
    assert [(one.step, one.value) for one in history["loss"]] == [(row["step"], row["loss"]) for row in run.metrics]
    assert [one.step for one in history["eval_loss"]] == [0, 4]
    assert (logged.data.params["batch_size"], logged.data.params["output"]) == ("2", "<private>")


@needs("mlflow")
@pytest.mark.parametrize("step", [0, 1])
def test_mlflow_shows_a_run_that_failed(tmp_path, monkeypatch, step):
    uri, at_exit = f"sqlite:///{tmp_path}/mlflow.db", []
    monkeypatch.setattr(trackers, "atexit", Mock(register=lambda *call: at_exit.append(partial(*call))))

    def reward(completions, trainer_state):
        return [len(text) / (trainer_state.global_step - step) for text in completions]

    with pytest.raises(CoachError, match="ZeroDivisionError"):
        train("grpo", reward=reward, reward_retries=0, max_new_tokens=4, callbacks=MLflow(uri))
    if not step:
        at_exit[0]()
    from mlflow import MlflowClient

    [run] = (client := MlflowClient(uri)).search_runs([client.get_experiment_by_name("coach").experiment_id])
    assert run.info.status == "FAILED"


QUESTIONS = """
import json
from reasoning_gym.factory import DATASETS
from coach import CoachError
from coach.data.reasoning_gym import Tasks
found = {}
for task in DATASETS:
    try:
        found[task] = [Tasks(task, "test", False)[number] for number in range(12 if task == "list_functions" else 2)]
    except CoachError:
        pass
print(json.dumps(found))
"""


@needs("reasoning_gym")
def test_each_task_that_is_taken_has_the_same_rows_in_every_process(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    outputs = (subprocess.check_output([sys.executable, "-c", QUESTIONS], timeout=300) for _ in range(2))
    first, second = (json.loads(output[output.index(b'{"') :]) for output in outputs)
    assert len(first) > 90 and {"acre", "gsm_symbolic", "list_functions", "pool_matrix", "word_ladder"} < first.keys()
    assert [task for task in first if first[task] != second[task]] == []


@needs("reasoning_gym")
def test_reasoning_gyms_tasks_are_data_and_pick_their_rule():
    settings = {"eval_data": "reasoning_gym@chain_sum", "max_new_tokens": 4, "num_samples": 2, "entropy_coef": 0.01}
    for output, own in {
        "read": {"max_rows": 6},
        "streamed": {"streaming": True, "shuffle_buffer": 20, "eval_data": None},
    }.items():
        run = train("grpo", data="reasoning_gym@leg_counting", output=output, **settings | own)
        assert [row["reward"] for row in run.metrics] == [0, 0]
    row, rule = reasoning_gym.Tasks("leg_counting", "test", False)[3], load_reward("reasoning_gym")
    right = reasoning_gym.entry("leg_counting", 3 * 10**9 + 3)["answer"]
    answers = [f"So <answer> {right} </answer>", "<answer>-1</answer>", right, f"<think><answer>{right}</answer>"]
    assert rule([row["prompt"]] * 4, answers, ground_truth=[row["ground_truth"]] * 4) == [1, 0, 0, 0]


@needs("reasoning_gym")
@pytest.mark.parametrize(
    ("task", "message"),
    [("n_queens", "as Python"), ("countdown", "as Python"), ("spiral_matrix", "as Python"), ("legs", "leg_counting")],
)
def test_a_task_that_is_unknown_or_would_run_the_answer_is_refused(task, message):
    with pytest.raises(CoachError, match=message):
        train("grpo", data=f"reasoning_gym@{task}")


@pytest.fixture
def openenv_url():
    import uvicorn
    from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

    class Guess(Action):
        text: str

    class Hint(Observation):
        hint: str = ""

    class Game(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()

        def reset(self, seed=None, episode_id=None, **_):
            self.length, self.turns = 2 + seed % 5, 0
            return Hint(hint=f"Write {self.length} characters.")

        def step(self, action, timeout_s=None, **_):
            self.turns += 1
            return Hint(hint="Again.", reward=-abs(len(action.text) - self.length), done=self.turns == 2)

    app = create_fastapi_app(Game, Guess, Hint, max_concurrent_envs=64)
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=0, log_level="error"))
    (thread := threading.Thread(target=server.run, daemon=True)).start()
    while thread.is_alive() and not server.started:
        time.sleep(0.02)
    yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    server.should_exit = True
    thread.join(30)


@needs("openenv")
def test_an_openenv_server_is_played_and_learned_from(openenv_url):
    env = load_environment("openenv", url=openenv_url)()
    assert env.reset(1) == [{"role": "user", "content": '{"hint": "Write 3 characters."}'}]
    steps = [env.step({"content": text}) for text in ("no JSON", '{"other": 1}', '{"text": "a"}', '{"text": "abc"}')]
    found = [(step.invalid, step.reward, step.done) for step in steps]
    assert found == [(True, 0, False), (True, 0, False), (False, -2, False), (False, 0, True)]
    arguments = {"url": openenv_url, "action_field": "text", "observation_field": "hint", "eval_tasks": 3}
    run = train("grpo", data=None, env="openenv", env_args=arguments, max_new_tokens=4, num_samples=4)
    assert all(row["turns"] == 2 and row["ending/done"] == 1 and row["grad_norm"] > 0 for row in run.metrics)
