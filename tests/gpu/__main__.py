"""Checks a GPU, offline and on random weights: python -m tests.gpu [PART or CHECK ...]

correctness  tiny models against the CPU, and every test marked gpu, in processes that share the GPU
training     speed, start-up, a checkpoint's pause and the memory estimate, at 1B and 7B
decoding     a decoding step against the memory's bandwidth
peers        the same work in TRL and in transformers' generate
ranks        the algorithms and strategies on two GPUs

A part takes at most eight minutes. The exit status is 1 if a check has failed.
"""

import argparse
import multiprocessing
import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.gpu import plan
from tests.gpu.results import NO_GPU, Results
from tests.gpu.runner import Runner
from tests.gpu.worker import Context

# Not coach, which is free to start CUDA as it is imported. A process that has done so cannot fork.
PRELOADED = [
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.utils.tensorboard",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
]
GIB_FOR_A_JOB = 3


def parse_arguments():
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("checks", nargs="*", help="parts, groups such as resume, checks, or globs such as 'train/*-fsdp-*'")
    add("--list", action="store_true", help="only print the checks")
    add("--results", type=Path, default=Path("runs/gpu.json"), help="the results file; by default runs/gpu.json")
    add("--compile", choices=["auto", "true", "false"], help="passed to every run")
    add("--profile", action="store_true", help="also record the top kernels of a training step and a decoding step")
    add("--jobs", type=int, help="processes that share the GPU; by default one for each core, and at most 14")
    add("--cpu", action="store_true", help="try this command itself, with tiny sizes and no GPU")
    args = parser.parse_intermixed_args()
    if args.jobs is not None and args.jobs < 1:
        parser.error("--jobs must be at least 1")
    return args


def start_processes(results, context):
    """Describe the machine, and give a way to start processes that works on it. A fork saves each one its imports."""
    for method in ("forkserver", "spawn"):
        processes = multiprocessing.get_context(method)
        processes.set_forkserver_preload(PRELOADED)
        Runner(results, context, processes, 1).run("machine", [plan.MACHINE])
        if (entry := results.checks["machine"])["status"] == "passed":
            return processes
        if entry["status"] == "skipped":
            sys.exit(entry["reason"])
        print(f"{entry['error']}\nThat process was started by {method}.", flush=True)
    sys.exit(1)


def main():
    args = parse_arguments()
    parts = plan.select(args.checks)
    if args.list:
        print(*(f"{part:12}{check.name}" for part, checks in parts.items() for check in checks), sep="\n")
        return 0
    results = Results(args.results.absolute(), gpu=not args.cpu)
    print(NO_GPU if args.cpu else "Starting torch", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="coach-gpu-", ignore_cleanup_errors=True) as folder:
        os.environ |= {"HF_HUB_OFFLINE": "1", "COACH_CACHE": f"{folder}/cache", "PYTHONUNBUFFERED": "1"}
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(plan.ROOT), os.environ.get("PYTHONPATH")]))
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or an import that looks for a GPU would start CUDA
        quiet = "ignore:resource_tracker"  # it tidies up after killed processes, and need not say so
        os.environ["PYTHONWARNINGS"] = ",".join(filter(None, [os.environ.get("PYTHONWARNINGS"), quiet]))
        context = Context(not args.cpu, Path(folder), args.compile, args.profile, {})
        processes = start_processes(results, context)
        machine, results.checks["machine"]["figures"] = results.checks["machine"]["figures"], {}
        results.open(machine, {"compile": args.compile} if args.compile else {})
        room = int(machine["gpu_gib"] / GIB_FOR_A_JOB) if context.gpu else machine["cores"]
        runner = Runner(results, context, processes, args.jobs or max(1, min(machine["cores"], room, 14)))
        for part, checks in parts.items():
            results.expect(part, checks)
        with suppress(KeyboardInterrupt):
            for part, checks in parts.items():
                runner.run(part, checks)
    print(results.table([check.name for checks in parts.values() for check in checks if check.alone]))
    return int(bool(results.failed))


if __name__ == "__main__":
    sys.exit(main())
