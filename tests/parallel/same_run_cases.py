"""Two steps through `coach.train` under a mesh: their gradients, samples and metrics, and the export."""

from functools import partial
from itertools import combinations, product
from typing import NamedTuple

import coach
from coach.config.strategy import Mesh
from tests import toy
from tests.simulated.training_cases import AXES, results, reward
from tests.tiny import tiny_folder

ALGORITHMS = ["sft", "rm", "dpo", "ppo", "grpo"]
FAMILIES = ["llama", "qwen3", "qwen3_moe"]
GEMINI, ZERO2 = toy.COLOSSAL
ROWS = [
    {
        "prompt": "the film " * length,
        "chosen": " was good" * (1 + 5 * length % 7),
        "rejected": " bad" * (length % 3 + 1),
    }
    for length in (1, 9, 2, 14, 3, 5, 1, 4)
]
VARIANTS = {
    "": ({}, {}),
    "lora": ({}, {"lora_rank": 2}),
    "tied": ({"tie_word_embeddings": True, "num_hidden_layers": 3}, {}),
    "tied lora": ({"tie_word_embeddings": True}, {"lora_rank": 2, "lora_train_tokens": [5, 290, 291]}),
    "biases": ({"attention_bias": True, "mlp_bias": True, "vocab_size": 301, "pad_token_id": 299}, {}),
    "prepacked": ({"hidden_size": 512, "head_dim": 128, "intermediate_size": 256, "initializer_range": 0.02}, {}),
    "unplanned norms": ({"use_qk_norm": True}, {}),
    "checkpointing": ({}, {"gradient_checkpointing": True}),
    "one micro-batch": ({}, {"micro_batch_tokens": 4096}),
    "one row": ({}, {"batch_size": 1}),
    "entropy": ({}, {"entropy_coef": 0.1, "top_p": 0.9, "temperature": 0.8}),
    "ahead": ({}, {"max_staleness": 1}),
    "on policy": ({}, {"on_policy": True, "max_new_tokens": 6}),
    "reward model": ({}, {}),
}
"""Changes to the model's config, and to the run's settings."""


class Case(NamedTuple):
    axes: str
    """Such as "context2 data2"."""
    algorithm: str
    family: str = "llama"
    variant: str = ""
    strategy: str = "auto"

    @property
    def sizes(self):
        return {axis[:-1]: int(axis[-1]) for axis in self.axes.split()}

    @property
    def mesh(self):
        return Mesh(**{axis: size for axis, size in self.sizes.items() if axis != "data"})

    @property
    def ranks(self):
        return self.mesh.size * self.sizes.get("data", 1)

    def __str__(self):
        return "-".join(filter(None, self)).replace(" ", "_")


