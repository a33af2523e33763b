"""The interface to the mechanisms by which Kubernetes hands out GPUs, and the choice between them."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from slicewise.api.device import Device
from slicewise.api.schema import Json
from slicewise.policy import scheduling
from slicewise.policy.gpu.devices.device_plugin import DevicePlugin
from slicewise.policy.gpu.devices.dynamic_allocation import DynamicAllocation
from slicewise.policy.gpu.devices.inventory import AvailableDevice, GpuSupply
from slicewise.policy.gpu.devices.placement import placement
from slicewise.policy.gpu.devices.selection import GpuRequest, on_one_card, ranked


class DeviceProvider(Protocol):
    def discover(self, pod: Json, supply: GpuSupply) -> list[AvailableDevice]:
        """Lists what a pod with that spec could get. `supply` has only the nodes on which it may run."""

    def device_for(self, request: GpuRequest, available: Sequence[AvailableDevice]) -> Device:
        """Turns spec.gpu into the request that a revision keeps."""

    def matching(self, device: Device, available: Iterable[AvailableDevice]) -> list[AvailableDevice]:
        """Returns the available devices that would satisfy a request."""

    def attach(self, spec: Json, device: Device, workload: str) -> None:
        """Writes a request into the pod spec of the workload with that name."""

    def companions(self, device: Device, workload: Json) -> list[Json]:
        """Returns the objects that the pods of a workload need, which it will own. It must exist already."""


_DEVICE_PLUGIN: DeviceProvider = DevicePlugin()
_DYNAMIC_ALLOCATION: DeviceProvider = DynamicAllocation()


def provider_of(device: Device) -> DeviceProvider:
    return _DYNAMIC_ALLOCATION if device.alternatives else _DEVICE_PLUGIN


def discover(pod: Json, supply: GpuSupply) -> list[AvailableDevice]:
    try:
        spec = placement(pod, None)
        eligible = [node for node in supply.nodes if scheduling.selects(spec, node)]
    except (TypeError, KeyError, AttributeError):  # The API server will say what is wrong with the user's rules.
        eligible = []
    supply = supply._replace(nodes=eligible)
    return [*_DEVICE_PLUGIN.discover(pod, supply), *_DYNAMIC_ALLOCATION.discover(pod, supply)]


def device_for(request: GpuRequest, available: Sequence[AvailableDevice]) -> Device:
    """Asks the provider of the best device. If none fits, DRA is used only where the device plugin offers nothing."""
    request, available = on_one_card(request, available)
    claimed = [each for each in available if each.is_claimed]
    others = [each for each in available if not each.is_claimed]
    fitting = ranked(request, available)
    uses_claims = fitting[0].is_claimed if fitting else bool(claimed) and not any(each.kind for each in others)
    return (
        _DYNAMIC_ALLOCATION.device_for(request, claimed) if uses_claims else _DEVICE_PLUGIN.device_for(request, others)
    )


def matching(device: Device, available: Iterable[AvailableDevice]) -> list[AvailableDevice]:
    return provider_of(device).matching(device, available)
