"""Implements `profile: auto`, which chooses the smallest GPU that serves the demand within the objective.

A model starts on the smallest slice, and steps up while it runs out of memory. Each pod measures itself as it starts.
Other sizes are measured by a probe, and only if they could turn out better. A change needs a clear and lasting gain.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, Self

from slicewise.api.device import Measurement, Probe, Sizing
from slicewise.api.rollout_status import Awaited, Phase, RolloutStatus
from slicewise.api.service import InferenceService
from slicewise.api.status import Revision, Role
from slicewise.policy import weights
from slicewise.policy.autoscaling.signals import Recommendation
from slicewise.policy.gpu.devices.hardware import WHOLE
from slicewise.policy.gpu.devices.inventory import AvailableDevice, DeviceSize, sizes
from slicewise.policy.gpu.devices.selection import GpuRequest
from slicewise.policy.gpu.sizing.costs import Costs
from slicewise.policy.observed import Severity, Workloads

# Memory use varies from batch to batch, so a size must have a tenth more than was measured.
_MEMORY_HEADROOM = 1.1
# After running out of memory a model needs this much more than it had, which rules out other sizes of like memory.
_MEMORY_STEP = 1.05
# A resize restarts every pod, so its gain must outlast a short peak.
_STABILIZATION_WINDOW = timedelta(minutes=15)
# This leaves a GPUPool the time to make a slice for the probe.
_PROBE_TIMEOUT = timedelta(minutes=10)
# After a resize, or a failed attempt at one, nothing more is tried for so long: a few times a day at most.
_COOLDOWN = timedelta(hours=6)
# Messages are copied into status once for each size, so they are cut short.
_MAX_MESSAGE_LENGTH = 300
_UNMEASURED = "until it has been measured under traffic"


def review(
    service: InferenceService,
    workloads: Workloads,
    available: Sequence[AvailableDevice],
    recommendation: Recommendation | None,
    now: datetime,
) -> Sizing | None:
    spec = service.spec
    last = service.status.sizing
    if not (spec.gpu and spec.gpu.is_auto):
        return None
    subject = spec.template().revision_name(service.metadata.name)
    if last is None or last.subject != subject:
        stable = service.status.revision(Role.STABLE)
        if stable and stable.has_served and stable.device:
            return Sizing(
                subject=subject, kind=stable.device.kind, reason=f"as its predecessor, {_UNMEASURED}", is_guess=True
            )
        last = Sizing(subject=subject, kind="", reason="")
    return _Review(
        service, workloads, recommendation, sizes(GpuRequest(spec.gpu).allowed(available)), last, now
    ).decide()


def following(size: Sizing | None, stable: Revision, rollout: RolloutStatus | None) -> Sizing | None:
    """A revision that the spec has gone back to keeps its own size, and not that of the one that it replaces."""
    has_gone_back = rollout is not None and rollout.subject is not None and rollout.phase is Phase.PROMOTED
    if size and size.is_guess and stable.device and has_gone_back:
        return size.model_copy(update={"kind": stable.device.kind})
    return size


def revision_name(service: InferenceService, kind: str) -> str:
    template = service.spec.template()
    return template.revision_name(service.metadata.name, size=kind, refreshes=weights.refreshes(service, template))


@dataclass(frozen=True)
class _Review:
    """One pass over the sizing of a service. Each step returns a copy with the new state."""

    service: InferenceService
    workloads: Workloads
    recommendation: Recommendation | None
    sizes: Sequence[DeviceSize]
    state: Sizing
    now: datetime

    @property
    def fitting(self) -> list[DeviceSize]:
        unfit = {each.kind for each in self.state.measurements if each.unfit}
        return [
            size for size in self.sizes if size.usable_mib >= self.state.least_memory_mib and size.kind not in unfit
        ]

    def decide(self) -> Sizing:
        learned = self._learn(self.state.kind)
        learned = learned._learn(self.state.probe.kind) if self.state.probe else learned
        return learned._choose().state

    def _choose(self) -> Self:
        kind = self.state.kind
        revision = revision_name(self.service, kind)
        stable = self.service.status.revision(Role.STABLE)
        rollout = self.service.status.rollout
        if stable and self._is_resize(stable) and rollout and rollout.revision == revision:
            return self._follow_rollout(stable)
        is_serving = stable is not None and stable.name == revision
        is_cooling_down = self.state.resting_until is not None and self.now < self.state.resting_until
        has_ready_pod = is_serving and self.workloads.stable(self.service.status).ready > 0
        fitting = self.fitting
        usable_mib = next((size.usable_mib for size in self.sizes if size.kind == kind), 0)
        larger = [size for size in fitting if size.usable_mib > usable_mib] if kind != WHOLE else []
        why_unfit = self._measurement(kind).unfit
        if why_unfit and larger and not (is_cooling_down and has_ready_pod and self.state.is_reverted):
            return self._switch_to(larger[0].kind, f"on {kind} {why_unfit}")
        if not (is_serving and stable and stable.has_served):
            is_available = any(size.kind == kind for size in self.sizes)
            if is_available or self.workloads.of(revision).placed:
                return self
            smallest = fitting[0].kind if fitting else WHOLE
            return self._switch_to(smallest, f"the smallest that it may fit, {_UNMEASURED}")._with(is_guess=True)
        if self.state.probe or is_cooling_down:
            return self._with(better=None, better_since=None)
        costs = Costs.of(self.service, stable, self.recommendation, self.state.measurements, self.sizes)
        return self._improve(costs) if costs else self

    def _improve(self, costs: Costs) -> Self:
        better = costs.clearly_better(self.fitting)
        unchanged = self._with(better=None, better_since=None)
        if promising := costs.worth_measuring(self.fitting, better):
            return unchanged._with(probe=Probe(kind=promising.kind, since=self.now))
        if better is None and self.state.is_guess:
            return unchanged._with(reason="no other size would clearly do better", is_guess=None)
        if better is None:
            return unchanged
        since = self.state.better_since if self.state.better == better.kind else None
        window = timedelta() if costs.is_failing else _STABILIZATION_WINDOW
        if since and self.now - since >= window:
            return self._switch_to(better.kind, costs.compare(better))
        return self._with(better=better.kind, better_since=since or self.now)

    def _follow_rollout(self, stable: Revision) -> Self:
        """A resize that we began ourselves is undone if it fails, so that it never leaves the service stalled."""
        rollout = self.service.status.rollout
        kind = self.state.kind
        before = stable.device.kind if stable.device else WHOLE
        if rollout and rollout.phase is Phase.ROLLED_BACK:
            why = self._measurement(kind).unfit or f"it was rolled back: {rollout.message}"[:_MAX_MESSAGE_LENGTH]
            return self._record(kind, unfit=why)._revert(before, f"{kind} was rolled back")
        if rollout and rollout.phase is Phase.PAUSED and rollout.awaiting is not Awaited.APPROVAL:
            return self._revert(before, f"the rollout of {kind} ran out of time")
        return self._with(resting_until=self.state.resting_until or self.now + _COOLDOWN)

    def _is_resize(self, stable: Revision) -> bool:
        """Whether stable is this very model on another size, and works there."""
        kind = stable.device.kind if stable.device else WHOLE
        return stable.has_served and kind != self.state.kind and stable.name == revision_name(self.service, kind)

    def _learn(self, kind: str) -> Self:
        """Records what the pods on one size have shown, and ends the probe of that size if it is done."""
        pods = self.workloads.of(revision_name(self.service, kind))
        size = next((each for each in self.sizes if each.kind == kind), None)
        learned = self
        if pods.measured and self._measurement(kind) == Measurement(kind=kind):
            learned = learned._record(kind, **pods.measured._asdict())
            learned = learned._needs_memory((pods.measured.memory_mib or 0) * _MEMORY_HEADROOM, running_on=size)
        if pods.weights_mib_at_oom is not None:
            learned = learned._record(kind, unfit="it ran out of memory")
            server = self.service.spec.server
            if not (server and server.precision):  # In another precision the weights may shrink as they are loaded.
                learned = learned._needs_memory(pods.weights_mib_at_oom * _MEMORY_HEADROOM)
            if size and kind != WHOLE:
                learned = learned._needs_memory(size.usable_mib * _MEMORY_STEP)
        probe = self.state.probe
        if probe is None or probe.kind != kind:
            return learned
        if pods.problem and pods.problem.severity is Severity.FATAL and pods.weights_mib_at_oom is None:
            learned = learned._record(kind, unfit=pods.problem.message[:_MAX_MESSAGE_LENGTH])
        is_overdue = self.now - probe.since > _PROBE_TIMEOUT
        if is_overdue and not pods.placed:
            return learned._with(probe=None, resting_until=self.now + _COOLDOWN)
        if is_overdue and pods.ready:
            learned = learned._record(kind)
        is_measured = any(each.kind == kind for each in learned.state.measurements)
        return learned._with(probe=None) if is_measured else learned

    def _needs_memory(self, mib: float, running_on: DeviceSize | None = None) -> Self:
        """Raises the known need for memory, but never so far as to rule out the size that the model runs on."""
        mib = min(mib, running_on.usable_mib) if running_on else mib
        return self._with(least_memory_mib=max(self.state.least_memory_mib, math.ceil(mib)))

    def _measurement(self, kind: str) -> Measurement:
        return next((each for each in self.state.measurements if each.kind == kind), Measurement(kind=kind))

    def _record(self, kind: str, **facts: Any) -> Self:
        noted = {each.kind: each for each in self.state.measurements}
        noted[kind] = self._measurement(kind).model_copy(update=facts)
        return self._with(measurements=list(noted.values()))

    def _switch_to(self, kind: str, why: str) -> Self:
        cleared = dict.fromkeys(("probe", "better", "better_since", "resting_until", "is_guess", "is_reverted"))
        return self._with(kind=kind, reason=why, **cleared)

    def _revert(self, kind: str, why: str) -> Self:
        reverted = self._switch_to(kind, f"as before, since {why}")
        return reverted._with(is_reverted=True, resting_until=self.now + _COOLDOWN)

    def _with(self, **changes: Any) -> Self:
        return replace(self, state=self.state.model_copy(update=changes))
