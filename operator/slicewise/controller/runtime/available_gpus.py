"""Knows which GPUs a pod could get, and which it has.

Going through all nodes is slow in a large cluster, where they also change often. So a change is only noted, and takes
effect at the next `refresh`.
"""

from collections.abc import Callable, Sequence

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
    def __init__(self, cache: ClusterCache, read_supply: Callable[[], GpuSupply]) -> None:
        self.supply = GpuSupply()
        self._cache = cache
        self._read_supply = read_supply
        self._is_stale = True
        self._by_selection: dict[str, list[AvailableDevice]] = {}
        self._published: dict[tuple[str, str], PublishedDevice] = {}

    def invalidate(self) -> None:
        self._is_stale = True

    def refresh(self) -> None:
        if not self._is_stale:
            return
        self.supply = self._read_supply()
        self._by_selection = {}
        self._published = {(each.pool, each.name): each for each in published_devices(self.supply.resource_slices)}
        self._is_stale = False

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
