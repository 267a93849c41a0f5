"""The names of metrics and of files, from one step of each trainer with the options that add metrics."""

import json

from coach import trainers
from coach.environments import evaluate_episodes
from coach.models import Actor, RewardModel
from tests import toy
from tests.agents import lock
from tests.tiny import tiny_model, tiny_tokenizer

_QUESTIONS = [{"prompt": "the answer is", "answer": "4", "data_source": "gsm8k"}] * 2
_HELD_OUT = [row | {"prompt": "the film is"} for row in _QUESTIONS]


def metrics(folder):
    tokenizer = tiny_tokenizer()
    sampling = {"tokenizer": tokenizer, "max_new_tokens": 2, "batch_size": 2}
    with_rule = sampling | {"reward": ["gsm8k", toy.even_share], "num_samples": 2}
    in_lock = sampling | {"reward": None, "env": lock.Lock, "chat_template": lock.TEMPLATE}
    questions = {"data": _QUESTIONS, "eval_data": _HELD_OUT}

    def rows(kind):
        return {"data": toy.rows_for(kind, 2), "eval_data": toy.rows_for(kind, 2, seed=1)}

    runs = [
        ("sft", {"family": "qwen3_moe", "precision": "fp16", "lora_rank": 2, "report": True}, rows("sft")),
        ("rm", {}, rows("rm")),
        ("dpo", {}, rows("dpo")),
        ("ppo", with_rule, {"prompts": _QUESTIONS, "eval_data": _HELD_OUT, "ptx_data": toy.rows_for("sft", 2)}),
        ("grpo", with_rule | {"entropy_coef": 0.1}, questions),
        ("grpo", in_lock | {"entropy_coef": 0.1}, {"data": [0, 1], "eval_data": [8]}),
        ("trpa", with_rule, questions),
    ]
    for number, (kind, settings, data) in enumerate(runs):
        output, settings = folder / str(number), dict(settings)
        strategy = toy.strategy_named("naive", settings.pop("precision", None))
        toy.toy_run(kind, strategy, output=str(output), max_steps=1, **settings)[0].fit(**data)
        yield from _in_run(kind, output)
    yield from _of_pipeline(folder)
    yield from _of_evaluations(tokenizer)


def _in_run(kind, output):
    for path in output.glob("[!.]*"):
        yield f"{kind} writes {path.name}"
        if path.suffix == ".jsonl":
            rows = map(json.loads, path.read_text().splitlines())
            yield from (f"{kind} {path.name} {name}" for row in rows for name in row)


def _of_pipeline(folder):
    base, output = lock.base_model(folder / "base"), folder / "agent"
    lock.run(base, output, rounds=1, sft_epochs=1, max_steps=1, num_samples=1, ipr_loss="paper", report=False)
    yield from _in_run("agent", output)
    results = lock.read(output / "results.json")
    yield from (f"agent results.json {name}" for name in results)
    yield from (f"agent results.json rounds {name}" for row in results["rounds"] for name in row)


def _of_evaluations(tokenizer):
    class Embedder:
        def encode(self, texts):
            return [[1.0, len(text)] for text in texts]

    actor, sampling = Actor(tiny_model("gpt2")), {"tokenizer": tokenizer, "max_new_tokens": 1}
    texts, pairs = toy.rows_for("sft", 2), toy.rows_for("rm", 2)
    results = {
        "loss": trainers.evaluate_loss(actor, texts, tokenizer=tokenizer),
        "pairs": trainers.evaluate_pairs(RewardModel(tiny_model("gpt2")), pairs, tokenizer=tokenizer),
        "reward": trainers.evaluate_reward(actor, _QUESTIONS, toy.even_share, **sampling),
        "similarity": trainers.evaluate_similarity(actor, texts, Embedder(), **sampling),
        "episodes": evaluate_episodes(actor, lock.Lock, chat_template=lock.TEMPLATE, max_rows=1, **sampling),
    }
    yield from (f"evaluate_{kind} gives {name}" for kind, result in results.items() for name in result)
