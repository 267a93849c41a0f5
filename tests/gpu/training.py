"""`coach.train` at 1B and 7B with its defaults: speed, start-up, a checkpoint's pause, and the memory estimate."""

import io
import math
import re
import resource
from contextlib import ExitStack, redirect_stdout
from statistics import median

import torch

import coach
from benchmarks.against_trl.workloads import KL_COEF, LR, even_share
from coach.callbacks import Callback
from tests.gpu.decoding import GraphWatch
from tests.gpu.large_models import SAMPLES, batch_of, config_of, multiplied_weights, rows_of
from tests.gpu.machine import GIB, compiled_graphs, now, profiled, top_kernels

PEAK_RANGE = 0.75, 1.1
"""As a share of the estimate. Below it coach refuses runs that would fit, and above it they run out of memory."""


def sft(context, size):
    _train(context, "sft", size, "sft", products=3)


def lora(context, size):
    """A frozen weight needs no gradient, which saves one of its three products. The adapters are not counted."""
    _train(context, "lora", size, "sft", products=2, lora_rank=16)


def grpo(context, size):
    sampling = {"num_samples": SAMPLES, "max_new_tokens": batch_of(context, "grpo").tokens}
    _train(context, "grpo", size, "grpo", reward=even_share, kl_coef=KL_COEF, **sampling)


def model_flops(config, tokens, products):
    """Of training on one row. Attention counts its causal half, and nothing counts twice for being recomputed."""
    attention = 6 * config.num_hidden_layers * config.num_attention_heads * config.head_dim * tokens
    return tokens * (2 * products * multiplied_weights(config) + attention)


def _train(context, name, size, algorithm, products=None, **settings):
    batch = batch_of(context, name)
    steps = batch.steps + 3  # the profile, the step after the checkpoint, and one that is never reached
    settings |= {"pretrain": str(context.shared / size), "data": rows_of(context, name, size, steps), "lr": LR}
    settings |= {"batch_size": batch.rows, "max_steps": steps, **context.settings}
    with redirect_stdout(io.StringIO()) as printed:
        coach.train(algorithm, dry_run=True, **settings)
    estimate = float(re.findall(r"^peak +([\d.]+)", printed.getvalue(), re.MULTILINE)[0])
    context.report(dry_run=printed.getvalue().splitlines())
    flops = products and batch.rows * model_flops(config_of(context, size), batch.tokens, products)
    with GraphWatch() as graphs:
        coach.train(algorithm, output="run", callbacks=[Timing(context, batch, flops, estimate, graphs)], **settings)
    raise AssertionError("the run ended before its steps were measured")


class Timing(Callback):
    """Times the steps. In SFT, for which it has `flops`, a profiled step and a checkpoint follow. It ends the run."""

    def __init__(self, context, batch, flops, estimate, graphs):
        self._context, self._batch, self._flops, self._estimate = context, batch, flops, estimate
        self._profiles, self._profile = bool(flops and context.profile), ExitStack()
        self._saved_step = batch.steps + self._profiles if flops else math.inf
        self._graphs, self._called, self._steps, self._rollouts = graphs, now(), [], []

    def on_fit_start(self):
        self._last = now()
        self._context.report(precision=self.trainer.strategy.precision, loading_seconds=self._last - self._called)

    def on_make_experience_start(self):
        self._rollout_start = now()

    def on_make_experience_end(self, experience):
        self._rollouts.append(now() - self._rollout_start)

    def on_learn_batch_start(self):
        if self.trainer.step == self._saved_step:
            self._context.report(checkpoint_pause_seconds=now() - self._last)
            self._last = now()

    def on_step_end(self, metrics):
        context, step = self._context, metrics["step"]
        self._steps.append(now() - self._last)
        assert math.isfinite(metrics["loss"]) and 0 < metrics["grad_norm"] < math.inf, metrics
        if step == 1:
            context.report(first_step_seconds=self._steps[0], call_to_first_step_seconds=now() - self._called)
        if step == self._batch.steps:
            self._report_speed()
            self._report_memory()
            if self._profiles:
                self._kernels = self._profile.enter_context(profiled(context))
        if self._profiles and step == self._saved_step:
            self._profile.close()
            context.report(profile=top_kernels(self._kernels))
        if step == self._saved_step:
            self.trainer.request_checkpoint()
        if step > self._saved_step:
            context.report(step_seconds_after_checkpoint=self._steps[-1])
        if step > self._saved_step or (step == self._batch.steps and not self._flops):
            context.finish(self._check_memory)
        self._last = now()

    def _report_speed(self):
        report, seconds = self._context.report, median(self._steps[1:])
        report(each_step=[round(own, 3) for own in self._steps], step_seconds=seconds)
        report(compiled_graphs=compiled_graphs())
        if self._flops:
            tflops, peak = self._flops / seconds / 1e12, self._context.earlier["rates"]["bf16_tflops"]
            report(tokens_per_second=self._batch.rows * self._batch.tokens / seconds)
            report(tflops=tflops, model_flop_utilisation=tflops / peak)
        else:
            report(rollout_seconds=median(self._rollouts[1:]))
            self._graphs.check(self._context, required=False)

    def _report_memory(self):
        """What torch's allocator merely keeps is not needed. What CUDA holds outside it is."""
        peak = host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if self._context.gpu:
            free, total = torch.cuda.mem_get_info()
            outside = total - free - torch.cuda.memory_reserved()
            peak = torch.cuda.max_memory_allocated() + outside
            self._context.report(reserved_gib=torch.cuda.max_memory_reserved() / GIB, outside_torch_gib=outside / GIB)
        self._context.report(estimate_gib=self._estimate, peak_gib=peak / GIB, host_peak_gib=host / GIB)
        return peak / GIB

    def _check_memory(self):
        peak, (least, most) = self._report_memory(), PEAK_RANGE
        if self._context.gpu:  # a tiny model's peak is Python's own
            assert least <= peak / self._estimate <= most, f"the peak is {peak:.1f} GiB, not {self._estimate:.1f}"
