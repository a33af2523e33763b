"""Derives Kubernetes Events from a change of status. Only transitions count, so a lasting state gives one Event."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slicewise.api.model_pool import ModelPoolStatus
from slicewise.api.pool import PoolStatus
from slicewise.api.rollout_status import Awaited, Phase, RolloutStatus
from slicewise.api.service import Key
from slicewise.api.status import ROLLOUT_REASONS, Condition, ConditionType, Role, Status
from slicewise.policy.status import adapters, fallbacks, next_steps, rollout_summary
from slicewise.policy.status.next_steps import NextStep, ServiceCommands

# These reasons of the condition Ready are normal, and are not worth a warning.
_ROUTINE = next_steps.ROUTINE_REASONS | next_steps.SETTLED_REASONS
_NOT_SERVING = Role.PROBE, Role.PREVIOUS


class Verdict(NamedTuple):
    """News that is worth a message to people, and not only an Event."""

    id: str
    """It is the same if the same verdict is reached again, as when an experiment's winner comes and goes."""
    reason: str
    summary: str
    next_steps: Sequence[NextStep]


class StatusEvent(NamedTuple):
    reason: str
    message: str
    warning: bool = False
    verdict: Verdict | None = None


def between(key: Key, before: Status, after: Status) -> list[StatusEvent]:
    commands = ServiceCommands.of(key)
    others = _sizing, _scaling, _health, _weights, _adapters, _fallbacks, _gateway, _payload_log, _restarts
    return [
        *_command(before, after),
        *_rollout(commands, before, after),
        *_experiment(commands, before, after),
        *(event for part in others for event in part(before, after)),
    ]


def of_pool(before: PoolStatus, after: PoolStatus) -> Iterator[StatusEvent]:
    states = {node.name: node.state for node in before.nodes}
    for node in after.nodes:
        if states.get(node.name, node.state) != node.state:
            details = [*(node.faults or ()), node.message or "; ".join(node.gpus)]
            is_bad = node.state in ("Stuck", "Resting", "Quarantined")
            yield StatusEvent(f"Node{node.state}", f"{node.name}: {'; '.join(details)}", is_bad)
    yield from (StatusEvent("DemandUnmet", each, warning=True) for each in after.unmet if each not in before.unmet)


def of_model_pool(before: ModelPoolStatus, after: ModelPoolStatus) -> Iterator[StatusEvent]:
    if before.scaling and after.scaling and before.scaling.replicas != after.scaling.replicas:
        change = f"from {before.scaling.replicas} to {after.scaling.replicas} pods"
        yield StatusEvent("Scaled", f"{change}: {after.scaling.reason}")
    stalls = [
        next((each for each in status.conditions if each.type == ConditionType.STALLED and each.status == "True"), None)
        for status in (before, after)
    ]
    if stalls[1] and not stalls[0]:
        yield StatusEvent(stalls[1].reason, stalls[1].message, warning=True)


def _command(before: Status, after: Status) -> Iterator[StatusEvent]:
    command = after.command
    if command and command != before.command:
        yield StatusEvent(
            "Commanded" if command.is_accepted else "CommandRefused", command.message, not command.is_accepted
        )


def _rollout(commands: ServiceCommands, before: Status, after: Status) -> Iterator[StatusEvent]:
    old = before.rollout
    new = after.rollout
    if old and (new is None or (new.revision, new.started_at) != (old.revision, old.started_at)):
        if not old.phase.is_final:
            yield StatusEvent("RolloutCancelled", f"{old.revision}: the spec no longer asks for it")
        old = None
    if new is None or (old and _stage(old) == _stage(new)):
        return
    reason = _rollout_reason(new, is_new=old is None)
    summary = f"{new.revision}: {rollout_summary.describe(new)}"
    steps = next_steps.for_rollout(commands, after, new)
    is_routine = new.phase in (Phase.REPLAYING, Phase.SHADOWING, Phase.PROGRESSING)
    is_planned = new.awaiting is Awaited.APPROVAL and not rollout_summary.awaits_approval_of_answers(new)
    is_bad = not (is_routine or is_planned or new.phase is Phase.PROMOTED)
    # A service that is restored from a backup had no revisions before, and its verdict is old news.
    is_news = not is_routine and bool(before.revisions)
    verdict = Verdict(f"{new.revision} {new.started_at} {reason} {new.step}", reason, summary, steps)
    yield StatusEvent(reason, next_steps.appended(summary, steps), is_bad, verdict if is_news else None)


def _rollout_reason(rollout: RolloutStatus, *, is_new: bool) -> str:
    if rollout.awaiting is Awaited.APPROVAL:
        return "AwaitingApproval"
    if rollout.phase is Phase.PAUSED:
        return "RolloutPaused"
    if rollout.phase.is_final or rollout.phase is Phase.ROLLING_BACK:
        return rollout.phase
    return "RolloutStarted" if is_new else "RolloutStep"


def _stage(rollout: RolloutStatus) -> tuple[Phase, int, bool]:
    return rollout.phase, rollout.step, rollout.awaiting is Awaited.APPROVAL


def _experiment(commands: ServiceCommands, before: Status, after: Status) -> Iterator[StatusEvent]:
    old = before.experiment
    new = after.experiment
    if old and new and new.winner and new.winner != old.winner:
        steps = [NextStep("to adopt the winner", commands.kubectl("edit infsvc", commands.name))]
        verdict = Verdict(f"{new.ledger} {new.winner}", "ExperimentDecided", new.message, steps)
        yield StatusEvent(verdict.reason, next_steps.appended(new.message, steps), verdict=verdict)
    if old and new and new.is_split_off and not old.is_split_off:
        steps = [NextStep("to see each arm", commands.slicewise("status"))]
        yield StatusEvent("SplitMismatch", next_steps.appended(new.message, steps), warning=True)


