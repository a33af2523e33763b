"""Chooses the CPU, memory and disk that a model's pods request where the user names no amount."""

from collections.abc import Sequence

from slicewise.api.device import Device
from slicewise.api.template import Model
from slicewise.policy.gpu.devices import provider
from slicewise.policy.gpu.devices.inventory import AvailableDevice

# These let a small model on the CPU start, and are low enough for a default node to take many.
DEFAULTS = {"cpu": "250m", "memory": "1Gi"}

# One thread launches all of a GPU's kernels, so the GPU waits whenever that thread does not have a core.
_CORES_PER_GPU = 1
# A node's own daemons need CPU too. A pod asks for no more than this part of the cores that go with its GPU.
_MAX_CORE_SHARE = 0.75
# The node's disk also holds images and logs, which no request accounts for.
_MAX_DISK_SHARE = 0.5


def for_gpu_pod(model: Model, device: Device, available: Sequence[AvailableDevice]) -> dict[str, str]:
    """Every node that has the device keeps room for as many such pods as it has devices."""
    candidates = provider.matching(device, available)
    cores = min([_CORES_PER_GPU, *(each.cores * _MAX_CORE_SHARE for each in candidates if each.cores)])
    requests = {"cpu": f"{int(cores * device.count * 1000)}m"}
    disk_mib = _disk_mib(candidates)
    if disk_mib and _downloads_into_pod(model):
        requests["ephemeral-storage"] = f"{disk_mib * device.count}Mi"
    return requests


def _downloads_into_pod(model: Model) -> bool:
    """The server copies a handler's local files, whatever their size."""
    return model.cache is None and (
        model.handler is not None or not model.uri.startswith(("pvc://", "oci://", "file://"))
    )


def _disk_mib(candidates: Sequence[AvailableDevice]) -> int:
    """The weights' size is not known yet, but they must fit in the device's memory.

    Where no node's disk is known, as before an autoscaler adds the first, any request might be more than it has.
    """
    disks = [each.disk_mib * _MAX_DISK_SHARE for each in candidates if each.disk_mib]
    memories = [each.usable_mib for each in candidates if each.usable_mib]
    return int(min(*disks, *memories)) if disks and memories else 0
