"""Combines the recommendation for the SLO and the user's own targets into one replica count, within bounds."""

from datetime import datetime

from slicewise.api.schema import duration
from slicewise.api.spec import Spec
from slicewise.api.status import Learned, ScalingStatus
from slicewise.policy.autoscaling import targets
from slicewise.policy.autoscaling.signals import ScalingSignals, ServiceLoad
from slicewise.policy.observed import Problem, Unknown, WorkloadState

_DEFAULT_STABILIZATION_WINDOW = "5m"
_PLACEMENT_REASONS = {"WaitingForGPU", "ProfileNotOffered", "GPUsNotOffered", "Unschedulable", "PodsRefused"}


def decide(
    spec: Spec, last: ScalingStatus | None, stable: WorkloadState, signals: ScalingSignals, now: datetime
) -> ScalingStatus:
    """Returns the new scaling status. It equals `last` while nothing changes, so a steady service causes no writes."""
    decided = _decide_count(spec, last, stable, signals, now)
    stored = last and last.learned
    fresh = signals.recommendation and signals.recommendation.learned
    is_written_anyway = last is None or decided.replicas != last.replicas
    learned = fresh if fresh and (is_written_anyway or not stored or _has_drifted(stored, fresh)) else stored
    return decided.model_copy(update={"learned": learned})


def scaling_limit(spec: Spec, decided: ScalingStatus, stable: WorkloadState, signals: ScalingSignals) -> Problem | None:
    """Returns why more replicas would not help or cannot be had, for the ScalingLimited condition."""
    if spec.slo and signals.recommendation and signals.recommendation.is_slo_unreachable:
        message = f"too many requests would take over {spec.slo.latency} even on an idle replica"
        return Problem("ObjectiveUnreachable", f"{message}, so more replicas cannot help; only queueing is kept short")
    problem = _placement_problem(stable)
    if spec.replicas is None and problem:
        reason = "NoRoom" if problem.reason in ("Unschedulable", "PodsRefused") else "NoFreeGPU"
        return Problem(reason, f"no more replicas are added until the pending ones can be scheduled: {problem.message}")
    if decided.is_capped:
        return Problem("MaxReplicas", "the load needs more replicas than scaling.maxReplicas")
    return None


def _decide_count(
    spec: Spec, last: ScalingStatus | None, stable: WorkloadState, signals: ScalingSignals, now: datetime
) -> ScalingStatus:
    scaling = spec.scaling
    if spec.replicas is not None:
        return ScalingStatus(replicas=spec.replicas, reason="fixed by spec.replicas")
    if last is None or last.replicas < scaling.min_replicas:
        return ScalingStatus(
            replicas=scaling.min_replicas, reason="minReplicas" if scaling.min_replicas else "no request yet"
        )
    if last.replicas > scaling.replica_limit:
        return ScalingStatus(replicas=scaling.replica_limit, reason="maxReplicas")

    unchanged = ScalingStatus(replicas=last.replicas, reason=last.reason, is_capped=last.is_capped)
    wanted, why = _highest_count(spec, signals, last.replicas)
    if not last.replicas:
        if signals.backlog or (isinstance(signals.load, ServiceLoad) and signals.load.arrivals):
            if signals.backlog and wanted > 1:
                return ScalingStatus(replicas=min(wanted, scaling.replica_limit), reason=why)
            return ScalingStatus(replicas=1, reason="a request is waiting")
        return ScalingStatus(replicas=1, reason=why) if _query_wants_replicas(spec, signals, 0) else unchanged
    if not scaling.min_replicas and _is_idle(spec, signals) and not _query_wants_replicas(spec, signals, 1):
        return ScalingStatus(replicas=0, reason=f"no request for {scaling.idle_after}")

    is_load_known = not isinstance(signals.load, Unknown)
    is_capped = wanted > scaling.replica_limit
    needed = max(min(wanted, scaling.replica_limit), scaling.min_replicas, 1)
    if needed > last.replicas and (is_load_known or signals.backlog) and not _placement_problem(stable):
        return ScalingStatus(replicas=needed, reason=why, is_capped=is_capped)
    if not is_load_known:
        return unchanged
    if needed >= last.replicas:
        return unchanged.model_copy(update={"is_capped": is_capped and needed == last.replicas})
    if not scaling.metrics:
        return ScalingStatus(replicas=needed, reason=why)  # The forecasts have already delayed this scale-down.

    # With the user's own targets, scale down only to the highest count of a whole window, as an HPA does.
    window = scaling.scale_down_after or _DEFAULT_STABILIZATION_WINDOW
    low_since = last.low_since or now
    peak = max(needed, last.low_peak or 0)
    # Time during which no operator was watching says nothing about the load.
    if now - max(low_since, signals.watching_since) < duration(window):
        return unchanged.model_copy(update={"low_since": low_since, "low_peak": peak, "is_capped": False})
    return ScalingStatus(replicas=peak, reason=f"at most {peak} were needed for {window}; now {why}")


def _highest_count(spec: Spec, signals: ScalingSignals, current: int) -> tuple[int, str]:
    counts = [targets.replicas_for(metric, signals, current) for metric in spec.scaling.metrics]
    if spec.slo or not counts:
        found = signals.recommendation
        counts.append((found.replicas, found.reason) if found else (current, "not measured yet"))
    return max(counts, key=lambda count: count[0])


def _query_wants_replicas(spec: Spec, signals: ScalingSignals, current: int) -> bool:
    """Returns whether a query asks for replicas. It may show pending work before any request is sent."""
    queries = (metric for metric in spec.scaling.metrics if metric.type == "Query")
    return any(targets.replicas_for(metric, signals, current)[0] > 0 for metric in queries)


def _is_idle(spec: Spec, signals: ScalingSignals) -> bool:
    load = signals.load
    is_quiet = isinstance(load, ServiceLoad) and not (load.request_rate or load.concurrency or signals.backlog)
    if not (is_quiet and signals.ready and signals.recommendation):
        return False
    return signals.recommendation.idle_for >= duration(spec.scaling.idle_after)


def _placement_problem(stable: WorkloadState) -> Problem | None:
    """Only the stable revision's pods count, because a canary may ask for a GPU that the cluster will never have."""
    return stable.problem if stable.problem and stable.problem.reason in _PLACEMENT_REASONS else None


def _has_drifted(stored: Learned, fresh: Learned) -> bool:
    """Returns whether the learned values have changed enough to be worth a status write."""
    pairs = [
        (stored.cold_start_seconds, fresh.cold_start_seconds),
        (stored.efficiency, fresh.efficiency),
        (stored.peak_rate + 1, fresh.peak_rate + 1),
        (stored.headroom, fresh.headroom),
    ]
    return stored.forecast != fresh.forecast or any(differs_much(old, new) for old, new in pairs)


def differs_much(stored: float | None, fresh: float | None) -> bool:
    """Returns whether a value is new or has moved by over 25%. Smaller changes are not written to status."""
    if not fresh or not stored:
        return bool(fresh)
    return not 0.8 <= fresh / stored <= 1.25
