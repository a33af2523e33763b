"""The Events that a change of status deserves. Only transitions are told, so a lasting state is told once."""

from collections.abc import Iterator
from typing import NamedTuple

from slicewise.api.status import ROLLOUT_REASONS, Condition, ConditionType, Phase, Status

_ROUTINE = {"Serving", "ScaledToZero", "Starting", "Downloading", "Loading", "Warming", "Scaling", "Draining"}


class Event(NamedTuple):
    reason: str
    message: str
    warning: bool = False


def between(before: Status, after: Status) -> list[Event]:
    return [event for part in (_rollout, _scaling, _health, _weights, _gateway) for event in part(before, after)]


def _rollout(before: Status, after: Status) -> Iterator[Event]:
    old, new = before.rollout, after.rollout
    if old and (new is None or new.revision != old.revision):
        if old.phase in (Phase.PROGRESSING, Phase.PAUSED):
            yield Event("RolloutCancelled", f"{old.revision}: the spec no longer asks for it")
        old = None
    if new is None or (old and (old.phase, old.step) == (new.phase, new.step)):
        return
    reason, warning = {
        Phase.PROGRESSING: ("RolloutStep" if old else "RolloutStarted", False),
        Phase.PAUSED: ("RolloutPaused", True),
        Phase.PROMOTED: ("Promoted", False),
        Phase.ROLLED_BACK: ("RolledBack", True),
    }[new.phase]
    yield Event(reason, f"{new.revision}: {new.message}", warning)


def _scaling(before: Status, after: Status) -> Iterator[Event]:
    old, new = before.scaling, after.scaling
    if old and new and old.replicas != new.replicas:
        reason = "ScaledUp" if new.replicas > old.replicas else "ScaledDown"
        yield Event(reason, f"from {old.replicas} to {new.replicas} replicas: {new.reason}")
    was, active = (status.condition(ConditionType.SCALING_ACTIVE) for status in (before, after))
    if was and active and was.status == "True" and active.reason == "MetricsUnknown":
        yield Event(active.reason, active.message, warning=True)
    was, limit = (status.condition(ConditionType.SCALING_LIMITED) for status in (before, after))
    if limit and limit.reason != (was and was.reason):
        yield Event(limit.reason, limit.message, warning=True)


def _weights(before: Status, after: Status) -> Iterator[Event]:
    was, mixed = (status.condition(ConditionType.MIXED_WEIGHTS) for status in (before, after))
    if mixed and not was:
        yield Event(mixed.type, mixed.message, warning=True)


def _gateway(before: Status, after: Status) -> Iterator[Event]:
    was, published = (status.condition(ConditionType.PUBLISHED) for status in (before, after))
    if published and published.reason not in ("Pending", was and was.reason):
        is_up = published.status == "True"
        yield Event(published.type if is_up else published.reason, published.message, warning=not is_up)


def _gist(condition: Condition) -> tuple[str, str]:
    """The kind of fault, and which revision has it."""
    return condition.reason, condition.message.partition(":")[0]


def _health(before: Status, after: Status) -> Iterator[Event]:
    was, ready = (status.condition(ConditionType.READY) for status in (before, after))
    if ready is None:
        return
    if ready.reason not in _ROUTINE | ROLLOUT_REASONS and (was is None or _gist(was) != _gist(ready)):
        yield Event(ready.reason, ready.message, warning=True)
    if ready.status == "True" and (was is None or was.status != "True"):
        yield Event("Ready", f"serving at {after.url}")
    elif ready.status != "True" and was and was.status == "True":
        yield Event("NotReady", ready.message, warning=ready.reason not in _ROUTINE)
