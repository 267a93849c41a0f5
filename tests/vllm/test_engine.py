"""Against the real vLLM on a CPU: inside two ranks, on sampler ranks, and as servers. `make test-vllm` runs it."""

import json

import pytest
from huggingface_hub import snapshot_download

import coach
from coach import CoachError
from coach.callbacks import Callback
from coach.runs import checkpoint
from coach.sampling.vllm.base import GAP_LIMITS, VLLMSampler
from coach.sampling.vllm.server import VLLMServers
from tests.trainers import test_learning
from tests.vllm import engine, replay
from tests.vllm.engine_cases import EPISODES, FAULTS, agent, learned, planted, train

pytestmark = engine.needs_engine


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    engine.model_folder((folder := tmp_path_factory.mktemp("vllm")) / "base")
    return folder


@pytest.fixture(scope="module")
def url(folder):
    with engine.serving(folder / "base", folder / "server.log", *replay.FLAGS) as url:
        yield url


@pytest.fixture(scope="module")
def word_url(folder):
    test_learning.word_model(0, **engine.SHAPE).save_pretrained(folder / "words")
    test_learning.word_tokenizer().save_pretrained(folder / "words")
    with engine.serving(folder / "words", folder / "words.log", *replay.FLAGS) as url:
        yield url


@pytest.fixture
def inside(on_ranks, folder):
    return on_ranks("tests.vllm.engine_cases", 2, folder / "base", HF_HUB_OFFLINE="1", **engine.VARIABLES)


def assert_exact(log, gaps):
    print(f"the largest gap of a token in each step: {gaps}")
    assert len(gaps) == 3 and max(gaps) < 1e-4
    assert all(row["grad_norm"] > 0 for row in log)


@pytest.mark.parametrize("case", ["whole", "lora", "merged", "split", "split episodes"])
def test_inside_the_ranks_it_has_the_trainers_log_probabilities_after_each_update(inside, case):
    for log, gaps in inside(case):
        assert_exact(log, gaps)


def test_a_run_in_bf16_with_top_p_and_a_lag_goes_on(inside):
    log, _ = inside("bf16")[0]
    assert [row["staleness"] for row in log] == [0, 1, 1] and log[0]["sampler_gap"] < 0.05


def test_an_error_in_a_split_engine_ends_both_ranks_though_one_has_nothing_left_to_draw(inside):
    assert all("raise cache_tokens" in error for error in inside("split error"))


def test_the_engine_leaves_the_processs_settings_and_generators_alone(inside):
    assert all(before == after for before, after in inside("process"))


@pytest.mark.parametrize("fault", FAULTS)
def test_inside_the_ranks_a_planted_fault_is_caught(inside, fault):
    for error in inside(fault):
        print(error)
        assert "does not compute the weights of step 1" in error or "did not load 6 parameters" in error  # vLLM's own


@pytest.mark.parametrize("rank", [0, 8])
@pytest.mark.parametrize("kind", ["grpo", "ppo"])
def test_inside_the_ranks_it_learns(inside, kind, rank):
    print(accuracies := inside("learns", kind, rank)[0])
    assert accuracies[0] < 0.3 and accuracies[1] > 0.9


@pytest.mark.parametrize("samplers", [1, 2])
def test_on_sampler_ranks(on_ranks, folder, samplers):
    variables = {"HF_HUB_OFFLINE": "1", "SAMPLER_RANKS": str(samplers), **engine.VARIABLES}
    results = on_ranks("tests.vllm.engine_cases", 1 + samplers, folder / "base", **variables)
    assert_exact(*results("whole")[0])
    log, gaps = results("lagged episodes")[0]
    assert [row["staleness"] for row in log] == [0, 1, 1] and gaps[0] < 1e-4 < gaps[1]


@pytest.mark.parametrize(
    "settings",
    [{"lora_rank": 4}, {"strategy": "fsdp", "top_k": 20}, {"lora_rank": 4, "temperature": 0.7, "top_p": 0.8}, EPISODES],
    ids=["lora", "whole", "lora, truncated", "episodes"],
)
def test_a_server_has_the_trainers_log_probabilities_after_each_update(folder, url, tmp_path, settings):
    assert_exact(*train(folder / "base", tmp_path, sampler_url=url, **settings))


def test_the_recorded_replies_are_the_engines(folder, url):
    recorded, found = json.loads(replay.REPLIES.read_text()), replay.record(folder, url)
    for key in (key for key in recorded if key.startswith("/v1/completions")):
        ours, theirs = (side.pop(key)["choices"][0] for side in (dict(recorded), found))
        assert ours["token_ids"] == theirs["token_ids"] and ours["finish_reason"] == theirs["finish_reason"]
        assert ours["logprobs"]["token_logprobs"] == pytest.approx(theirs["logprobs"]["token_logprobs"], abs=1e-4)
    assert all(recorded[key] == found[key] for key in found.keys() & recorded.keys() - {"/update_weight_version"})


