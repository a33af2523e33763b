"""Steering a rollout by hand. A command is an annotation, so that the spec stays as Git has it."""

from datetime import datetime

from slicewise.api import names
from slicewise.api.progress import Action, Awaited, CommandStatus, Phase, RolloutStatus
from slicewise.api.service import InferenceService
from slicewise.api.status import Status
from slicewise.policy.observed import Observed

_LONGEST = 200


class _RefusalError(Exception):
    pass


def obey(service: InferenceService, observed: Observed, now: datetime) -> Status:
    """The status to plan from. A command names its revision, so that a late one cannot hit a newer rollout."""
    status, text = service.status, service.metadata.annotations.get(names.COMMAND_ANNOTATION, "")[:_LONGEST]
    if not text or (status.command and status.command.text == text):
        return status
    rollout, (word, revision, *_) = status.rollout, (*text.split(), "", "")
    try:
        if word not in set(Action) or not revision:
            raise _RefusalError(f"a command is one of {', '.join(Action)}, and then a revision")
        if rollout is None or rollout.revision != revision:
            raise _RefusalError(f"{revision} is not the revision of the latest rollout")
        if word == Action.RETRY and rollout.phase is Phase.ROLLED_BACK and revision in observed.workloads:
            return status  # Its failed pods must go first, or they would fail it again.
        rollout, message = _carry_out(Action(word), rollout, service, now)
    except _RefusalError as refusal:
        return status.model_copy(update={"command": CommandStatus(text=text, is_accepted=False, message=str(refusal))})
    return status.model_copy(
        update={"rollout": rollout, "command": CommandStatus(text=text, is_accepted=True, message=message)}
    )


def _carry_out(
    action: Action, rollout: RolloutStatus, service: InferenceService, now: datetime
) -> tuple[RolloutStatus, str]:
    name = rollout.revision
    if action is Action.RETRY:
        if rollout.phase is not Phase.ROLLED_BACK:
            raise _RefusalError(f"{name} is {rollout.phase}; only a revision that was rolled back can be retried")
        return RolloutStatus(revision=name, phase=Phase.PROGRESSING, started_at=now), f"{name} is tried again"
    if rollout.phase.is_final:
        raise _RefusalError(f"the rollout of {name} is over: {rollout.phase}")
    if action is Action.ABORT:
        return rollout.ended(Phase.ROLLED_BACK, "aborted by command"), f"{name} is rolled back"
    step, steps = rollout.step, service.spec.rollout.steps
    passed = rollout.model_copy(update={"resumed_at": now, "steps_passed": step, "steps_approved": step})
    if action is Action.PROMOTE_FULLY:
        forced = passed.model_copy(update={"is_forced": True, "step_started_at": None, "gates": []})
        return forced, f"{name} skips its remaining gates, and is promoted once its pods are ready"
    if rollout.phase is Phase.PAUSED and rollout.awaiting in (Awaited.APPROVAL, Awaited.EVIDENCE):
        if not step:
            return passed.model_copy(update={"has_passed_shadow": True, "step_started_at": None}), "shadow is ended"
        if rollout.awaiting is Awaited.APPROVAL:
            return passed, f"step {step} is approved"
        return passed.model_copy(update={"steps_waived": step}), f"step {step} is passed without evidence"
    if step and steps[min(step, len(steps)) - 1].approval:
        return rollout.model_copy(update={"steps_approved": step}), f"step {step} is approved, should its gates pass"
    raise _RefusalError(f"{name} is not waiting for you ({rollout.message}); promoting fully skips its gates")
