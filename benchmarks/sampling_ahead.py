"""Seconds for a GRPO step with and without sampling ahead, on responses of very unequal length and a random Llama.

python benchmarks/sampling_ahead.py

Each variant is a new launch on the same cores. The reward first takes no time, and then waits as long as sampling and
learning took together, as a judge on another machine would.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

VOCABULARY, MEAN_LENGTH, LONGEST = 4096, 32, 192
WARM_UP_STEPS = 2

VARIANTS = {
    "max_staleness 0": (1, "--max_staleness 0"),
    "max_staleness 1": (1, "--max_staleness 1"),
    "max_staleness 1, with one of two ranks as the sampler": (2, "--max_staleness 1 --sampler_ranks 1"),
}


async def judge(completion_ids: list[list[int]]) -> list[float]:
    """A batch's calls wait at the same time."""
    await asyncio.sleep(float(os.environ["REWARD_SECONDS"]))
    return [fmean(token % 2 for token in ids) for ids in completion_ids]


def write_inputs(folder: Path) -> None:
    """A model of 17M weights, and prompts. One token in `MEAN_LENGTH` ends a response."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

    set_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "num_hidden_layers": 4}
    stops = list(range(VOCABULARY // MEAN_LENGTH))
    LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, eos_token_id=stops, **sizes)).save_pretrained(folder / "model")
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(folder / "model")
    prompts = (" ".join(f"w{200 + 16 * row + column}" for column in range(16)) for row in range(64))
    (folder / "prompts.txt").write_text("\n".join(prompts))


def step_seconds(folder: Path, ranks: int, flags: str, wait: float, steps: int) -> float:
    """The mean after the first steps. The last is left out too, since it has nothing to sample ahead."""
    output = tempfile.mkdtemp(dir=folder)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local_addr", "127.0.0.1", f"--nproc_per_node={ranks}"]
    command = [sys.executable, *torchrun * (ranks > 1), "-m", "coach", "grpo", *flags.split(), f"--output={output}"]
    command += [f"--pretrain={folder}/model", f"--data={folder}/prompts.txt", f"--reward={__file__}:judge"]
    command += [f"--max_steps={WARM_UP_STEPS + steps + 1}", f"--max_new_tokens={LONGEST}", "--num_samples=4"]
    result = subprocess.run(command, env=os.environ | {"REWARD_SECONDS": str(wait)}, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    rows = Path(output, "metrics.jsonl").read_text().splitlines()[WARM_UP_STEPS:-1]
    return fmean(json.loads(row)["step_seconds"] for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6, help="that are timed")
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(folder := Path(scratch))
        quick = [step_seconds(folder, *variant, 0, steps) for variant in VARIANTS.values()]
        slow = [step_seconds(folder, *variant, quick[0], steps) for variant in VARIANTS.values()]
    print(f"| | No wait, s | Speed | A wait of {quick[0]:.2f} s | Speed |\n|---|---|---|---|---|")
    for name, without, waiting in zip(VARIANTS, quick, slow, strict=True):
        print(f"| {name} | {without:.2f} | {quick[0] / without:.2f} | {waiting:.2f} | {slow[0] / waiting:.2f} |")


if __name__ == "__main__":
    main()
