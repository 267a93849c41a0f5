"""vLLM's CPU worker with the kernels of kernels.py, and with stand-ins for sleep and for NCCL."""

import inspect
import math

import torch
from vllm import _cpu_ops
from vllm.model_executor.layers import utils as layer_utils
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_torch_cpu import kernels, nccl

for name, kernel in inspect.getmembers(kernels, inspect.isfunction):
    if not name.startswith("_"):
        setattr(_cpu_ops, name, kernel)
topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
layer_utils.check_cpu_sgl_kernel = lambda *_: False
torch.ops._C.init_cpu_memory_env = lambda _: None
nccl.install()


class TorchCpuWorker(CPUWorker):
    def sleep(self, level=1):
        """On a GPU level 2 drops the weights. Here they are spoilt, so that a test sees if none are sent."""
        for weight in self.model_runner.get_model().parameters() if level == 2 else ():
            weight.data.fill_(math.nan)

    def wake_up(self, tags=None):
        """Nothing was freed."""
