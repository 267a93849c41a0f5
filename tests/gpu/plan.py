"""Every check by part, the most telling first. It imports no torch."""

import re
from fnmatch import fnmatch
from itertools import product
from pathlib import Path

from coach.registry import ALGORITHMS
from tests.gpu.runner import Check

ROOT = Path(__file__).parents[2]
STRATEGIES = {
    "naive": "naive",
    "gemini": "colossalai_gemini",
    "fsdp": "fsdp",
    "zero2": "colossalai_zero2",
    "ddp": "ddp",
}
_LORA, _SMALL_BATCHES = {"lora_rank": 4}, {"micro_batch_tokens": 128}

WORKLOADS = {
    **{name: {"algorithm": name} for name in ("grpo", "sft", "ppo", *ALGORITHMS)},
    "grpo_lora": {"algorithm": "grpo", **_LORA},
    "ppo_lora": {"algorithm": "ppo", **_LORA},
    "dpo_lora": {"algorithm": "dpo", **_LORA},
    "sft_qlora": {"algorithm": "sft", **_LORA, "quantize": "nf4"},
    "grpo_qlora": {"algorithm": "grpo", **_LORA, "quantize": "nf4"},
    "grpo_episodes": {"algorithm": "grpo", "episodes": True},
    "ppo_episodes": {"algorithm": "ppo", "episodes": True},
    "ppo_reward_model": {"algorithm": "ppo", "reward_model": True, "eval_ratio": 0.25},
    "distill_on_policy": {"algorithm": "distill", "on_policy": True},
}
"""What the CPU runs once in fp32, for the GPU's runs to be compared with."""
FAMILIES = ["gpt2", "qwen3", "mistral", "gemma3_text", "qwen3_moe", "gpt_oss", "bloom", "qwen3_next"]
WORKLOADS |= {f"grpo_{family}": {"algorithm": "grpo", "family": family} for family in FAMILIES}

MACHINE = Check("machine", "tests.gpu.machine:describe", seconds=300)


def _packages(settings):
    colossalai = settings.get("strategy", "").startswith("colossalai")
    return ("colossalai",) * colossalai + ("bitsandbytes",) * ("quantize" in settings)


def _against_cpu(name, function, reference, workload, ranks=1, **settings):
    """The CPU's run of `workload`, which several checks may share, and the GPU's with `settings`."""
    function, arguments = f"tests.gpu.correctness:{function}", {"reference": reference, **workload}
    cpu = Check(f"cpu/{reference}", function, arguments, packages=_packages(workload), on_cpu=True, pool="shared")
    arguments = arguments | settings
    seconds, pool = (240, None) if settings.get("compile") else (120, "shared")  # compiling changes torch's settings
    gpu = Check(name, function, arguments, seconds, (cpu.name,), _packages(arguments), ranks=ranks, pool=pool)
    return [cpu, gpu]


def _train(group, workload, strategy, precision, ranks=1, **settings):
    """Accumulation is where the engines differ most, so all but the default one get several micro-batches."""
    settings |= {"precision": precision} | ({} if strategy == "naive" else _SMALL_BATCHES)
    name = f"{group}/{workload}-{strategy}-{precision}"
    return _against_cpu(name, "train", workload, WORKLOADS[workload], ranks, strategy=STRATEGIES[strategy], **settings)


def _every_strategy(group, precision, strategies, ranks=1):
    for strategy, algorithm in product(strategies, list(WORKLOADS)[: len(ALGORITHMS)]):
        if (strategy, precision) != ("gemini", "fp32"):
            yield from _train(group, algorithm, strategy, precision, ranks)


def _resume(workload, strategy, precision, group="resume", ranks=1, **settings):
    arguments = WORKLOADS[workload] | {"strategy": STRATEGIES[strategy], "precision": precision} | settings
    name, function = f"{group}/{workload}-{strategy}-{precision}", "tests.gpu.correctness:resume"
    return Check(name, function, arguments, packages=_packages(arguments), ranks=ranks, pool="deterministic")


