"""The routing table: each InferenceService, joined with its ready pods."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterable
from time import monotonic

from slicewise.api import names
from slicewise.api.pods import condition, is_leaving, is_serving, pod_url
from slicewise.api.schema import Json
from slicewise.router import health
from slicewise.router.admission import Memory
from slicewise.router.balancer import Address, Pod
from slicewise.router.keys import Keys
from slicewise.router.route import Route

_VOUCH_SECONDS = 15


class Table:
    def __init__(self, namespace: str, own_pod: str, keys: Keys) -> None:
        self.namespace = namespace
        self.keys = keys
        self.memory = Memory()
        self.routes: dict[str, Route] = {}
        self.peers: list[str] = []
        self.is_synced = False
        self.starting: dict[str, tuple[str | None, str]] = {}
        """By name, the revision and URL of each pod that has an address but is not yet ready."""
        self.began_holding = asyncio.Event()
        self._vouched: dict[str, float] = {}
        self._own_pod = own_pod

    def rebuild(self, services: Iterable[Json], pods: Collection[Json]) -> None:
        now, serving = monotonic(), [pod for pod in pods if is_serving(pod) and pod["status"].get("podIP")]
        self._vouched = {name: until for name, until in self._vouched.items() if now < until}
        unready = [pod for pod in pods if not is_serving(pod) and not is_leaving(pod)]
        self.starting = {
            pod["metadata"]["name"]: (_label(pod, names.REVISION_LABEL), url)
            for pod in unready
            if pod["metadata"]["name"] not in self._vouched and (url := pod_url(pod, names.MODEL_PORT))
        }
        serving += [pod for pod in unready if pod["metadata"]["name"] in self._vouched]
        # After an outage of the control plane, Kubernetes may mark sound pods unready for want of their nodes'
        # heartbeats. For a revision that has no others, they are worth a try.
        served = {_label(pod, names.REVISION_LABEL) for pod in serving} | {None}
        serving += [pod for pod in pods if _label(pod, names.REVISION_LABEL) not in served and _may_be_sound(pod)]
        self.peers = [
            url
            for pod in serving
            if _label(pod, names.COMPONENT_LABEL) == names.ROUTER_COMPONENT
            and pod["metadata"]["name"] != self._own_pod
            and (url := pod_url(pod, names.ROUTER_PORT))
        ]
        zone = next((_label(pod, names.ZONE_LABEL) for pod in pods if pod["metadata"]["name"] == self._own_pod), None)
        by_revision = defaultdict(list)
        for pod in serving:
            address = Address(pod["status"]["podIP"], names.MODEL_PORT)
            is_far = zone is not None and _label(pod, names.ZONE_LABEL) not in (zone, None)
            by_revision[_label(pod, names.REVISION_LABEL)].append(Pod(pod["metadata"]["name"], address, is_far))

        known, self.routes = self.routes, {}
        for service in services:
            name = service["metadata"]["name"]
            route = self.routes[name] = (
                known.pop(name) if name in known else Route(name, self.memory, self._announce_holding)
            )
            route.follow(service, len(self.peers) + 1, now)
            for pool in route.split.pools:
                pool.update(by_revision[pool.revision], now)
                health.weigh(pool, now)
            route.announce_change()
        for deleted in known.values():
            deleted.expects_pods = False
            deleted.announce_change()
        self._share_cache_memory()

    def vouch_for(self, pods: Iterable[str]) -> None:
        """Pods that have told us they are ready count as such, for as long as their kubelet may take to agree."""
        self._vouched |= dict.fromkeys(pods, monotonic() + _VOUCH_SECONDS)

    def _announce_holding(self) -> None:
        self.began_holding.set()
        self.began_holding.clear()

    def addresses(self) -> set[Address]:
        pools = [pool for route in self.routes.values() for pool in route.split.pools]
        return {endpoint.pod.address for pool in pools for endpoint in pool.endpoints}

    def review(self, now: float) -> None:
        for route in self.routes.values():
            for pool in route.split.pools:
                health.review(pool, now)
            if route.cache:
                route.cache.expire()

    def _share_cache_memory(self) -> None:
        """If the caches want more than there is, the largest are held to one size."""
        wanted = sorted(cache.max_bytes for route in self.routes.values() if (cache := route.traffic.cache))
        left = names.MAX_CACHE_BYTES
        while wanted and wanted[0] <= left // len(wanted):
            left -= wanted.pop(0)
        for route in self.routes.values():
            route.size_cache(left // len(wanted) if wanted else names.MAX_CACHE_BYTES)


def _may_be_sound(pod: Json) -> bool:
    return (
        condition(pod, "ContainersReady").get("status") == "True" and "podIP" in pod["status"] and not is_leaving(pod)
    )


def _label(pod: Json, name: str) -> str | None:
    value: str | None = pod["metadata"]["labels"].get(name)
    return value
