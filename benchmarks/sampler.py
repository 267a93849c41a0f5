"""coach's sampler beside transformers' `generate`, in turns, on the prompts of the grpo workload.

python -m benchmarks.sampler
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM

from benchmarks.against_trl.__main__ import spread
from benchmarks.against_trl.workloads import WORKLOADS, rows_of
from coach.config.rollouts import SamplingConfig
from coach.models import Actor, load_tokenizer
from coach.sampling import ActorSampler, Request
from coach.sampling.sampler import sample
from coach.strategies import StrategyConfig, make_strategy
from coach.strategies.hardware import DTYPES


def main() -> None:
    workload, parser = WORKLOADS["grpo"], argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pretrain", default=workload.model)
    parser.add_argument("--steps", type=int, default=3)
    args, strategy = parser.parse_args(), make_strategy(StrategyConfig())
    tokenizer, new = load_tokenizer(args.pretrain), workload.response[1]
    sampler = ActorSampler(actor := strategy.prepare(Actor.from_pretrained(args.pretrain)))
    plain = AutoModelForCausalLM.from_pretrained(args.pretrain, dtype=DTYPES[strategy.precision]).to(strategy.device)
    rows, ours, theirs = rows_of(workload, tokenizer, args.steps), [], []
    for start in range(0, len(rows), workload.rows):
        prompts = [row["prompt"] for row in rows[start : start + workload.rows] for _ in range(workload.samples)]
        requests = [
            Request(key, ids, key, new, actor.stop_ids) for key, ids in enumerate(tokenizer(prompts)["input_ids"])
        ]
        inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt").to(strategy.device)
        began = time.perf_counter()
        sample(sampler, requests, SamplingConfig(), strategy.world)
        between = time.perf_counter()
        with torch.no_grad():
            plain.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=new).cpu()
        ours.append(between - began)
        theirs.append(time.perf_counter() - between)
    speeds = [other / own for own, other in zip(ours, theirs, strict=True)]
    print(f"coach {spread(ours)} s, generate {spread(theirs)} s, speed {spread(speeds, 2)}")


if __name__ == "__main__":
    main()
