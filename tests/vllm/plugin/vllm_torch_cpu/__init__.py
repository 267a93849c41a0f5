"""A platform plugin for vLLM 0.36.0, whose wheel has no kernels for a CPU. torch's operators take their place.

The scheduler, the prefix cache, the models, the weight loaders and the log-probabilities stay vLLM's own. It patches
internals, so the version is pinned, and it says nothing about speed.
"""


def platform_name():
    return "vllm_torch_cpu.platform.TorchCpuPlatform"
