"""Reads and writes the ControllerRevisions that hold each revision's template, and a service's checkpoint.

A record is created before any Deployment or status depends on it, and deleted only after a status that no longer names
it has been written. So the operator may be killed between any two writes.
"""

import logging
from collections.abc import Sequence

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.service import InferenceService, Key, Metadata
from slicewise.api.status import Revision, Status
from slicewise.controller.runtime.cache import ClusterCache
from slicewise.controller.runtime.writer import Writer, refusal
from slicewise.kube.client import CONTROLLER_REVISIONS, INFERENCE_SERVICES, ApiError
from slicewise.policy import revision_records
from slicewise.policy.observed import Problem
from slicewise.workloads.controller_revision import controller_revision

log = logging.getLogger(__name__)


class RevisionStore:
    def __init__(self, cache: ClusterCache, writer: Writer) -> None:
        self._cache = cache
        self._writer = writer
        # The records that each service's status names, from which one that somebody deletes is made again.
        self._in_use: dict[Key, dict[str, Json]] = {}

    def restore(self, service: InferenceService) -> InferenceService | Problem:
        """Returns the service with each revision's template, or the problem that one is lost for good."""
        key = service.key
        live = self.records(key)
        remembered = self._in_use.get(key, {})
        revisions = [revision_records.restore(each, live, remembered) for each in service.status.revisions]
        if not all(revision.template for revision in revisions):
            rebuilt = revision_records.rebuild(revisions, service.spec)
            revisions = [revision_records.restore(each, rebuilt) for each in revisions]
        for revision in revisions:
            if not revision.template and self._cache.workload(Key(key.namespace, revision.name)):
                remedy = "apply the spec that it was made from, or delete its Deployment to give it up"
                return Problem("RevisionLost", f"{revision.name}: its ControllerRevision is gone or altered; {remedy}")
        status = service.status.model_copy(update={"revisions": [each for each in revisions if each.template]})
        return service.model_copy(update={"status": status})

    async def save(self, service: Metadata, revisions: Sequence[Revision]) -> dict[str, str]:
        """Returns by revision the name of its ControllerRevision. One that the API server refuses is left out."""
        stored = {}
        for revision in revisions:
            record = revision_records.record_of(revision)
            name = revision_records.name_of(revision.name, record)
            try:
                await self._ensure(service, name, record)
            except ApiError as error:  # A quota on ControllerRevisions must not keep a model from running.
                log.warning("%s/%s: %s", service.namespace, name, refusal(error, "the ControllerRevision").message)
                continue
            self._in_use.setdefault(Key(service.namespace, service.name), {})[name] = record
            stored[revision.name] = name
        return stored

    def records(self, key: Key) -> dict[str, Json]:
        return revision_records.by_name(self._listed(key))

    async def prune(self, service: Metadata, written: Status) -> None:
        """Deletes the records that the written status does not name, and adopts those that a backup brought back."""
        key = Key(service.namespace, service.name)
        needed = revision_records.named_by(written)
        self._in_use[key] = {name: record for name, record in self._in_use.get(key, {}).items() if name in needed}
        for live in self._listed(key):
            name = live["metadata"]["name"]
            if name not in needed:
                await self._writer.delete(CONTROLLER_REVISIONS, Key(key.namespace, name))
            elif not live["metadata"].get("ownerReferences") and "name" in live.get("data", {}):
                await self._ensure(service, name, live["data"])

    async def write_checkpoint(self, service: Metadata, text: str) -> None:
        if service.annotations.get(names.CHECKPOINT_ANNOTATION) == text:
            return
        # With the uid, the patch fails on a new service of the same name.
        patch = {"metadata": {"uid": service.uid, "annotations": {names.CHECKPOINT_ANNOTATION: text}}}
        path = INFERENCE_SERVICES.path(service.namespace, service.name)
        try:
            self._cache.put(INFERENCE_SERVICES, await self._writer.kubernetes.merge(path, patch))
        except ApiError as error:
            log.warning("%s/%s: cannot write the checkpoint: %s", service.namespace, service.name, error)

    def forget(self, key: Key) -> None:
        self._in_use.pop(key, None)

    def _listed(self, service: Key) -> list[Json]:
        """A group's StatefulSets keep ControllerRevisions too, and give them the labels of its pods."""
        listed = self._cache.concerning(CONTROLLER_REVISIONS, service)
        own = [each for each in listed if names.GROUP_SIZE_LABEL not in each["metadata"]["labels"]]
        return sorted(own, key=lambda each: each["revision"])

    async def _ensure(self, service: Metadata, name: str, record: Json) -> None:
        listed = self._listed(Key(service.namespace, service.name))
        if any(each["metadata"]["name"] == name and _is_intact(each, service, record) for each in listed):
            return
        manifest = controller_revision(service, name, record, number=listed[-1]["revision"] + 1 if listed else 1)
        # The API server keeps the bytes of `data` from a create, but writes them in its own way at each patch, which it
        # then refuses as a change. That would block `delete --cascade=orphan` for ever. An apply uses its own way too.
        try:
            written = await self._writer.kubernetes.apply(manifest)
        except ApiError as error:
            if not error.is_invalid:
                raise
            written = await self._replace(manifest)
        self._cache.put(CONTROLLER_REVISIONS, written)

    async def _replace(self, manifest: Json) -> Json:
        """An object that has the record's name and other data, or another controller, cannot be changed to fit."""
        kubernetes = self._writer.kubernetes
        if live := await kubernetes.get(CONTROLLER_REVISIONS, Key.of(manifest)):
            await kubernetes.delete(CONTROLLER_REVISIONS, live)
        return await kubernetes.apply(manifest)


def _is_intact(live: Json, service: Metadata, record: Json) -> bool:
    """One that an earlier service of the same name owns is about to be garbage-collected, and so does not count."""
    owners = [owner["uid"] for owner in live["metadata"].get("ownerReferences", ())]
    return service.uid in owners and live.get("data") == record
