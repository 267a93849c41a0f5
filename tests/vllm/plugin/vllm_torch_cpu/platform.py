from unittest import mock

from vllm.platforms.cpu import CpuPlatform


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """There are none."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "vllm_torch_cpu.worker.TorchCpuWorker"
        vllm_config.compilation_config.custom_ops = ["none"]  # each layer's plain forward
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):  # the standalone runner needs none
            super().check_and_update_config(vllm_config)
