"""The client of vLLM's servers on recorded replies of the real engine, and what it does when a server fails."""

import json
import os
import signal
import threading
from importlib.util import find_spec
from itertools import count

import pytest
import torch
from safetensors.torch import load, load_file

import coach
from coach import CoachError
from coach.callbacks import Callback
from coach.runs import checkpoint
from coach.sampling.vllm import client, weights
from tests import toy
from tests.tiny import tiny_folder
from tests.vllm import engine
from tests.vllm.replay import replaying, train

COMPLETIONS, INFO = "/v1/completions", "/server_info?config_format=json"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "PAUSES", (0, 0))
    monkeypatch.delenv(client.KEY_VARIABLE, raising=False)
    engine.model_folder(tmp_path / "base")
    return tmp_path


@pytest.fixture
def server():
    with replaying() as server:
        yield server


def drawn(server):
    """The requests for responses, without those of the probe."""
    return [body for route, body in server.requests if route == COMPLETIONS and body["temperature"] != 1]


def test_truncated_log_probabilities_are_the_trainers_and_the_weights_are_the_bases(folder, server):
    [row] = train(folder, [server.url]).metrics
    assert row["sampler_gap"] < 1e-5 and row["capped_share"] == 0
    controls = [route for route, _ in server.requests if route != COMPLETIONS]
    assert controls[-4:] == ["/pause?mode=wait", "/collective_rpc", "/update_weight_version", "/resume"]
    assert {body["cache_salt"] for body in drawn(server)} == {server.label} and len(drawn(server)) == 4
    [[sent]] = (files.values() for files in server.files)
    assert toy.same_bits(load(sent), load_file(folder / "base/model.safetensors"))
    assert not list((folder / "run").glob(".*.partial"))


def test_under_lora_the_base_is_sent_once_and_then_the_adapter_alone(folder, server):
    with pytest.raises(CoachError, match="weights of step 1"):  # for which no replies are recorded
        train(folder, [server.url], lora_rank=2, max_steps=2)
    assert toy.logged(folder / "run")[0]["sampler_gap"] < 1e-5
    base, _, files = server.files
    assert toy.same_bits(load(base["model-00000.safetensors"]), load_file(folder / "base/model.safetensors"))
    assert json.loads(files["adapter_config.json"])["r"] == 2
    assert all(".lora_" in name for name in load(files["adapter_model.safetensors"]))
    assert all(body["model"] == body["cache_salt"] for body in drawn(server))


def test_a_server_without_lora_gets_merged_weights(folder, server, caplog):
    server.replies[INFO]["vllm_config"]["lora_config"] = None
    train(folder, [server.url], lora_rank=2)
    assert list(server.files[0]) == ["model-00000.safetensors"] and "--enable-lora" in caplog.text


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3_moe"])
@pytest.mark.parametrize("strategy", ["naive", "fsdp", "colossalai_gemini"])
def test_the_parts_are_the_tensors_of_an_export(tmp_path, monkeypatch, family, strategy):
    class Sends(Callback):
        def on_fit_end(self):
            self.parts = list(weights.checkpoint_parts(self.trainer.models["actor"], merged=True))

    monkeypatch.setattr("coach.strategies.model_files.FILE_BYTES", 1)
    settings = {"data": ["the film was good"], "lr": 0.01, "max_steps": 2, "lora_rank": 2, "strategy": strategy}
    settings |= {"pretrain": tiny_folder(tmp_path / "base", family), "progress": False, "report": False}
    run = coach.train("sft", output=tmp_path / "run", callbacks=[sends := Sends()], **settings)
    exported = {name: w for file in run.output.glob("model/*.safetensors") for name, w in load_file(file).items()}
    sent = {name: weight.float() for part in sends.parts for name, weight in part.items()}
    assert len(sends.parts) == 3
    torch.testing.assert_close(sent, exported, atol=8e-3 if "gemini" in strategy else 1e-6, rtol=0)


def test_servers_share_the_prompts_and_one_stands_in_for_another(folder, server):
    with replaying() as other:
        expected = toy.logged(train(folder, [server.url, other.url], "both").output)
        assert len(drawn(server)) == len(drawn(other)) == 2
        other.requests.clear()
        other.fault = lambda route, reply: 503 if route == COMPLETIONS and drawn(other) else None
        assert toy.logged(train(folder, [server.url, other.url], "one").output) == expected


def test_with_a_lag_the_server_draws_while_the_ranks_learn(folder, server):
    class Learned(Callback):
        def on_learn_batch_end(self, metrics, experience):
            learned.set()

    learned = threading.Event()
    server.fault = lambda route, reply: None if len(drawn(server)) <= 4 or learned.wait(30) else 400
    run = train(folder, [server.url], max_steps=2, max_staleness=1, callbacks=[Learned()])
    assert [row["staleness"] for row in run.metrics] == [0, 1]


def test_preemption_does_not_wait_for_a_server(folder, server):
    class Preempts(Callback):
        def on_step_end(self, metrics):
            os.kill(os.getpid(), signal.SIGTERM)

    ended, settings = threading.Event(), {"max_steps": 2, "max_staleness": 1}
    server.fault = lambda route, reply: None if len(drawn(server)) <= 4 or ended.wait(60) else 400
    with pytest.raises(SystemExit, match="143"):
        train(folder, [server.url], callbacks=[Preempts()], **settings)
    assert list(checkpoint.Manifest.read(folder / "run/checkpoints/step-1").models) == ["actor", "sampler-0"]
    ended.set()
    resumed, whole = (train(folder, [server.url], name, **settings) for name in ("run", "whole"))
    assert toy.logged(resumed.output) == toy.logged(whole.output)


