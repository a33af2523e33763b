"""Reading load and canary evidence from Prometheus, once per tick.

Reconciles read only what was fetched here, so a slow Prometheus holds none of them up.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime

from slicewise.api import metrics
from slicewise.api.metrics import Outcome
from slicewise.api.service import Key
from slicewise.clients.prometheus import Prometheus, PrometheusError
from slicewise.policy.observed import Load, Traffic, Unknown

# A range of four scrapes still holds two samples when one scrape fails.
_SCRAPES_PER_WINDOW = 4

Step = tuple[Key, datetime]


class Measurements:
    def __init__(self, prometheus: Prometheus, scrape_seconds: float) -> None:
        self._prometheus = prometheus
        self._window = f"{round(scrape_seconds * _SCRAPES_PER_WINDOW * 1000)}ms"
        self._loads: dict[Key, Load] | Unknown = Unknown("not measured yet")
        self._step = f"{round(scrape_seconds * 1000)}ms"
        self._router_cores: dict[str, float] = {}
        self._traffic: dict[Step, Mapping[str, Traffic] | Unknown] = {}

    def load(self, service: Key) -> Load | Unknown:
        if isinstance(self._loads, Unknown):
            return self._loads
        return self._loads.get(service, Unknown("Prometheus has no recent samples from this namespace's router"))

    def router_cores(self, namespace: str) -> float | Unknown:
        """The most CPU that the namespace's routers together have used of late."""
        return self._router_cores.get(namespace, Unknown("no samples"))

    def traffic(self, service: Key, since: datetime | None) -> Mapping[str, Traffic] | Unknown:
        found = self._traffic.get((service, since)) if since else None
        return Unknown("not measured yet") if found is None else found

    async def refresh(self, steps: Iterable[Step], now: datetime) -> None:
        try:
            self._loads = await self._read_loads()
            self._router_cores = await self._read_router_cores()
        except PrometheusError as error:
            self._loads, self._router_cores = Unknown(str(error)), {}
            self._traffic = dict.fromkeys(steps, self._loads)
            return
        running = list(steps)
        answers = await asyncio.gather(*(self._read_traffic(key, since, now) for key, since in running))
        self._traffic = dict(zip(running, answers, strict=True))

    async def _read_loads(self) -> dict[Key, Load]:
        async def rates(series: str) -> dict[Key, float]:
            promql = f"sum by ({metrics.NAMESPACE}, {metrics.MODEL}) (rate({series}[{self._window}]))"
            return {
                Key(labels.get(metrics.NAMESPACE, ""), labels.get(metrics.MODEL, "")): value
                for labels, value in await self._prometheus.query(promql)
            }

        busy, requests = await rates(metrics.BUSY_SECONDS), await rates(metrics.REQUESTS)
        return {key: Load(busy[key], requests[key]) for key in busy.keys() & requests.keys()}

    async def _read_router_cores(self) -> dict[str, float]:
        cores = f"sum by ({metrics.NAMESPACE}) (rate({metrics.CPU_SECONDS}[{self._window}]))"
        samples = await self._prometheus.query(f"max_over_time({cores}[5m:{self._step}])")
        return {labels.get(metrics.NAMESPACE, ""): value for labels, value in samples}

    async def _read_traffic(self, service: Key, since: datetime, now: datetime) -> Mapping[str, Traffic] | Unknown:
        # Kubernetes allows no quote or backslash in these names, so they cannot break out of the selector.
        selector = f'{{{metrics.NAMESPACE}="{service.namespace}",{metrics.MODEL}="{service.name}"}}'
        window = max(round((now - since).total_seconds()), 1)

        async def increases(series: str, label: str) -> dict[str, dict[str, float]]:
            promql = f"sum by ({metrics.REVISION}, {label}) (increase({series}{selector}[{window}s]))"
            found: dict[str, dict[str, float]] = defaultdict(dict)
            for labels, value in await self._prometheus.query(promql):
                found[labels.get(metrics.REVISION, "")][labels.get(label, "inf")] = value
            return found

        try:
            outcomes = await increases(metrics.REQUESTS, metrics.OUTCOME)
            buckets = await increases(f"{metrics.LATENCY}_bucket", "le")
            ages = await self._prometheus.query(f"max by ({metrics.REVISION}) ({metrics.OLDEST_SECONDS}{selector})")
        except PrometheusError as error:
            return Unknown(str(error))
        oldest = {labels.get(metrics.REVISION): age for labels, age in ages}
        return {
            revision: Traffic(
                ok=counts[Outcome.OK],
                rejected=counts[Outcome.REJECTED],
                # A canary that hangs shows only as clients that give up.
                failed=counts[Outcome.FAILED] + counts[Outcome.ABANDONED],
                latency=sorted((float(bound), count) for bound, count in buckets[revision].items()),
                oldest_seconds=oldest.get(revision, 0),
            )
            for revision, counts in outcomes.items()
            if counts.keys() >= set(Outcome)
        }
