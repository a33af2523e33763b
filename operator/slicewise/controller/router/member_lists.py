"""Copies the revisions of each ModelPool's members from their statuses to the ConfigMap that the pool's pods mount."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
from cachetools import LRUCache

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.service import Key
from slicewise.api.status import Revision
from slicewise.controller.router.routed_service import RoutedService
from slicewise.controller.runtime.cache import ClusterCache, ModelPoolScope
from slicewise.controller.runtime.writer import Writer, refusal
from slicewise.kube.client import CONFIG_MAPS, CONTROLLER_REVISIONS, PODS, ApiError
from slicewise.policy import revision_records
from slicewise.policy.model_pools import members
from slicewise.policy.observed import Problem
from slicewise.workloads import model_pool
from slicewise_common.members import MemberEntry

# Checking and parsing the records of a thousand members takes a third of a second, so their entries are remembered.
_MAX_REMEMBERED_ENTRIES = 20_000
_Entries = dict[str, dict[str, MemberEntry]]
"""By pool, and then by revision."""


@dataclass(frozen=True)
class MemberListPublisher:
    cache: ClusterCache
    writer: Writer
    refusals: dict[Key, Problem] = field(default_factory=dict)
    """Why the API server refuses a ConfigMap, as it does one that is over a quota or too large."""
    _built: LRUCache[object, MemberEntry] = field(default_factory=lambda: LRUCache(_MAX_REMEMBERED_ENTRIES))

    async def publish(self, account: Json, services: Sequence[RoutedService]) -> None:
        namespace = account["metadata"]["namespace"]
        live = {name: self.cache.get(CONFIG_MAPS, Key(namespace, name)) for name in model_pool.CONFIG_MAPS}
        published = {pool: text for body in live.values() if body for pool, text in body.get("data", {}).items()}
        known: _Entries = defaultdict(dict, {pool: _decode(text) for pool, text in published.items()})
        # A pool that has lost its last member gets an empty list, which a missing file would not say.
        served = [pool for pool in published if self.cache.concerning(PODS, ModelPoolScope(Key(namespace, pool)))]
        wanted: dict[str, list[MemberEntry]] = defaultdict(list, {pool: [] for pool in served})
        for service in sorted(services, key=lambda each: each.name):
            for pool, entry in self._entries(service, known):
                wanted[pool].append(entry)
        texts = {pool: msgspec.json.encode(entries).decode() for pool, entries in wanted.items()}
        for name, body in live.items():
            data = {pool: text for pool, text in texts.items() if model_pool.config_map_name(pool) == name}
            if data or body:
                await self._write(model_pool.config_map(account, name, data), published)

    def _entries(self, service: RoutedService, known: _Entries) -> Iterator[tuple[str, MemberEntry]]:
        """A revision that is draining, or whose service cannot be read, keeps the entry that it has."""
        parsed = self.cache.service(Key(service.namespace, service.name))
        revisions = {revision.name: revision for revision in parsed.status.revisions} if parsed else {}
        for listed in (*service.revisions, *service.draining):
            if listed.model_pool:
                revision = revisions.get(listed.name)
                entry = (revision and self._entry(service, revision)) or known[listed.model_pool].get(listed.name)
                if entry:
                    yield listed.model_pool, entry

    def _entry(self, service: RoutedService, revision: Revision) -> MemberEntry | None:
        inputs = (service.uid, revision.controller_revision, revision.created_at, revision.pin, revision.has_served)
        if revision.controller_revision and inputs in self._built:
            return self._built[inputs]
        stored = self.cache.concerning(CONTROLLER_REVISIONS, Key(service.namespace, service.name))
        whole = revision_records.restore(revision, revision_records.by_name(stored))
        if whole.template is None:
            return None
        self._built[inputs] = members.entry(service.name, whole)
        return self._built[inputs]

    async def _write(self, manifest: Json, published: Mapping[str, str]) -> None:
        key = Key.of(manifest)
        try:
            await self.writer.ensure(manifest)
        except ApiError as error:
            self.refusals[key] = refusal(error, f"the ConfigMap {key.name}, which lists the pool's members")
            return
        self.refusals.pop(key, None)
        # A kubelet refreshes a pod's volumes about once a minute, but at once when the pod changes.
        for pool, text in manifest["data"].items() - published.items():
            digest = hashlib.sha256(text.encode()).hexdigest()[:8]
            for pod in self.cache.concerning(PODS, ModelPoolScope(Key(key.namespace, pool))):
                await self.writer.set_pod_metadata(pod, "annotations", names.MEMBER_LIST_ANNOTATION, digest)


def _decode(text: str) -> dict[str, MemberEntry]:
    try:
        return {entry.revision: entry for entry in msgspec.json.decode(text, type=list[MemberEntry])}
    except msgspec.DecodeError:
        return {}
