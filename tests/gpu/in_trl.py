"""The steps of training.py in TRL, at its best without further packages.

It computes in bf16 on fp32 weights as coach does, with fused Adam, no padding and no activation checkpointing.
"""

from itertools import pairwise
from statistics import median

import torch
import trl
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback

from benchmarks.against_trl.workloads import KL_COEF, LR, even_share
from tests.gpu.large_models import SAMPLES, batch_of, rows_of
from tests.gpu.machine import GIB, now


def sft(context, size):
    batch = batch_of(context, "sft")
    passes = {"per_device_train_batch_size": batch.rows // 2, "gradient_accumulation_steps": 2}
    settings = {"max_length": batch.tokens, "torch_compile": context.compile == "true"}
    _train(context, "sft", size, passes | settings)


def grpo(context, size):
    """All responses of a step are drawn in one batch."""
    batch = batch_of(context, "grpo")
    passes = {"per_device_train_batch_size": batch.rows * SAMPLES // 4, "gradient_accumulation_steps": 4}
    settings = {"num_generations": SAMPLES, "max_completion_length": batch.tokens, "beta": KL_COEF}
    _train(context, "grpo", size, passes | settings, reward_funcs=even_share)


class Timing(TrainerCallback):
    def __init__(self):
        self.times = []

    def on_train_begin(self, *_, **__):
        self.times.append(now())

    on_step_end = on_train_begin


def _train(context, name, size, settings, **given):
    folder, steps, timing = str(context.shared / size), batch_of(context, name).steps, Timing()
    rows, called = Dataset.from_list(rows_of(context, name, size, steps)), now()
    settings |= {"bf16": True, "gradient_checkpointing": False, "optim": "adamw_torch_fused", "learning_rate": LR}
    context.report(settings=settings)
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": not context.gpu}
    trainer, config = (getattr(trl, name.upper() + kind) for kind in ("Trainer", "Config"))
    config = config("run", max_steps=steps, model_init_kwargs={"dtype": torch.float32}, **settings, **quiet)
    config._n_gpu = min(1, config.n_gpu)  # or it would spread each batch over all GPUs
    given |= {"processing_class": AutoTokenizer.from_pretrained(folder), "callbacks": [timing]}
    trainer(folder, args=config, train_dataset=rows, **given).train()
    each = [end - start for start, end in pairwise(timing.times)]
    context.report(each_step=[round(own, 3) for own in each], call_to_first_step_seconds=timing.times[1] - called)
    context.report(step_seconds=(seconds := median(each[1:])))
    if own := context.earlier.get(f"training/{name}-{size}", {}).get("step_seconds"):
        context.report(times_coach=seconds / own)
    if context.gpu:
        context.report(allocated_gib=torch.cuda.max_memory_allocated() / GIB)
