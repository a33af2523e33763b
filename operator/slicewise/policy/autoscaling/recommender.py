"""Learns one service's traffic and capacity over time, and recommends the replica count that meets its SLO."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple, Self

from slicewise.api.schema import duration
from slicewise.api.spec import Spec
from slicewise.api.status import Learned, Status
from slicewise.policy.autoscaling.backtest import HEADROOMS, ReplicaModel, TrafficInterval
from slicewise.policy.autoscaling.capacity import CapacityEstimator, DecayingMean
from slicewise.policy.autoscaling.forecasts import FORECAST_NAMES, MIN_HOLD_SECONDS, Forecaster, RateForecasts
from slicewise.policy.autoscaling.rule_selector import RuleSelector
from slicewise.policy.autoscaling.signals import Recommendation, ServiceLoad
from slicewise.policy.observed import Unknown
from slicewise.shared.metrics import allowed_wait

# This stands in until a pod has been seen to start.
_DEFAULT_COLD_START_SECONDS = 60
# After a longer gap between measurements the load is unknown, so the count is held for as long as an HPA would hold it.
# The first measurement after the gap counts as one usual interval.
_MAX_GAP_SECONDS = 60
_HOLD_AFTER_GAP_SECONDS = 300
_USUAL_INTERVAL_SECONDS = 5
# Moving means never quite reach zero, so a rate below one request in 100 s counts as idle.
_IDLE_RATE = 0.01
# Requests that wait for a cold start can wait this part of it more, rather than have replicas started just for that.
_NEGLIGIBLE_WAIT = 0.1


class ScalingGoal(NamedTuple):
    """The settings that the backtest's scores depend on. When they change, a new recommender must be made."""

    latency_seconds: float | None
    miss_budget: float
    """The share of requests that may miss the SLO."""
    max_window_seconds: float
    """No forecast looks back further than this, which is scaleDownAfter or infinite."""

    @classmethod
    def from_spec(cls, spec: Spec) -> Self:
        after = spec.scaling.scale_down_after
        max_window = duration(after).total_seconds() if after else math.inf
        latency = duration(spec.slo.latency).total_seconds() if spec.slo else None
        return cls(latency, 1 - spec.percentile / 100, max_window)


@dataclass(frozen=True)
class ScalingState:
    """The service's current state, apart from its load."""

    shares: Mapping[str, float]
    """Each revision's share of the traffic."""
    replicas: int
    ready: int
    min_replicas: int
    max_replicas: int
    cold_start: float | None = None


class _ReplicaHold(NamedTuple):
    """A minimum count that overrides the forecasts for a while."""

    replicas: int
    until: datetime
    reason: str


