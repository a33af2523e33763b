"""Decides how many pods a pool has: enough for its members' load, and enough to hold those that are in demand."""

import math
from datetime import datetime, timedelta
from typing import NamedTuple

from slicewise.api.model_pool import ModelPoolScaling, ModelPoolScalingStatus, Thrashing
from slicewise.api.schema import duration
from slicewise.policy.observed import Unknown

RELOAD_WINDOW = timedelta(minutes=1)
"""The time spent on loading again is averaged over this. A pool is judged by it only that long after it has scaled."""
# Above this, queues grow quickly. Members also spread unevenly over the pods.
_TARGET_UTILISATION = 0.7
# A pod that spends more of its time on bringing evicted members back is thrashing.
_MAX_RELOAD_SHARE = 0.2
# A pool tries a size at which it thrashed again once its requests have fallen to this part of what they were.
_RATE_TO_TRY_AGAIN = 0.7


class PoolTraffic(NamedTuple):
    request_rate: float
    busy_pods: float
    """The seconds of a pod's time that the members' requests take in each second."""


class PoolDemand(NamedTuple):
    traffic: PoolTraffic | Unknown
    reload_share: float | Unknown
    """The part of its time that the average pod has spent on bringing evicted members back."""
    widest_member: tuple[int, str]
    """The most pods over which any member is to be spread, and that member."""


def decide(
    scaling: ModelPoolScaling, last: ModelPoolScalingStatus | None, demand: PoolDemand, ready: int, now: datetime
) -> ModelPoolScalingStatus:
    last = last or ModelPoolScalingStatus(replicas=scaling.min_replicas, reason="minReplicas", changed_at=now)
    thrashing = _thrashing(last, demand, ready, now)
    spread, member = demand.widest_member
    counts = [(scaling.min_replicas, "minReplicas"), (spread, f"the member {member} needs that many")]
    if thrashing:
        counts.append((thrashing.replicas + 1, "fewer pods could not hold the members that are in demand"))
    if isinstance(demand.traffic, Unknown):
        counts.append((min(last.replicas, scaling.replica_limit), last.reason))
    else:
        # Requests that take 2.2 s of a pod's time in each second need ceil(2.2 / 0.7) = 4 pods.
        counts.append((math.ceil(demand.traffic.busy_pods / _TARGET_UTILISATION), "the load of all members"))
    wanted, reason = max(counts, key=lambda count: count[0])
    needed = min(wanted, scaling.replica_limit)
    steady = {"thrashing": thrashing, "is_capped": wanted > needed, "low_since": None, "low_peak": None}
    unchanged = last.model_copy(update=steady)
    if needed == last.replicas:
        return unchanged
    if needed < last.replicas <= scaling.replica_limit:
        low_since = last.low_since or now
        needed = max(needed, last.low_peak or 0)
        if now - low_since < duration(scaling.scale_down_after):
            return unchanged.model_copy(update={"low_since": low_since, "low_peak": needed})
    return unchanged.model_copy(update={"replicas": needed, "reason": reason, "changed_at": now})


def _thrashing(last: ModelPoolScalingStatus, demand: PoolDemand, ready: int, now: datetime) -> Thrashing | None:
    """Without this memory, a pool would give up the pod that ended its misses as soon as they had ended."""
    if isinstance(demand.traffic, Unknown):
        return last.thrashing
    rate = demand.traffic.request_rate
    known = last.thrashing if last.thrashing and rate > _RATE_TO_TRY_AGAIN * last.thrashing.request_rate else None
    is_settled = ready >= last.replicas and now - last.changed_at >= RELOAD_WINDOW
    is_thrashing = not isinstance(demand.reload_share, Unknown) and demand.reload_share > _MAX_RELOAD_SHARE
    if is_settled and is_thrashing and not (known and known.replicas >= last.replicas):
        return Thrashing(replicas=last.replicas, request_rate=float(f"{rate:.3g}"))
    return known
