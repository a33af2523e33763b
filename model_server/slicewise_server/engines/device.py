"""Choosing the torch device, and moving tensors to it."""

import math
import os
from pathlib import Path

import torch

from slicewise_server.errors import LoadError
from slicewise_server.settings import Device

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def select(wanted: Device) -> torch.device:
    """A GPU that was asked for and is not there is an error: on the CPU the model would only seem to work."""
    _limit_threads()
    if wanted is not Device.CPU and torch.cuda.is_available():
        return torch.device("cuda")
    if wanted is Device.CUDA:
        why = "CUDA sees no GPU" if torch.version.cuda else f"torch {torch.__version__} is built without CUDA"
        raise LoadError(f"a GPU was asked for, but {why}; refusing to serve on the CPU")
    return torch.device("cpu")


def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _limit_threads() -> None:
    """torch counts the node's cores. With more threads than its quota, a container is throttled mid-batch."""
    if "OMP_NUM_THREADS" in os.environ or not _CPU_QUOTA.exists():
        return
    quota, period = _CPU_QUOTA.read_text().split()
    if quota != "max":
        torch.set_num_threads(min(torch.get_num_threads(), math.ceil(int(quota) / int(period))))
