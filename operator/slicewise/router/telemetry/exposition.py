"""Turns the meters' counts into Prometheus series at each scrape."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator

from prometheus_client.core import CounterMetricFamily, Metric

from slicewise.router.core.usage import TokenUsage
from slicewise.router.telemetry.family import TextFamily
from slicewise.router.telemetry.meter import NO_REVISION, Meter
from slicewise.shared import metrics
from slicewise.shared.trial import BANDS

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


def families(namespace: str, meters: Collection[Meter]) -> Iterator[TextFamily]:
    cpu = TextFamily("counter", metrics.CPU_SECONDS, "The router's own CPU time.", [metrics.NAMESPACE])
    cpu.add((namespace,), time.process_time())
    yield cpu
    for name, (meaning, read) in _MODEL_COUNTERS.items():
        family = TextFamily("counter", name, meaning, _MODEL_LABELS)
        for meter in meters:
            family.add((namespace, meter.model), read(meter))
        yield family

    spared = TextFamily("counter", metrics.SPARED, "Requests that reached no pod.", [*_MODEL_LABELS, "reason"])
    failovers = TextFamily(
        "counter", metrics.FAILOVERS, "Requests that were sent to another cluster.", [*_MODEL_LABELS, "result"]
    )
    requests = TextFamily("counter", metrics.REQUESTS, "Requests, by outcome.", [*_REVISION_LABELS, metrics.OUTCOME])
    latency = TextFamily("histogram", metrics.LATENCY, "Latency of successes.", _REVISION_LABELS)
    unloaded = TextFamily("counter", metrics.UNLOADED_SECONDS, "Latency of successes on idle pods.", _REVISION_LABELS)
    service = TextFamily("counter", metrics.SERVICE_SECONDS, "Service time of successes.", _REVISION_LABELS)
    oldest = TextFamily("gauge", metrics.OLDEST_SECONDS, "Age of the oldest request in flight.", _REVISION_LABELS)
    ejected = TextFamily("gauge", metrics.EJECTED, "Ready pods that get no requests for now.", _REVISION_LABELS)
    for meter in meters:
        labels = (namespace, meter.model)
        for reason, count in meter.not_forwarded.items():
            spared.add((*labels, reason), count)
        for result, count in meter.failovers.items():
            failovers.add((*labels, result), count)
        for name, since in meter.oldest_by_revision().items():
            oldest.add((*labels, name), time.monotonic() - since)
        for name, count in meter.ejected_pods.items():
            ejected.add((*labels, name), count)
        for name, counts in meter.revisions.items():
            for outcome, count in counts.outcomes.items():
                requests.add((*labels, name, outcome), count)
            if name != NO_REVISION:
                latency.add_latencies((*labels, name), counts.latencies, counts.latency_seconds)
                unloaded.add((*labels, name), counts.unloaded_seconds)
                service.add((*labels, name), counts.service_seconds)
    yield from (spared, failovers, requests, latency, unloaded, service, oldest, ejected)
    yield from _trial_families(namespace, meters)


def token_family(namespace: str, counts: Iterable[tuple[str, str, TokenUsage]]) -> Metric:
    """Users name their keys, so prometheus_client escapes these labels."""
    labels = [*_MODEL_LABELS, metrics.KEY, metrics.KIND]
    family = CounterMetricFamily(metrics.TOKENS, "Tokens, by the name of the API key.", labels=labels)
    for model, key_name, usage in counts:
        family.add_metric([namespace, model, key_name, "prompt"], usage.prompt)
        family.add_metric([namespace, model, key_name, "completion"], usage.completion)
    return family


def _trial_families(namespace: str, meters: Collection[Meter]) -> Iterator[TextFamily]:
    results = TextFamily(
        "counter", metrics.TRIAL_REQUESTS, "Results for rollout gates.", [*_REVISION_LABELS, metrics.OUTCOME]
    )
    latencies = TextFamily(
        "counter", metrics.TRIAL_LATENCIES, "Latencies for rollout gates.", [*_REVISION_LABELS, metrics.BAND]
    )
    for meter in meters:
        for name, trial in meter.trials.items():
            for result, count in trial.results.items():
                results.add((namespace, meter.model, name, result), count)
            for band, count in zip(BANDS, trial.latencies, strict=True):
                latencies.add((namespace, meter.model, name, str(band)), count)
    yield from (results, latencies)
