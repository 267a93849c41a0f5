"""ORPO, SimPO, online DPO, rejection sampling and GRPO's further settings, beside TRL and by hand."""

import random
from itertools import product
from pathlib import Path

import pytest
import torch
from datasets import Dataset

import coach
from coach import CoachError
from coach.algorithms import Group, clipped_loss
from coach.data.batching import drawn
from coach.sampling.draw import truncate
from tests import toy
from tests.algorithms.test_kto_and_distill import ROWS, SETTINGS, THEIRS, _in_a_folder, assert_same_losses, train  # noqa: F401
from tests.environments.scripted import Count
from tests.models.reference import plain_log_probs
from tests.tiny import tiny_folder, tiny_model, tiny_tokenizer
from tests.trainers.test_learning import WORDS, word_model, word_tokenizer
from tests.trainers.test_trl import trl

PAIRS = [
    {"prompt": row["prompt"], "chosen": row["completion"], "rejected": " is bad" * (1 + n % 2)}
    for n, row in enumerate(ROWS)
]
PROMPTS = [{"prompt": row["prompt"]} for row in ROWS]
SAMPLED = {"reward": toy.even_share, "max_new_tokens": 6}
TOOLS = {"env": "tools", "env_args": {"tools": [f"{__file__}:double"]}, "pretrain": "long"}


def distinct(completion_ids, **_):
    """It gives no ties."""
    return [sum(token * 1.01**place for place, token in enumerate(ids)) / 1000 for ids in completion_ids]


def double(number: int) -> int:
    """Double it.

    Args:
        number: It.
    """
    return 2 * number


def in_our_order(rows):
    return Dataset.from_list([rows[number] for number in drawn(len(rows), 0, 40, 42)])


@pytest.fixture(autouse=True)
def _quiet_experiments(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")


def padding_tokenizer():
    (tokenizer := tiny_tokenizer()).pad_token = "<unused>"
    return tokenizer


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"loss": "orpo", "beta": 0.3}, {"beta": 0.3}),
        ({"loss": "simpo"}, {"beta": 2.0, "cpo_alpha": 0}),
        (
            {"loss": "simpo", "simpo_beta": 1, "simpo_gamma": 1.5, "sft_coef": 0.5, "label_smoothing": 0.1},
            {"beta": 1, "simpo_gamma": 1.5, "cpo_alpha": 0.5, "label_smoothing": 0.1},
        ),
    ],
)
def test_orpo_and_simpo_have_trls_losses(ours, theirs):
    from trl.experimental import cpo, orpo

    config, trainer = (orpo.ORPOConfig, orpo.ORPOTrainer) if ours["loss"] == "orpo" else (cpo.CPOConfig, cpo.CPOTrainer)
    theirs = theirs | ({} if ours["loss"] == "orpo" else {"loss_type": "simpo"})
    args = config(**THEIRS, **theirs, train_sampling_strategy="sequential", remove_unused_columns=False)
    peer = trainer(
        tiny_model("llama"), args=args, train_dataset=in_our_order(PAIRS), processing_class=padding_tokenizer()
    )
    peer.train()
    recorder = train("dpo", PAIRS, micro_batch_tokens=24, **ours)
    assert_same_losses(recorder, peer)
    assert list(recorder.trainer.models) == ["actor"]


def test_online_dpo_has_trls_losses():
    from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

    ours = train("online_dpo", PROMPTS, micro_batch_tokens=24, **SAMPLED | {"reward": distinct})
    steps = iter(ours.experiences)

    def padded(rows, side):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(list(row)) for row in rows], True, -1, side)
        return ids.clamp(min=0), (ids >= 0).long()

    class SameCompletions(OnlineDPOTrainer):
        def _generate(self, *_, **__):
            self.samples = [rollout.sample for rollout in next(steps).rollouts]
            self.samples = self.samples[1::2] + self.samples[0::2]  # so that the reward has to order them
            prompts, responses = ([getattr(one, part).ids for one in self.samples] for part in ("prompt", "response"))
            return *padded(prompts, "left"), *padded(responses, "right"), None

    def reward(**_):
        return [sample.score for sample in peer.samples]

    options = {"train_dataset": in_our_order(PROMPTS), "processing_class": padding_tokenizer()}
    peer = SameCompletions(tiny_model("llama"), tiny_model("llama"), reward, args=OnlineDPOConfig(**THEIRS), **options)
    peer.train()
    assert_same_losses(ours, peer)


