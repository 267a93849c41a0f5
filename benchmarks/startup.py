"""Seconds from a command to the start of its first step, on a random Llama of 1.1B weights that is stored in bf16.

python benchmarks/startup.py --against PATH_OF_ANOTHER_CHECKOUT

Each measurement is a new process with one thread, as under torchrun, and the checkouts take turns. The model's files
are in the page cache, the bytecode is compiled as an installed package's is, and the data is tokenised anew. Beside the
jobs stand the two costs that no start can avoid: reading the files once, and importing torch and transformers.
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

JOBS = {
    "sft": "sft --data chats.jsonl",
    "sft, LoRA": "sft --data chats.jsonl --lora_rank 8",
    "dpo, LoRA and a reference": "dpo --data pairs.jsonl --lora_rank 8 --reference {model}",
}

STOP = """
import os, time
from coach.callbacks import Callback

class Stop(Callback):
    def on_learn_batch_start(self):
        print("reached", time.time(), flush=True)
        os._exit(0)
"""

IMPORTS = """
import gc, os, time
gc.disable()
from transformers import LlamaForCausalLM
print("reached", time.time(), flush=True)
os._exit(0)
"""


def write_model(folder: Path, layers: int) -> None:
    """TinyLlama's shape, with a tokenizer of bytes."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, bos_token_id=0, eos_token_id=0, **sizes))
    model.bfloat16().to_empty(device="cpu").requires_grad_(False)
    pool = torch.randn(2 * max(weight.numel() for weight in model.parameters())).mul_(0.02).bfloat16()
    for weight in model.parameters():  # drawing every value would take longer than the benchmark
        start = int(torch.randint(len(pool) // 2, ()))
        weight.view(-1).copy_(pool[start : start + weight.numel()]).add_(float(weight.ndim == 1))
    model.save_pretrained(folder)
    tokens = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(folder)


def seconds_to_read(model: Path) -> float:
    """One pass over the files, through a small buffer."""
    buffer, start = bytearray(2**24), time.perf_counter()
    for path in model.glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - start


def seconds_to_reach(arguments: list[str], checkout: Path) -> float:
    """From starting Python with `arguments`, in a new folder, until it prints the time."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "stop.py").write_text(STOP)
        answers = {"chats": {"completion": " Yes."}, "pairs": {"chosen": " Yes.", "rejected": " No."}}
        for name, columns in answers.items():
            rows = (json.dumps({"prompt": f"Is {number} a number?"} | columns) for number in range(64))
            Path(folder, f"{name}.jsonl").write_text("\n".join(rows))
        env = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1", "COACH_CACHE": f"{folder}/cache"}
        start = time.time()
        result = subprocess.run([sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True)
    if "reached" not in result.stdout:
        sys.exit(f"{' '.join(arguments)} failed in {checkout}:\n{result.stderr}")
    return float(result.stdout.split()[-1]) - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="another checkout of coach")
    parser.add_argument("--model", type=Path, default=Path("runs/startup-model"), help="written if it is missing")
    parser.add_argument("--layers", type=int, default=22, help="of a model that is written")
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=list(JOBS))
    parser.add_argument("--repeats", type=int, default=3, help="the table has the medians")
    args, flags = parser.parse_known_args()  # further flags go to every job
    model = args.model.resolve()
    if not model.exists():
        write_model(model, args.layers)
    checkouts = [Path(__file__).resolve().parents[1], *([args.against.resolve()] if args.against else [])]
    commands = {}
    for name in args.jobs:
        job = [word.format(model=model) for word in JOBS[name].split()]
        commands[name] = ["-m", "coach", *job, "--pretrain", str(model), "--callback", "stop.py:Stop", *flags]

    for checkout in checkouts:
        compileall.compile_dir(checkout / "coach", quiet=1)
    seconds_to_read(model)  # into the page cache
    print(f"Reading the files takes {median(seconds_to_read(model) for _ in range(args.repeats)):.2f} s.")
    imports = median(seconds_to_reach(["-c", IMPORTS], checkouts[0]) for _ in range(args.repeats))
    print(f"Importing torch and transformers' Llama alone takes {imports:.1f} s.\n")
    columns = ["Seconds", "This checkout", *([str(args.against), "Ratio"] if args.against else [])]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name, command in commands.items():
        turns = [[seconds_to_reach(command, checkout) for checkout in checkouts] for _ in range(args.repeats)]
        medians = [median(seconds) for seconds in zip(*turns, strict=True)]
        cells = [f"{seconds:.1f}" for seconds in medians] + [f"{medians[0] / other:.2f}" for other in medians[1:]]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
