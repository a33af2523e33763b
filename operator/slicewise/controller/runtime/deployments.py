"""Sums up the pods of one Deployment, from their statuses and their Events."""

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from cachetools import TTLCache

from slicewise.api.schema import Json
from slicewise.api.status import Revision
from slicewise.api.template import Template
from slicewise.controller.runtime.available_gpus import AvailableGpus
from slicewise.kube.client import EVENTS, Kubernetes
from slicewise.policy.gpu.devices import problems
from slicewise.policy.observed import Problem, WorkloadState
from slicewise.policy.status import diagnosis, restarts
from slicewise.shared.pods import container_statuses

# Kubernetes keeps an Event for an hour. The size only bounds memory, should every pod of a large cluster crash.
_EVENT_LIFETIME_SECONDS = 3600
_MAX_CACHED_RESTARTS = 10_000


@dataclass(frozen=True)
class DeploymentObserver:
    kubernetes: Kubernetes
    gpus: AvailableGpus
    _kills: MutableMapping[tuple[str, str], list[Json]] = field(
        default_factory=lambda: TTLCache(_MAX_CACHED_RESTARTS, _EVENT_LIFETIME_SECONDS)
    )

    async def examine(self, deployment: Json, pods: Sequence[Json], now: datetime) -> WorkloadState:
        warnings = await self._warnings([pod for pod in pods if diagnosis.is_stuck(pod, now)])
        state = diagnosis.examine(deployment, pods, warnings, now, await self.kill_events(pods))
        cards = {held.card for held in map(self.gpus.held_by, pods) if held and held.card}
        return replace(state, cards=tuple(sorted(cards)))

    def with_gpu_cause(self, state: WorkloadState, revision: Revision) -> WorkloadState:
        """The scheduler only says "insufficient". If no node has such a GPU at all, the problem says that instead."""
        problem = state.problem
        if problem is None or problem.reason not in (diagnosis.UNSCHEDULABLE, diagnosis.WAITING_FOR_GPU):
            return state
        template = Template.model_validate(revision.template)
        if template.gpu is None or revision.device is None:
            return state
        absence = problems.absence(template.gpu, revision.device, self.gpus.to(template.pod), problem.severity)
        if absence and revision.has_served:  # Such a node was there before, and an autoscaler may be bringing it back.
            absence = replace(absence, severity=problem.severity)
        return replace(state, problem=absence or problem)

    async def refusal_of_leaders(self, workload: Json) -> Problem | None:
        """Explains a LeaderWorkerSet that has no pod. Only its StatefulSet's Events tell of refused pods."""
        metadata = workload["metadata"]
        about = f"involvedObject.kind=StatefulSet,involvedObject.name={metadata['name']},reason=FailedCreate"
        events = await self.kubernetes.find(EVENTS, metadata["namespace"], fieldSelector=about)
        latest = max(events, key=lambda event: event.get("lastTimestamp") or "", default=None)
        return Problem(diagnosis.PODS_REFUSED, latest.get("message", "")) if latest else None

    async def _warnings(self, stuck: list[Json]) -> Mapping[str, str]:
        """Returns by uid the latest warning about one stuck pod. Pods that are stuck together mostly share a cause."""
        if not stuck:
            return {}
        metadata = min((pod["metadata"] for pod in stuck), key=lambda each: each["name"])
        events = await self._events(metadata, "type=Warning,reason!=FailedScheduling")
        latest = max(events, key=lambda event: event.get("lastTimestamp") or "", default=None)
        return {metadata["uid"]: latest.get("message", "")} if latest else {}

    async def kill_events(self, pods: Sequence[Json]) -> dict[str, list[Json]]:
        """Returns by pod uid the Events that say why a container was killed. Each restart is looked up once."""
        found = {}
        for pod in pods:
            uid = pod["metadata"]["uid"]
            runs = filter(None, map(restarts.last_run, container_statuses(pod)))
            if ended := max((run.get("finishedAt") or "" for run in runs), default=None):
                events = self._kills.get((uid, ended))
                if events is None:
                    events = self._kills[uid, ended] = await self._events(pod["metadata"], "reason=Killing")
                found[uid] = events
        return found

    async def _events(self, pod: Json, selector: str) -> list[Json]:
        about = f"involvedObject.uid={pod['uid']},{selector}"
        return await self.kubernetes.find(EVENTS, pod["namespace"], fieldSelector=about)