def _sizing(before: Status, after: Status) -> Iterator[StatusEvent]:
    old = before.sizing
    new = after.sizing
    if old and new and old.kind != new.kind:
        yield StatusEvent("Resized", f"from {old.kind} to {new.kind}: {new.reason}")


def _scaling(before: Status, after: Status) -> Iterator[StatusEvent]:
    old = before.scaling
    new = after.scaling
    if old and new and old.replicas != new.replicas:
        reason = "ScaledUp" if new.replicas > old.replicas else "ScaledDown"
        yield StatusEvent(reason, f"from {old.replicas} to {new.replicas} replicas: {new.reason}")
    was = before.condition(ConditionType.SCALING_ACTIVE)
    active = after.condition(ConditionType.SCALING_ACTIVE)
    if was and active and was.status == "True" and active.reason == "MetricsUnknown":
        yield StatusEvent(active.reason, active.message, warning=True)
    was = before.condition(ConditionType.SCALING_LIMITED)
    limit = after.condition(ConditionType.SCALING_LIMITED)
    if limit and limit.reason != (was and was.reason):
        yield StatusEvent(limit.reason, limit.message, warning=True)


def _weights(before: Status, after: Status) -> Iterator[StatusEvent]:
    was = before.condition(ConditionType.MIXED_WEIGHTS)
    mixed = after.condition(ConditionType.MIXED_WEIGHTS)
    if mixed and not was:
        yield StatusEvent(mixed.type, mixed.message, warning=True)
    was = before.condition(ConditionType.SOURCE_CHANGED)
    changed = after.condition(ConditionType.SOURCE_CHANGED)
    if changed and not was:
        yield StatusEvent(changed.type, changed.message)


def _adapters(before: Status, after: Status) -> Iterator[StatusEvent]:
    pinned = {(each.name, each.id) for each in before.adapters or () if each.version}
    if loaded := [each for each in after.adapters or () if each.version and (each.name, each.id) not in pinned]:
        yield StatusEvent("AdaptersLoaded", f"serving {adapters.in_words(loaded)}")
    was = before.condition(ConditionType.ADAPTERS_READY)
    ready = after.condition(ConditionType.ADAPTERS_READY)
    is_fault = ready and ready.status == "False" and ready.reason != adapters.LOADING
    if ready and is_fault and ready.message != (was and was.message):
        yield StatusEvent("AdaptersFailed", ready.message, warning=True)


def _fallbacks(before: Status, after: Status) -> Iterator[StatusEvent]:
    known = {(revision.name, each.path) for revision in before.revisions for each in revision.fallbacks or ()}
    for revision in after.revisions:
        is_news = any((revision.name, each.path) not in known for each in revision.fallbacks or ())
        if is_news and revision.role not in _NOT_SERVING:
            yield StatusEvent(ConditionType.FAST_PATH_FALLBACK, fallbacks.describe([revision]), warning=True)


def _gateway(before: Status, after: Status) -> Iterator[StatusEvent]:
    was = before.condition(ConditionType.PUBLISHED)
    published = after.condition(ConditionType.PUBLISHED)
    if published and published.reason not in ("Pending", was and was.reason):
        is_up = published.status == "True"
        yield StatusEvent(published.type if is_up else published.reason, published.message, warning=not is_up)


def _payload_log(before: Status, after: Status) -> Iterator[StatusEvent]:
    was = before.condition(ConditionType.PAYLOAD_LOG_FAILING)
    failing = after.condition(ConditionType.PAYLOAD_LOG_FAILING)
    if failing and failing.reason != (was and was.reason):
        yield StatusEvent(failing.type, failing.message, warning=True)


def _restarts(before: Status, after: Status) -> Iterator[StatusEvent]:
    """Restarts of a server that has never been ready give no Event here, since the condition Ready reports them."""
    known = {revision.name: revision.last_restart for revision in before.revisions if revision.has_served}
    for revision in after.revisions:
        restart = revision.last_restart
        if restart and known.get(revision.name, restart) != restart and revision.role is not Role.PREVIOUS:
            yield StatusEvent(ConditionType.POD_RESTARTED, f"{restart.pod}: {restart.message}", warning=True)


def _is_same_fault(old: Condition, new: Condition) -> bool:
    """A fault of one revision stays the same while its message changes, as the scheduler's counts of nodes do."""
    has_same_subject = new.subject is not None and old.subject == new.subject
    return old.reason == new.reason and (has_same_subject or old.message == new.message)


def _health(before: Status, after: Status) -> Iterator[StatusEvent]:
    was = before.condition(ConditionType.READY)
    ready = after.condition(ConditionType.READY)
    if ready is None:
        return
    published = after.condition(ConditionType.PUBLISHED)
    is_about_route = published is not None and published.message == next_steps.removed(ready.message)
    is_fault = ready.reason not in _ROUTINE | ROLLOUT_REASONS and not is_about_route
    if is_fault and not (was and _is_same_fault(was, ready)):
        yield StatusEvent(ready.reason, ready.message, warning=True)
    if ready.status == "True" and (was is None or was.status != "True"):
        yield StatusEvent("Ready", f"serving at {after.url}")
    elif ready.status != "True" and was and was.status == "True":
        yield StatusEvent("NotReady", ready.message, warning=ready.reason not in _ROUTINE)