def aborts(route, reply):
    if route == COMPLETIONS:
        reply["choices"][0]["finish_reason"] = "abort"


def closes(route, reply):
    raise ConnectionError


def restarted(route, reply):
    if route == COMPLETIONS:
        reply["choices"][0]["weight_versions"][0]["version"] = "default"


@pytest.mark.parametrize("fault", [aborts, closes, lambda route, reply: 503], ids=["aborts", "closes", "503"])
def test_a_passing_fault_changes_nothing(folder, server, fault):
    expected, seen = toy.logged(train(folder, [server.url], "clean").output), set()

    def once_for_each_request(route, reply):
        if (key := repr((route, reply))) not in seen:
            seen.add(key)
            return fault(route, reply)
        return None

    server.fault = once_for_each_request
    assert toy.logged(train(folder, [server.url]).output) == expected


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (closes, "does not answer .* also after 2 retries"),
        (aborts, "has ended a request with 'abort', also after 2 retries"),
        (lambda route, reply: threading.Event().wait(3) or None, "no reply for 2 s. .* raise sampler_timeout"),
        (restarted, "has lost the weights of step 1, since it was restarted"),
        (lambda route, reply: 404 if route == COMPLETIONS else None, "has lost the weights of step 1"),
        (lambda route, reply: None, "does not compute the weights of step 1: on a probe"),
    ],
    ids=["down", "aborting", "slow", "restarted", "adapter gone", "ignores the update"],
)
def test_a_lasting_fault_ends_the_run_with_a_checkpoint(folder, server, fault, message):
    class Breaks(Callback):
        def on_step_end(self, metrics):
            server.fault = fault

    with pytest.raises(CoachError, match=message):
        train(folder, [server.url], max_steps=2, sampler_timeout=2, callbacks=[Breaks()])
    assert list(checkpoint.find(folder / "run/checkpoints")) == [1]


def model_config(**changes):
    return lambda replies: replies[INFO]["vllm_config"]["model_config"].update(changes)


def modules(old, new):
    def change(replies):
        results = replies["/collective_rpc get_model_inspection"]["results"]
        results[0] = results[0].replace(old, new)

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda replies: replies.pop("/v1/models"), "is no vLLM server"),
        (lambda replies: replies.pop(INFO), "VLLM_SERVER_DEV_MODE=1"),
        (model_config(logprobs_mode="raw_logprobs"), "--logprobs-mode processed_logprobs"),
        (modules("org_vocab_size=300", "org_vocab_size=50257"), "another model, tiny, whose vocabulary is 50257"),
        (modules("(0-1)", "(0-5)"), "another model, tiny, whose last layer is 5 and not 1"),
    ],
)
def test_a_wrong_server_is_sent_no_weights(folder, server, change, message):
    change(server.replies)
    with pytest.raises(CoachError, match=message):
        train(folder, [server.url])
    assert not server.files


def test_a_row_that_the_server_would_cut_is_refused(folder, server):
    model_config(max_model_len=300)(server.replies)
    with pytest.raises(CoachError, match="takes 300: raise its --max-model-len"):
        train(folder, [server.url], max_new_tokens=320)


def test_the_key_comes_from_the_environment_and_is_written_nowhere(folder, server, monkeypatch, capsys):
    server.key, calls = "a-key-for-this-test", count()
    with pytest.raises(CoachError, match="refuses a request without a key: set VLLM_API_KEY"):
        train(folder, [server.url])
    monkeypatch.setenv(client.KEY_VARIABLE, server.key)

    def echoes(route, reply):
        if route == "/resume" and next(calls):
            reply["error"] = server.key
            return 400
        return None

    server.fault = echoes
    with pytest.raises(CoachError, match="status 400") as raised:
        train(folder, [server.url], max_steps=2, progress=True)
    written = b"".join(file.read_bytes() for file in (folder / "run").rglob("*") if file.is_file())
    assert server.key not in str(raised.value) + capsys.readouterr().err + written.decode(errors="replace")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"urls": ["http://user:secret@127.0.0.1:1"]}, "^a sampler_url is like"),
        ({"urls": ["127.0.0.1:8000"]}, "^a sampler_url is like"),
        ({"sampler_tensor_parallel": 2}, "no effect unless vLLM runs inside the ranks"),
        ({"repetition_penalty": 1.2}, "include the repetition_penalty"),
        ({"urls": [], "sampler": "vllm", "sampler_tensor_parallel": 2}, "must divide the 1 ranks"),
        pytest.param(
            {"urls": [], "sampler": "vllm"},
            "install coach's extra `vllm`",
            marks=pytest.mark.skipif(find_spec("vllm") is not None, reason="vLLM is installed"),
        ),
    ],
)
def test_settings_that_cannot_work_are_refused(folder, server, settings, message):
    with pytest.raises(CoachError, match=message):
        train(folder, **{"urls": [server.url]} | settings)
    assert not server.requests
