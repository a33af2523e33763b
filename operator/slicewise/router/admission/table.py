"""The routing table has a route for each InferenceService of the namespace, joined with that service's ready pods."""

import asyncio
from collections.abc import Collection, Iterable
from time import monotonic

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.router.admission.failover_targets import FailoverTargets
from slicewise.router.admission.key_limits import KeyLimits
from slicewise.router.admission.rate_limit import RateLimiter
from slicewise.router.admission.route import Route
from slicewise.router.analysis.event_log import EventLog
from slicewise.router.core.endpoint import Address
from slicewise.router.discovery.pods import PodDirectory
from slicewise.router.payload_log.logs import PAYLOAD_LOG_MEMORY_BYTES, PayloadLogs
from slicewise.router.replay.sampling.sample import SAMPLE_MEMORY_BYTES, SampleMemory


class RoutingTable:
    def __init__(
        self,
        namespace: str,
        own_pod: str,
        cache_bytes: int = names.MAX_CACHE_BYTES,
        sample_bytes: int = SAMPLE_MEMORY_BYTES,
        payload_log_bytes: int = PAYLOAD_LOG_MEMORY_BYTES,
        failover_targets: FailoverTargets | None = None,
    ) -> None:
        self.namespace = namespace
        self.routes: dict[str, Route] = {}
        self.pods = PodDirectory(own_pod)
        self.required_secrets: set[str] = set()
        """If every model needs an API key, these are the Secrets that hold the keys. Otherwise it is empty."""
        self.is_synced = False
        self.request_held = asyncio.Event()
        """It is signalled whenever a request begins to wait for a pod."""
        self.payload_logs = PayloadLogs(namespace, payload_log_bytes)
        self.failover_targets = failover_targets or FailoverTargets({})
        self._cache_bytes = cache_bytes
        self._sample_memory = SampleMemory(sample_bytes)

    def rebuild(self, services: Iterable[Json], pods: Collection[Json]) -> None:
        now = monotonic()
        self.pods.update(pods, now)
        previous = self.routes
        self.routes = {}
        for service in services:
            name = service["metadata"]["name"]
            route = previous.pop(name, None) or Route(name, self.request_held, self._sample_memory)
            route.configure(service, routers=len(self.pods.peer_urls) + 1, now=now)
            route.backend.update_pods(self.pods.by_revision, now)
            self.routes[name] = route
        for deleted in previous.values():
            deleted.backend.close()
            deleted.replay.close()
        secrets = {route.traffic.api_key_secret_name or "" for route in self.routes.values()}
        self.required_secrets = set() if "" in secrets else secrets
        self._share_cache_memory()
        self.failover_targets.follow(pods)
        self.failover_targets.update(self.routes.values())
        self.payload_logs.update({name for name, route in self.routes.items() if route.traffic.payload_log}, pods, now)
        self.is_synced = True

    def addresses(self) -> set[Address]:
        backends = [route.backend for route in self.routes.values()]
        remote = {backend.failover.address for backend in backends if backend.failover}
        return remote | {endpoint.pod.address for backend in backends for endpoint in backend.endpoints}

    def awaited_revisions(self) -> set[str]:
        """Returns the revisions of the models that have requests waiting for a pod."""
        waiting = [route for route in self.routes.values() if route.meter.demand.held]
        return {pool.pods_key for route in waiting for pool in route.backend.split.pools}

    def rate_limiters(self) -> dict[str, RateLimiter]:
        return {name: route.rate_limiter for name, route in self.routes.items() if route.rate_limiter}

    def key_limits(self) -> dict[str, KeyLimits]:
        return {name: route.key_limits for name, route in self.routes.items() if route.key_limits}

    def event_log(self, ledger: str) -> EventLog | None:
        logs = (log for route in self.routes.values() for log in route.feedback.logs)
        return next((log for log in logs if log.ledger == ledger), None)

    def review(self, now: float) -> None:
        self.payload_logs.review(now)
        for route in self.routes.values():
            route.backend.review(now)
            route.replay.expire(now)
            if route.cache:
                route.cache.expire()

    def _share_cache_memory(self) -> None:
        """If the caches ask for more than there is, the small ones get their wish and the rest share equally."""
        wanted = sorted(route.traffic.cache.max_bytes for route in self.routes.values() if route.traffic.cache)
        left = self._cache_bytes
        while wanted and wanted[0] <= left // len(wanted):
            left -= wanted.pop(0)
        for route in self.routes.values():
            route.resize_cache(left // len(wanted) if wanted else self._cache_bytes)
