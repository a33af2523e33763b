"""Copies the decisions in a status into an annotation, since backups keep annotations and usually drop status.

Without it, a restored service would serve whatever its spec names, even a revision that had been rolled back. The
annotation is trusted as the spec's pod settings are: the admission policy lets only those who may create pods write it.
"""

from typing import Any, Literal

from pydantic import ValidationError

from slicewise.api import names
from slicewise.api.rollout_status import Phase
from slicewise.api.schema import Struct
from slicewise.api.service import InferenceService
from slicewise.api.status import Revision, Role, Status

# These change seldom, so the annotation is seldom written. A canary is left out, and begins again after a restore.
_REVISION_FIELDS: dict[str, Any] = dict.fromkeys(
    ("name", "role", "variant", "created_at", "has_served", "refreshes", "device", "image", "tracing_endpoint"), True
)
_REVISION_FIELDS |= {"pod_defaults": True, "model_pool": True, "controller_revision": True, "pin": {"version"}}
_STATUS_FIELDS: dict[str, Any] = dict.fromkeys(("past_revisions", "original_uid", "command", "refresh"), True)
_STATUS_FIELDS["sizing"] = {"subject", "kind", "reason", "least_memory_mib"}
# An experiment's results follow from its store of rewards, which these fields find again.
_STATUS_FIELDS["experiment"] = {
    "ledger": True,
    "started_at": True,
    "arms": {"__all__": {"variant", "revision", "percent"}},
}
_VERDICT_FIELDS = {"revision", "phase", "message", "started_at", "going_back_to", "subject"}


class Checkpoint(Struct):
    format: Literal[1]
    namespace: str
    name: str
    status: Status


def text_of(service: InferenceService, planned: Status, reported: Status) -> str:
    """`planned` has the revisions' templates, and `reported` has the names of their ControllerRevisions."""
    decisions = reported.model_dump(include=_STATUS_FIELDS)
    decisions["revisions"] = [
        _kept(revision, whole, service)
        for revision, whole in zip(reported.revisions, planned.revisions, strict=True)
        if revision.role is Role.STABLE or (revision.role is Role.VARIANT and revision.percent)
    ]
    if reported.rollout and reported.rollout.phase in (Phase.ROLLING_BACK, Phase.ROLLED_BACK):
        decisions["rollout"] = reported.rollout.model_dump(include=_VERDICT_FIELDS)
    checkpoint = Checkpoint(format=1, status=Status.model_validate(decisions), **service.key._asdict())
    return checkpoint.model_dump_json(by_alias=True, exclude_defaults=True)


def restored(service: InferenceService) -> InferenceService:
    """Returns a service that has no status with the status of its checkpoint. A copy under another name starts anew."""
    text = service.metadata.annotations.get(names.CHECKPOINT_ANNOTATION)
    if service.status.revisions or text is None:
        return service
    try:
        checkpoint = Checkpoint.model_validate_json(text)
    except ValidationError:
        return service
    if checkpoint.name != service.metadata.name:
        return service
    status = checkpoint.status
    if checkpoint.namespace != service.metadata.namespace:
        # The original may still be running, and the two must not share an experiment's results.
        status = status.model_copy(update={"original_uid": None})
    return service.model_copy(update={"status": status})


def _kept(reported: Revision, planned: Revision, service: InferenceService) -> dict[str, Any]:
    kept = reported.model_dump(include=_REVISION_FIELDS)
    if reported.role is Role.VARIANT:
        kept["percent"] = reported.percent
    # Every other template follows from the spec, and is checked against the name of its ControllerRevision.
    is_only_copy = reported.role is Role.STABLE and planned.template != service.spec.template().wire()
    if is_only_copy or reported.controller_revision is None:
        kept["template"] = planned.template
    return kept
