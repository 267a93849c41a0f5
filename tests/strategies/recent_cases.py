"""Recent architectures and QLoRA on two ranks: gradients on fixed rows, then SFT or GRPO and the export."""

from functools import partial

import torch

from coach.algorithms import cross_entropy
from coach.models import Actor
from coach.trainers import GRPOTrainer, SFTTrainer
from coach.trainers.gradients import run_objectives
from tests import toy
from tests.models.reference import some_groups, wake_adapters
from tests.tiny import RECENT, tiny_model

TUNINGS = {"full": {}, "lora": {"lora_rank": 4, "checkpoint": True}, "qlora": {"lora_rank": 4, "quantize": "nf4"}}
TUNINGS["rows"] = {"lora_rank": 4, "lora_train_tokens": list(range(2, 300, 5))}
QUICK = [
    ("colossalai_gemini", "gemma3_text", "rows", "grpo"),
    ("fsdp", "gemma3_text", "rows", "sft"),
    ("colossalai_gemini", "qwen3_next", "full", "grpo"),
    ("colossalai_gemini", "qwen3_moe", "lora", "sft"),
    ("colossalai_gemini", "falcon", "full", "sft"),
    ("fsdp", "qwen3_moe", "full", "sft"),
    ("fsdp", "gemma3", "full", "grpo"),
    ("ddp", "qwen3_moe", "qlora", "grpo"),
]
ALL = [
    (name, family, tuning, kind)
    for name in toy.STRATEGIES
    for family in RECENT
    for tuning, kind in (("full", "sft"), ("full", "grpo"), ("lora", "grpo"), ("qlora", "sft"))
    if tuning != "qlora" or name in ("naive", "ddp")
]
CASES = {"quick": QUICK, "all": ALL, "colossal": [case for case in ALL if case[0] in toy.COLOSSAL]}


def build(strategy, base, tuning):
    torch.manual_seed(3)
    with strategy.model_init_context():
        return wake_adapters(Actor.from_pretrained(base, **TUNINGS[tuning]))


def first_step(strategy, actor, optim):
    """There are several micro-batches, and on two ranks an idle one."""
    metrics = run_objectives(actor, [cross_entropy(some_groups(), "nll")], strategy.world, 12, optim)
    gradients = toy.whole_gradients(optim)
    optim.zero_grad()
    return metrics, gradients


def run(folder, name, family, tuning, kind):
    strategy, recorder = toy.strategy_named(name), toy.Recorder()
    actor, optim = strategy.prepare(toy.with_adam(build(strategy, folder / family, tuning)))
    first, before = first_step(strategy, actor, optim), actor.state_dict()
    settings = {"max_steps": 2, "batch_size": 2, "tokenizer": None, "progress": False, "callbacks": [recorder]}
    settings["output"] = str(folder / "-".join((name, family, tuning, kind)))
    if kind == "sft":
        trainer = SFTTrainer(strategy, actor, optim, **settings)
    else:
        settings |= {"num_samples": 3, "max_new_tokens": 6, "stop_token_ids": toy.STOP_IDS, "kl_coef": 0.1}
        reference = build(strategy, folder / family, tuning) if tuning == "full" else None
        trainer = GRPOTrainer(strategy, actor, optim, reward=toy.even_share, reference=reference, **settings)
    trainer.fit(toy.rows_for(kind))
    with torch.no_grad():
        log_probs = actor(some_groups())
    return {"first": first, "before": before, "after": actor.state_dict(), "steps": recorder.steps, "end": log_probs}


def refusal():
    return toy.error_of(lambda: toy.strategy_named("fsdp").prepare(Actor(tiny_model("llama"), quantize="nf4")))


def cases(folder, which):
    def save_bases():
        for family in sorted({case[1] for case in CASES[which]}):
            tiny_model(family).save_pretrained(folder / family)

    toy.strategy_named("ddp").world.once(save_bases)
    yield ("refusal",), refusal
    for case in CASES[which]:
        yield case, partial(run, folder, *case)
