"""A backend is all the pods of one model, with the state that balancing keeps between requests."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from slicewise.router.balancing import health, stalls
from slicewise.router.balancing.failover import Failover
from slicewise.router.balancing.retries import RetryBudget
from slicewise.router.balancing.split import TrafficSplit
from slicewise.router.core.endpoint import Endpoint, ModelPod
from slicewise.router.discovery.service import RoutingConfig
from slicewise.router.telemetry.meter import Meter


class Backend:
    def __init__(self, meter: Meter, retry_reserve: int, request_held: asyncio.Event) -> None:
        """`request_held` is signalled whenever a request begins to wait for a pod."""
        self.model = meter.model
        self.meter = meter
        self.split = TrafficSplit(self.model)
        self.retry_budget = RetryBudget(retry_reserve)
        self.low_priority_lock = asyncio.Lock()
        self.failover: Failover | None = None
        self.expects_pods = False
        self.scales_to_zero = False
        self.timeout = 0.0
        self.wake_up_timeout = 0.0
        self._changed = asyncio.Event()
        self._request_held = request_held

    @property
    def endpoints(self) -> list[Endpoint]:
        return [endpoint for pool in self.split.pools for endpoint in pool.endpoints]

    def configure(self, service: RoutingConfig, timeout: float) -> None:
        self.split = self.split.updated(service)
        self.expects_pods = service.expects_pods
        self.scales_to_zero = service.scales_to_zero
        self.timeout = timeout
        self.wake_up_timeout = max(timeout, service.wake_up_seconds)
        self.meter.track_revisions([pool.revision for pool in self.split.pools], self.split.compared_revisions)

    def update_pods(self, pods: Mapping[str | None, list[ModelPod]], now: float) -> None:
        self.split.update_pods(pods, now)
        for pool in self.split.pools:
            health.update_penalties(pool, now)
        _signal(self._changed)

    def close(self) -> None:
        """Fails the requests that wait for a pod, when the service has been deleted."""
        self.expects_pods = False
        _signal(self._changed)

    def review(self, now: float) -> None:
        for pool in self.split.pools:
            health.review(pool, now)
        stalls.record_overdue(self.meter.in_flight, self.timeout, now)

    def backlog(self, now: float) -> int:
        serving_pods = sum(len(pool.serving) for pool in self.split.pools if pool is not self.split.previous)
        return self.meter.demand.backlog(len(self.meter.in_flight), serving_pods, now)

    def update_gauges(self) -> None:
        self.meter.ejected_pods = {pool.revision: len(pool.endpoints) - len(pool.serving) for pool in self.split.pools}

    async def hold(self, seconds: float) -> None:
        """Waits for a change, and meanwhile asks the operator for a pod."""
        with self.asking_for_pod():
            await self.wait_for_change(seconds)

    @contextmanager
    def asking_for_pod(self) -> Iterator[None]:
        self.meter.demand.held += 1
        _signal(self._request_held)
        try:
            yield
        finally:
            self.meter.demand.held -= 1

    async def wait_for_change(self, seconds: float) -> None:
        """Waits until the service or its pods may have changed, but no longer than `seconds`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()


def _signal(event: asyncio.Event) -> None:
    """Wakes the tasks that are waiting now, and none that come later."""
    event.set()
    event.clear()