@pytest.mark.parametrize("fault", FAULTS)
def test_on_a_server_a_planted_fault_is_caught(folder, url, tmp_path, fault):
    print(error := planted(fault, folder / "base", tmp_path, sampler_url=url))
    assert "does not compute the weights of step 1" in error
    assert list(checkpoint.find(tmp_path / "checkpoints")) == [1]


def test_a_server_plays_episodes_while_the_ranks_learn(folder, url, tmp_path):
    log, gaps = train(folder / "base", tmp_path, sampler_url=url, max_staleness=2, **EPISODES)
    assert [row["staleness"] for row in log] == [0, 1, 2] and gaps[0] < 1e-4 < gaps[1]


def test_a_server_of_another_model_is_refused_and_lives_on(folder, url, tmp_path):
    with pytest.raises(CoachError, match="serves another model"):
        train(engine.model_folder(tmp_path / "deep", num_hidden_layers=3), tmp_path / "run", sampler_url=url)
    assert_exact(*train(folder / "base", tmp_path / "right", sampler_url=url))


@pytest.mark.parametrize("where", ["inside", "server"])
def test_an_agent_pipeline_and_an_evaluation_play_as_with_coachs_sampler(folder, url, tmp_path, where, monkeypatch):
    for name, value in engine.VARIABLES.items():
        monkeypatch.setenv(name, value)
    inside = ["--sampler=vllm", f"--sampler_args={json.dumps(engine.ARGUMENTS)}", "--cache_tokens=4096"]
    results, scored = agent(
        folder / "base", tmp_path / "vllm", *inside if where == "inside" else [f"--sampler_url={url}"]
    )
    expected, _ = agent(folder / "base", tmp_path / "coach")
    assert results["rounds"][0]["test_reward"] == pytest.approx(expected["rounds"][0]["test_reward"])
    assert scored["reward"] == pytest.approx(results["rounds"][results["best_round"]]["test_reward"])


@pytest.mark.parametrize("rank", [0, 8])
@pytest.mark.parametrize("kind", ["grpo", "ppo"])
def test_with_a_server_it_learns(word_url, kind, rank):
    print(accuracies := learned(kind, rank, sampler_url=word_url))
    assert accuracies[0] < 0.3 and accuracies[1] > 0.9


def test_weights_go_through_nccls_protocol_and_a_server_that_dies_leaves_a_checkpoint(folder, tmp_path):
    """The plugin's broadcasts stand in for NCCL's."""
    from vllm_torch_cpu import nccl

    class Kills(Callback):
        def on_learn_batch_start(self):
            if self.trainer.step == 1:
                server.__exit__(None, None, None)

    nccl.install()
    flags = ("--weight-transfer-config", '{"backend": "nccl"}')
    with (server := engine.serving(folder / "base", tmp_path / "log", *flags)) as url:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):  # it leaves an update open
            patch.setattr(VLLMServers, "_broadcast", lambda *_: 1 / 0)
            train(folder / "base", tmp_path / "killed", sampler_url=url)
        assert_exact(*train(folder / "base", tmp_path / "run", sampler_url=url, sampler_dir="/nowhere"))
        with pytest.MonkeyPatch.context() as patch, pytest.raises(CoachError, match="does not answer"):
            patch.setattr("coach.sampling.vllm.client.PAUSES", (0.1,))
            train(folder / "base", tmp_path / "down", sampler_url=url, callbacks=[Kills()])
    assert list(checkpoint.find(tmp_path / "down/checkpoints")) == [2]


def test_a_pretrained_model_in_bf16_stays_far_below_the_probes_limit(tmp_path, monkeypatch):
    def check(sampler):
        real(sampler)
        gaps.append(sampler.gap)

    real, gaps, name = VLLMSampler._check_probe, [], "HuggingFaceTB/SmolLM2-135M-Instruct"
    monkeypatch.setattr(VLLMSampler, "_check_probe", check)
    model = snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    with engine.serving(model, tmp_path / "log", "--max-model-len", "512", dtype="bfloat16", cache_bytes=2**27) as url:
        settings = {"data": ["The film was"], "reward": lambda completions: list(map(len, completions)), "top_p": 0.8}
        settings |= {"batch_size": 1, "num_samples": 2, "max_new_tokens": 8, "max_steps": 2, "precision": "bf16"}
        coach.train("grpo", pretrain=name, sampler_url=url, output=tmp_path / "run", report=False, **settings)
    print(f"the probe's gaps: {gaps}")
    assert len(gaps) == 2 and max(gaps) < GAP_LIMITS["half"] / 2
