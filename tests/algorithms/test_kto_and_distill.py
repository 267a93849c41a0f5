"""The two methods against TRL's ten steps and against calculations by hand."""

from pathlib import Path

import pytest
import torch
from datasets import Dataset
from torch.utils._python_dispatch import TorchDispatchMode

import coach
from coach import CoachError
from coach.data.batching import drawn
from coach.models import head
from tests import toy
from tests.models.reference import plain_log_probs
from tests.tiny import VOCAB, tiny_folder, tiny_model, tiny_tokenizer
from tests.trainers.test_trl import QUIET_CPU, trl

WORDS = ["the", "film", "was", "good", "and", "story", "bad", "but", "answer", "is", "that"]
ROWS = [
    {
        "prompt": f"{n} {WORDS[n % 7]}",
        "completion": "".join(f" {w}" for w in WORDS[n % 3 : 3 + n % 5]),
        "label": n % 3 == 0,
    }
    for n in range(40)
]
SETTINGS = {"precision": "fp32", "progress": False, "report": False, "batch_size": 4, "max_steps": 10, "lr": 3e-3}
THEIRS = QUIET_CPU | {"max_steps": 10, "per_device_train_batch_size": 4, "learning_rate": 3e-3}
THEIRS |= {"lr_scheduler_type": "constant", "output_dir": "trl"}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CI", "1")  # TRL reports each trainer that is built, unless it runs in CI
    for seed, name in enumerate(("base", "other")):
        tiny_folder(Path(name), "llama", seed=seed)


def train(name, data=ROWS, **settings):
    recorder = toy.Recorder()
    coach.train(name, **SETTINGS | {"pretrain": "base", "data": data, "callbacks": recorder} | settings)
    return recorder


def assert_same_losses(ours, peer, name="loss"):
    found, expected = (
        [step[name] for step in ours.steps],
        [line[name] for line in peer.state.log_history if name in line],
    )
    print(f"{name} differs by at most {max(abs(a - b) for a, b in zip(found, expected, strict=True)):.1e}")
    assert found == pytest.approx(expected, abs=1e-4)
    assert len(found) == 10 and max(found) - min(found) > 0.01


@pytest.mark.parametrize("settings", [{}, {"beta": 0.3, "desirable_weight": 2.0, "undesirable_weight": 0.7}])
def test_kto_has_trls_losses(settings, monkeypatch):
    monkeypatch.setattr(Dataset, "shuffle", lambda rows, **_: rows)
    rows = Dataset.from_list([ROWS[number] for number in drawn(len(ROWS), 0, 40, 42)])
    models = tiny_model("llama"), tiny_model("llama")
    peer = trl.KTOTrainer(
        *models, args=trl.KTOConfig(**THEIRS, **settings), train_dataset=rows, processing_class=tiny_tokenizer()
    )
    peer.train()
    ours = train("kto", micro_batch_tokens=16, **settings)
    assert_same_losses(ours, peer)
    if settings:  # the default run's KL stays at its floor of 0
        assert_same_losses(ours, peer, "kl")


def test_kto_on_pairs_by_hand():
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " is bad"} for row in ROWS[:4]]
    ours = train("kto", pairs, pretrain="other", reference="base", max_steps=1, beta=0.2)
    (groups,), (step,) = ours.batches, ours.steps

    def log_ratio(prefix, completion):
        row = [type(groups[0])(prefix, (completion,))]
        return (plain_log_probs(tiny_model("llama", 1), row) - plain_log_probs(tiny_model("llama"), row)).sum().detach()

    mismatched = [
        log_ratio(group.prefix, side) for n, group in enumerate(groups) for side in groups[n - 1].continuations
    ]
    kl = torch.stack(mismatched).mean().clamp(min=0)
    chosen, rejected = torch.tensor(
        [[log_ratio(group.prefix, side) for side in group.continuations] for group in groups]
    ).T
    loss = 1 - torch.cat([0.2 * (chosen - kl), 0.2 * (kl - rejected)]).sigmoid().mean()
    expected = {"loss": loss, "kl": kl, "chosen_reward": 0.2 * chosen.mean(), "rejected_reward": 0.2 * rejected.mean()}
    assert {name: step[name] for name in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}, abs=1e-5
    )


