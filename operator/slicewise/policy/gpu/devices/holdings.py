"""Says which card a pod has been given, and how much of it."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kubernetes.utils.quantity import parse_quantity

from slicewise.api.schema import Json
from slicewise.policy.gpu.devices import cards, nodes
from slicewise.policy.gpu.devices.dynamic_allocation import PublishedDevice
from slicewise.policy.gpu.devices.hardware import WHOLE, share_of
from slicewise.shared import nvidia


class HeldGpus(NamedTuple):
    card: str
    """It is empty if nothing says."""
    gpus: float
    """A slice or a share is a fraction of one."""


def asks_for_gpu(pod: Json) -> bool:
    return bool(pod["spec"].get("resourceClaims") or _limit(pod))


def from_device_plugin(pod: Json, node: Json) -> HeldGpus | None:
    limit = _limit(pod)
    if limit is None:
        return None
    resource, count = limit
    is_renamed = resource == nvidia.SHARED_RESOURCE
    kind = WHOLE if is_renamed else nodes.kind_of(resource, node)
    sharers = nodes.sharers(node, nvidia.WHOLE_RESOURCE if is_renamed else resource)
    return HeldGpus(cards.short_name(nodes.product(node)), share_of(kind, nodes.card(node)) * count / sharers)


def from_claims(claims: Iterable[Json], published: Mapping[tuple[str, str], PublishedDevice]) -> HeldGpus | None:
    """`published` has the driver's devices by pool and name."""
    allocations = (claim.get("status", {}).get("allocation", {}).get("devices", {}) for claim in claims)
    results = (each for allocation in allocations for each in allocation.get("results", ()))
    held = list(filter(None, (published.get((each["pool"], each["device"])) for each in results)))
    return HeldGpus(cards.short_name(held[0].product), sum(each.share for each in held)) if held else None


def _limit(pod: Json) -> tuple[str, int] | None:
    """A model's pod has at most one GPU resource."""
    for container in pod["spec"].get("containers", ()):
        for name, amount in container.get("resources", {}).get("limits", {}).items():
            if nvidia.is_gpu(name) or name == nvidia.SHARED_RESOURCE:
                return name, int(parse_quantity(amount))
    return None
