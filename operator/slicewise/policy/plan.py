"""Makes all of one reconcile's decisions for one service, from what was observed and with no I/O."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from slicewise.api import names
from slicewise.api.rollout_status import RolloutStatus
from slicewise.api.schema import Json
from slicewise.api.service import InferenceService
from slicewise.api.status import Revision, Role, Status
from slicewise.api.traffic import Gateway
from slicewise.policy import adapters, revisions, weights
from slicewise.policy.adapters import AdapterFacts, PodAnnotation
from slicewise.policy.autoscaling.decision import decide
from slicewise.policy.autoscaling.signals import ScalingSignals
from slicewise.policy.experiments import results, reward_store
from slicewise.policy.experiments.reward_store import RewardStore
from slicewise.policy.gpu.sizing import sizing
from slicewise.policy.model_pools import members
from slicewise.policy.observed import Unknown, Workloads
from slicewise.policy.pods import groups, hangs, storage_access
from slicewise.policy.pods.environment import PodEnvironment
from slicewise.policy.rollout import commands
from slicewise.policy.rollout.evidence import StepEvidence
from slicewise.policy.rollout.facts import RolloutFacts
from slicewise.policy.rollout.replay import runs
from slicewise.policy.rollout.replay.evidence import ReplayEvidence
from slicewise.policy.status import conditions, history
from slicewise.policy.status.routing import RoutingState
from slicewise.shared.pods import PodProgress


class EnginePod(NamedTuple):
    """A pod of a custom engine, and each router's report on its replies."""

    pod: Json
    reports: Sequence[PodProgress]


@dataclass(frozen=True)
class Observation:
    """All that a reconcile has observed of one service. Only `plan` sees the whole; each part gets what it needs."""

    environment: PodEnvironment
    scaling: ScalingSignals
    workloads: Workloads
    routing: RoutingState
    evidence: StepEvidence | Unknown = Unknown("this step has not been measured yet")
    replay: ReplayEvidence | Unknown = Unknown("the routers have not been asked about the replay yet")
    ledger: RewardStore | None = None
    """The experiment's rewards, once they have been read."""
    engine_pods: Sequence[EnginePod] = ()
    records: Mapping[str, Json] = field(default_factory=dict)
    """The content of the service's ControllerRevisions, by their names."""
    adapters: AdapterFacts = field(default_factory=AdapterFacts)


class HungPod(NamedTuple):
    pod: Json
    why: str


class PlannedRoute(NamedTuple):
    gateway: Gateway
    has_timeouts: bool
    has_adapters: bool = False
    has_tls: bool = False


@dataclass(frozen=True)
class Plan:
    status: Status
    evictions: list[HungPod]
    route: PlannedRoute | None
    """The HTTPRoute, or None if the service is to have none."""
    request_file: storage_access.RequestFile | None
    pod_annotations: list[PodAnnotation]
    payload_log: storage_access.StorageAccess | None
    group_actions: list[groups.GroupActions]
    delete: list[str]
    """The Deployments of drained revisions. They may go only once the status has been written."""

    @property
    def deployments(self) -> list[Revision]:
        return [revision for revision in self.status.revisions if not revision.model_pool]


def plan(service: InferenceService, observed: Observation, now: datetime) -> Plan:
    status, delete = _next_status(service, observed, now)
    return Plan(
        status=status,
        evictions=list(_hung_pods(observed.engine_pods, service.spec.traffic.timeout_seconds, now)),
        route=_route(service, observed.routing.route_has_timeouts),
        request_file=storage_access.request_file(service.spec, status, observed.environment),
        pod_annotations=list(adapters.pod_annotations(service, observed.adapters)),
        payload_log=storage_access.payload_log(service, status, observed.environment),
        group_actions=[
            groups.actions(each, observed.workloads.of(each.name).groups, now)
            for each in status.revisions
            if each.nodes
        ],
        delete=delete,
    )


def _route(service: InferenceService, has_timeouts: bool) -> PlannedRoute | None:
    traffic = service.spec.traffic
    if traffic.gateway is None:
        return None
    return PlannedRoute(traffic.gateway, has_timeouts, bool(service.spec.adapters), has_tls=traffic.tls is not None)


def _next_status(service: InferenceService, observed: Observation, now: datetime) -> tuple[Status, list[str]]:
    before = service.status
    workloads = adapters.with_canary_checked(service, observed.workloads, observed.adapters)
    recommendation = observed.scaling.recommendation

    # A command and the choice of a GPU size both change which revision is wanted, so they come first.
    size = sizing.review(service, workloads, observed.environment.offers, recommendation, now)
    steered = commands.apply_command(service, workloads, observed.records, now).model_copy(update={"sizing": size})
    service = service.model_copy(update={"status": steered})

    scaled = members.within_pool(service.spec, workloads.pool_replica_limit)
    scaling = decide(scaled, before.scaling, workloads.stable(before), observed.scaling, now)
    planner = revisions.RevisionPlanner(service, workloads, observed.environment, recommendation, now)
    facts = RolloutFacts(workloads, observed.evidence, observed.replay, observed.records)
    in_use, rollout, past = planner.arrange(scaling.replicas, facts)
    draining, delete = revisions.retire(before.draining, in_use, workloads, observed.routing.routed, now)
    serving = [revision for revision in in_use if revision.role not in (Role.PROBE, Role.PREVIOUS)]
    status = Status(
        observed_generation=service.metadata.generation,
        url=observed.routing.url,
        replicas=sum(workloads.of(revision.name).pods for revision in serving),
        ready_replicas=sum(revision.ready_replicas for revision in serving),
        selector=f"{names.SERVICE_LABEL}={service.metadata.name},{names.COMPONENT_LABEL}={names.MODEL_COMPONENT}",
        revisions=in_use,
        draining=draining,
        adapters=adapters.update_status(service, serving, observed.adapters) or None,
        rollout=rollout.rollout and _with_reward_store(rollout.rollout, service),
        replay=runs.plan(service.spec, in_use, rollout.rollout),
        original_uid=service.original_uid or None,
        experiment=results.update_status(service, in_use, observed.ledger, now),
        past_revisions=past,
        command=steered.command,
        refresh=weights.current_refresh(service),
        scaling=scaling,
        sizing=sizing.following(size, in_use[0], rollout.rollout),
    )
    summaries = {
        "conditions": conditions.summarise(
            service, status, workloads, observed.routing, observed.scaling, observed.adapters, now
        ),
        "history": history.extended(before, status, rollout.passed, now),
    }
    return status.model_copy(update=summaries), delete


def _hung_pods(engine_pods: Sequence[EnginePod], timeout_seconds: float, now: datetime) -> Iterator[HungPod]:
    for pod, reports in engine_pods:
        if why := hangs.diagnose(pod, reports, timeout_seconds, now):
            yield HungPod(pod, why)


def _with_reward_store(rollout: RolloutStatus, service: InferenceService) -> RolloutStatus:
    """Gives each step its own store of rewards, since its split differs from the last one's and rewards drift."""
    began = rollout.step_started_at
    name = None
    if began and rollout.step and service.spec.rollout.gates.max_reward_drop is not None:
        name = reward_store.store_name(service.original_uid, rollout.revision, rollout.step, int(began.timestamp()))
    return rollout.model_copy(update={"ledger": name})
