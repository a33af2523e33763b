"""Sums up the pods of each workload, from the cache, from their Events and from what their servers report."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import filterfalse

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.service import InferenceService, Key
from slicewise.api.status import Revision, Role
from slicewise.controller.metrics.measurements import Measurements
from slicewise.controller.runtime.cache import ClusterCache, Scope
from slicewise.controller.runtime.deployments import DeploymentObserver
from slicewise.controller.service.apply import ApplyResult
from slicewise.controller.service.server_states import ServerStatePoller
from slicewise.kube.client import DEPLOYMENTS, LEADER_WORKER_SETS, PODS
from slicewise.policy.gpu.devices import holdings
from slicewise.policy.observed import Problem, Workloads, WorkloadState
from slicewise.policy.pods import groups, storage_access
from slicewise.policy.status import diagnosis, restarts
from slicewise.shared.groups import groups_of, is_worker
from slicewise.shared.pods import is_terminating, is_unschedulable
from slicewise.workloads import payload_log, request_file
from slicewise.workloads.kinds import kind_of


@dataclass(frozen=True)
class WorkloadObserver:
    deployments: DeploymentObserver
    cache: ClusterCache
    servers: ServerStatePoller
    measurements: Measurements

    async def of_service(self, service: InferenceService, last: ApplyResult, now: datetime) -> Workloads:
        revisions = service.status.revisions
        # A revision is pinned in the same write that calls it ready, or a second pod could load other weights.
        unpinned = {each.name for each in revisions if each.pin and not each.pin.version}
        await self.servers.ask_newly_ready(self.cache.concerning(PODS, service.key), unpinned)
        states = await self._states(service.key, now)
        for workload in filterfalse(is_terminating, self.cache.concerning(LEADER_WORKER_SETS, service.key)):
            states[workload["metadata"]["name"]] = await self._of_groups(service, workload, now)
        for revision in revisions:
            if state := states.get(revision.name):
                restart = restarts.latest(state.restart, last.evictions.get(revision.name))
                states[revision.name] = replace(self.deployments.with_gpu_cause(state, revision), restart=restart)
        for name, problem in last.refusals.items():
            states[name] = replace(states.get(name, WorkloadState()), problem=problem)
        pods = self.cache.with_workers(service.key)
        cause = last.request_file_refusal or await self._storage_pod_problem(service.key, request_file.key, now)
        log_cause = last.payload_log_refusal or await self._storage_pod_problem(service.key, payload_log.key, now)
        return Workloads(
            states,
            has_terminating_pods=any(diagnosis.is_shutting_down(pod, now) for pod in pods),
            is_room_wanted=self._is_room_wanted(service.status.revision(Role.PREVIOUS)),
            request_file_problem=cause and storage_access.request_file_problem(cause),
            payload_log_problem=log_cause,
        )

    async def of_router(self, namespace: str, now: datetime) -> WorkloadState:
        states = await self._states(namespace, now)
        return states.get(names.ROUTER_NAME, WorkloadState())

    def _is_room_wanted(self, previous: Revision | None) -> bool:
        """Any GPU will do, since a pool can repartition one. A pod that waits for a GPU gains nothing from a CPU."""
        if previous is None:
            return False
        waiting = [pod for pod in self.cache.all(PODS) if is_unschedulable(pod) and not is_terminating(pod)]
        return any(holdings.asks_for_gpu(pod) == (previous.device is not None) for pod in waiting)

    async def _states(self, scope: Scope, now: datetime) -> dict[str, WorkloadState]:
        pods = self.cache.concerning(PODS, scope)
        states = {}
        for deployment in self.cache.concerning(DEPLOYMENTS, scope):
            if is_terminating(deployment):
                continue
            own = kind_of(deployment).pods(deployment, pods)
            state = self.servers.describe(await self.deployments.examine(deployment, own, now), own)
            if not self.measurements.out_of_memory.isdisjoint(map(Key.of, own)):
                state = replace(state, weights_mib_at_oom=state.weights_mib_at_oom or 0)
            states[deployment["metadata"]["name"]] = state
        return states

    async def _of_groups(self, service: InferenceService, workload: Json, now: datetime) -> WorkloadState:
        members = kind_of(workload).pods(workload, self.cache.with_workers(service.key))
        admitted = list(filterfalse(groups.is_gated, members))
        leaders = list(filterfalse(is_worker, admitted))
        of_leaders = self.servers.describe(await self.deployments.examine(workload, leaders, now), leaders)
        of_workers = await self.deployments.examine(workload, list(filter(is_worker, admitted)), now)
        last_failure = None
        if workload["spec"]["replicas"]:
            name = workload["metadata"]["name"]
            last_failure = next((each.group_failure for each in service.status.revisions if each.name == name), None)
            if not members:
                of_leaders = replace(of_leaders, problem=await self.deployments.refusal_of_leaders(workload))
        kills = await self.deployments.kill_events(admitted)
        return groups.summarise(of_leaders, of_workers, groups_of(members), kills, last_failure, now)

    async def _storage_pod_problem(self, service: Key, key_of: Callable[[Key], Key], now: datetime) -> Problem | None:
        deployment = self.cache.get(DEPLOYMENTS, key_of(service))
        if deployment is None:
            return None
        pods = kind_of(deployment).pods(deployment, self.cache.storage_pods(service))
        return (await self.deployments.examine(deployment, pods, now)).problem
