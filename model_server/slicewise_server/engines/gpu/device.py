"""This module chooses the torch device, and reads the container's limit on cores."""

import ctypes
import functools
import logging
import math
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch

from slicewise_common.variables import GPU_MEMORY_VARIABLE
from slicewise_server.core.errors import LoadError
from slicewise_server.core.settings import DeviceKind

log = logging.getLogger(__name__)

# The first NVIDIA driver that runs each major version of CUDA.
_FIRST_DRIVERS = {12: 525, 13: 580}
# CUDA's context and its kernels take about this much of a share, outside any allocator.
_CUDA_CONTEXT_MIB = 512


def select(wanted: DeviceKind) -> torch.device:
    """Raises LoadError if a GPU was asked for and is missing, since on the CPU the model would only seem to work."""
    # torch counts the node's cores. With more threads than its quota, a container is throttled mid-batch.
    if "OMP_NUM_THREADS" not in os.environ and (cores := cpu_limit()):
        torch.set_num_threads(min(torch.get_num_threads(), cores))
    if wanted is DeviceKind.CPU:
        return torch.device("cpu")
    if torch.cuda.is_available():
        # torch prefers cuDNN's attention on an H100. It builds a plan for each new shape, and never frees one.
        torch.backends.cuda.enable_cudnn_sdp(False)
        _keep_within_share()
        return torch.device("cuda")
    driver_cuda = _driver_cuda_version()
    if wanted is DeviceKind.CUDA:
        raise LoadError(f"a GPU was asked for, but {_why_no_gpu(driver_cuda)}; refusing to serve on the CPU")
    if driver_cuda:
        log.warning("serving on the CPU, though an NVIDIA driver is installed: %s", _why_no_gpu(driver_cuda))
    return torch.device("cpu")


@functools.cache
def _driver_cuda_version() -> tuple[int, int] | None:
    """Returns the newest CUDA that the installed driver runs. torch says so only once, and only in a warning."""
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def _why_no_gpu(driver_cuda: tuple[int, int] | None) -> str:
    if not torch.version.cuda:
        return f"torch {torch.__version__} is built without CUDA"
    if not driver_cuda:
        return "CUDA sees no GPU and no NVIDIA driver"
    major, minor = driver_cuda
    needed = int(torch.version.cuda.partition(".")[0])
    if major >= needed:
        return "CUDA sees no GPU"
    upgrade = f"to {_FIRST_DRIVERS[needed]} or later" if needed in _FIRST_DRIVERS else f"to one for CUDA {needed}"
    return (
        f"the NVIDIA driver is too old: it runs CUDA {major}.{minor}, and torch {torch.__version__} needs CUDA "
        f"{needed}. Upgrade the driver {upgrade}, or use a torch built for CUDA {major} "
        "(see docs/guides/cluster/install.md)"
    )


def memory(device: torch.device) -> dict[str, int]:
    if device.type != "cuda":
        return {}
    total = share_bytes() or torch.cuda.get_device_properties(device).total_memory
    return {"allocated": torch.cuda.memory_allocated(), "reserved": torch.cuda.memory_reserved(), "total": total}


def free_bytes_on(device: torch.device) -> int:
    """On a shared card, most of what is free belongs to the other pods."""
    free: int = torch.cuda.mem_get_info(device)[0]
    share = share_bytes()
    return min(free, max(share - torch.cuda.memory_reserved(device), 0)) if share else free


def share_bytes() -> int | None:
    """Returns what this process may allocate on a card that it shares, or None if it has the device to itself."""
    share_mib = os.environ.get(GPU_MEMORY_VARIABLE, "")
    return max(int(share_mib) - _CUDA_CONTEXT_MIB, 1) << 20 if share_mib.isdecimal() else None


def _keep_within_share() -> None:
    """Time-slicing enforces nothing. With this, a batch that is too large fails here, and not in another pod."""
    if share := share_bytes():
        torch.cuda.set_per_process_memory_fraction(min(share / torch.cuda.get_device_properties(0).total_memory, 1))


def usable_cores() -> int:
    return min(os.cpu_count() or 1, cpu_limit() or sys.maxsize)


def is_before_ampere(device: torch.device) -> bool:
    """Such a GPU, as the T4 is, has no TF32, and Triton does not use its tensor cores."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def cpu_limit(cgroup: Path = Path("/sys/fs/cgroup")) -> int | None:
    """Returns the whole cores that the container may use, under cgroup v2 or v1."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in files).split())
            if quota > 0:
                return max(1, math.floor(quota / period))
    return None
