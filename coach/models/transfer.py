"""From the host to the device, without waiting for the work that is queued there."""

from typing import Any

import torch
from torch import Tensor


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`values`, which are lists or a tensor, on `device`. `torch.tensor(values, device=...)` would wait for a GPU."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)
