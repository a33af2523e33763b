"""Measuring requests: the evidence for scaling and for canaries."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from slicewise.api import metrics
from slicewise.api.metrics import Outcome
from slicewise.router.split import Route

# Requests that were refused before they had a revision are still demand.
NO_REVISION = ""


@dataclass
class _Occupancy:
    """Requests in flight, integrated over time. Unlike a gauge, it misses nothing between scrapes."""

    seconds: Counter
    requests: int = 0
    since: float = 0

    def change(self, by: int) -> None:
        now = time.monotonic()
        self.seconds.inc(self.requests * (now - self.since))
        self.requests, self.since = self.requests + by, now


class Meter:
    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        model, revision = ([metrics.NAMESPACE, metrics.MODEL], [metrics.NAMESPACE, metrics.MODEL, metrics.REVISION])
        self._requests = Counter(
            metrics.REQUESTS, "Inference requests, by how they ended.", [*revision, metrics.OUTCOME], registry=registry
        )
        self._latency = Histogram(
            metrics.LATENCY, "Latency of successes.", revision, buckets=metrics.LATENCY_BUCKETS, registry=registry
        )
        self._busy = Counter(
            metrics.BUSY_SECONDS, "Its rate is the mean number of requests in flight.", model, registry=registry
        )
        self._oldest = Gauge(
            metrics.OLDEST_SECONDS, "Age of the oldest request in flight.", revision, registry=registry
        )
        self._exported: set[tuple[str, str]] = set()
        self._occupancy: dict[str, _Occupancy] = {}
        self._awaited: dict[tuple[str, str], dict[object, float]] = {}

    def follow(self, routes: Iterable[Route]) -> None:
        """Export zeros for all that is routed, since a missing series reads as unknown, and drop the rest."""
        wanted = {
            (route.name, revision)
            for route in routes
            for revision in (NO_REVISION, *(pool.revision for pool in route.pools))
        }
        for model, revision in wanted - self._exported:
            for outcome in Outcome:
                self._requests.labels(self._namespace, model, revision, outcome)
            if revision == NO_REVISION:
                self._occupancy[model] = _Occupancy(self._busy.labels(self._namespace, model))
            else:
                self._latency.labels(self._namespace, model, revision)
        for model, revision in self._exported - wanted:
            for outcome in Outcome:
                self._requests.remove(self._namespace, model, revision, outcome)
            if revision == NO_REVISION:
                self._busy.remove(self._namespace, model)
                del self._occupancy[model]
            else:
                self._latency.remove(self._namespace, model, revision)
        self._exported = wanted

    @contextmanager
    def awaiting(self, model: str, revision: str) -> Iterator[None]:
        occupancy = self._occupancy.get(model)
        starts, request = self._awaited.setdefault((model, revision), {}), object()
        starts[request] = time.monotonic()
        if occupancy:
            occupancy.change(+1)
        try:
            yield
        finally:
            del starts[request]
            if not starts:
                del self._awaited[model, revision]
            if occupancy:
                occupancy.change(-1)

    def awaited_revisions(self, model: str) -> set[str]:
        return {revision for each, revision in self._awaited if each == model}

    def record(self, model: str, revision: str, outcome: Outcome, seconds: float = 0) -> None:
        if (model, revision) in self._exported:
            self._requests.labels(self._namespace, model, revision, outcome).inc()
            if outcome is Outcome.OK:
                self._latency.labels(self._namespace, model, revision).observe(seconds)

    def exposition(self) -> bytes:
        for occupancy in self._occupancy.values():
            occupancy.change(0)
        self._oldest.clear()
        for (model, revision), starts in self._awaited.items():
            self._oldest.labels(self._namespace, model, revision).set(time.monotonic() - min(starts.values()))
        return generate_latest(self._registry)
