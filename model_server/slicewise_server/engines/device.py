"""Choosing the torch device."""

import math
import os
from contextlib import suppress
from pathlib import Path

import torch

from slicewise_server.errors import LoadError
from slicewise_server.settings import Device


def select(wanted: Device) -> torch.device:
    """A GPU that was asked for and is not there is an error: on the CPU the model would only seem to work."""
    # torch counts the node's cores. With more threads than its quota, a container is throttled mid-batch.
    if "OMP_NUM_THREADS" not in os.environ and (cores := cpu_limit()):
        torch.set_num_threads(min(torch.get_num_threads(), cores))
    if wanted is not Device.CPU and torch.cuda.is_available():
        return torch.device("cuda")
    if wanted is Device.CUDA:
        why = "CUDA sees no GPU" if torch.version.cuda else f"torch {torch.__version__} is built without CUDA"
        raise LoadError(f"a GPU was asked for, but {why}; refusing to serve on the CPU")
    return torch.device("cpu")


def memory_limit(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            return int((cgroup / name).read_text())
    return math.inf


def cpu_limit(cgroup: Path = Path("/sys/fs/cgroup")) -> int | None:
    """The whole cores that the container may use, under cgroup v2 or v1."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in files).split())
            if quota > 0:
                return max(1, math.floor(quota / period))
    return None
