"""Gathers the state of those revisions of a service that a ModelPool serves."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from slicewise.api.service import InferenceService, Key
from slicewise.api.status import Role
from slicewise.controller.metrics.model_pool_pods import ModelPoolPoller
from slicewise.controller.runtime.cache import ClusterCache
from slicewise.policy.model_pools import members
from slicewise.policy.observed import Problem, WorkloadState
from slicewise.workloads.model_pool import config_map_name


@dataclass(frozen=True)
class MemberObserver:
    cache: ClusterCache
    pods: ModelPoolPoller
    refusals: Mapping[Key, Problem]
    """By ConfigMap, why it cannot be written."""

    def workloads(self, service: InferenceService, now: datetime) -> dict[str, WorkloadState]:
        namespace = service.metadata.namespace
        states = {
            each.name: members.workload(each, self._pool(Key(namespace, each.model_pool)), service.spec.model, now)
            for each in service.status.revisions
            if each.model_pool
        }
        for each in service.status.draining:
            if each.model_pool:
                has_pods = bool(self.pods.states(Key(namespace, each.model_pool)))
                states[each.name] = WorkloadState(ready=int(has_pods), model_pool=each.model_pool)
        return states

    def replica_limit(self, service: InferenceService) -> int | None:
        name = service.spec.model_pool
        stable = service.status.revision(Role.STABLE)
        if name is None or (stable and not stable.model_pool):
            return None
        pool = self.cache.model_pool(Key(service.metadata.namespace, name))
        return pool.spec.scaling.replica_limit if pool else 1

    def _pool(self, key: Key) -> members.ObservedModelPool:
        refusal = self.refusals.get(Key(key.namespace, config_map_name(key.name)))
        return members.ObservedModelPool(self.cache.model_pool(key), self.pods.states(key), refusal)
