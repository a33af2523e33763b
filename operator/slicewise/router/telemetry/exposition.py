"""Turns the meters' counts into Prometheus series at each scrape."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from slicewise.router.core.usage import TokenUsage
from slicewise.router.telemetry.meter import NO_REVISION, Meter
from slicewise.shared import metrics
from slicewise.shared.trial import BANDS

_BOUNDS = [*map(str, metrics.LATENCY_BUCKETS), "+Inf"]
_MODEL_LABELS = [metrics.NAMESPACE, metrics.MODEL]
_REVISION_LABELS = [*_MODEL_LABELS, metrics.REVISION]
_MODEL_COUNTERS: dict[str, tuple[str, Callable[[Meter], float]]] = {
    metrics.BUSY_SECONDS: (
        "Its rate is the mean number of requests in flight.",
        lambda meter: meter.busy_seconds(time.monotonic()),
    ),
    metrics.LOW_PRIORITY: ("Requests that asked for only idle capacity.", lambda meter: meter.low_priority),
    metrics.RETRIES: ("Requests that were sent again.", lambda meter: meter.retries),
    metrics.ARRIVALS: ("Requests that wanted a pod.", lambda meter: meter.demand.arrivals),
    metrics.BURST_RATE: (
        "Divided by arrivals, the request rate within bursts.",
        lambda meter: meter.demand.burst_rate_sum,
    ),
    metrics.MISSED: ("Requests that waited too long, or found no room.", lambda meter: meter.demand.missed),
    metrics.TOO_SLOW: ("Requests that would miss the objective even alone.", lambda meter: meter.demand.too_slow),
    metrics.WAITED_SECONDS: ("Its rate is the mean number waiting.", lambda meter: meter.demand.waited_seconds),
}


def families(namespace: str, meters: Collection[Meter]) -> Iterator[Metric]:
    cpu = CounterMetricFamily(metrics.CPU_SECONDS, "The router's own CPU time.", labels=[metrics.NAMESPACE])
    cpu.add_metric([namespace], time.process_time())
    yield cpu
    for name, (meaning, read) in _MODEL_COUNTERS.items():
        family = CounterMetricFamily(name, meaning, labels=_MODEL_LABELS)
        for meter in meters:
            family.add_metric([namespace, meter.model], read(meter))
        yield family

    spared = CounterMetricFamily(metrics.SPARED, "Requests that reached no pod.", labels=[*_MODEL_LABELS, "reason"])
    failovers = CounterMetricFamily(
        metrics.FAILOVERS, "Requests that were sent to another cluster.", labels=[*_MODEL_LABELS, "result"]
    )
    requests = CounterMetricFamily(
        metrics.REQUESTS, "Requests, by outcome.", labels=[*_REVISION_LABELS, metrics.OUTCOME]
    )
    latency = HistogramMetricFamily(metrics.LATENCY, "Latency of successes.", labels=_REVISION_LABELS)
    unloaded = CounterMetricFamily(
        metrics.UNLOADED_SECONDS, "Latency of successes on idle pods.", labels=_REVISION_LABELS
    )
    service = CounterMetricFamily(metrics.SERVICE_SECONDS, "Service time of successes.", labels=_REVISION_LABELS)
    oldest = GaugeMetricFamily(metrics.OLDEST_SECONDS, "Age of the oldest request in flight.", labels=_REVISION_LABELS)
    ejected = GaugeMetricFamily(metrics.EJECTED, "Ready pods that get no requests for now.", labels=_REVISION_LABELS)
    for meter in meters:
        labels = [namespace, meter.model]
        for reason, count in meter.not_forwarded.items():
            spared.add_metric([*labels, reason], count)
        for result, count in meter.failovers.items():
            failovers.add_metric([*labels, result], count)
        for name, since in meter.oldest_by_revision().items():
            oldest.add_metric([*labels, name], time.monotonic() - since)
        for name, count in meter.ejected_pods.items():
            ejected.add_metric([*labels, name], count)
        for name, counts in meter.revisions.items():
            for outcome, count in counts.outcomes.items():
                requests.add_metric([*labels, name, outcome], count)
            if name != NO_REVISION:
                buckets = list(zip(_BOUNDS, accumulate(counts.latencies), strict=True))
                latency.add_metric([*labels, name], buckets, counts.latency_seconds)
                unloaded.add_metric([*labels, name], counts.unloaded_seconds)
                service.add_metric([*labels, name], counts.service_seconds)
    yield from (spared, failovers, requests, latency, unloaded, service, oldest, ejected)
    yield from _trial_families(namespace, meters)


def token_family(namespace: str, counts: Iterable[tuple[str, str, TokenUsage]]) -> Metric:
    labels = [*_MODEL_LABELS, metrics.KEY, metrics.KIND]
    family = CounterMetricFamily(metrics.TOKENS, "Tokens, by the name of the API key.", labels=labels)
    for model, key_name, usage in counts:
        family.add_metric([namespace, model, key_name, "prompt"], usage.prompt)
        family.add_metric([namespace, model, key_name, "completion"], usage.completion)
    return family


def _trial_families(namespace: str, meters: Collection[Meter]) -> Iterator[Metric]:
    results = CounterMetricFamily(
        metrics.TRIAL_REQUESTS, "Results for rollout gates.", labels=[*_REVISION_LABELS, metrics.OUTCOME]
    )
    latencies = CounterMetricFamily(
        metrics.TRIAL_LATENCIES, "Latencies for rollout gates.", labels=[*_REVISION_LABELS, metrics.BAND]
    )
    for meter in meters:
        for name, trial in meter.trials.items():
            for result, count in trial.results.items():
                results.add_metric([namespace, meter.model, name, result], count)
            for band, count in zip(BANDS, trial.latencies, strict=True):
                latencies.add_metric([namespace, meter.model, name, str(band)], count)
    yield from (results, latencies)
