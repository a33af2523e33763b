"""How many replicas a service needs: up at once, down only after a quiet window."""

import math
from collections.abc import Sequence
from datetime import datetime

from slicewise.api.schema import duration
from slicewise.api.spec import Scaling, ScalingMetric, Spec
from slicewise.api.status import ScalingStatus
from slicewise.policy.observed import Load, Observed, Unknown

_DEFAULT_METRICS = (ScalingMetric(type="Concurrency", target=8),)
_TOLERANCE = 0.1


def decide(spec: Spec, last: ScalingStatus | None, observed: Observed, now: datetime) -> ScalingStatus:
    """The result equals `last` while nothing changes, so that a settled service causes no writes."""
    if spec.replicas is not None:
        return ScalingStatus(replicas=spec.replicas, reason="fixed by spec.replicas")
    scaling = spec.scaling
    if last is None or last.replicas < scaling.min_replicas:
        return ScalingStatus(replicas=scaling.min_replicas, reason="minReplicas")
    if last.replicas > scaling.ceiling:
        return ScalingStatus(replicas=scaling.ceiling, reason="maxReplicas")

    unchanged = ScalingStatus(replicas=last.replicas, reason=last.reason)
    if isinstance(observed.load, Unknown):
        return unchanged
    needed, why = _needed(scaling, observed.load, last.replicas)
    if needed > last.replicas:
        # Load stays high until new pods are ready. Growing from the ready count keeps a slow start
        # or a full cluster from running the service up to its maximum.
        ready = sum(workload.ready for workload in observed.workloads.values())
        step = min(needed, max(2 * ready, ready + 4))
        return ScalingStatus(replicas=step, reason=why) if ready and step > last.replicas else unchanged
    if needed == last.replicas:
        return unchanged

    since = last.low_since or now
    peak = max(needed, last.low_peak or 0, scaling.min_replicas)
    # The time for which no operator was watching proves nothing about the load.
    if now - max(since, observed.watching_since) < duration(scaling.scale_down_after):
        return unchanged.model_copy(update={"low_since": since, "low_peak": peak})
    return ScalingStatus(replicas=peak, reason=f"{peak} sufficed for {scaling.scale_down_after}; now {why}")


def _needed(scaling: Scaling, load: Load, current: int) -> tuple[int, str]:
    measured = {
        "Concurrency": (load.concurrency, "requests in flight"),
        "RequestRate": (load.request_rate, "requests/s"),
    }
    metric = max(scaling.metrics or _DEFAULT_METRICS, key=lambda each: measured[each.type][0] / each.target)
    value, unit = measured[metric.type]
    exact = min(value / metric.target, scaling.ceiling + 1)
    count = current if current < exact <= current * (1 + _TOLERANCE) else math.ceil(exact)
    why = f"{value:.1f} {unit}, at {metric.target:g} per replica"
    if count > scaling.ceiling:
        return scaling.ceiling, f"{why}, held to maxReplicas"
    return max(count, scaling.min_replicas), why


def apportion(total: int, percents: Sequence[int]) -> list[int]:
    """Share replicas out by traffic. A share too small for one replica gets one on top, never at another's cost."""
    counts = [total * percent // 100 for percent in percents]
    by_remainder = sorted(range(len(counts)), key=lambda index: -(total * percents[index] % 100))
    for index in by_remainder[: total - sum(counts)]:
        counts[index] += 1
    return [max(count, min(total, 1)) for count in counts]
