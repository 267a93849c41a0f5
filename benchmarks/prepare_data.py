"""Rows a second for preparing generated conversations from a JSON Lines file, beside TRL's SFTTrainer.

python benchmarks/prepare_data.py --turns 2 20 200 --processes 1 2

Each measurement is a new process with an empty cache, on as many cores as it has processes. Imports and loading the
tokenizer are not timed. TRL runs twice: finding the assistant's tokens, as coach does, and with its default, which
trains on all tokens and so has less to do.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

WORDS = "the a of to and in that is was for it with as on be at by this had not are but from or have".split()  # noqa: SIM905
SIDES = ("coach", "TRL, assistant only", "TRL, all tokens")


def write_rows(path: Path, count: int, turns: int) -> None:
    """A user's turn has 12 words and the assistant's 20, and no two are alike."""
    draw = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            messages = [
                {"role": role, "content": " ".join(draw.choices(WORDS, k=words))}
                for role, words in [("user", 12), ("assistant", 20)] * (turns // 2)
            ]
            file.write(json.dumps({"messages": messages}) + "\n")


def measure(side: str, path: Path, pretrain: str, processes: int) -> tuple[float, int, float]:
    """The seconds, the first row's number of trained tokens, and the largest process's peak memory in MB."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:processes])
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"COACH_CACHE": cache, "HF_DATASETS_CACHE": cache, "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
        import datasets  # noqa: F401
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(pretrain)
        if side == "coach":
            seconds, trained = in_coach(path, tokenizer)
        else:
            seconds, trained = in_trl(path, tokenizer, cache, processes, assistant_only=side == SIDES[1])
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return seconds, trained, peak / 1024


def in_coach(path: Path, tokenizer: Any) -> tuple[float, int]:
    from coach.data import DataConfig, load_groups

    start = time.perf_counter()
    rows, _ = load_groups(path, None, tokenizer, DataConfig(max_length=8192), seed=0, pairs=False)
    assert rows.fingerprint and len(rows) == rows.report.read and not rows.report.cut
    return time.perf_counter() - start, len(rows[0].continuations[0].trained)


def in_trl(path: Path, tokenizer: Any, folder: str, processes: int, *, assistant_only: bool) -> tuple[float, int]:
    import datasets
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    config = SFTConfig(folder, max_length=8192, assistant_only_loss=assistant_only, use_cpu=True, bf16=False)
    with path.open() as file:
        one_row = datasets.Dataset.from_list([json.loads(file.readline())])
    trainer = SFTTrainer(model, config, train_dataset=one_row, processing_class=tokenizer)
    config.dataset_num_proc = processes if processes > 1 else None
    start = time.perf_counter()
    dataset = datasets.Dataset.from_json(str(path))
    rows = trainer._prepare_dataset(dataset, tokenizer, config, False, None, "train")
    return time.perf_counter() - start, sum(label != -100 for label in rows[0]["labels"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, nargs="+", default=[2, 20, 200], help="messages in a conversation")
    parser.add_argument("--messages", type=int, default=100_000, help="messages in a file")
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--repeats", type=int, default=1, help="the sides take turns, and the median counts")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--pretrain", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    print("turns | rows | processes | " + " | ".join(f"{side}: rows/s (trained, peak MB)" for side in options.sides))
    for turns in options.turns:
        with tempfile.TemporaryDirectory() as folder:
            path, count = Path(folder) / "rows.jsonl", options.messages // turns
            write_rows(path, count, turns)
            for processes in options.processes:
                found: dict[str, list[tuple[float, int, float]]] = {side: [] for side in options.sides}
                for side in list(options.sides) * options.repeats:
                    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                        found[side].append(pool.submit(measure, side, path, options.pretrain, processes).result())
                cells = [
                    f"{count / median(one[0] for one in runs):,.0f} ({runs[0][1]}, {runs[0][2]:.0f})"
                    for runs in found.values()
                ]
                print(turns, count, processes, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
