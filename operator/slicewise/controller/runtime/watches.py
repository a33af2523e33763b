"""Keeps the operator's cache current, with one informer for each kind that it reads and each namespace it serves."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.service import Key
from slicewise.controller.runtime.cache import CLUSTER_SCOPED, ClusterCache
from slicewise.kube import client
from slicewise.kube.client import HTTP_ROUTES, ApiError, Kind, Kubernetes
from slicewise.kube.informer import Informer

log = logging.getLogger(__name__)

_CONFIG_MAP_COMPONENTS = f"{names.PINS_COMPONENT},{names.ADAPTERS_COMPONENT},{names.MEMBERS_COMPONENT}"
# Each watched kind, with its label selector.
WATCHED = {
    client.INFERENCE_SERVICES: "",
    client.GPU_POOLS: "",
    client.MODEL_POOLS: "",
    client.NODES: "",
    client.DEPLOYMENTS: names.MANAGED,
    client.LEADER_WORKER_SETS: names.MANAGED,
    client.LOCAL_QUEUES: "",
    client.CONTROLLER_REVISIONS: names.MANAGED,
    client.PODS: names.MANAGED,
    client.SERVICES: names.MANAGED,
    client.SERVICE_ACCOUNTS: names.MANAGED,
    client.CONFIG_MAPS: f"{names.MANAGED},{names.COMPONENT_LABEL} in ({_CONFIG_MAP_COMPONENTS})",
    client.ROLE_BINDINGS: names.MANAGED,
    client.DISRUPTION_BUDGETS: "",
    client.NETWORK_POLICIES: "",
    client.LIMIT_RANGES: "",
    client.RESOURCE_QUOTAS: "",
    client.RESOURCE_SLICES: "",
    client.RESOURCE_CLAIMS: names.MANAGED,
    client.RESOURCE_CLAIM_TEMPLATES: names.MANAGED,
}
# A cluster may lack these kinds, and may gain them while the operator runs.
_OPTIONAL = (
    client.LEADER_WORKER_SETS,
    client.LOCAL_QUEUES,
    client.MODEL_POOLS,
    client.RESOURCE_SLICES,
    client.RESOURCE_CLAIMS,
    client.RESOURCE_CLAIM_TEMPLATES,
)
# While no HTTPRoute is known, a listing can only find one that an earlier listing failed to, so it may be rare.
_IDLE_ROUTE_POLL_SECONDS = 120


@dataclass(frozen=True)
class CacheStore:
    """The part of the cache that one informer fills: a kind, in one namespace or in all."""

    cache: ClusterCache
    kind: Kind
    namespace: str = ""

    def put(self, body: Json) -> None:
        self.cache.put(self.kind, body)

    def remove(self, body: Json) -> None:
        self.cache.remove(self.kind, body)

    async def replace(self, listed: AsyncIterator[Json]) -> None:
        missing = {key: self.cache.get(self.kind, key) for key in self.cache.keys(self.kind, self.namespace or None)}
        async for body in listed:
            missing.pop(Key.of(body), None)
            self.put(body)
        for key, before in missing.items():
            # An object that the operator has written since the listing began is newer than the listing.
            if before and self.cache.get(self.kind, key) is before:
                self.remove(before)


class Watches:
    def __init__(self, kubernetes: Kubernetes, cache: ClusterCache, namespaces: Sequence[str]) -> None:
        """With no `namespaces`, the whole cluster is watched."""

        def informers(kind: Kind, selector: str) -> list[Informer]:
            places = namespaces if namespaces and kind not in CLUSTER_SCOPED else [""]
            return [
                Informer(
                    kubernetes, kind, CacheStore(cache, kind, place), place, selector, is_optional=kind in _OPTIONAL
                )
                for place in places
            ]

        self._cache = cache
        self._watched = [informer for kind, selector in WATCHED.items() for informer in informers(kind, selector)]
        self._routes = informers(HTTP_ROUTES, names.MANAGED)
        self._next_route_poll = 0.0

    async def sync(self) -> None:
        """Fills the cache, or raises ApiError. Kinds are listed in turn, so that only one page is in memory."""
        for informer in self._watched:
            await informer.sync()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for informer in self._watched:
                group.create_task(informer.run())

    async def poll_routes(self) -> None:
        """HTTPRoutes are polled and not watched, since their CRD may come and go."""
        if not self._cache.all(HTTP_ROUTES) and time.monotonic() < self._next_route_poll:
            return
        self._next_route_poll = time.monotonic() + _IDLE_ROUTE_POLL_SECONDS
        for informer in self._routes:
            try:
                await informer.sync()
            except ApiError as error:
                if error.status != 404:
                    log.warning("cannot list HTTPRoutes: %s", error)
                    continue
                for route in self._cache.all(HTTP_ROUTES):
                    self._cache.remove(HTTP_ROUTES, route)
