"""What a size of 2 on each axis of the mesh saves a rank, and its peak beside the dry run's. Linux with glibc only.

python benchmarks/memory_mesh.py

Each run takes two steps under FSDP, in fp32, on a random Llama. Its baseline is the same run in one process. A part is
measured as the bytes that malloc has handed out at that moment.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing import Process
from pathlib import Path
from typing import Any

from memory import status_gib, write_model

RUNS: dict[str, tuple[str, str, int, dict[str, Any]]] = {
    "context": ("Activations of a row of 2,048 tokens", "sft", 2047, {"batch_size": 1}),
    "tensor": ("Weights and state while sampling", "grpo", 8, {"batch_size": 1, "num_samples": 2, "max_new_tokens": 4}),
    "pipeline": ("Weights and state while learning", "sft", 8, {"batch_size": 4}),
}
"""For each axis: the part that it is to cut, the algorithm, the tokens of a row, and further settings."""


class MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def allocated_gib() -> float:
    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = MallocInfo
    counts = mallinfo().counts
    return (counts[4] + counts[7]) / 2**30  # hblkhd and uordblks


def rank_main(folder: str, axis: str, size: str) -> None:
    import coach
    from coach.sampling import ActorSampler
    from coach.strategies.prepared import PreparedModel, PreparedOptimizer
    from coach.trainers.estimate import MemoryEstimate

    def noting(owner: type, name: str) -> None:
        def call(*args: Any, **kwargs: Any) -> Any:
            seen[name] = allocated_gib()
            return real(*args, **kwargs)

        real: Callable[..., Any] = getattr(owner, name)
        setattr(owner, name, call)

    def describe(estimate: MemoryEstimate) -> str:
        seen["dry run"] = estimate.device_bytes / 2**30
        return ""

    _, algorithm, tokens, own = RUNS[axis]
    rows = [" ".join(f"w{2 + row + word}" for word in range(tokens)) for row in range(8)]
    settings: Any = {"pretrain": f"{folder}/model", "data": rows, "output": f"{folder}/{axis}-{size}", "max_steps": 2}
    settings |= {"strategy": "fsdp", "precision": "fp32", "gradient_checkpointing": False, "report": False}
    settings |= {"reward": lambda completion_ids: list(map(sum, completion_ids))} if algorithm == "grpo" else {}
    settings |= own | {f"{axis}_parallel": int(size)}
    seen: dict[str, float] = {}
    setattr(MemoryEstimate, "__str__", describe)  # noqa: B010
    coach.train(algorithm, dry_run=True, **settings)
    start = allocated_gib()
    for owner, name in ((PreparedModel, "forward"), (ActorSampler, "collect")):
        noting(owner, name)
    for name in ("backward", "step"):
        noting(PreparedOptimizer, name)
    coach.train(algorithm, **settings)
    moment = {"context": "backward", "tensor": "collect", "pipeline": "step"}[axis]
    part = seen[moment] - (seen["forward"] if axis == "context" else start)
    result = [part, status_gib("self", "VmHWM"), seen.get("dry run", 0)]  # rank 0 prints it
    Path(folder, f"{axis}-{size}-{os.environ['RANK']}.json").write_text(json.dumps(result))


def measure(folder: str, axis: str, size: int) -> list[float]:
    """The part, the peak and the dry run's figure, each of the rank that has the most."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local_addr", "127.0.0.1"]
    command = [*launch, "--nproc_per_node", str(size), __file__, folder, axis, str(size)]
    if (process := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(process.stdout + process.stderr)
    ranks = [json.loads(file.read_text()) for file in Path(folder).glob(f"{axis}-{size}-*.json")]
    return [max(column) for column in zip(*ranks, strict=True)]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print("| Axis | Part | One process | Size 2 | Share | Peak | Dry run | Off by |", "|---" * 8 + "|", sep="\n")
        for axis, (name, *_) in RUNS.items():
            size = "0.4B" if axis == "pipeline" else "0.1B"  # two stages both have the tied embedding
            (writer := Process(target=write_model, args=(Path(folder, "model"), size))).start()
            writer.join()
            (whole, *_), (part, peak, estimate) = measure(folder, axis, 1), measure(folder, axis, 2)
            cells = " | ".join(f"{value:.2f}" for value in (whole, part, part / whole, peak, estimate))
            print(f"| `{axis}_parallel` | {name} | {cells} | {estimate / peak - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    rank_main(*sys.argv[1:]) if sys.argv[1:] else main()
