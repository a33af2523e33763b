"""Moves replicas without losing capacity.

An annotation on a pod makes the service's controller add a replica. The pod is evicted once that replica is ready.
"""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.service import Key
from slicewise.controller.runtime.cache import ClusterCache
from slicewise.controller.runtime.writer import Writer
from slicewise.kube.client import INFERENCE_SERVICES, PODS, ApiError
from slicewise.policy.gpu.mig.pool_plan import PodMove
from slicewise.policy.gpu.planner.model import Disruption
from slicewise.policy.pods import spreading
from slicewise.shared.pods import is_serving, is_terminating

log = logging.getLogger(__name__)

# The pod is gone, was replaced, or is protected by a disruption budget for now. The next reconcile tries again.
_EXPECTED_STATUSES = (404, 409, 429)


@dataclass(frozen=True)
class PodMover:
    cache: ClusterCache
    writer: Writer

    async def move(self, moves: Mapping[Key, PodMove]) -> None:
        """A pod that is not among the moves loses its annotation."""
        by_revision: dict[Key, list[Json]] = defaultdict(list)
        for pod in self.cache.all(PODS):
            if is_terminating(pod) or not (moves or spreading.is_moving(pod)):
                continue
            key = Key.of(pod)
            by_revision[Key(key.namespace, pod["metadata"]["labels"].get(names.REVISION_LABEL, ""))].append(pod)
            move = moves.get(key)
            why = move.why if move and move.disruption is Disruption.MOVED else None
            await self.writer.set_pod_metadata(pod, "annotations", names.MOVE_ANNOTATION, why)
        evictions = {key: move for key, move in moves.items() if move.is_evicted}
        for revision, pods in by_revision.items():
            await self._evict_surplus(revision, pods, evictions)

    async def evict(self, pod: Json, why: str) -> None:
        try:
            await self.writer.kubernetes.evict(pod)
            log.info("evicted %s: %s", Key.of(pod), why)
        except ApiError as error:
            if error.status not in _EXPECTED_STATUSES:
                log.warning("cannot evict %s: %s", Key.of(pod), error)

    async def _evict_surplus(self, revision: Key, pods: list[Json], moves: Mapping[Key, PodMove]) -> None:
        """A pod that is not ready may yet recover, so it is evicted only if its replacement at least has a node."""
        leaving = sorted((pod for pod in pods if Key.of(pod) in moves), key=Key.of)
        if not leaving:
            return
        replicas = self._desired_replicas(revision, leaving[0])
        must_remain = {Disruption.MOVED: replicas, Disruption.PAUSED: 1, Disruption.PREEMPTED: 0}
        ready = sum(map(is_serving, pods))
        scheduled = sum(bool(pod["spec"]["nodeName"]) for pod in pods)
        for pod in leaving:
            move = moves[Key.of(pod)]
            if (ready if is_serving(pod) else scheduled) > must_remain[move.disruption]:
                ready -= is_serving(pod)
                scheduled -= 1
                await self.evict(pod, move.why)

    def _desired_replicas(self, revision: Key, pod: Json) -> int:
        pool = self.cache.model_pool(Key(revision.namespace, pod["metadata"]["labels"].get(names.MODEL_POOL_LABEL, "")))
        if pool and pool.status.scaling:
            return pool.status.scaling.replicas
        service = Key(revision.namespace, pod["metadata"]["labels"].get(names.SERVICE_LABEL, ""))
        listed = (self.cache.get(INFERENCE_SERVICES, service) or {}).get("status", {}).get("revisions", [])
        return next((int(each["replicas"]) for each in listed if each["name"] == revision.name), 1)
