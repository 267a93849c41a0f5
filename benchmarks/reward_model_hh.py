"""A reward model trained on four fifths of a file of hh-rlhf pairs, and measured on the rest.

python benchmarks/reward_model_hh.py --data harmless-base/test.jsonl.gz

The pairs are Anthropic's (github.com/anthropics/hh-rlhf), labelled by its crowd workers. They have offensive text.
"""

import argparse
import gzip
import json
import time
from typing import Any

from coach import exit_on_error
from coach.keys import permutation
from coach.models import RewardModel, load_tokenizer
from coach.strategies import NaiveStrategy, OptimizerConfig, make_optimizer
from coach.trainers import RewardModelTrainer, evaluate_pairs
from coach.trainers.evaluation import proportion

LENGTHS: dict[str, Any] = {"max_prompt_length": 64, "max_length": 160}


def shorter_wins(pairs: list[dict[str, str]]) -> dict[str, Any]:
    """How often the side with fewer characters is the chosen one."""
    share, interval = proportion(sum(len(pair["chosen"]) < len(pair["rejected"]) for pair in pairs), len(pairs))
    return {"accuracy": share, "accuracy_interval": interval, "rows": len(pairs)}


@exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a .jsonl.gz file of hh-rlhf")
    parser.add_argument("--pretrain", default="distilbert/distilgpt2")
    args = parser.parse_args()
    with gzip.open(args.data, "rt", encoding="utf-8") as file:
        pairs = [json.loads(line) for line in file]
    shuffled = [pairs[number] for number in permutation(len(pairs), 0, "hh-rlhf")]
    held_out, train = shuffled[: len(pairs) // 5], shuffled[len(pairs) // 5 :]

    started, strategy, tokenizer = time.perf_counter(), NaiveStrategy(), load_tokenizer(args.pretrain)
    model = RewardModel.from_pretrained(args.pretrain)
    model, optim = strategy.prepare((model, make_optimizer(model, OptimizerConfig(lr=5e-5))))
    RewardModelTrainer(
        strategy, model, optim, tokenizer=tokenizer, batch_size=32, lr_schedule="linear", warmup_ratio=0.1, **LENGTHS
    ).fit(train)
    results = {
        "reward model, held out": evaluate_pairs(model, held_out, tokenizer=tokenizer, strategy=strategy, **LENGTHS),
        "shorter reply, held out": shorter_wins(held_out),
        "shorter reply, all": shorter_wins(pairs),
        "seconds": time.perf_counter() - started,
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