QUICK = [
    Case("context2", "ppo", "qwen3_moe", "checkpointing"),
    Case("context2", "dpo", "llama", "tied lora", ZERO2),
    Case("context2", "distill", "qwen3", strategy="naive"),
    Case("context2", "sft", strategy=GEMINI),
    Case("tensor2", "grpo", "qwen3", "entropy"),
    Case("tensor2", "grpo", "llama", "prepacked"),
    Case("tensor2", "rm", "glm4_moe", "unplanned norms"),
    Case("tensor2", "sft", "llama", "tied lora"),
    Case("tensor2", "distill", "llama", "biases"),
    Case("pipeline2", "rm", "qwen3_moe"),
    Case("pipeline2", "grpo", "llama", "tied lora"),
    Case("context4", "rm", "gpt_oss"),  # it has two key heads
    Case("pipeline2 data2", "dpo", "qwen3", "tied"),
    Case("tensor2 data2", "ppo", "qwen3_moe", "lora"),
    Case("context2 data2", "grpo", strategy="fsdp"),
    Case("context2 tensor2", "rm", "qwen3"),
    Case("context2 pipeline2", "sft", "qwen3_moe", "checkpointing"),
    Case("tensor2 pipeline2", "ppo", "llama", "tied"),
]
_ALONE = [f"{axis}2" for axis in AXES]
_PAIRS = [" ".join(pair) for pair in combinations([*_ALONE, "data2"], 2)]
_FURTHER = [("sft", variant) for variant in ("tied", "tied lora", "biases", "checkpointing", "one micro-batch")]
_FURTHER += [("grpo", variant) for variant in ("lora", "entropy", "ahead", "reward model")]
_FURTHER += [("dpo", "one row"), ("kto", ""), ("trpa", ""), ("distill", ""), ("distill", "on policy")]
_OTHERS = ["qwen2", "mistral", "gemma2", "gemma3_text", "gemma3", "gpt_oss", "qwen2_moe", "olmoe", "phi3", "granite"]
ALL = [
    *(Case(*case) for case in product([*_ALONE, *_PAIRS], ALGORITHMS, FAMILIES)),
    *(Case(axes, name, "llama", variant) for axes in _ALONE + _PAIRS[-2:] for name, variant in _FURTHER),
    *(Case(axes, name, "qwen3_moe", "lora") for axes in _ALONE for name in ("sft", "grpo")),
    *(Case(axes, "grpo", family) for axes in _ALONE for family in _OTHERS),
    *(Case("context2", name, strategy=strategy) for name in ALGORITHMS for strategy in toy.STRATEGIES),
    *(Case("context2", "ppo", family) for family in ("gpt2", "opt")),
    *(Case(axes, name, "llama", "tied") for axes in ("context3", "pipeline3") for name in ALGORITHMS),
    Case("context2 tensor2 pipeline2", "ppo", "qwen3_moe", "tied"),
]
ALL.remove(Case("pipeline2", "grpo", "olmoe"))  # it has no plan for that
ALL = [case for case in ALL if not (case.strategy == GEMINI and case.algorithm in toy.ONLINE)]  # bf16 flips tokens
PARTS = 40
"""How many of those one launch runs."""


def part_of(case):
    """The name of the launch that has a case of `ALL`."""
    return [other for other in ALL if other.ranks == case.ranks].index(case) // PARTS


def make_models(folder, case):
    base = folder / f"{case.family}-{case.variant}"
    if not base.exists():
        changes = VARIANTS[case.variant][0]
        tiny_folder(base, case.family, **changes)
        tiny_folder(f"{base}-teacher", case.family, seed=1, **changes)
    return base


def train(base, output, case, **changes):
    """With so large an epsilon Adam's update follows the gradient, and does not blow up its rounding."""
    name = case.algorithm
    settings = {"pretrain": base, "data": ROWS, "eval_data": ROWS[:2], "batch_size": 3, "micro_batch_tokens": 24}
    settings |= {"max_steps": 2, "lr": 0.1, "adam_eps": 1.0, "progress": False, "report": False, "timeout": 60}
    settings |= {"strategy": case.strategy, "precision": "bf16" if case.strategy == GEMINI else "fp32"}
    if name in toy.ONLINE:
        settings |= {"max_new_tokens": 9, "stop_token_ids": toy.STOP_IDS, "num_samples": 2, "reward": reward}
    if case.variant == "reward model":
        settings |= {"reward": str(base / "rm" / "model")}
    if name == "distill":
        settings |= {"teacher": f"{base}-teacher"}
    return coach.train(name, output=output, **settings | case.mesh.settings() | VARIANTS[case.variant][1] | changes)


def outcome(folder, case):
    world = toy.strategy_named("naive").world
    base = world.once(partial(make_models, folder, case))
    if case.variant == "reward model":
        train(base, base / "rm", Case("", "rm"))
    with toy.recorded_gradients() as gradients:
        run = train(base, folder / str(case), case, callbacks=[recorder := toy.Recorder()])
    evaluations = toy.logged(run.output, "evaluations.jsonl")
    return gradients, recorder.batches, evaluations, *results(run, base)


def cases(folder, part):
    ranks = toy.strategy_named("naive").world_size
    own = [case for case in (QUICK if part == "quick" else ALL) if case.ranks == ranks]
    for case in own if part == "quick" else own[int(part) * PARTS :][:PARTS]:
        yield (case,), partial(outcome, folder, case)
