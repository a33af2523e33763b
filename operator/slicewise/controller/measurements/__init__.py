"""Reading Prometheus once per tick, with the same few queries however many services there are.

Reconciles read only what was fetched here, so a slow Prometheus holds none of them up.
"""

import asyncio
from collections.abc import Awaitable, Collection, Mapping
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

from slicewise.api.schema import Json
from slicewise.api.service import Key
from slicewise.clients.prometheus import Prometheus, PrometheusError
from slicewise.controller.measurements import evidence, gpus, load
from slicewise.controller.measurements.queries import Queries
from slicewise.policy.observed import Load, Traffic, Unknown

_Found = TypeVar("_Found")
_NOT_YET = Unknown("not measured yet")


class Wanted(NamedTuple):
    steps: dict[Key, datetime]
    objectives: dict[Key, str]
    queries: dict[Key, str]
    has_gpu_metrics: bool

    @classmethod
    def by(cls, services: Collection[Json]) -> "Wanted":
        steps, objectives, types = {}, {}, set()
        queries: dict[Key, str] = {}
        for body in services:
            key = Key.of(body)
            if since := body.get("status", {}).get("rollout", {}).get("stepStartedAt"):
                steps[key] = datetime.fromisoformat(since)
            if latency := body["spec"].get("slo", {}).get("latency"):
                objectives[key] = latency
            for metric in body["spec"].get("scaling", {}).get("metrics", []):
                types.add(metric["type"])
                queries |= {key: metric["query"]} if "query" in metric else {}
        return cls(steps, objectives, queries, not types.isdisjoint(gpus.TYPES))


class Measurements:
    def __init__(self, prometheus: Prometheus, scrape_seconds: float) -> None:
        self.taken = datetime.now(UTC)
        self._prometheus = prometheus
        self._scrape_seconds = scrape_seconds
        self._queries = Queries(prometheus)
        self._steps: dict[Key, datetime] = {}
        self._loads: dict[Key, Load] | Unknown = _NOT_YET
        self._cores: dict[str, float] | Unknown = _NOT_YET
        self._traffic: dict[Key, dict[str, Traffic]] | Unknown = _NOT_YET
        self._gpus: gpus.Readings | Unknown = _NOT_YET
        self._answers: dict[Key, float | Unknown] = {}

    def load(self, service: Key) -> Load | Unknown:
        if isinstance(self._loads, Unknown):
            return self._loads
        return self._loads.get(service, Unknown("Prometheus has no recent samples from this namespace's router"))

    def router_cores(self, namespace: str) -> float | Unknown:
        """The most CPU that the namespace's routers together have used of late."""
        return self._cores if isinstance(self._cores, Unknown) else self._cores.get(namespace, _NOT_YET)

    def traffic(self, service: Key, since: datetime | None) -> Mapping[str, Traffic] | Unknown:
        if since is None or self._steps.get(service) != since:
            return _NOT_YET
        return self._traffic if isinstance(self._traffic, Unknown) else self._traffic.get(service, {})

    def readings(self, service: Key, ready_pods: Collection[Key]) -> dict[str, float | Unknown]:
        found = {kind: gpus.total(self._gpus, kind, ready_pods) for kind in gpus.TYPES}
        return found | {"Query": self._answers.get(service, _NOT_YET)}

    async def refresh(self, wanted: Wanted, now: datetime) -> None:
        prometheus, scrape = self._prometheus, self._scrape_seconds
        loads = await _or_unknown(load.read(prometheus, scrape, wanted.objectives))
        if isinstance(loads, Unknown):  # The other queries would each wait out the same fault.
            self._cores = self._traffic = self._gpus = loads
            self._answers = dict.fromkeys(wanted.queries, loads)
        else:
            self._cores, self._traffic, self._gpus, self._answers = await asyncio.gather(
                _or_unknown(load.read_router_cores(prometheus, scrape)),
                _or_unknown(evidence.read(prometheus, wanted.steps, now)),
                _or_unknown(gpus.read(prometheus, is_wanted=wanted.has_gpu_metrics)),
                self._queries.read(wanted.queries),
            )
        self._loads, self._steps, self.taken = loads, wanted.steps, now


async def _or_unknown(reading: Awaitable[_Found]) -> _Found | Unknown:
    try:
        return await reading
    except PrometheusError as error:
        return Unknown(str(error))