def _correctness():
    yield from _train("train", "grpo", "naive", "bf16")
    yield from _train("train", "sft", "naive", "bf16")
    yield from _train("compiled", "grpo", "naive", "bf16", compile=True)
    yield from _train("compiled", "ppo_lora", "fsdp", "bf16", compile=True)
    yield Check("main_job", "tests.gpu.correctness:main_job", seconds=180, packages=("colossalai",))
    yield Check("out_of_memory", "tests.gpu.correctness:out_of_memory")
    for file in sorted((ROOT / "tests").rglob("test_*.py")):
        if re.search(r"\bmark\.gpu\b", file.read_text()):
            name = file.relative_to(ROOT / "tests").with_suffix("").as_posix()
            yield Check(f"pytest/{name}", "tests.gpu.marked:run", {"file": str(file)}, 240, packages=("pytest",))
    yield from _every_strategy("train", "bf16", ["naive"])
    yield _resume("grpo", "naive", "bf16")
    for family, precision in product(["llama", *FAMILIES], ["fp32", "bf16"]):
        name, workload = f"sample/{family}-{precision}", {"family": family}
        yield from _against_cpu(name, "sample", f"sample_{family}", workload, precision=precision)
    for command in ("generate", "eval"):
        yield from _against_cpu(f"command/{command}", "command", command, {"name": command}, precision="fp32")
    yield from _train("lora", "grpo_lora", "naive", "bf16")
    yield from _train("episodes", "grpo_episodes", "naive", "bf16")
    yield from _every_strategy("train", "bf16", STRATEGIES)
    for family, precision in product(FAMILIES, ["bf16", "fp32"]):
        yield from _train("family", f"grpo_{family}", "naive", precision)
    yield from _train("episodes", "ppo_episodes", "fsdp", "fp32")
    yield from _train("train", "ppo_reward_model", "gemini", "bf16")
    yield from _train("train", "ppo_reward_model", "naive", "fp32")
    yield from _train("train", "distill_on_policy", "naive", "bf16")
    yield from _train("lora", "sft_qlora", "naive", "fp32")
    yield from _train("lora", "grpo_qlora", "ddp", "bf16")
    for strategy, workload in zip(STRATEGIES, ["grpo", "ppo", "dpo", "sft", "rm"], strict=True):
        yield from _train("offload", "ppo", strategy, "bf16", offload=True)
        yield from _train("lora", "dpo_lora" if strategy == "ddp" else "ppo_lora", strategy, "bf16")
        yield from _train("train", workload, strategy, "fp16", initial_scale=256)
        yield from _train("checkpointing", workload, strategy, "bf16", gradient_checkpointing=True)
        yield _resume(workload, strategy, "bf16")
    yield _resume("ppo_lora", "naive", "fp16", initial_scale=256)
    yield _resume("grpo_qwen3_moe", "naive", "fp32")
    yield from _every_strategy("train", "fp32", STRATEGIES)


def _ranks():
    yield from _every_strategy("ranks", "bf16", STRATEGIES, ranks=2)
    for strategy in STRATEGIES:
        yield _resume("ppo", strategy, "bf16", "ranks/resume", ranks=2)
        yield from _train("ranks/offload", "ppo_lora", strategy, "bf16", ranks=2, offload=True)
    yield from _every_strategy("ranks", "fp32", STRATEGIES, ranks=2)


def _timed(name, function, gib, needs=(), packages=(), **arguments):
    return Check(name, f"tests.gpu.{function}", arguments, 150, needs, packages, gib, alone=True)


_RATES = _timed("rates", "machine:rates", 0)


def _files(size):
    return _timed(f"files/{size}", "large_models:write", {"1b": 32, "7b": 39}[size], size=size)


def _training():
    for name, size in (("sft", "1b"), ("grpo", "1b"), ("lora", "7b")):
        yield from (_RATES, files := _files(size))
        yield _timed(f"training/{name}-{size}", f"training:{name}", files.gib, ("rates", files.name), size=size)


def _decoding():
    yield _RATES
    yield _timed("decoding/1b", "decoding:in_coach", 20, ("rates",), size="1b", row_counts=[16, 128, 512])
    yield _timed("decoding/7b", "decoding:in_coach", 46, ("rates",), size="7b", row_counts=[16, 128])


def _peers():
    for name in ("sft", "grpo"):
        yield _files("1b")
        yield _timed(f"peers/trl-{name}-1b", f"in_trl:{name}", 75, ("files/1b",), ("trl",), size="1b")
    yield _timed("peers/generate-1b", "decoding:in_transformers", 20, size="1b", row_counts=[16, 128])


PARTS = {"correctness": _correctness, "training": _training, "decoding": _decoding, "peers": _peers, "ranks": _ranks}


def select(patterns):
    """By part, the checks that `patterns` name and those that they need. A pattern is a part, a group or a glob."""
    unused, selected, taken = set(patterns), {}, set()
    for part, listed in PARTS.items():
        checks, wanted = {check.name: check for check in listed()}, set()
        for name, check in checks.items():
            matched = {each for each in patterns if each == part or fnmatch(name, each) or name.startswith(f"{each}/")}
            if matched or not patterns:
                wanted |= {name, *check.needs}
            unused -= matched
        if own := [check for name, check in checks.items() if name in wanted - taken]:
            selected[part] = own
        taken |= wanted
    if unused:
        raise SystemExit(f"no part or check is called {min(unused)}: --list shows them")
    return selected
