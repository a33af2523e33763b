"""Walking a changed spec from canary to stable, or back out."""

import math
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from slicewise.api.schema import duration
from slicewise.api.spec import Rollout, Spec, Step
from slicewise.api.status import Phase, Revision, Role, RolloutStatus, Status
from slicewise.policy.gates import Finding, Verdict, judge
from slicewise.policy.observed import Observed, Severity
from slicewise.policy.scaling.shares import heaviness

_ASLEEP = "the service is asleep, and a request will wake both versions"


@dataclass(frozen=True)
class Track:
    """The revisions of spec.model. Percents are of the traffic that no variant takes."""

    stable: Revision
    rollout: RolloutStatus | None = None
    canary: Revision | None = None
    canary_percent: int = 0
    canary_replicas: int = 0


def advance(spec: Spec, wanted: Revision, status: Status, observed: Observed, replicas: int, now: datetime) -> Track:
    """`wanted` is the revision that the spec describes, and `replicas` what all of its traffic needs."""
    stable, rollout = status.revision(Role.STABLE), status.rollout
    if stable is None:
        return Track(wanted)
    if stable.name == wanted.name:
        # Forgetting a failed revision here is what lets a later apply of it try again.
        return Track(stable, rollout if rollout and rollout.revision == stable.name else None)
    is_new = rollout is None or rollout.revision != wanted.name or rollout.phase is Phase.PROMOTED
    if is_new or rollout is None:
        rollout = RolloutStatus(revision=wanted.name, phase=Phase.PROGRESSING, started_at=now)
    if rollout.phase is Phase.ROLLED_BACK:
        return Track(stable, rollout)
    if not _works(spec, stable, observed) and (is_new or observed.workload(wanted.name).ready):
        why = f"{stable.name} is not serving, so there is nothing to compare with"
        return Track(
            wanted, rollout.model_copy(update={"phase": Phase.PROMOTED, "message": why, "step_started_at": None})
        )
    return _Canary(spec, stable, wanted, rollout, observed, replicas, now).advance()


def _works(spec: Spec, stable: Revision, observed: Observed) -> bool:
    """A revision that is asleep, or between pods as after a node drain, is still worth falling back on."""
    workload = observed.workload(stable.name)
    is_broken = workload.problem is not None and workload.problem.severity > Severity.PASSING
    return workload.ready > 0 or (stable.has_served and spec.replicas != 0 and not is_broken)


@dataclass(frozen=True)
class _Canary:
    """One look at a rollout in progress. A step begins when it has its pods, and ends when it has its evidence."""

    spec: Spec
    stable: Revision
    canary: Revision
    state: RolloutStatus
    observed: Observed
    replicas: int
    now: datetime

    @property
    def rules(self) -> Rollout:
        return self.spec.rollout

    @property
    def steps(self) -> list[Step]:
        return self.rules.steps if self.rules.strategy == "Canary" else []

    @property
    def overdue(self) -> bool:
        allowed = sum((duration(step.hold) for step in self.steps), duration(self.rules.deadline))
        return self.now - self.state.started_at > allowed

    def advance(self) -> Track:
        problem = self.observed.workload(self.canary.name).problem
        if problem and problem.severity is Severity.FATAL:
            return self._roll_back(problem.message)
        if not self.replicas and self.steps and self.spec.may_sleep:
            return self._keep(Phase.PROGRESSING, _ASLEEP)
        if self.state.message.endswith(_ASLEEP):  # The deadline runs from waking.
            return self._with(started_at=self.now, message="").advance()
        if not self.state.step or not self.steps:
            return self._begin_next_step("")
        verdict = judge(
            self.rules.gates, self.observed.traffic, self.stable.name, self.canary.name, self.spec.percentile
        )
        if verdict.finding is Finding.FAILED:
            return self._roll_back(verdict.evidence)
        if self.state.steps_passed < self.state.step:
            return self._finish_step(verdict)
        # The step has passed, but what was seen while the next one's pods were starting still counts.
        if verdict.finding in (Finding.SUSPECT, Finding.UNMEASURED):
            return self._wait(f"waiting for evidence: {verdict.evidence}")
        return self._begin_next_step(verdict.evidence)

    def _finish_step(self, verdict: Verdict) -> Track:
        hold = self.steps[min(self.state.step, len(self.steps)) - 1].hold
        if self.now - (self.state.step_started_at or self.now) < duration(hold):
            return self._keep(Phase.PROGRESSING, f"holding for {hold}")
        evidence = verdict.evidence
        if verdict.finding is Finding.TOO_FEW and self.overdue and self.rules.on_inconclusive == "Promote":
            evidence = f"onInconclusive is Promote and the deadline has passed; {evidence}"
        elif verdict.finding is not Finding.PASSED:
            return self._wait(f"waiting for evidence: {evidence}")
        return self._with(steps_passed=self.state.step)._begin_next_step(evidence)

    def _begin_next_step(self, evidence: str) -> Track:
        workload, needed = self.observed.workload(self.canary.name), self._replicas_needed()
        if workload.ready < needed:
            cause = f": {why}" if (why := workload.problem.message if workload.problem else workload.stage) else ""
            return self._wait(f"waiting for the new pods, {workload.ready} of {needed} ready{cause}")
        step = self.state.steps_passed + 1
        if step > len(self.steps):
            return Track(self.canary, self._ended(Phase.PROMOTED, evidence or "the strategy is Immediate"))
        begun = self._with(step=step, step_started_at=self.now)
        return begun._keep(Phase.PROGRESSING, f"holding for {self.steps[step - 1].hold}")

    def _wait(self, why: str) -> Track:
        if not self.overdue:
            return self._keep(Phase.PROGRESSING, why)
        why = f"past the deadline of {self.rules.deadline}, {why}"
        return self._roll_back(why) if self.rules.on_inconclusive == "Rollback" else self._keep(Phase.PAUSED, why)

    def _keep(self, phase: Phase, why: str) -> Track:
        step = min(self.state.step, len(self.steps))
        percent = self.steps[step - 1].percent if step else 0
        message = f"step {step} of {len(self.steps)}, at {percent}%: {why}" if step else why
        state = self._with(phase=phase, message=message).state
        return Track(self.stable, state, self.canary, percent, self._replicas_needed())

    def _replicas_needed(self) -> int:
        """For the step that is not yet passed or, after the last, for all the traffic."""
        ahead = self.steps[self.state.steps_passed :]
        weight = 1 if self.spec.replicas is not None else heaviness(self.canary.capacity, self.stable.capacity)
        needed = math.ceil(self.replicas * weight * (ahead[0].percent if ahead else 100) / 100)
        return min(needed, max(self.replicas, self.spec.scaling.ceiling))

    def _roll_back(self, why: str) -> Track:
        return Track(self.stable, self._ended(Phase.ROLLED_BACK, why))

    def _ended(self, phase: Phase, why: str) -> RolloutStatus:
        return self._with(phase=phase, message=why, step_started_at=None).state

    def _with(self, **changes: Any) -> "_Canary":
        return replace(self, state=self.state.model_copy(update=changes))
