"""Gathers the facts about one ModelPool, and changes nothing."""

from dataclasses import dataclass
from datetime import datetime

from slicewise.api.model_pool import ModelPool
from slicewise.api.service import Key
from slicewise.api.status import Revision
from slicewise.controller.metrics.measurements import Measurements
from slicewise.controller.metrics.model_pool_pods import ModelPoolPoller
from slicewise.controller.runtime.cache import ClusterCache, ModelPoolScope
from slicewise.controller.runtime.deployments import DeploymentObserver
from slicewise.controller.runtime.environments import PodEnvironments
from slicewise.kube.client import DEPLOYMENTS, PODS
from slicewise.policy.model_pools import pods
from slicewise.policy.model_pools.plan import ModelPoolFacts
from slicewise.policy.model_pools.scaling import PoolDemand, PoolTraffic
from slicewise.policy.observed import Unknown, WorkloadState


@dataclass(frozen=True)
class ModelPoolObserver:
    cache: ClusterCache
    environments: PodEnvironments
    deployments: DeploymentObserver
    measurements: Measurements
    poller: ModelPoolPoller

    async def observe(self, pool: ModelPool, now: datetime) -> ModelPoolFacts:
        members = self._members(pool.key)
        spreads = ((revision.replicas, key.name) for key, revisions in members.items() for revision in revisions)
        return ModelPoolFacts(
            environment=await self.environments.of(pool),
            workload=await self._workload(pool, now),
            demand=PoolDemand(
                self._traffic(members), self.poller.reload_share(pool.key), max(spreads, default=(0, ""))
            ),
            members=len(members),
        )

    def _members(self, pool: Key) -> dict[Key, list[Revision]]:
        found = {
            service.key: [revision for revision in service.status.revisions if revision.model_pool == pool.name]
            for service in self.cache.services()
            if service.metadata.namespace == pool.namespace
        }
        return {key: revisions for key, revisions in found.items() if revisions}

    def _traffic(self, members: dict[Key, list[Revision]]) -> PoolTraffic | Unknown:
        """A new member has no series yet. Only if none has any is the pool's load unknown."""
        loads = {key: self.measurements.load(key) for key in members}
        known = {key: load for key, load in loads.items() if not isinstance(load, Unknown)}
        if members and not known:
            return Unknown("Prometheus knows of none of its members")
        served = (load.revisions.get(revision.name) for key, load in known.items() for revision in members[key])
        busy_pods = sum(each.service_time for each in served if each)
        return PoolTraffic(sum(load.request_rate for load in known.values()), busy_pods)

    async def _workload(self, pool: ModelPool, now: datetime) -> WorkloadState:
        deployment = self.cache.get(DEPLOYMENTS, Key(pool.metadata.namespace, pods.deployment_name(pool.metadata.name)))
        if deployment is None:
            return WorkloadState()
        state = await self.deployments.examine(deployment, self.cache.concerning(PODS, ModelPoolScope(pool.key)), now)
        chosen = pool.status.pods
        return self.deployments.with_gpu_cause(state, pods.as_revision(pool, chosen)) if chosen else state
