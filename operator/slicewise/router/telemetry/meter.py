"""Counts one model's requests, for scaling and for rollouts.

The counts are plain numbers that become series at each scrape. prometheus_client's metrics take a lock, and would cost
as much as the rest of a request.
"""

from bisect import bisect_left
from collections import Counter
from typing import Any

from slicewise.router.core.call import Call, Reply
from slicewise.router.core.errors import BUSY_STATUSES
from slicewise.router.telemetry.demand import DemandMeter
from slicewise.router.telemetry.trial_counts import TrialCounts
from slicewise.shared.metrics import LATENCY_BUCKETS, Outcome
from slicewise.shared.trial import TrialResult

# Requests that were refused before they had a revision are counted under this one, since they are still demand.
NO_REVISION = ""
# These are the reasons for which a request reaches no pod, and so is neither load nor evidence about a revision.
CACHED = "cached"
RATE_LIMITED = "rate_limited"
UNAUTHORIZED = "unauthorized"
# Work of low priority counts as one arrival in this time: enough to keep a service awake, and too little to scale it.
_LOW_PRIORITY_ARRIVAL_SECONDS = 5
# The estimate of unloaded latency spans about the last 10 requests that had a pod to themselves.
_UNLOADED_LATENCY_GAIN = 0.1


class RevisionCounts:
    def __init__(self) -> None:
        self.outcomes = dict.fromkeys(Outcome, 0)
        self.latencies = [0] * (len(LATENCY_BUCKETS) + 1)
        self.latency_seconds = 0.0
        self.unloaded_seconds = 0.0
        self.service_seconds = 0.0
        self._unloaded_latency = 0.0

    def timing_of(self, reply: Reply, seconds: float, concurrency: int) -> tuple[float, float]:
        """Returns how long a request would have taken on an idle pod, and its share of its pod's time.

        The bundled server reports both. Any other is assumed to share its time equally among concurrent requests.
        """
        if reply.timing:
            return min(reply.timing.unloaded_latency, seconds), reply.timing.service_time
        if concurrency == 1:
            gain = _UNLOADED_LATENCY_GAIN if self._unloaded_latency else 1
            self._unloaded_latency += gain * (seconds - self._unloaded_latency)
            return seconds, seconds
        return min(self._unloaded_latency or seconds / concurrency, seconds), seconds / concurrency


