"""Steps beside TRL's, from the same texts or samples and the same weights, in fp32."""

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from coach.data.batching import drawn
from coach.models import Actor
from coach.strategies import NaiveStrategy, OptimizerConfig, make_optimizer
from coach.trainers import DPOTrainer, GRPOTrainer, SFTTrainer
from tests import toy
from tests.models.reference import distance
from tests.tiny import tiny_folder, tiny_model, tiny_tokenizer
from tests.trainers.test_offline import PAIRS, ROWS, Log
from tests.trainers.test_sft import transformers_loss

trl = pytest.importorskip("trl")

STEPS, BATCH, SEED = 10, 2, 42
SMOL = "HuggingFaceTB/SmolLM2-135M"
QUIET_CPU = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
QUIET_CPU |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}


def our_losses(kind, make, tokenizer, rows, lr, **settings):
    strategy, actor, log = NaiveStrategy(SEED, "fp32"), Actor(make()), Log()
    actor, optim = strategy.prepare((actor, make_optimizer(actor, OptimizerConfig(lr=lr, weight_decay=0.1))))
    settings |= {"max_steps": STEPS, "batch_size": BATCH, "lr_schedule": "cosine", "warmup_steps": 2}
    if kind is DPOTrainer:
        settings["reference"] = Actor(make())
    kind(strategy, actor, optim, tokenizer=tokenizer, callbacks=[log], progress=False, **settings).fit(rows)
    return log.column("loss")


def in_our_order(rows):
    return [rows[number] for number in drawn(len(rows), 0, STEPS * BATCH, SEED)]


def their_losses(name, make, tokenizer, rows, lr, folder, **settings):
    args = getattr(trl, f"{name}Config")(
        output_dir=str(folder),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        train_sampling_strategy="sequential",
        learning_rate=lr,
        weight_decay=0.1,
        lr_scheduler_type="cosine",
        warmup_steps=2,
        **QUIET_CPU,
        **settings,
    )
    reference = {"ref_model": make()} if name == "DPO" else {}
    data = Dataset.from_list(in_our_order(rows))
    trainer = getattr(trl, f"{name}Trainer")(
        make(), args=args, train_dataset=data, processing_class=tokenizer, **reference
    )
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def assert_close(ours, theirs):
    print(f"largest difference {max(abs(a - b) for a, b in zip(ours, theirs, strict=True)):.1e}")
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert len(ours) == STEPS
    assert ours[0] - ours[-1] > 0.1  # or the steps would not have been compared


def tiny(family):
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0} if family == "gpt2" else {}
    return lambda: tiny_model(family, **no_dropout)


def smol():
    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "1")  # TRL reports each trainer that is built, unless it runs in CI


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_sft(family, tmp_path):
    given = tiny(family), tiny_tokenizer(), ROWS, 3e-3
    assert_close(our_losses(SFTTrainer, *given), their_losses("SFT", *given, tmp_path))


