"""Sums a service up in conditions, by the kstatus conventions that Flux reads."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from slicewise.api.rollout_status import Awaited, Phase, RolloutStatus
from slicewise.api.service import InferenceService, Key
from slicewise.api.status import Condition, ConditionType, Revision, Role, Status
from slicewise.policy import weights
from slicewise.policy.adapters import AdapterFacts
from slicewise.policy.autoscaling import decision, targets
from slicewise.policy.autoscaling.signals import ScalingSignals
from slicewise.policy.observed import Problem, Severity, Unknown, Workloads
from slicewise.policy.status import adapters, fallbacks, next_steps, payload_log, restarts, rollout_summary
from slicewise.policy.status.next_steps import ServiceCommands
from slicewise.policy.status.routing import RoutingState

# A Gateway's controller judges a route within seconds, and a cloud's within minutes.
_ROUTE_ACCEPTANCE_TIMEOUT = timedelta(minutes=5)
_ACCEPTED = "the Gateway has the route"
_ACCEPTED_WITH_OWN_TIMEOUT = f"{_ACCEPTED}, but keeps its own timeout, which may cut long requests and wake-ups short"


class Cause(NamedTuple):
    reason: str
    message: str
    stalls: bool = False
    subject: str | None = None


def summarise(
    service: InferenceService,
    status: Status,
    workloads: Workloads,
    routing: RoutingState,
    signals: ScalingSignals,
    adapter_facts: AdapterFacts,
    now: datetime,
) -> list[Condition]:
    """Returns the conditions for the new `status`, which is complete but for them."""
    # These revisions serve no requests, so their problems are not the service's.
    serving = [each for each in status.revisions if each.role not in (Role.PROBE, Role.PREVIOUS)]
    status = status.model_copy(update={"revisions": serving})
    commands = ServiceCommands.of(service.key, service.spec.traffic)
    causes = _causes(status, workloads, routing) + _route_causes(service.status, routing, now)
    causes = [_with_next_steps(cause, commands, status) for cause in causes]
    stall = next((cause for cause in causes if cause.stalls), None)
    work = None if stall else next(iter(causes), None)
    idle = not any(revision.replicas for revision in status.revisions)
    why_idle = "a request will wake it" if service.spec.may_sleep else "spec.replicas is 0"
    settled = Cause("ScaledToZero", why_idle) if idle else Cause("Serving", "every replica is ready")
    is_ready = _can_answer(service, status, workloads, routing) and routing.has_its_secrets
    findings = {
        ConditionType.READY: (is_ready, stall or work or settled),
        ConditionType.RECONCILING: (work is not None, work or stall or settled),
        ConditionType.STALLED: (stall is not None, stall or work or settled),
        ConditionType.SCALING_ACTIVE: _scaling(service, signals),
    }
    limit = status.scaling and decision.scaling_limit(service.spec, status.scaling, workloads.stable(status), signals)
    if limit:
        findings[ConditionType.SCALING_LIMITED] = True, Cause(limit.reason, limit.message)
    if service.spec.traffic.gateway:
        problem = routing.route_problem
        accepted = Cause("Accepted", _ACCEPTED if routing.route_has_timeouts else _ACCEPTED_WITH_OWN_TIMEOUT)
        explanation = Cause(problem.reason, problem.message) if problem else accepted
        findings[ConditionType.PUBLISHED] = problem is None, explanation
    if service.spec.traffic.payload_log and (
        failure := payload_log.problem(commands, workloads.payload_log_problem, routing.payload_log_failure)
    ):
        findings[ConditionType.PAYLOAD_LOG_FAILING] = True, Cause(failure.reason, failure.message)
    if restart := restarts.recent(status.revisions, now):
        findings[ConditionType.POD_RESTARTED] = True, Cause(restart.reason, f"{restart.pod}: {restart.message}")
    for kind, reason, why in weights.findings(status.revisions):
        findings[kind] = True, Cause(reason, why)
    if message := fallbacks.describe(status.revisions):
        findings[ConditionType.FAST_PATH_FALLBACK] = True, Cause("CheckFailed", message)
    if status.adapters:
        summary = adapters.summarise(status.adapters, serving, adapter_facts, commands)
        findings[ConditionType.ADAPTERS_READY] = summary.is_ready, Cause(summary.reason, summary.message)
    return with_times(service.status.conditions, findings, service.metadata.generation, now)


def suspended(key: Key, before: Status, problem: Problem, generation: int, now: datetime) -> Status:
    """Returns the status of a service for which no plan can be made. What is running stays as it is."""
    cause = _with_next_steps(Cause(problem.reason, problem.message), ServiceCommands.of(key), before)
    ready = before.condition(ConditionType.READY)
    findings = {
        ConditionType.READY: (ready is not None and ready.status == "True", cause),
        ConditionType.STALLED: (True, cause),
    }
    conditions = with_times(before.conditions, findings, generation, now)
    return before.model_copy(update={"observed_generation": generation, "conditions": conditions})


def with_times(
    before: Sequence[Condition],
    findings: dict[ConditionType, tuple[bool, Cause]],
    generation: int,
    now: datetime,
) -> list[Condition]:
    since = {(last.type, str(last.status)): last.last_transition_time for last in before}
    return [
        Condition(
            type=kind,
            status="True" if holds else "False",
            reason=cause.reason,
            message=cause.message,
            last_transition_time=since.get((kind, str(holds)), now),
            observed_generation=generation,
            subject=cause.subject,
        )
        for kind, (holds, cause) in findings.items()
    ]


def _with_next_steps(cause: Cause, commands: ServiceCommands, status: Status) -> Cause:
    steps = next_steps.for_condition(commands, status, cause.reason, cause.subject)
    return cause._replace(message=next_steps.appended(cause.message, steps))


def _can_answer(service: InferenceService, status: Status, workloads: Workloads, routing: RoutingState) -> bool:
    """Returns whether stable and every variant can be reached. A canary is not needed for that."""
    if service.spec.replicas == 0:
        return True

    def will_wake(revision: Revision) -> bool:
        return service.spec.may_sleep and not workloads.of(revision.name).problem

    arms = [revision for revision in status.revisions if revision.role is not Role.CANARY]
    served = {
        revision.variant for revision in arms if revision.ready_replicas or not revision.replicas or will_wake(revision)
    }
    return bool(routing.router.ready and status.url) and served == {revision.variant for revision in arms}


def _causes(status: Status, workloads: Workloads, routing: RoutingState) -> list[Cause]:
    """Returns all that keeps the service from being settled, the most important first."""
    causes = []
    in_use = {revision.name: workloads.of(revision.name) for revision in status.revisions}
    rollout = status.rollout
    stable = status.revision(Role.STABLE)
    # Going back is the remedy for whatever is wrong with stable, so that must not stall it.
    outgoing = stable.name if stable and rollout and rollout.phase is Phase.ROLLING_BACK else None
    for name, workload in (in_use | {next_steps.ROUTER: routing.router}).items():
        if (problem := workload.problem) and name != outgoing:
            stalls = problem.severity > Severity.PASSING and not workload.ready
            causes.append(Cause(problem.reason, f"{name}: {problem.message}", stalls, subject=name))
    for problem in filter(None, (routing.key_problem, routing.certificate_problem)):
        causes.append(Cause(problem.reason, problem.message, problem.severity > Severity.PASSING))
    if problem := workloads.request_file_problem:
        # The stable revision is not affected, so this never stalls the service.
        causes.append(Cause(problem.reason, problem.message))
    if rollout and rollout.phase is not Phase.PROMOTED:
        causes.append(_rollout_cause(rollout, workloads))
    for revision in status.revisions:
        if revision.ready_replicas < revision.replicas:
            progress = f"{revision.name}: {revision.ready_replicas} of {revision.replicas} pods are ready"
            stage = in_use[revision.name].stage
            starting = stage.reason if stage else "Starting"
            reason = "Scaling" if revision.ready_replicas else starting
            causes.append(Cause(reason, f"{progress}; {stage}" if stage else progress, subject=revision.name))
    if not routing.router.ready:
        causes.append(Cause("Starting", "the router has no ready pod yet"))
    if status.draining:
        causes.append(Cause("Draining", f"draining {', '.join(entry.name for entry in status.draining)}"))
    return causes


def _rollout_cause(rollout: RolloutStatus, workloads: Workloads) -> Cause:
    message = f"{rollout.revision}: {rollout_summary.describe(rollout)}"
    stage = workloads.of(rollout.going_back_to or rollout.revision).stage
    if stage and rollout.awaiting is Awaited.PODS:
        message += f"; {stage}"
    if rollout.awaiting is Awaited.APPROVAL:
        # A planned wait is no fault, and must not fail a GitOps health check. One for different answers must.
        return Cause("AwaitingApproval", message, rollout_summary.awaits_approval_of_answers(rollout), rollout.revision)
    if stall := {Phase.PAUSED: "RolloutPaused", Phase.ROLLED_BACK: "RolledBack"}.get(rollout.phase):
        return Cause(stall, message, stalls=True, subject=rollout.revision)
    reason = "RollingBack" if rollout.phase is Phase.ROLLING_BACK else "RollingOut"
    return Cause(reason, message, subject=rollout.revision)


def _route_causes(before: Status, routing: RoutingState, now: datetime) -> list[Cause]:
    """Without its route the service still answers inside the cluster, so a pending one stalls it only in time."""
    problem = routing.route_problem
    if problem is None:
        return []
    published = before.condition(ConditionType.PUBLISHED)
    since = published.last_transition_time if published and published.status == "False" else now
    stalls = problem.severity > Severity.PASSING or now - since > _ROUTE_ACCEPTANCE_TIMEOUT
    return [Cause("RoutePending" if problem.severity is Severity.PASSING else problem.reason, problem.message, stalls)]


def _scaling(service: InferenceService, signals: ScalingSignals) -> tuple[bool, Cause]:
    if service.spec.replicas is not None:
        return False, Cause("FixedReplicas", "spec.replicas is set; remove it to scale automatically")
    if isinstance(signals.load, Unknown):
        return False, Cause("MetricsUnknown", f"holding the replica count: {signals.load.reason}")
    for metric in service.spec.scaling.metrics:
        value = targets.current_value(metric, signals)
        if isinstance(value, Unknown):
            return False, Cause("MetricsUnknown", f"removing no replica while {metric.type} is unknown: {value.reason}")
    return True, Cause("MetricsKnown", "scaling from Prometheus")
