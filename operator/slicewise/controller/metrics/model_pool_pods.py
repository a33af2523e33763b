"""Asks the ready pods of every ModelPool about their members, once in each tick."""

import asyncio
import statistics
import time
from collections import deque
from dataclasses import dataclass, field

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.service import Key
from slicewise.clients.pods import PodClient
from slicewise.controller.runtime.cache import ClusterCache, ModelPoolScope
from slicewise.kube.client import MODEL_POOLS, PODS
from slicewise.policy.model_pools.scaling import RELOAD_WINDOW
from slicewise.policy.observed import Unknown
from slicewise.shared.pods import is_serving, pod_url
from slicewise_common.members import PoolPodState


@dataclass
class _PolledPod:
    state: PoolPodState
    reloading: deque[tuple[float, float]] = field(default_factory=deque)
    """When it was asked, and the seconds that it had spent on reloads by then."""


class ModelPoolPoller:
    """A pod that does not answer keeps its last state."""

    def __init__(self, client: PodClient, cache: ClusterCache) -> None:
        self._client = client
        self._cache = cache
        self._by_uid: dict[str, _PolledPod] = {}

    def states(self, pool: Key) -> dict[str, PoolPodState | None]:
        """Returns by name the state of each ready pod."""
        polled = {pod["metadata"]["name"]: self._by_uid.get(pod["metadata"]["uid"]) for pod in self._ready_pods(pool)}
        return {name: each.state if each else None for name, each in polled.items()}

    def reload_share(self, pool: Key) -> float | Unknown:
        shares = []
        for polled in filter(None, (self._by_uid.get(pod["metadata"]["uid"]) for pod in self._ready_pods(pool))):
            first_at, first = polled.reloading[0]
            last_at, last = polled.reloading[-1]
            if last_at - first_at > RELOAD_WINDOW.total_seconds() / 2:
                shares.append((last - first) / (last_at - first_at))
        return statistics.fmean(shares) if shares else Unknown("the pods have not been watched for long enough")

    async def refresh(self) -> None:
        pods = {pod["metadata"]["uid"]: pod for key in self._cache.keys(MODEL_POOLS) for pod in self._ready_pods(key)}
        self._by_uid = {uid: polled for uid, polled in self._by_uid.items() if uid in pods}
        await asyncio.gather(*map(self._ask, pods.values()))

    def _ready_pods(self, pool: Key) -> list[Json]:
        return list(filter(is_serving, self._cache.concerning(PODS, ModelPoolScope(pool))))

    async def _ask(self, pod: Json) -> None:
        url = pod_url(pod, names.MODEL_PORT)
        state = await self._client.pool_pod_state(url) if url else None
        if state is None:
            return
        polled = self._by_uid.setdefault(pod["metadata"]["uid"], _PolledPod(state))
        if state.reload_seconds < polled.state.reload_seconds:  # Its server has been restarted.
            polled.reloading.clear()
        polled.state = state
        now = time.monotonic()
        polled.reloading.append((now, state.reload_seconds))
        while now - polled.reloading[0][0] > RELOAD_WINDOW.total_seconds():
            polled.reloading.popleft()