@pytest.mark.parametrize(
    ("family", "ours", "theirs"),
    [
        ("gpt2", {}, {}),
        ("llama", {}, {}),
        ("llama", {"loss": "hinge"}, {"loss_type": ["hinge"]}),
        ("llama", {"loss": "ipo"}, {"loss_type": ["ipo"]}),
        ("llama", {"sft_coef": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
    ],
)
def test_dpo(family, ours, theirs, tmp_path):
    given = tiny(family), tiny_tokenizer(), PAIRS, 3e-3
    assert_close(our_losses(DPOTrainer, *given, **ours), their_losses("DPO", *given, tmp_path, **theirs))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"eps_clip_high": 0.28}, {"loss_type": "dapo", "epsilon_high": 0.28}),
        ({"loss_average": "response"}, {"loss_type": "grpo"}),
        ({"loss_average": "constant", "advantage": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
        (
            {"leave_out_truncated": True, "entropy_coef": 0.05},
            {"loss_type": "dapo", "mask_truncated_completions": True, "entropy_coef": 0.05},
        ),
    ],
)
def test_grpo_has_the_same_loss_and_gradient_in_three_passes_over_the_same_samples(ours, theirs, tmp_path, monkeypatch):
    """TRL does not cut low_var_kl off at 10, so the rate is small enough for no token to get there."""
    model = tiny_model("llama")
    model.lm_head.weight.data[0] *= 5  # so that the EOS is drawn now and then
    model.save_pretrained(folder := tiny_folder(tmp_path / "model", "llama"))
    strategy, actor, recorder = NaiveStrategy(SEED, "fp32"), Actor.from_pretrained(folder), toy.Recorder()
    actor, optim = strategy.prepare((actor, make_optimizer(actor, OptimizerConfig(lr=1e-3))))
    settings = {"batch_size": 2, "num_samples": 4, "ppo_epochs": 3, "max_steps": 1, "max_new_tokens": 8}
    settings |= {"kl_coef": 0.1, "temperature": 0.9, "max_grad_norm": 0, "progress": False, "callbacks": [recorder]}
    settings |= {"reward": toy.even_share, "reference": Actor.from_pretrained(folder), "tokenizer": tiny_tokenizer()}
    trainer = GRPOTrainer(strategy, actor, optim, **settings | ours)
    with toy.recorded_gradients() as our_gradients:
        trainer.fit(prompts := ["the film was good and", "bad"])
    samples, their_gradients = trainer.source._samples, []
    assert {sample.finished for sample in samples} == {True, False}

    def same_samples(prompts, trainer):
        ids = [[list(part.ids) for part in (sample.prompt, sample.response)] for sample in samples]
        return dict(zip(("prompt_ids", "completion_ids"), map(list, zip(*ids, strict=True)), strict=True)) | {
            "logprobs": None
        }

    class Gradients(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            their_gradients.append({f"model.{name}": own.grad.clone() for name, own in model.named_parameters()})

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    own = {"per_device_train_batch_size": 8, "num_generations": 4, "num_iterations": 3, "max_completion_length": 8}
    own |= {"beta": 0.1, "use_bias_correction_kl": False, "temperature": 0.9, "max_grad_norm": 0}
    own |= {"max_steps": 3, "learning_rate": 1e-3, "lr_scheduler_type": "constant"}
    peer = trl.GRPOTrainer(
        folder,
        lambda completion_ids, **_: toy.even_share(completion_ids),
        trl.GRPOConfig(output_dir=str(tmp_path), **QUIET_CPU, **own, **theirs),
        Dataset.from_dict({"prompt": prompts}),
        callbacks=[Gradients()],
        rollout_func=same_samples,
    )
    peer.train()
    their_losses = [line["loss"] for line in peer.state.log_history if "loss" in line]
    distances = [distance(*pair) for pair in zip(our_gradients, their_gradients, strict=True)]
    print(f"gradients differ by at most {max(distances):.1e}")
    assert [update["loss"] for update in recorder.updates] == pytest.approx(their_losses, abs=1e-3)
    assert max(distances) < 1e-3
    assert recorder.updates[-1]["clipped_share"] > 0


@pytest.mark.slow
def test_sft_on_a_pretrained_model(tmp_path):
    given = smol, (tokenizer := AutoTokenizer.from_pretrained(SMOL)), ROWS, 2e-5
    ours = our_losses(SFTTrainer, *given)
    assert ours[0] == pytest.approx(transformers_loss(smol(), tokenizer, in_our_order(ROWS)[:BATCH]).item(), abs=1e-5)
    assert_close(ours, their_losses("SFT", *given, tmp_path))


@pytest.mark.slow
def test_dpo_on_a_pretrained_model(tmp_path):
    given = smol, AutoTokenizer.from_pretrained(SMOL), PAIRS, 5e-6
    assert_close(our_losses(DPOTrainer, *given), their_losses("DPO", *given, tmp_path))
