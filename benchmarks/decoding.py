"""A decoding step of this tree's sampler beside that of another tree, in turns on a CPU. Linux only.

python -m benchmarks.decoding --against PATH --precision bf16

A round is the grpo workload's 2 prompts with 8 samples of 64 tokens, without a stop token. Its decoding is its time
less that of a round of one token, which is the prefill. That also takes away what a sampler sets up for each round,
such as packed weights, so the set-up is added back. It is the time of a round of one token for two tiny prompts.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.against_trl.report import heading, line, ratios, spread
from benchmarks.against_trl.turns import ROOT, Side, Turn
from benchmarks.against_trl.workloads import WORKLOADS, Round, rounds_of

WORKLOAD = WORKLOADS["grpo"]
TOKENS = WORKLOAD.response[1]


def sampler_of(actor: Any, world: Any) -> Callable[[Round], Sequence[Any]]:
    """Draws a round's responses, with one sampler for all rounds."""
    module = import_module("coach.sampling.sampler")
    if hasattr(module, "sample"):
        from benchmarks.against_trl.in_coach import sampler_of as current

        return current(actor, world)
    # This is the interface of the first release.
    sampler = module.ActorSampler(actor, import_module("coach.config.sampling").SamplingConfig(), world)
    return lambda one: sampler.sample([module.Request(tuple(ids), key, limit) for key, ids, limit in one.requests()])


def side(tree: str, model: str, precision: str, compile: str | None, rounds: int) -> None:
    """In a process of its own, which takes coach from `tree`."""
    turn = Turn()
    sys.path.insert(0, tree)
    from coach.models import Actor, load_tokenizer
    from coach.strategies import OptimizerConfig, StrategyConfig, make_optimizer, make_strategy

    settings: dict[str, Any] = {"precision": precision} | ({"compile": compile == "true"} if compile else {})
    strategy = make_strategy(StrategyConfig(**settings))
    with strategy.model_init_context():
        plain = Actor.from_pretrained(model)
    plain.model.config.eos_token_id = plain.model.generation_config.eos_token_id = None
    actor, _ = strategy.prepare((plain, make_optimizer(plain, OptimizerConfig())))
    draw = sampler_of(actor, strategy.world)

    def seconds(prompts: list[list[int]], tokens: int) -> float:
        for parameter in actor.parameters():
            parameter.detach().mul_(1)  # after a write, as after an update, no copy of the weights can be reused
        one, began = Round(prompts, [tokens] * len(prompts)), time.perf_counter()
        responses = draw(one)
        ended = time.perf_counter()
        one.check([response.ids for response in responses])
        return ended - began

    batches = [one.prompts for one in rounds_of(WORKLOAD, load_tokenizer(model), rounds)]
    turn.done()
    for prompts in batches:
        turn.done(whole=seconds(prompts, TOKENS), prefill=seconds(prompts, 1), set_up=seconds([prompts[0][:2]] * 2, 1))


def step_milliseconds(figures: dict[str, float]) -> float:
    """The first token comes from the prefill, and each other from a decoding step."""
    return 1000 * (figures["whole"] - figures["prefill"] + figures["set_up"]) / (TOKENS - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, help="a folder with another version of coach")
    parser.add_argument("--precision", choices=["fp32", "bf16"], required=True)
    parser.add_argument("--compile", choices=["true", "false"], help="of this tree")
    parser.add_argument("--pretrain", default=WORKLOAD.model)
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds")
    parser.add_argument("--warmup", type=int, default=1, help="rounds before those")
    args = parser.parse_args()
    if args.against and not (args.against / "coach" / "__init__.py").exists():
        parser.error(f"{args.against} has no package named coach")
    if args.rounds < 1 or args.warmup < 0:
        parser.error("--rounds must be at least 1, and --warmup at least 0")
    trees = [(ROOT, args.compile), *([(args.against.resolve(), None)] if args.against else [])]
    shared = {"model": args.pretrain, "precision": args.precision, "rounds": args.warmup + args.rounds}
    with ExitStack() as stack:
        sides = [
            stack.enter_context(closing(Side("benchmarks.decoding", shared | {"tree": str(tree), "compile": mode})))
            for tree, mode in trees
        ]
        for _ in range(args.warmup + args.rounds):
            for one in sides:
                one.step()
    print(heading(["Tree", "First round, s", "Round, s", "Round of one token, s", "Set-up, s", "Step, ms"]))
    steps = []
    for (tree, _), one in zip(trees, sides, strict=True):
        timed = one.steps[args.warmup :]
        steps.append([step_milliseconds(figures) for figures in timed])
        parts = [spread([figures[part] for figures in timed], 2) for part in ("whole", "prefill", "set_up")]
        print(line([str(tree), f"{one.steps[0]['whole']:.2f}", *parts, spread(steps[-1])]))
    if args.against:
        print(f"\nIn {args.precision}, a step takes {spread(ratios(*steps), 2)} of the time of {args.against}'s")


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("{"):  # `Side` passes its settings as JSON
        side(**json.loads(sys.argv[1]))
    else:
        main()
