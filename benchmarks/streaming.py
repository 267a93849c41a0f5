"""How soon SFT on a stream of ten million rows takes its first step, at its start and at row nine million.

python benchmarks/streaming.py

To get there, a run's checkpoint is given the position that reading nine million rows leaves. Each start is a new
process. Linux only.
"""

import json
import pkgutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from memory import status_gib

ROWS, RESUME_AT = 10_000_000, 9_000_000


def start(folder: Path, steps: int) -> None:
    began = time.perf_counter()
    import coach
    from coach.callbacks import Callback

    class Clock(Callback):
        seconds = 0.0

        def on_step_end(self, metrics: dict[str, float]) -> None:
            self.seconds = self.seconds or time.perf_counter() - began

    clock = Clock()
    coach.train(
        "sft",
        pretrain=folder / "model",
        data=folder / "rows.jsonl",
        output=folder / "run",
        streaming=True,
        max_steps=steps,
        batch_size=256,
        callbacks=clock,
        progress=False,
        report=False,
    )
    print(f"{clock.seconds:.1f} | {status_gib('self', 'VmHWM'):.2f} |")


def move_on(folder: Path, step: int) -> None:
    from coach.config.data import DataConfig
    from coach.data.cells import Bookmark
    from coach.data.files import read_file
    from coach.runs.checkpoint import Manifest

    bookmark, began = Bookmark(), time.perf_counter()
    records = read_file(folder / "rows.jsonl", DataConfig(), bool, bookmark)
    bookmark.rows = sum(1 for _ in zip(range(RESUME_AT), records, strict=False))
    manifest = Manifest.read(path := folder / f"run/checkpoints/step-{step}")
    readers = [{"pass": 0, "file": 0, **bookmark.state()}]
    stream = {"readers": readers, "window": RESUME_AT // 10_000, "chunk": 0, "draw": RESUME_AT, "dropped": 0}
    position = manifest.state["position"] | {"draws": {"data": RESUME_AT}, "stream": stream}
    replace(manifest, state=manifest.state | {"position": position}).write(path)
    print(f"| Parsing the first {RESUME_AT:,} rows, for comparison | {time.perf_counter() - began:.1f} | |")


def main(folder: Path) -> None:
    sys.path.append(str(Path(__file__).parents[1]))
    tiny_folder = pkgutil.resolve_name("tests.tiny:tiny_folder")  # an import would have mypy check the tests

    def measure(name: str, steps: int) -> None:
        print(f"| {name} | ", end="", flush=True)
        subprocess.run([sys.executable, __file__, str(folder), str(steps)], check=True, stderr=subprocess.DEVNULL)

    tiny_folder(folder / "model", "llama")
    with (folder / "rows.jsonl").open("w") as file:
        line = json.dumps({"text": "the film %d was good"}) + "\n"
        file.writelines(line % number for number in range(ROWS))
    print("| Start | Seconds to the first step | Peak GiB |\n|---|---|---|")
    measure("At row 0, for 5,120 rows", 20)
    move_on(folder, 20)
    measure(f"At row {RESUME_AT:,}, for 5,120 rows", 40)
    measure("From there, for 51,200 rows", 240)


if __name__ == "__main__":
    if sys.argv[1:]:
        start(Path(sys.argv[1]), int(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(Path(temporary))
