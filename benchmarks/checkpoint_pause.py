"""How long training pauses for a checkpoint, and how much the steps beside its write slow down, on a random Llama.

    python benchmarks/checkpoint_pause.py --against PATH

Each checkout trains in a process of its own, on a GPU if there is one. The default model has 2.1 GB of state.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WIDTH, VOCABULARY, WARM_UP_STEPS = 1024, 4096, 2


def measure(options: argparse.Namespace, output: Path) -> None:
    """Train with the coach that is on the path, and print the figures as JSON."""
    import torch
    from transformers import LlamaConfig

    from coach.callbacks import Callback
    from coach.data import Continuation, Group
    from coach.models import LlamaActor
    from coach.strategies import HybridAdam, StrategyConfig, make_strategy
    from coach.trainers import SFTTrainer

    saved = [options.save_steps * (number + 1) for number in range(options.checkpoints)]
    last = saved[-1] + options.save_steps - 1
    began: dict[int, float] = {}
    ended: dict[int, float] = {}
    published: dict[int, float] = {}

    def now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    def watch() -> None:
        for step in saved:
            while not (output / "checkpoints" / f"step-{step}").exists():
                time.sleep(0.02)
            published[step] = time.perf_counter()

    def report() -> None:
        watcher.join()
        beside = {step for step in ended for at in saved if step > at and began[step] < published[at] - 0.05}
        seconds = {step: ended[step] - began[step] for step in ended if step > WARM_UP_STEPS}
        figures = {
            "bytes": sum(file.stat().st_size for file in (output / f"checkpoints/step-{saved[-1]}").iterdir()),
            "pauses": [began[step + 1] - ended[step] for step in saved],
            "published": [published[step] - ended[step] for step in saved],
            "usual": [seconds[step] for step in seconds if step not in beside],
            "beside": [seconds[step] for step in seconds if step in beside],
        }
        print(json.dumps(figures), flush=True)

    class Clock(Callback):
        def on_learn_batch_start(self) -> None:
            began[self.trainer.step + 1] = now()

        def on_step_end(self, metrics: dict[str, float]) -> None:
            ended[self.trainer.step] = now()
            if self.trainer.step == last:
                report()
                os._exit(0)  # the run's last checkpoint and its export would only take time

    shape = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_attention_heads": 16}
    model = LlamaActor(config=LlamaConfig(**shape, num_hidden_layers=options.layers, vocab_size=VOCABULARY))
    strategy = make_strategy(StrategyConfig(strategy="naive"))
    actor, optimizer = strategy.prepare((model, HybridAdam(model.parameters(), lr=1e-5)))
    rows = torch.randint(VOCABULARY, (last + 1, options.tokens)).tolist()
    settings = {"batch_size": 1, "max_steps": last + 1, "save_steps": options.save_steps, "output": str(output)}
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    trainer = SFTTrainer(strategy, actor, optimizer, tokenizer=None, callbacks=[Clock()], progress=False, **settings)
    trainer.fit([Group(tuple(ids[:1]), (Continuation.of(tuple(ids[1:])),)) for ids in rows])


def row(name: str, checkout: Path, parent: Path | None) -> tuple[str, list[float]]:
    """A checkout's line of the table, and its pauses."""
    with tempfile.TemporaryDirectory(dir=parent) as output:
        command = [sys.executable, __file__, *sys.argv[1:], "--measure", output]
        printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(checkout.resolve())}, text=True)
    figures = json.loads(printed.splitlines()[-1])
    pauses, beside, usual = figures["pauses"], figures["beside"], statistics.median(figures["usual"])
    cells = [
        name,
        f"{figures['bytes'] / 1e9:.2f}",
        f"{pauses[0]:.2f}",
        f"{statistics.median(pauses[1:]):.2f}",
        f"{statistics.median(figures['published']):.2f}",
        f"{usual:.2f}",
        f"{statistics.mean(beside):.2f}" if beside else "none",
        f"{(sum(pauses) + sum(beside) - usual * len(beside)) / len(pauses):.2f}",
    ]
    return f"| {' | '.join(cells)} |", pauses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, help="another checkout of coach")
    parser.add_argument("--layers", type=int, default=12, help="each adds 0.16 GB of state")
    parser.add_argument("--tokens", type=int, default=64, help="in a step")
    parser.add_argument("--save_steps", type=int, default=8, help="enough for a write to end before the next")
    parser.add_argument("--checkpoints", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="on the disk to measure; by default that of temporary files")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.checkpoints < 2 or options.save_steps <= WARM_UP_STEPS:
        parser.error(f"give at least 2 checkpoints, and more than {WARM_UP_STEPS} save_steps")
    if options.measure:
        measure(options, options.measure)
        return
    print("| Checkout | GB | First pause | Later pauses | On disk after | Step | Step beside a write | Lost in all |")
    print("|---|---|---|---|---|---|---|---|")
    line, pauses = row("this one", ROOT, options.folder)
    print(line, flush=True)
    if options.against:
        line, others = row(str(options.against), options.against, options.folder)
        print(f"{line}\nThe pauses add up to {sum(pauses) / sum(others):.2f} of the other checkout's.")


if __name__ == "__main__":
    main()
