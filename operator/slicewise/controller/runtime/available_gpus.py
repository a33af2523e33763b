"""Knows which GPUs a pod could get, and which it has. What follows from the nodes is worked out once per tick."""

from collections.abc import Sequence

from slicewise.api.schema import Json
from slicewise.api.service import Key
from slicewise.api.template import Pod
from slicewise.controller.runtime.cache import ClusterCache
from slicewise.kube.client import RESOURCE_CLAIMS
from slicewise.policy import scheduling
from slicewise.policy.gpu.devices import holdings, provider
from slicewise.policy.gpu.devices.dynamic_allocation import PublishedDevice, published_devices
from slicewise.policy.gpu.devices.inventory import AvailableDevice, GpuSupply
from slicewise.shared.pods import has_ended


class AvailableGpus:
    def __init__(self, cache: ClusterCache) -> None:
        self.supply = GpuSupply()
        self._cache = cache
        self._by_selection: dict[str, list[AvailableDevice]] = {}
        self._published: dict[tuple[str, str], PublishedDevice] = {}

    def follow(self, supply: GpuSupply) -> None:
        self.supply = supply
        self._by_selection = {}
        self._published = {(each.pool, each.name): each for each in published_devices(supply.resource_slices)}

    def to(self, pod: Pod | None) -> Sequence[AvailableDevice]:
        written = (pod or Pod()).wire()
        selection = scheduling.selection_key(written)
        if selection not in self._by_selection:
            self._by_selection[selection] = provider.discover(written, self.supply)
        return self._by_selection[selection]

    def held_by(self, pod: Json) -> holdings.HeldGpus | None:
        node = self._cache.node_of(pod)
        if node is None or has_ended(pod):
            return None
        names = (each.get("resourceClaimName", "") for each in pod["status"].get("resourceClaimStatuses", ()))
        claims = (self._cache.get(RESOURCE_CLAIMS, Key(pod["metadata"]["namespace"], name)) for name in names)
        return holdings.from_device_plugin(pod, node) or holdings.from_claims(filter(None, claims), self._published)
