"""Defines the record that a ControllerRevision holds for a revision, and what status reports in its place.

A record's name ends in a digest of its content, and status holds that name. Only the operator may write a status, so a
ControllerRevision that someone else has edited or forged matches no name there, and is never used to build pods.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from slicewise.api.history import PastRevision
from slicewise.api.schema import Json
from slicewise.api.spec import Spec
from slicewise.api.status import Revision, Role, Status
from slicewise.api.template import Pod, Template

_POD_FIELDS = ("template", "image", "tracing_endpoint", "pod_defaults")
_RECORDED: dict[str, Any] = dict.fromkeys((*_POD_FIELDS, "name", "variant", "refreshes", "device", "model_pool"), True)
_RECORDED["pin"] = {"version"}
# With 160 bits, an author cannot find a harmless template and a privileged one that share a digest.
_DIGEST_CHARACTERS = 40
_APP_ARMOR_PREFIX = "container.apparmor.security.beta.kubernetes.io/"


def record_of(revision: Revision) -> Json:
    """Returns all that the revision's pods are built from."""
    return revision.model_dump(mode="json", by_alias=True, exclude_none=True, include=_RECORDED)


def name_of(revision: str, record: object) -> str:
    digest = hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()
    return f"{revision}-{digest[:_DIGEST_CHARACTERS]}"


def by_name(controller_revisions: Iterable[Json]) -> dict[str, Json]:
    return {each["metadata"]["name"]: each.get("data", {}) for each in controller_revisions}


def restore(revision: Revision, *stores: Mapping[str, Json]) -> Revision:
    """Completes a revision of a stored status from its record. If no store has it intact, the template stays None."""
    name = revision.controller_revision
    if name is None:
        return revision
    for records in stores:
        if name in records and name_of(revision.name, records[name]) == name:
            recorded = Revision.model_validate(records[name] | {"role": revision.role})
            return revision.model_copy(update={field: getattr(recorded, field) for field in _POD_FIELDS})
    return revision


def rebuild(revisions: Sequence[Revision], spec: Spec) -> dict[str, Json]:
    """Returns by name the records that these revisions would have with the templates that the spec still describes."""
    records = {}
    for template in _templates(revisions, spec):
        for revision in revisions:
            record = record_of(revision.model_copy(update={"template": template.wire()}))
            records[name_of(revision.name, record)] = record
    return records


def recall(past: PastRevision, records: Mapping[str, Json]) -> Revision | None:
    """Returns a past revision from its record, if that is intact."""
    name = past.controller_revision
    if name is None or name not in records or name_of(past.name, records[name]) != name:
        return None
    return Revision.model_validate(records[name] | {"role": Role.CANARY, "controllerRevision": name})


def report(status: Status, stored: Mapping[str, str]) -> Status:
    """Returns the status to write. `stored` has by revision the name of its ControllerRevision.

    A revision that could not be stored keeps its template in status, so that there is always one copy.
    """
    revisions = [_reported(revision, stored.get(revision.name)) for revision in status.revisions]
    past = [
        each.model_copy(update={"controller_revision": stored.get(each.name, each.controller_revision)})
        for each in status.past_revisions
    ]
    return status.model_copy(update={"revisions": revisions, "past_revisions": past})


def named_by(status: Status) -> set[str]:
    """Returns the names of the records that a status needs."""
    revisions: list[Revision | PastRevision] = [*status.revisions, *status.past_revisions]
    return {each.controller_revision for each in revisions if each.controller_revision}


def privileges(revision: Revision) -> set[str]:
    """Returns what the admission policy looks at in a revision's pods."""
    summary = _reported(revision, None)
    return {*(summary.volume_types or ()), *(summary.app_armor_profiles or ())}


def _templates(revisions: Sequence[Revision], spec: Spec) -> Iterator[Template]:
    known = [Template.model_validate(revision.template) for revision in revisions if revision.template]
    for base in (spec.template(), *known):
        yield base
        yield from (variant.template(base) for variant in spec.variants)


def _reported(revision: Revision, record_name: str | None) -> Revision:
    template = Template.model_validate(revision.template)
    pod = template.pod or Pod()
    volume_types = {field for volume in pod.volumes for field in volume} - {"name"}
    profiles = {value for key, value in pod.annotations.items() if key.startswith(_APP_ARMOR_PREFIX)}
    summary = {
        "controller_revision": record_name,
        "template": None if record_name else revision.template,
        "model_uri": template.model.uri,
        "volume_types": sorted(volume_types) or None,
        "app_armor_profiles": sorted(profiles) or None,
    }
    return revision.model_copy(update=summary)
