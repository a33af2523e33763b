"""Describes the GPUs and MIG slices that a pod could get, whichever device provider found them."""

import math
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Literal, NamedTuple

from slicewise.api.schema import Json
from slicewise.policy.gpu.devices.hardware import SHARED, WHOLE
from slicewise.shared import nvidia


class AvailableDevice(NamedTuple):
    """One kind of device that some node has, or that a GPUPool could make there.

    An entry with an empty `kind` is no device. It is a provider's note of a node label that requests must allow for.
    """

    kind: str
    """A MIG profile, WHOLE or SHARED."""
    resource: str
    label: tuple[str, str] | None
    """Where nvidia.com/gpu stands for a slice, the node's label that says so."""
    usable_mib: int | None
    share: float
    """The fraction of a GPU that the device is."""
    max_per_node: int
    exists: bool = True
    """False if a GPUPool would first have to re-slice a GPU."""
    cores: float = 0
    disk_mib: float = 0
    """The device's share of its node's allocatable CPU and ephemeral storage; 0 if that is not known."""
    card_labels: tuple[tuple[str, str], ...] = ()
    """The labels by which a pod can select the node's model of GPU and, for SHARED, its way of sharing."""
    sharers: int = 1
    """How many pods get the same device, by time-slicing or MPS."""
    sharing: Literal["time-slicing", "mps"] = "time-slicing"
    product: str = ""
    """The card, as the node's label or the DRA driver names it."""
    price: float | None = None
    """What a GPUPool says that an hour of the whole card costs."""
    nodes: int = 1
    """For whole GPUs, how many nodes are like this."""

    @property
    def is_claimed(self) -> bool:
        """Whether it is had by Dynamic Resource Allocation, and not from a device plugin."""
        return self.resource in (nvidia.DRA_WHOLE_CLASS, nvidia.DRA_SLICE_CLASS)

    @property
    def needs_host_ipc(self) -> bool:
        """GKE's MPS does."""
        return self.kind == SHARED and (nvidia.GKE_SHARING, "mps") in self.card_labels


class GpuSupply(NamedTuple):
    """All that tells which GPUs a cluster has."""

    nodes: Collection[Json] = ()
    resliceable: Collection[str] = ()
    """The nodes that a GPUPool may change."""
    resource_slices: Collection[Json] = ()
    prices: Mapping[str, float | None] = MappingProxyType({})
    """By node."""


class DeviceSize(NamedTuple):
    kind: str
    usable_mib: float
    share: float

    @property
    def compute(self) -> float:
        """The number of compute slices, with which a profile's name begins."""
        return math.inf if self.kind == WHOLE else int(self.kind[0])


def sizes(available: Sequence[AvailableDevice]) -> list[DeviceSize]:
    """Lists the plain profiles from the smallest up, and then a whole GPU.

    A profile's memory differs between cards. A pod may get any of them, so the least counts.
    """
    found = []
    for kind in {device.kind for device in available if device.kind.endswith("gb")}:
        known = [device for device in available if device.kind == kind and device.usable_mib]
        if known:
            usable_mib = min(device.usable_mib or 0 for device in known)
            found.append(DeviceSize(kind, usable_mib, max(device.share for device in known)))
    # Of two with the same memory in their names, the one with less compute comes first, whatever the driver reserves.
    found.sort(key=lambda size: (int(size.kind.rpartition(".")[2].removesuffix("gb")), size.share, size.kind))
    whole_mib = [device.usable_mib or 0 for device in available if device.kind == WHOLE]
    if whole_mib:
        # Where no card's memory is known, `auto` has to try one.
        found.append(DeviceSize(WHOLE, max(whole_mib) or math.inf, 1))
    return found
