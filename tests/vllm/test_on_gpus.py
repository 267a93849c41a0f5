"""What only GPUs can show of vLLM: that sleep frees their memory, NCCL, and tensor parallelism."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from coach.callbacks import Callback
from tests import launch, toy
from tests.vllm import engine
from tests.vllm.engine_cases import train

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(find_spec("vllm") is None, reason="needs the extra vllm")]
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

CACHE_TOKENS, CACHE_BYTES = 2**22, 2**31
LARGEST_GAP = 0.1


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_the_engine_frees_its_memory_while_the_ranks_learn(tmp_path, lora_rank):
    class Used(Callback):
        def on_learn_batch_start(self):
            free, total = torch.cuda.mem_get_info()
            used.append(total - free)

    free, total = torch.cuda.mem_get_info()
    used, settings = [], {"sampler": "vllm", "cache_tokens": CACHE_TOKENS, "lora_rank": lora_rank, "precision": "bf16"}
    log, _ = train(engine.model_folder(tmp_path / "base"), tmp_path / "run", callbacks=[Used()], **settings)
    assert max(row["sampler_gap"] for row in log) < LARGEST_GAP
    assert max(used) - (total - free) < CACHE_BYTES


@two_gpus
def test_a_server_gets_its_weights_over_nccl(tmp_path):
    base, flags = engine.model_folder(tmp_path / "base"), ("--weight-transfer-config", json.dumps({"backend": "nccl"}))
    with engine.serving(base, tmp_path / "log", *flags, dtype="bfloat16", CUDA_VISIBLE_DEVICES="1") as url:
        log, _ = train(base, tmp_path / "run", sampler_url=url, sampler_dir="/nowhere", precision="bf16")
    assert max(row["sampler_gap"] for row in log) < LARGEST_GAP


@two_gpus
def test_two_ranks_split_the_engine(tmp_path):
    (tmp_path / "prompts.txt").write_text("the film\na story was\ngood\n")
    flags = ["--sampler=vllm", "--sampler_tensor_parallel=2", "--strategy=fsdp", "--max_steps=3", "--max_new_tokens=8"]
    flags += [f"--pretrain={engine.model_folder(tmp_path / 'base')}", f"--data={tmp_path}/prompts.txt", "--lr=0.01"]
    flags += [f"--reward={toy.__file__}:even_share", f"--output={tmp_path}/run"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(launch.torchrun(2, "-m", "coach", "grpo", *flags), env=env, check=True, timeout=600)
    assert max(row["sampler_gap"] for row in toy.logged(tmp_path / "run")) < LARGEST_GAP