def test_grpo_has_trls_losses_with_the_dual_clip_and_a_following_reference():
    """Five steps of two passes. TRL counts a pass as a step."""
    ours = {"dual_clip": 1.25, "ref_sync_steps": 2, "ref_sync_alpha": 0.6, "kl_coef": 0.1, "ppo_epochs": 2}
    ours |= {"max_steps": 5, "batch_size": 2, "num_samples": 4, "lr": 1e-3, "reward": distinct}
    recorder = train("grpo", PROMPTS, **SAMPLED | ours)
    steps = iter(recorder.experiences)

    def same_samples(prompts, trainer):
        samples = [rollout.sample for rollout in next(steps).rollouts]
        ids = {"prompt_ids": [list(one.prompt.ids) for one in samples], "logprobs": None}
        return ids | {"completion_ids": [list(one.response.ids) for one in samples]}

    theirs = {"per_device_train_batch_size": 8, "num_generations": 4, "num_iterations": 2, "learning_rate": 1e-3}
    theirs |= {"beta": 0.1, "use_bias_correction_kl": False, "loss_type": "dapo", "delta": 1.25}
    theirs |= {"sync_ref_model": True, "ref_model_sync_steps": 4, "ref_model_mixup_alpha": 0.6}
    config = trl.GRPOConfig(**THEIRS | theirs)
    peer = trl.GRPOTrainer("base", distinct, config, in_our_order(PROMPTS), rollout_func=same_samples)
    peer.train()
    recorder.steps = recorder.updates
    assert_same_losses(recorder, peer)


def test_the_dual_clip_by_hand():
    log_probs = torch.tensor([4.0, 2.0, 4.0]).log().requires_grad_()
    losses, clipped = clipped_loss(log_probs, torch.zeros(3), torch.tensor([-1.0, -1.0, 1.0]), 0.2, dual_clip=3)
    assert losses.tolist() == pytest.approx([3, 2, -1.2]) and clipped.tolist() == [True, False, True]
    assert torch.autograd.grad(losses.sum(), log_probs)[0].tolist() == pytest.approx([0, 2, 0])


def test_min_p_by_hand():
    logits = torch.tensor([[0.5, 0.3, 0.11, 0.09]]).log()
    assert truncate(logits, None, 1, 0.2).isfinite().tolist() == [[True, True, True, False]]
    greedy, sharp = (
        train("ppo", PROMPTS, max_steps=1, **SAMPLED | own).batches for own in ({"do_sample": False}, {"min_p": 1})
    )
    assert sharp == greedy


@pytest.mark.parametrize(("advantage", "size"), [("reinforce_pp", 1), ("reinforce_pp_baseline", 2)])
def test_reinforce_pp_by_hand(advantage, size):
    settings = {"advantage": advantage, "num_samples": size, "kl_coef": 0.2, "reference": "other", "max_steps": 1}
    seen, recorder = [], toy.Recorder()
    recorder.on_learn_batch_end = lambda metrics, batch: seen.append((metrics, batch.rollouts))
    train("grpo", PROMPTS, callbacks=recorder, **SAMPLED | settings)
    [(metrics, rollouts)], returns = seen, []
    for sample in (rollout.sample for rollout in rollouts):
        kls = plain_log_probs(tiny_model("llama"), sample.rows) - plain_log_probs(tiny_model("llama", 1), sample.rows)
        mean = sum(other.sample.score for other in rollouts if other.sample.draw == sample.draw) / size
        for place in range(sample.length):
            returns.append(sample.score - (0.2 * kls[place:].sum().item() if size == 1 else mean))
    expected = (torch.tensor(returns) - torch.tensor(returns).mean()) / torch.tensor(returns).std()
    torch.testing.assert_close(torch.cat([one.advantages for one in rollouts]), expected, atol=1e-4, rtol=0)
    assert ("kl_loss" in metrics) == (size == 2)


