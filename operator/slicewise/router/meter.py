"""Measuring requests: the evidence for scaling and for canaries.

The figures are plain numbers that become series at each scrape. prometheus_client's locked metrics would cost as much
as the rest of a request.
"""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from slicewise.api import metrics
from slicewise.api.metrics import LATENCY_BUCKETS, Outcome
from slicewise.router.balancer import Pool
from slicewise.router.call import Call

# Requests that were refused before they had a revision are still demand.
NO_REVISION = ""
# Why a request was no work for any pod. None of these is load, or evidence about a revision.
CACHED, RATE_LIMITED, UNAUTHORIZED = _SPARED = ("cached", "rate_limited", "unauthorized")

_BOUNDS = [*map(str, LATENCY_BUCKETS), "+Inf"]


class _Tally:
    def __init__(self) -> None:
        self.outcomes = dict.fromkeys(Outcome, 0)
        self.latencies = [0] * len(_BOUNDS)
        self.seconds = 0.0


class Meter:
    """One model's figures."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.spared = Counter(dict.fromkeys(_SPARED, 0))
        self.retries = 0
        self.pools: list[Pool] = []
        self.tallies = {NO_REVISION: _Tally()}
        self.in_flight: dict[Call[Any], float] = {}
        self._busy_seconds = 0.0

    def follow(self, pools: list[Pool]) -> None:
        """Export zeros for all that is routed, since a missing series reads as unknown, and drop the rest."""
        self.pools = pools
        wanted = (NO_REVISION, *(pool.revision for pool in pools))
        self.tallies = {revision: self.tallies.get(revision) or _Tally() for revision in wanted}

    def begin(self, call: Call[Any], now: float) -> None:
        self.in_flight[call] = now

    def end(self, call: Call[Any], now: float) -> None:
        self._busy_seconds += now - self.in_flight.pop(call)

    def record(self, revision: str, outcome: Outcome, seconds: float = 0) -> None:
        if tally := self.tallies.get(revision):
            tally.outcomes[outcome] += 1
            if outcome is Outcome.OK:
                tally.latencies[bisect_left(LATENCY_BUCKETS, seconds)] += 1
                tally.seconds += seconds

    def busy_seconds(self, now: float) -> float:
        """Requests in flight, integrated over time. Unlike a gauge, it misses nothing between scrapes."""
        return self._busy_seconds + sum(now - since for since in self.in_flight.values())

    def oldest_by_revision(self) -> dict[str, float]:
        """For each revision that owes a reply, since when."""
        return {call.endpoint.revision: since for call, since in reversed(self.in_flight.items()) if call.endpoint}


def families(namespace: str, meters: Iterable[Meter]) -> Iterator[Metric]:
    model = [metrics.NAMESPACE, metrics.MODEL]
    revision = [*model, metrics.REVISION]
    requests = CounterMetricFamily(metrics.REQUESTS, "Requests, by outcome.", labels=[*revision, metrics.OUTCOME])
    latency = HistogramMetricFamily(metrics.LATENCY, "Latency of successes.", labels=revision)
    oldest = GaugeMetricFamily(metrics.OLDEST_SECONDS, "Age of the oldest request in flight.", labels=revision)
    ejected = GaugeMetricFamily(metrics.EJECTED, "Ready pods that get no requests for now.", labels=revision)
    busy = CounterMetricFamily(metrics.BUSY_SECONDS, "Its rate is the mean number in flight.", labels=model)
    spared = CounterMetricFamily(metrics.SPARED, "Requests that no pod had to see.", labels=[*model, "reason"])
    retries = CounterMetricFamily(metrics.RETRIES, "Requests that were sent again.", labels=model)
    cpu = CounterMetricFamily(metrics.CPU_SECONDS, "The router's own CPU time.", labels=[metrics.NAMESPACE])
    cpu.add_metric([namespace], time.process_time())
    now = time.monotonic()
    for meter in meters:
        labels = [namespace, meter.model]
        busy.add_metric(labels, meter.busy_seconds(now))
        retries.add_metric(labels, meter.retries)
        for reason, count in meter.spared.items():
            spared.add_metric([*labels, reason], count)
        for name, since in meter.oldest_by_revision().items():
            oldest.add_metric([*labels, name], now - since)
        for pool in meter.pools:
            ejected.add_metric([*labels, pool.revision], len(pool.endpoints) - len(pool.serving))
        for name, tally in meter.tallies.items():
            for outcome, count in tally.outcomes.items():
                requests.add_metric([*labels, name, outcome], count)
            if name != NO_REVISION:
                buckets = list(zip(_BOUNDS, accumulate(tally.latencies), strict=True))
                latency.add_metric([*labels, name], buckets, tally.seconds)
    yield from (requests, latency, oldest, ejected, busy, spared, retries, cpu)
