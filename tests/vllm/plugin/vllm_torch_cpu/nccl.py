"""In NCCL's place, broadcasts go through the store in which vLLM's ranks meet. The protocol around them is real."""

import torch
from vllm.distributed.weight_transfer import nccl_common


class StoreCommunicator:
    def __init__(self, master_address, master_port, rank, world_size, device=None):
        self._group = nccl_common.stateless_init_metadata_group(master_address, master_port, rank, world_size)

    def broadcast(self, tensor, src, stream=None):
        tensor.copy_(self._group.broadcast_obj(tensor.clone(), src))

    def destroy(self):
        del self._group


def install():
    nccl_common.stateless_init_process_group = StoreCommunicator
    torch.accelerator.current_device_index = torch.accelerator.current_stream = lambda *_: None
    torch.accelerator.empty_cache = lambda: None
