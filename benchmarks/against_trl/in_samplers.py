"""The sampler workload in transformers' `generate`, in its continuous batching, or in vLLM. None has a stop token."""

import math
import os
import sys
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from benchmarks.against_trl.turns import Turn
from benchmarks.against_trl.workloads import Run, rounds_of

Draw = Callable[[list[list[int]], list[int]], list[list[int]]]
"""From prompts and their limits to responses."""

DTYPES = {"fp32": "float32", "bf16": "bfloat16"}
PAGE_TOKENS, BATCH_TOKENS = 64, 512


def generate(run: Run) -> Draw:
    """Rows cannot leave its batch, so all run to the highest limit."""
    model = AutoModelForCausalLM.from_pretrained(run.model, dtype=DTYPES[run.precision])
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, pad_token_id=0)

    def draw(prompts: list[list[int]], limits: list[int]) -> list[list[int]]:
        ids = torch.tensor(prompts)  # they have one length
        rows = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max(limits))
        return [row[:limit] for row, limit in zip(rows[:, ids.shape[1] :].tolist(), limits, strict=True)]

    return draw


def generate_batch(run: Run) -> Draw:
    """`generate_batch` takes one limit for all rows, so this calls the manager that it wraps, and keeps it running."""
    model, workload = AutoModelForCausalLM.from_pretrained(run.model, dtype=DTYPES[run.precision]), run.workload
    # By default its cache takes most of the free memory, and a page is too long for these prompts to share one.
    pages = (
        workload.rows * workload.samples * (math.ceil((workload.prompt[1] + workload.response[1]) / PAGE_TOKENS) + 1)
    )
    batching = ContinuousBatchingConfig(page_size=PAGE_TOKENS, num_blocks=pages, max_batch_tokens=BATCH_TOKENS)
    manager = model.init_continuous_batching(GenerationConfig(do_sample=True, top_k=0, eos_token_id=-1), batching)
    manager.start()

    def draw(prompts: list[list[int]], limits: list[int]) -> list[list[int]]:
        names = [manager.add_request(ids, max_new_tokens=limit) for ids, limit in zip(prompts, limits, strict=True)]
        responses: dict[str, list[int]] = {}
        while len(responses) < len(names):
            if result := manager.get_result(timeout=1):
                if result.error:
                    sys.exit(f"continuous batching failed: {result.error}")
                responses[result.request_id] = result.generated_tokens
            elif not manager.is_running():
                sys.exit("continuous batching stopped before its last response")
        return [responses[name] for name in names]

    return draw


def vllm(run: Run) -> Draw:
    """Its engine stays in this process, so that its memory is counted."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    workload = run.workload
    engine = LLM(run.model, dtype=DTYPES[run.precision], max_model_len=workload.prompt[1] + workload.response[1])

    def draw(prompts: list[list[int]], limits: list[int]) -> list[list[int]]:
        settings = [SamplingParams(max_tokens=limit, ignore_eos=True, detokenize=False) for limit in limits]
        results = engine.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]

    return draw


def main(run: Run) -> None:
    turn, rounds = Turn(), rounds_of(run.workload, AutoTokenizer.from_pretrained(run.model), run.steps)
    draw = {"generate": generate, "generate_batch": generate_batch, "vllm": vllm}[run.sampler](run)
    turn.done()
    for one in rounds:
        one.check(draw(one.prompts, one.limits))
        turn.done()


if __name__ == "__main__":
    main(Run.from_command_line())
