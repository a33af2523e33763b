"""Every write that the operator makes. Each is skipped if it would change nothing."""

import logging
from dataclasses import dataclass
from datetime import datetime

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.service import Key, reference
from slicewise.api.status import Status
from slicewise.clients.kubernetes import DEPLOYMENTS, INFERENCE_SERVICES, ApiError, Kind, Kubernetes
from slicewise.controller.cache import Cache
from slicewise.manifests import drift
from slicewise.policy import events

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Writer:
    """Results go straight into the cache, so that the next reconcile does not plan from before them."""

    kubernetes: Kubernetes
    cache: Cache

    async def ensure(self, manifest: Json) -> Json:
        kind, key, wanted = Kind.of(manifest), Key.of(manifest), drift.stamped(manifest)
        if live := self.cache.get(kind, key):
            if fields := drift.reclaimed_fields(live):
                version = live["metadata"]["resourceVersion"]
                patch = {"metadata": {"managedFields": fields, "resourceVersion": version}}
                await self.kubernetes.merge(kind.path(*key), patch)
            # Lists leave out their items' apiVersion and kind.
            elif drift.contains(manifest | live, wanted):
                return live
        log.info("applying %s %s", manifest["kind"], key)
        applied = await self.kubernetes.apply(wanted)
        self.cache.put(kind, applied)
        return applied

    async def delete_deployment(self, key: Key) -> None:
        if live := self.cache.get(DEPLOYMENTS, key):
            log.info("deleting Deployment %s", key)
            await self.kubernetes.delete(DEPLOYMENTS, live, propagationPolicy="Background")

    async def report(self, body: Json, before: Status, after: Status, now: datetime) -> None:
        if after == before:
            return
        head = {"apiVersion": names.API_VERSION, "kind": names.KIND}
        written = await self.kubernetes.replace(head | body | {"status": after.wire()}, "status")
        self.cache.put(INFERENCE_SERVICES, written)
        for event in events.between(before, after):
            await self._post(body["metadata"], event, now)

    async def _post(self, about: Json, event: events.Event, now: datetime) -> None:
        log.info("%s/%s: %s: %s", about["namespace"], about["name"], event.reason, event.message)
        body = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": f"{about['name']}-", "namespace": about["namespace"]},
            "involvedObject": reference(about["name"], about["uid"]) | {"namespace": about["namespace"]},
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "message": event.message[:1024],
            "source": {"component": names.MANAGER},
            "count": 1,
            "firstTimestamp": now.isoformat(),
            "lastTimestamp": now.isoformat(),
        }
        try:
            await self.kubernetes.create(body)
        except ApiError as error:
            log.warning("cannot post an Event: %s", error)