class Meter:
    def __init__(self, model: str) -> None:
        self.model = model
        self.demand = DemandMeter()
        self.revisions = {NO_REVISION: RevisionCounts()}
        self.trials: dict[str, TrialCounts] = {}
        self.ejected_pods: dict[str, int] = {}
        self.in_flight: dict[Call[Any], float] = {}
        """When each metered call arrived, the oldest first."""
        self.not_forwarded = Counter({CACHED: 0, RATE_LIMITED: 0, UNAUTHORIZED: 0})
        self.failovers = Counter(served=0, failed=0)
        """The requests that were sent to another cluster."""
        self.retries = 0
        self.low_priority = 0
        self._busy_seconds = 0.0
        self._next_low_priority_arrival = 0.0

    def track_revisions(self, routed: list[str], compared: list[str]) -> None:
        """New revisions start at zero, since a missing series reads as unknown. Those that are gone are dropped."""
        self.revisions = {name: self.revisions.get(name) or RevisionCounts() for name in (NO_REVISION, *routed)}
        self.trials = {name: self.trials.get(name) or TrialCounts() for name in compared}

    def record_start(self, call: Call[Any], now: float) -> None:
        self.in_flight[call] = now
        self.demand.record_arrival(now)

    def record_low_priority(self, now: float) -> None:
        self.low_priority += 1
        if now >= self._next_low_priority_arrival:
            self._next_low_priority_arrival = now + _LOW_PRIORITY_ARRIVAL_SECONDS
            self.demand.record_arrival(now)

    def record_success(self, call: Call[Any], reply: Reply, seconds: float, now: float) -> None:
        """`seconds` leaves out any wait for there to be a pod, which is not the revision's fault."""
        arrived = self.in_flight.pop(call)
        self._busy_seconds += now - arrived
        counts = self.revisions.get(reply.revision) or RevisionCounts()  # The revision may have been retired since.
        unloaded_latency, service_time = counts.timing_of(reply, seconds, call.concurrency)
        if call.seconds_per_token > self.demand.max_seconds_per_token:
            concurrency_now = call.endpoint.in_flight + 1 if call.endpoint else 1
            self.demand.record_missed_time_per_token(max(call.concurrency, concurrency_now), now)
            if not call.is_pinned:
                self.count_trial(reply.revision, TrialResult.ERROR)
        else:
            self.demand.record_latency(reply.first_byte_at - arrived, unloaded_latency, now)
            if (trial := self.trials.get(reply.revision)) and not call.is_pinned:
                # Stable's feature cache is warm and a canary's is not, so a hit is not timed.
                is_timed = not (reply.timing and reply.timing.is_untimed)
                trial.record_success(call.endpoint if is_timed else None, seconds, now)
        counts.outcomes[Outcome.OK] += 1
        counts.latencies[bisect_left(LATENCY_BUCKETS, seconds)] += 1
        counts.latency_seconds += seconds
        counts.unloaded_seconds += unloaded_latency
        counts.service_seconds += service_time
        if call.is_streamed and not reply.timing:  # A stream keeps its pod at work long after its first byte.
            counts.service_seconds += (now - reply.first_byte_at) / call.concurrency

    def record_failure(self, call: Call[Any], revision: str, outcome: Outcome, status: int | None, now: float) -> None:
        """A model's own error is not a miss, since more replicas would not have helped."""
        seconds = now - self.in_flight.pop(call)
        self._busy_seconds += seconds
        # The watch after a promotion reads a revision's failures, so those of pinned requests go under none.
        self.count_outcome(NO_REVISION if call.is_pinned else revision, outcome)
        was_overdue = call.concurrency > 1 and seconds > (self.demand.objective or 1)
        if status in BUSY_STATUSES or (outcome is Outcome.ABANDONED and was_overdue):
            self.demand.waited_seconds += seconds
            self.demand.record_miss(now)

    def record_failover(self, call: Call[Any], outcome: Outcome, now: float) -> None:
        """A request that another cluster has served is still this one's demand, but says nothing of any revision."""
        self._busy_seconds += now - self.in_flight.pop(call)
        self.count_outcome(NO_REVISION, outcome)

    def record_refusal(self, status: int, now: float) -> None:
        self.count_outcome(NO_REVISION, Outcome.of(status))
        if status == 503:
            self.demand.record_arrival(now)
            self.demand.record_miss(now)

    def count_outcome(self, revision: str, outcome: Outcome) -> None:
        if counts := self.revisions.get(revision):
            counts.outcomes[outcome] += 1
        # A canary that hangs shows only as clients that give up.
        if outcome is Outcome.FAILED or outcome is Outcome.ABANDONED:
            self.count_trial(revision, TrialResult.ERROR)

    def count_trial(self, revision: str, result: TrialResult, amount: float = 1) -> None:
        if trial := self.trials.get(revision):
            trial.results[result] += amount

    def busy_seconds(self, now: float) -> float:
        """Returns the requests in flight, integrated over time. Unlike a gauge, that misses nothing between scrapes."""
        return self._busy_seconds + sum(now - arrived for arrived in self.in_flight.values())

    def oldest_by_revision(self) -> dict[str, float]:
        """Returns when the oldest request in flight that is not pinned arrived, for each revision that has one."""
        calls = reversed(self.in_flight.items())
        return {call.endpoint.revision: since for call, since in calls if call.endpoint and not call.is_pinned}

    def revisions_in_flight(self) -> set[str]:
        return {call.endpoint.revision for call in self.in_flight if call.endpoint}