@pytest.mark.parametrize(("min_reward", "accepted"), [(None, [1, 3]), (1, [0, 1]), (2, [])])
def test_rejection_sampling_by_hand(min_reward, accepted):
    scores, seen = [[1, 1, 1], [0, 1, 0.5], [0, 0, 0], [0.5, 0, 0.2]], {}

    def reward(prompts, completion_ids):
        seen.update(zip(product(range(4), range(3)), zip(prompts, completion_ids, strict=True), strict=True))
        return [score for group in scores for score in group]

    settings = SAMPLED | {"reward": reward, "num_samples": 3, "max_steps": 1, "min_reward": min_reward}
    if not accepted:
        with pytest.raises(CoachError, match="no update"):
            train("rejection_sampling", PROMPTS, **settings)
        return
    [step] = train("rejection_sampling", PROMPTS, **settings).steps
    best = [seen[number, scores[number].index(max(scores[number]))] for number in accepted]
    rows = [Group(tiny_tokenizer().encode(prompt), [coach.algorithms.Continuation.of(ids)]) for prompt, ids in best]
    assert step["loss"] == pytest.approx(-plain_log_probs(tiny_model("llama"), rows).mean().item(), abs=1e-5)
    assert step["accepted"] == 2


@pytest.mark.parametrize("name", ["online_dpo", "rejection_sampling"])
def test_they_learn_from_episodes(name):
    steps = train(name, None, env=Count, max_new_tokens=4, num_samples=4, max_steps=2).steps
    assert all(step["grad_norm"] > 0 for step in steps)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("grpo", {"ref_sync_steps": 2, "ref_sync_alpha": 0.6, "kl_coef": 0.5}),
        ("grpo", {"ref_sync_steps": 2, "ref_sync_alpha": 0.6, "strategy": "colossalai_gemini", "precision": "bf16"}),
        ("grpo", {"ref_sync_steps": 2, "lora_rank": 2, "strategy": "fsdp", "max_staleness": 1}),
        ("online_dpo", {}),
        ("rejection_sampling", {}),
    ],
    ids=str,
)
def test_they_resume_bit_for_bit(name, settings):
    settings = SETTINGS | SAMPLED | {"pretrain": "base", "data": PROMPTS, "max_steps": 5, "num_samples": 2} | settings
    whole = coach.train(name, output="whole", **settings)
    coach.train(name, output="broken", callbacks=toy.StopAt(3), **settings)
    broken = coach.train(name, output="broken", **settings)
    for log in ("metrics.jsonl", "rollouts.jsonl"):
        assert toy.logged(broken.output, log) == toy.logged(whole.output, log)
    assert toy.same_bits(broken.model.state_dict(), whole.model.state_dict())
    if name == "grpo" and "ref_sync_alpha" not in settings:
        assert [abs(row["kl"]) < 1e-5 for row in whole.metrics] == [True, False, True, False, True]


