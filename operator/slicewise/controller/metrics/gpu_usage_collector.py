"""Exports each service's use and cost of GPUs among the operator's own metrics."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from time import monotonic

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from slicewise.api import names
from slicewise.api.service import Key
from slicewise.controller.metrics.measurements import Measurements
from slicewise.controller.runtime.available_gpus import AvailableGpus
from slicewise.controller.runtime.cache import ClusterCache
from slicewise.kube.client import INFERENCE_SERVICES, MODEL_POOLS, NODES, PODS
from slicewise.policy.autoscaling.signals import ServiceLoad
from slicewise.policy.gpu.devices import nodes
from slicewise.policy.gpu.devices.accounting import GpuAccount, GpuReplica, PodGpuUsage, accounts
from slicewise.policy.gpu.devices.hardware import share_of
from slicewise.shared import metrics

_LABELS = [metrics.NAMESPACE, metrics.MODEL]
# A ModelPool is billed as a whole, under a name that no service can have.
_POOL_PREFIX = "modelpool/"
# These are in the order of GpuAccount's fields.
_GAUGES = (
    ("gpu_share", "The GPUs that its pods hold; a slice counts as its part of one."),
    ("gpu_utilization_ratio", "The utilization of the GPUs that its pods hold."),
    ("gpu_power_watts", "Its estimated part of the power of its GPUs."),
    ("cost_per_hour", "Its share of GPUs times the pool's price."),
    ("cost_per_thousand_requests", "Its cost of a thousand requests, at the present rate."),
)
_COUNTERS: Sequence[tuple[str, str, Callable[[GpuAccount], float | None]]] = (
    ("gpu_seconds", "Its share of GPUs, over time.", lambda account: account.gpus),
    ("gpu_energy_joules", "Its estimated power, over time.", lambda account: account.watts),
    ("cost", "Its cost, over time.", lambda account: account.cost_per_hour and account.cost_per_hour / 3600),
)


class GpuUsageCollector:
    def __init__(self, cache: ClusterCache, measurements: Measurements, gpus: AvailableGpus) -> None:
        self._gpus = gpus
        self._cache = cache
        self._measurements = measurements
        self._accounts: dict[Key, GpuAccount] = {}
        self._totals: dict[Key, dict[str, float]] = {}
        self._updated = monotonic()

    def update(self) -> None:
        services = set(self._cache.keys(INFERENCE_SERVICES))
        pool_keys = {Key(namespace, _POOL_PREFIX + name) for namespace, name in self._cache.keys(MODEL_POOLS)}
        self._add_to_totals(services | pool_keys)
        telemetry = self._measurements.gpus
        usages = [
            PodGpuUsage(pod, node, gpu, self._share(node, profile), use)
            for pod, node, gpu, profile, use in telemetry.users
            if use is not None
        ]
        loads = {key: self._measurements.load(key) for key in services}
        rates = {key: load.request_rate for key, load in loads.items() if isinstance(load, ServiceLoad)}
        self._accounts = accounts(self._replicas(), usages, telemetry.watts, rates)

    def _add_to_totals(self, services: set[Key]) -> None:
        """Counts the time since the last update at that update's rates, and forgets deleted services."""
        seconds = monotonic() - self._updated
        self._updated += seconds
        self._totals = {key: totals for key, totals in self._totals.items() if key in services}
        for key in services & self._accounts.keys():
            totals = self._totals.setdefault(key, defaultdict(float))
            for name, _, read in _COUNTERS:
                rate = read(self._accounts[key])
                if rate is not None:
                    totals[name] += rate * seconds

    def collect(self) -> Iterator[Metric]:
        for index, (name, meaning) in enumerate(_GAUGES):
            gauge = GaugeMetricFamily(f"slicewise_{name}", meaning, labels=_LABELS)
            for key, account in self._accounts.items():
                value = account[index]
                if value is not None:
                    gauge.add_metric(key, value)
            yield gauge
        for name, meaning, _ in _COUNTERS:
            counter = CounterMetricFamily(f"slicewise_{name}", meaning, labels=_LABELS)
            for key, totals in self._totals.items():
                if name in totals:
                    counter.add_metric(key, totals[name])
            yield counter

    def _replicas(self) -> Iterator[GpuReplica]:
        for pod in self._cache.all(PODS):
            if held := self._gpus.held_by(pod):
                key = Key.of(pod)
                labels = pod["metadata"]["labels"]
                owner = labels.get(names.SERVICE_LABEL) or _POOL_PREFIX + labels.get(names.MODEL_POOL_LABEL, "")
                price = self._gpus.supply.prices.get(pod["spec"]["nodeName"])
                yield GpuReplica(key, Key(key.namespace, owner), held.gpus, price)

    def _share(self, node: str, kind: str) -> float:
        body = self._cache.get(NODES, Key("", node))
        return share_of(kind, nodes.card(body) if body else None)