class Recommender:
    """It does no I/O and reads no clock, so the simulator can drive it. After a restart it resumes from the status."""

    def __init__(self, goal: ScalingGoal, status: Status, now: datetime) -> None:
        self.goal = goal
        stored = (status.scaling and status.scaling.learned) or Learned(since=now)
        capacities = {revision.name: revision.capacity for revision in status.revisions if revision.capacity}
        self._since = stored.since
        self._cold_start = stored.cold_start_seconds
        self._selector = RuleSelector(stored, goal.miss_budget, now)
        self._estimator = CapacityEstimator(capacities, stored.efficiency)
        self._forecaster = Forecaster(goal.max_window_seconds, stored.peak_rate, (now - stored.since).total_seconds())
        self._last_capacity: float | None = None
        self._too_slow_share = DecayingMean()
        self._is_slo_unreachable = False
        self._forecasts: RateForecasts | None = None
        self._ready_forecasts: RateForecasts | None = None
        self._interval: TrafficInterval | None = None
        self._measured_at: datetime | None = None
        self._active_at = now
        self._hold = _ReplicaHold(0, now, "")
        self._may_be_overdue = True
        self._waking_since: datetime | None = None

    def observe(self, load: ServiceLoad | Unknown, state: ScalingState, now: datetime) -> None:
        """Learns from the load that was measured at `now`. A measurement that has been seen before is ignored."""
        self._estimator.keep_only(state.shares)
        self._may_be_overdue = isinstance(load, Unknown) or load.may_be_overdue
        if isinstance(load, Unknown) or load.request_rate or load.concurrency:
            self._active_at = max(self._active_at, now)
        if isinstance(load, Unknown):
            return
        seconds = (now - self._measured_at).total_seconds() if self._measured_at else math.inf
        if seconds <= 0:
            return
        if seconds > _MAX_GAP_SECONDS:
            window = self.goal.max_window_seconds
            until = now + timedelta(seconds=window if math.isfinite(window) else _HOLD_AFTER_GAP_SECONDS)
            self._hold = _ReplicaHold(state.replicas, until, "unchanged until the load has been measured for longer")
            seconds = _USUAL_INTERVAL_SECONDS
        self._measured_at = now
        self._cold_start = state.cold_start or self._cold_start
        self._estimator.observe(load.revisions, seconds)
        self._check_slo_is_reachable(load, seconds)
        self._forecast(load, state, seconds, now)

    def observe_state(self, state: ScalingState, backlog: int, now: datetime) -> None:
        """`backlog` is the requests that routers hold because no pod is ready, or that are overdue."""
        if backlog or not state.ready:
            self._active_at = now
        self._cold_start = state.cold_start or self._cold_start
        self._waking_since = (self._waking_since or now) if backlog and not state.ready else None
        capacity = self._mixed_capacity(state.shares)
        if capacity and backlog and (self._may_be_overdue or not state.ready):
            self._hold_for_backlog(backlog, capacity, state.ready, now)

    def recommend(self, state: ScalingState, backlog: int, now: datetime) -> Recommendation:
        """Returns the recommendation for this state, and changes nothing."""
        trial = copy.copy(self)  # `observe_state` only assigns attributes, so a shallow copy takes all its changes.
        trial.observe_state(state, backlog, now)
        return trial._recommendation(state, now)

    def _recommendation(self, state: ScalingState, now: datetime) -> Recommendation:
        replicas, reason = self._replicas_for_forecast(state, self._mixed_capacity(state.shares))
        if now < self._hold.until and self._hold.replicas > replicas:
            replicas, _, reason = self._hold
        return Recommendation(
            replicas=replicas,
            reason=reason,
            learned=self._learned(),
            capacities={name: rate for name in state.shares if (rate := self._estimator.capacity(name))},
            idle_for=now - self._active_at,
            is_slo_unreachable=self._is_slo_unreachable,
            unloaded_latency_seconds=self._estimator.unloaded_latency.value,
        )

    @property
    def cold_start(self) -> float:
        return self._cold_start or _DEFAULT_COLD_START_SECONDS

    @property
    def _unloaded_latency(self) -> float:
        return self._estimator.unloaded_latency.value or 0

    @property
    def _allowed_wait(self) -> float:
        return allowed_wait(self.goal.latency_seconds, self._unloaded_latency)

    def _forecast(self, load: ServiceLoad, state: ScalingState, seconds: float, now: datetime) -> None:
        previous = self._interval
        was_ready = self._ready_forecasts
        capacity = self._mixed_capacity(state.shares)
        service_time = min(self._unloaded_latency, 1 / capacity) if capacity else 0
        interval = self._interval = TrafficInterval(
            seconds=seconds,
            rate=load.arrivals,
            burst_rate=max(load.burst_rate, load.arrivals),
            max_wait=self._allowed_wait + service_time,  # A fluid queue also holds the requests being served.
            is_rising=previous is not None and load.arrivals > previous.rate,
        )
        self._forecasts, self._ready_forecasts = self._forecaster.observe(
            interval.rate, interval.required_capacity(previous), seconds, self.cold_start, service_time
        )
        if was_ready and capacity:
            self._estimator.adjust_efficiency(interval, load, state.ready * capacity, self.goal.miss_budget)
            model = ReplicaModel(capacity, max(state.min_replicas, 1), state.max_replicas, self.cold_start)
            self._selector.record(interval, model, self._forecasts, was_ready, load.missed * seconds, now)

    def _replicas_for_forecast(self, state: ScalingState, capacity: float | None) -> tuple[int, str]:
        if not (capacity and self._forecasts):
            if self._forecasts and self._forecasts.floors[0] <= _IDLE_RATE:
                return 0, "no requests"
            return state.replicas, "unchanged until requests have been served and measured"
        # 410 requests/s expected, times a headroom of 1.15, at 82 for each replica, need ceil(5.75) = 6 replicas.
        expected, provisioned = self._selector.rates(self._forecasts)
        replicas = math.ceil(provisioned / capacity - 1e-9)
        headroom = f"{replicas * capacity / expected - 1:.0%} headroom" if expected > _IDLE_RATE else "nearly idle"
        demand = f"{_format_rate(expected)} requests/s expected in {self.cold_start:.0f} s"
        return replicas, f"{demand}, {_format_rate(capacity)} each, {headroom}"

    def _mixed_capacity(self, shares: Mapping[str, float]) -> float | None:
        """Returns one replica's capacity for the current traffic split or, if none is measured, the last known."""
        # Half the traffic at 100 requests/s a replica and half at 25 gives 1 / (0.5 / 100 + 0.5 / 25) = 40.
        known = [(share, rate) for name, share in shares.items() if share and (rate := self._estimator.capacity(name))]
        if known:
            self._last_capacity = sum(share for share, _ in known) / sum(share / rate for share, rate in known)
        return self._last_capacity

    def _check_slo_is_reachable(self, load: ServiceLoad, seconds: float) -> None:
        served = sum(revision.served for revision in load.revisions.values())
        self._too_slow_share.add(load.too_slow * seconds, served * seconds, seconds)
        # The two thresholds keep the condition from flapping.
        threshold = self.goal.miss_budget * (0.5 if self._is_slo_unreachable else 1.5)
        self._is_slo_unreachable = (self._too_slow_share.value or 0) > threshold

    def _hold_for_backlog(self, backlog: int, capacity: float, ready: int, now: datetime) -> None:
        """Clients that wait for each answer send no more than is served, so only the backlog shows their demand."""
        # 500 overdue requests, an SLO of 1 s and 10 requests/s a replica call for 50, but the count at most doubles.
        seconds = self._allowed_wait + self._unloaded_latency
        replicas = min(math.ceil(backlog / seconds / capacity), 2 * ready)
        if self._waking_since:
            # With no pod there is nothing to double. A burst gets all its replicas at once. Requests that have built up
            # over 20 s get those that could serve them in 20 s, which is what their rate calls for.
            built_up = (now - self._waking_since).total_seconds()
            replicas = math.ceil(backlog / max(seconds, built_up, _NEGLIGIBLE_WAIT * self.cold_start) / capacity)
        if replicas > ready and (replicas >= self._hold.replicas or now >= self._hold.until):
            hold_seconds = min(max(self.cold_start, MIN_HOLD_SECONDS), max(self.goal.max_window_seconds, 1))
            until = max(now + timedelta(seconds=hold_seconds), self._hold.until)
            reason = f"{backlog} requests are overdue, and each replica serves {_format_rate(capacity)} requests/s"
            self._hold = _ReplicaHold(replicas, until, reason)

    def _learned(self) -> Learned:
        rule = self._selector.rule
        return Learned(
            since=self._since,
            cold_start_seconds=self._cold_start and round(self._cold_start),
            efficiency=round(self._estimator.efficiency, 2),
            peak_rate=round(self._forecaster.peak, 1),
            forecast=FORECAST_NAMES[rule.forecast],
            headroom=round(float(HEADROOMS[rule.headroom]), 2),
            follows_surges=bool(rule.floor),
        )


def _format_rate(rate: float) -> str:
    return f"{rate:.0f}" if rate >= 10 else f"{round(rate, 2):.2g}"