def test_kto_takes_batches_with_one_label_or_one_row_and_completions_too_long_for_another_prompt():
    rows = [{"prompt": "the film " * n, "completion": " good" * (9 - 2 * n), "label": False} for n in range(1, 4)]
    steps = train("kto", rows, batch_size=2, max_steps=4, max_length=14, eval_data=ROWS[:3]).steps
    assert ["chosen_reward" in step for step in steps] == [False] * 4
    assert steps[1]["kl"] == 0 and steps[-1]["loss"] < 0.5 and "eval_chosen_reward" in steps[-1]


@pytest.mark.parametrize(
    ("settings", "beta"),
    [
        ({}, 0.0),
        ({"divergence": "jsd", "beta": 0.3, "temperature": 0.8}, 0.3),
        ({"on_policy": True, "max_new_tokens": 6}, 1.0),
        ({"on_policy": True, "max_new_tokens": 6, "divergence": "jsd"}, 0.5),
    ],
)
def test_distillation_has_trls_losses(settings, beta, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 4 * 3 * VOCAB)
    rows = [{"prompt": row["prompt"], "completion": row["completion"]} for row in ROWS]
    ours = train("distill", rows, teacher="other", micro_batch_tokens=24, **settings)
    written = {tuple(group.prefix): list(group.continuations[0].ids) for batch in ours.batches for group in batch}

    class SameCompletions(trl.DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return [written[tuple(ids)] for ids in prompt_ids]

    prompts = Dataset.from_list([{"prompt": ROWS[number]["prompt"]} for number in drawn(len(ROWS), 0, 40, 42)])
    config = trl.DistillationConfig(
        **THEIRS, beta=beta, temperature=settings.get("temperature", 1), shuffle_dataset=False
    )
    models = {"model": tiny_model("llama"), "teacher_model": tiny_model("llama", 1)}
    peer = SameCompletions(**models, args=config, train_dataset=prompts, processing_class=tiny_tokenizer())
    peer.train()
    assert_same_losses(ours, peer)


def test_prompts_alone_are_completed_by_the_student():
    prompts, settings = [{"prompt": row["prompt"]} for row in ROWS], {"max_steps": 2, "max_new_tokens": 5}
    steps = train("distill", prompts, teacher="other", **settings).steps
    assert steps == train("distill", ROWS, teacher="other", on_policy=True, divergence="reverse_kl", **settings).steps
    assert steps[0]["tokens"] == 4 * steps[0]["response_length"]


def test_no_tensor_has_all_of_a_batchs_logits(monkeypatch):
    class Largest(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCAB,) and 32 not in result.shape:
                self.rows = max(self.rows, result.numel() // VOCAB)
            return result

    monkeypatch.setattr(head, "CHUNK_LOGITS", 4 * 5 * VOCAB)
    largest, watcher = Largest(), toy.Recorder()
    watcher.on_learn_batch_start = largest.__enter__
    watcher.on_learn_batch_end = lambda *_: largest.__exit__(None, None, None)
    rows = [{"prompt": "a", "completion": " the film was good" * 9}] * 4
    train("distill", rows, teacher="other", divergence="jsd", max_steps=1, callbacks=watcher)
    assert (largest.rows, watcher.steps[0]["tokens"] > 100) == (5, True)


def test_a_teacher_with_another_vocabulary_is_refused():
    tiny_tokenizer().train_new_from_iterator(["quite other words"], VOCAB).save_pretrained("other")
    for teacher in ("other", tiny_folder(Path("larger"), "llama", vocab_size=320), tiny_model("gpt2", vocab_size=280)):
        with pytest.raises(CoachError, match=r"teacher .*has another vocabulary"):
            train("distill", teacher=teacher, dry_run=True)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("kto", {"batch_size": 1}, "batch_size must be at least 2"),
        ("kto", {"data": [{"prompt": "a", "completion": "b"}]}, "label"),
        ("distill", {"beta": 0.2}, "beta has no effect unless the divergence is jsd"),
        ("distill", {"divergence": "jsd", "beta": 1}, "its ends are forward_kl and reverse_kl"),
        ("distill", {"max_new_tokens": 4}, "max_new_tokens has no effect on the data's own completions"),
    ],
)
def test_mistakes_are_named(name, settings, message):
    with pytest.raises(CoachError, match=message):
        train(name, **settings, **{"teacher": "other"} if name == "distill" else {})
