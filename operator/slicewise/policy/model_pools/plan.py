"""Makes all of one reconcile's decisions for one ModelPool, with no I/O. Its Deployment follows from the status."""

from dataclasses import dataclass
from datetime import datetime

from slicewise.api.model_pool import ModelPool, ModelPoolScalingStatus, ModelPoolStatus
from slicewise.api.status import ConditionType
from slicewise.policy.gpu.devices import problems
from slicewise.policy.model_pools import pods, scaling
from slicewise.policy.observed import Problem, Severity, WorkloadState
from slicewise.policy.pods import marks, spec_checks
from slicewise.policy.pods.environment import PodEnvironment
from slicewise.policy.status.conditions import Cause, with_times


@dataclass(frozen=True)
class ModelPoolFacts:
    environment: PodEnvironment
    workload: WorkloadState
    demand: scaling.PoolDemand
    members: int


def refusal(pool: ModelPool, environment: PodEnvironment) -> Problem | None:
    """Returns why pods with this spec could not work. Those that are running then stay as they are."""
    template = pods.template_of(pool.spec)
    mistake = marks.refusal(template, is_pool=True) or spec_checks.refusal(template)
    return mistake or problems.refusal(template, environment.offers)


def next_status(pool: ModelPool, facts: ModelPoolFacts, now: datetime) -> ModelPoolStatus:
    workload = facts.workload
    chosen = pods.choose(pool, workload, facts.environment)
    last = pool.status.scaling
    if last and pool.status.pods and pool.status.pods.subject != chosen.subject:
        last = last.model_copy(update={"thrashing": None})  # The new pods may have more memory.
    decided = scaling.decide(pool.spec.scaling, last, facts.demand, workload.ready, now)
    findings = _findings(workload, refusal(pool, facts.environment) or workload.problem, decided)
    return ModelPoolStatus(
        observed_generation=pool.metadata.generation,
        conditions=with_times(pool.status.conditions, findings, pool.metadata.generation, now),
        replicas=workload.pods,
        ready_replicas=workload.ready,
        members=facts.members,
        cards=list(workload.cards) or None,
        pods=chosen,
        scaling=decided,
    )


def _findings(
    workload: WorkloadState, problem: Problem | None, decided: ModelPoolScalingStatus
) -> dict[ConditionType, tuple[bool, Cause]]:
    is_settled = problem is None and workload.pods == workload.ready >= decided.replicas
    cause = Cause("Serving", "every pod is ready")
    if problem:
        stalls = problem.severity is Severity.FATAL or (problem.severity is Severity.LASTING and not workload.ready)
        cause = Cause(problem.reason, problem.message, stalls)
    elif not is_settled:
        reason = "Scaling" if workload.ready else "Starting"
        cause = Cause(reason, f"{workload.ready} of {max(decided.replicas, workload.pods)} pods are ready")
    findings = {
        ConditionType.READY: (workload.ready > 0, cause),
        ConditionType.RECONCILING: (not is_settled and not cause.stalls, cause),
        ConditionType.STALLED: (cause.stalls, cause),
    }
    if decided.is_capped:
        advice = "the members need more pods than scaling.maxReplicas, or more memory in each"
        findings[ConditionType.SCALING_LIMITED] = True, Cause("MaxReplicas", advice)
    return findings