@pytest.mark.parametrize("env", [{}, TOOLS])
@pytest.mark.parametrize("staleness", [0, 1])
def test_a_reward_that_names_trainer_state_gets_it(staleness, env):
    states = set()
    tiny_folder(Path("long"), "llama", max_position_embeddings=1024)

    def asks(completion_ids, trainer_state):
        states.add((trainer_state.global_step, trainer_state.max_steps, trainer_state.epoch))
        return distinct(completion_ids)

    def takes_all(completions, **columns):
        assert "trainer_state" not in columns
        return [0] * len(completions)

    train("grpo", PROMPTS, **SAMPLED | {"reward": [asks, takes_all], "max_steps": 3, "max_staleness": staleness} | env)
    assert states == {(step, 3, step / 10) for step in range(3 - staleness)}


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("dpo", {"loss": "simpo", "beta": 2}, "set simpo_beta"),
        ("dpo", {"simpo_gamma": 1}, "unless the loss is simpo"),
        ("dpo", {"loss": "orpo", "sft_coef": 1}, "has the weight 1"),
        ("dpo", {"loss": "orpo", "reference": "other"}, "none is loaded"),
        ("grpo", {"dual_clip": 1.1}, "dual_clip must be at least 1.2"),
        ("grpo", {"ref_sync_steps": 2, "kl_coef": 0}, "ref_sync_steps has no effect"),
        ("grpo", {"ref_sync_steps": 2, "ref_sync_alpha": 0.5, "lora_rank": 2}, "leave ref_sync_alpha at 1"),
        ("grpo", {"ref_sync_steps": 2, "lora_rank": 2, "reference": "other"}, "leave reference out"),
        ("grpo", {"min_p": 1}, "must differ"),
        ("online_dpo", {"num_samples": 1}, "must differ"),
    ],
)
def test_mistakes_are_named(name, settings, message):
    with pytest.raises(CoachError, match=message):
        train(name, PAIRS, **settings if name == "dpo" else SAMPLED | settings)


LEARNERS = {
    "orpo": ("dpo", {"loss": "orpo"}),
    "simpo": ("dpo", {"loss": "simpo"}),
    "online_dpo": ("online_dpo", {"batch_size": 32}),
    "rejection_sampling": ("rejection_sampling", {}),
    "reinforce_pp": ("grpo", {"advantage": "reinforce_pp", "num_samples": 1, "batch_size": 64}),
    "reinforce_pp_baseline": ("grpo", {"advantage": "reinforce_pp_baseline"}),
    "dual_clip": ("grpo", {"dual_clip": 3, "ppo_epochs": 2}),
    "ref_sync": ("grpo", {"ref_sync_steps": 10, "kl_coef": 0.1}),
    "min_p": ("grpo", {"min_p": 0.05}),
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", LEARNERS)
def test_each_learns_to_answer_prompts_that_it_has_not_seen(method, seed):
    """The answer is the successor of the last of three digits. A quarter of the 216 prompts is held out."""
    (name, settings), rng, rows = LEARNERS[method], random.Random(seed), []
    for digits in product(range(6), repeat=3):
        right, wrong = (digits[-1] + 1) % 6, (digits[-1] + rng.randrange(2, 7)) % 6
        rows.append({"prompt": "{} {} after {}".format(*digits), "chosen": f" {right}", "rejected": f" {wrong}"})
    rng.shuffle(rows)
    if name != "dpo":
        settings = settings | {"reward": "gsm8k", "max_new_tokens": 1, "stop_token_ids": list(range(len(WORDS)))}
    data = rows[54:] if name == "dpo" else [{"prompt": row["prompt"], "answer": row["chosen"]} for row in rows[54:]]
    tokenizer, usual = word_tokenizer(), {"max_steps": 100, "lr": 3e-3, "precision": "fp32", "progress": False}

    def accuracy(model):
        ids = torch.tensor([tokenizer.encode(row["prompt"] + row["chosen"]) for row in rows[:54]])
        return (model(ids[:, :-1]).logits[:, -1].argmax(1) == ids[:, -1]).float().mean().item()

    word_model(seed).save_pretrained(Path("words"))
    run = coach.train(
        name, pretrain="words", tokenizer=tokenizer, data=data, seed=seed, report=False, **usual | settings
    )
    before, after = accuracy(word_model(seed)), accuracy(run.model)
    print(f"{method}, seed {seed}: {before:.3f} to {after:.3f}")
    assert after > max(0.5, before + 0.25)
