"""The calculated needs of large runs, as in docs/results.md. Only configs are made, and no GPU is needed.

python benchmarks/memory_large.py
"""

import tempfile
from pathlib import Path
from typing import Any

from transformers import LlamaConfig, Qwen2Config

from coach.memory import estimate_memory

CONFIGS = {  # the shapes of Llama 3.1 8B, Qwen2.5 7B and 32B, and Llama 3.1 70B
    "8B": LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256),
    "7B": Qwen2Config(
        hidden_size=3584,
        intermediate_size=18944,
        num_hidden_layers=28,
        num_attention_heads=28,
        num_key_value_heads=4,
        vocab_size=152064,
    ),
    "32B": Qwen2Config(
        hidden_size=5120,
        intermediate_size=27648,
        num_hidden_layers=64,
        num_attention_heads=40,
        num_key_value_heads=8,
        vocab_size=152064,
    ),
    "70B": LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        vocab_size=128256,
    ),
}
QLORA = {"lora_rank": 16, "quantize": "nf4"}
FSDP, GEMINI, ZERO2 = ({"strategy": name} for name in ("fsdp", "colossalai_gemini", "colossalai_zero2"))
PADDLE = {"tensor_parallel": 8, "pipeline_parallel": 4}
RUNS: list[tuple[str, str, int, dict[str, Any]]] = [
    ("8B", "sft", 1, QLORA),
    ("8B", "sft", 1, {"lora_rank": 16}),
    ("8B", "grpo", 1, QLORA),
    *(("7B", "ppo", 8, settings) for settings in (ZERO2, GEMINI, FSDP, FSDP | {"offload": True})),
    *(("7B", "grpo", 8, settings) for settings in (ZERO2, GEMINI, FSDP)),
    ("7B", "grpo", 1, GEMINI | {"offload": True}),
    ("70B", "dpo", 32, FSDP),
    ("70B", "dpo", 8, FSDP | {"offload": True}),
    ("70B", "dpo", 8, FSDP | {"lora_rank": 16}),
    *(("8B", "sft", 8, FSDP | {"row_tokens": 128000} | mesh) for mesh in ({}, {"context_parallel": 8})),
    *(("32B", "grpo", 16, FSDP | mesh) for mesh in ({}, {"tensor_parallel": 4})),
    *(("70B", "ppo", 64, FSDP | mesh) for mesh in ({}, {"tensor_parallel": 8}, PADDLE)),
]


def main() -> None:
    print("| Run | GPUs | Flags | GPU | Host |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for size, config in CONFIGS.items():
            config.dtype = "bfloat16"
            config.save_pretrained(Path(folder, size))
        for size, trainer, ranks, settings in RUNS:
            model = str(Path(folder, size))
            shared: dict[str, Any] = {"gradient_checkpointing": True, "micro_batch_tokens": 4096}
            shared |= {"cache_tokens": 32768} if trainer in ("ppo", "grpo") else {}
            shared |= {"reward": [model]} if trainer == "ppo" else {}
            needs = estimate_memory(trainer, model, ranks=ranks, gpu_gib=80, **shared, **settings)
            given = {name: value for name, value in settings.items() if name != "row_tokens"}
            flags = " ".join(f"--{name}" if value is True else f"--{name} {value}" for name, value in given.items())
            rows = f", rows of {settings['row_tokens']:,} tokens" if "row_tokens" in settings else ""
            cells = f"{needs.device_bytes / 2**30:.0f} | {needs.host_bytes / 2**30:.0f}"
            print(f"| {size} {trainer.upper()}{rows} | {ranks} | `{flags}` | {cells} |")


if __name__ == "__main__":
    main()
