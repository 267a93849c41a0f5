import json
import statistics
import sys
from types import SimpleNamespace

import pytest
import torch

from coach import CoachError
from coach.config.rollouts import SamplingConfig
from coach.models import Actor
from coach.trainers import GRPOConfig, evaluate_loss, generate
from coach.trainers.evaluation import pooled_mean, proportion
from tests.cli.test_offline import coach, column, jsonl, refused
from tests.models.reference import plain_log_probs
from tests.tiny import tiny_folder, tiny_model
from tests.trainers.test_offline import PAIRS, ROWS, groups_of
from tests.trainers.test_sft import transformers_loss


@pytest.fixture
def measure(gpt2_folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("coach.trainers.sources.SLICE_ROWS", 3)

    def run(rows, **flags):
        capsys.readouterr()
        coach("eval", **{"pretrain": gpt2_folder, "data": jsonl(tmp_path / "rows.jsonl", rows)} | flags)
        return json.loads(capsys.readouterr().out)

    return run


def normal_interval(values):
    half = 1.959964 * statistics.stdev(values) / len(values) ** 0.5
    return pytest.approx([statistics.mean(values) - half, statistics.mean(values) + half], abs=1e-4)


def test_intervals_by_hand():
    assert proportion(8, 10)[1] == pytest.approx([0.4902, 0.9433], abs=1e-4)
    assert proportion(0, 10)[1] == pytest.approx([0, 0.2775], abs=1e-4)
    # The mean is 12 / 6. The rows are 1, 2 and -3 off it, so its variance is 14 * 3/2 / 36.
    assert pooled_mean([3, 6, 3], [1, 2, 3]) == (2, pytest.approx([0.50305, 3.49695], abs=1e-4))
    assert pooled_mean([3], [2]) == (1.5, None)


def test_the_loss_is_that_of_transformers(measure, tokenizer):
    found = measure(ROWS, micro_batch_tokens=16)
    assert found["loss"] == pytest.approx(transformers_loss(tiny_model("gpt2"), tokenizer, ROWS).item(), abs=1e-5)
    assert found["loss_interval"][0] < found["loss"] < found["loss_interval"][1]
    assert (found["rows"], found["tokens"]) == (10, sum(len(tokenizer.encode(r["completion"])) + 1 for r in ROWS))
    library = evaluate_loss(Actor(tiny_model("gpt2")), ROWS, tokenizer=tokenizer)
    assert library["loss"] == pytest.approx(found["loss"], abs=1e-5)


def test_a_policy_against_a_reference(measure, tmp_path):
    policy, reference, margins = tiny_model("gpt2"), tiny_model("gpt2", seed=1), []
    for group in groups_of(PAIRS):
        ratios = (plain_log_probs(policy, [group]) - plain_log_probs(reference, [group])).detach()
        margins.append(float(2 * ratios[: len(group.continuations[0].ids)].sum() - ratios.sum()))
    found = measure(PAIRS, reference=tiny_folder(tmp_path / "reference", seed=1))
    assert [found["accuracy"], found["accuracy_interval"]] == list(proportion(sum(m > 0 for m in margins), 10))
    assert found["margin_interval"] == normal_interval(margins)


def test_a_reward_model_gets_what_its_run_logged(measure, gpt2_folder, tmp_path):
    swapped = [pair | {"chosen": pair["rejected"], "rejected": pair["chosen"]} for pair in PAIRS[:3]]
    held_out, run = [pair | {"prompt": f"and {pair['prompt']}"} for pair in PAIRS], tmp_path / "run"
    files = {"data": jsonl(tmp_path / "a.jsonl", PAIRS), "eval_data": jsonl(tmp_path / "b.jsonl", held_out)}
    coach("rm", pretrain=gpt2_folder, output=run, lora_rank=2, lr=1e-2, max_steps=10, **files)
    for folder in ("model", "adapter"):
        found = measure(held_out, pretrain=run / folder)
        assert measure(PAIRS[3:] + swapped, pretrain=run / folder)["accuracy"] == 0.7
        assert found["accuracy"] == pytest.approx(column(run, "eval_accuracy")[-1])
        assert found["margin"] == pytest.approx(column(run, "eval_margin")[-1], abs=1e-5)
        refused("is a reward model", "generate", pretrain=run / folder, prompt="the")


def test_the_reward_of_samples_leaves_out_those_without_one(measure, tokenizer, tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(
        "def length(completions, skip):\n    return [None if s else len(c) for c, s in zip(completions, skip)]\n"
    )
    prompts, settings = [pair["prompt"] for pair in PAIRS[:5]], {"num_samples": 2, "max_new_tokens": 4}
    rows = [{"prompt": prompt, "skip": number == 4} for number, prompt in enumerate(prompts)]
    found = measure(rows, reward=f"{plugin}:length", reward_weights=2, **settings)
    lengths = [len(text) for text in generate(Actor(tiny_model("gpt2")), prompts, tokenizer=tokenizer, **settings)]
    means = [lengths[at] + lengths[at + 1] for at in range(0, 8, 2)]
    assert found["reward"] == pytest.approx(statistics.mean(means))
    assert found["reward_interval"] == normal_interval(means)
    assert (found["left_out"], found["rows"]) == (2, 5)


class Letters:
    """Stands in for sentence-transformers: a text's vector counts its bytes."""

    seen: list[str]

    def __init__(self, name, device, trust_remote_code=False):
        Letters.seen = []

    def encode(self, texts):
        Letters.seen += texts
        return torch.stack([torch.tensor([0, *text.encode()]).bincount(minlength=256) for text in texts]).numpy()


def test_similarity_is_between_each_sample_and_its_rows_last_reply(measure, tokenizer, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", SimpleNamespace(SentenceTransformer=Letters))
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    rows = [*ROWS[:4], {"messages": turns}]
    found = measure(rows, embedding_model="letters", max_new_tokens=5)
    prompts = [*(row["prompt"] for row in ROWS[:4]), turns[:3]]
    written = [
        text.strip() for text in generate(Actor(tiny_model("gpt2")), prompts, tokenizer=tokenizer, max_new_tokens=5)
    ]
    wanted = [*(row["completion"].strip() for row in ROWS[:4]), "d"]
    vectors = (torch.tensor(Letters("", "").encode(side)).float() for side in (written, wanted))
    assert found["similarity_interval"] == normal_interval(torch.cosine_similarity(*vectors).tolist())


def test_a_summary_is_compared_without_its_mark(measure, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", SimpleNamespace(SentenceTransformer=Letters))
    row = {"app": "a", "instr": ["b"], "steps": ["c"], "goal": "see the film"}
    model = tiny_folder(tmp_path / "model", max_position_embeddings=256)
    measure([row], pretrain=model, embedding_model="letters", max_new_tokens=2)
    assert Letters.seen[1] == "See the film"


def test_similarity_says_what_to_install(gpt2_folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    data = jsonl(tmp_path / "a.jsonl", ROWS)
    refused("pip install sentence-transformers", "eval", pretrain=gpt2_folder, data=data, embedding_model="any")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"temperature": 0.5}, "temperature has no effect"),
        ({"reward": "a", "reference": "b"}, "keep one"),
        ({"reward_label": "a"}, "no effect without reward"),
        ({"reference": "a", "action_weight": 2}, "action_weight has no effect"),
        ({"reward": "a", "micro_batch_tokens": 8}, "micro_batch_tokens has no effect"),
        ({"chat_template": "simple"}, "chat_template has no effect"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(given, message, gpt2_folder, tmp_path):
    refused(message, "eval", pretrain=gpt2_folder, data=jsonl(tmp_path / "a.jsonl", ROWS), **given)


def test_responses_have_1024_tokens_by_default_and_a_cut_is_told(tmp_path, capsys, monkeypatch):
    assert [SamplingConfig().room_after(100, limit) for limit in (None, 4096, 512)] == [1024, 1024, 412]
    monkeypatch.setattr("coach.sampling.ActorSampler._stops", lambda *_: False)
    model = tiny_folder(tmp_path / "model", max_position_embeddings=200)
    coach("eval", pretrain=model, data=jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "answer": 1}]), reward="gsm8k")
    shown = capsys.readouterr()
    assert [json.loads(shown.out)[name] for name in ("response_length", "truncated_share", "reward")] == [199, 1, 0]
    assert "100.0% of the responses were cut off" in shown.err


@pytest.mark.parametrize(
    "name",
    ["num_samples", "eval_samples", "mini_batch_size", "ppo_epochs", "max_turns", "env_threads", "reward_retries"],
)
def test_a_count_of_a_billion_is_refused(name):
    with pytest.raises(CoachError, match=f"{name} must be between"):
        GRPOConfig(**{name: 10**9})
    with pytest.raises(CoachError, match="a step has at most 1,048,576 responses"):
        GRPOConfig(batch_size=2**15, num_samples=2**15)
