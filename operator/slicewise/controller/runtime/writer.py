"""Makes the controllers' writes to the API server, and skips each one that would change nothing."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from slicewise.api import names
from slicewise.api.device import Device
from slicewise.api.model_pool import ModelPool, ModelPoolStatus
from slicewise.api.pool import GpuPool, PoolStatus
from slicewise.api.schema import Json
from slicewise.api.service import Key, reference
from slicewise.api.status import Status
from slicewise.controller.runtime.cache import ClusterCache
from slicewise.controller.runtime.webhook import VerdictWebhooks
from slicewise.kube import apply
from slicewise.kube.client import GPU_POOLS, MODEL_POOLS, NODES, PODS, ApiError, Kind, Kubernetes
from slicewise.policy.gpu.devices.provider import provider_of
from slicewise.policy.observed import Problem, Severity
from slicewise.policy.status import events

log = logging.getLogger(__name__)


def refusal(error: ApiError, what: str) -> Problem:
    """Returns the API server's refusal as a problem for a status. Any other error is raised, to be retried."""
    if error.status == 403:
        return Problem("Forbidden", f"the API server refused {what}: {error}")
    if error.is_invalid:
        return Problem("InvalidPodSpec", f"the API server refused {what}: {error}", Severity.FATAL)
    raise error


@dataclass(frozen=True)
class Writer:
    """Results go straight into the cache, so that the next reconcile does not plan from before them."""

    kubernetes: Kubernetes
    cache: ClusterCache
    webhooks: VerdictWebhooks | None = None

    async def ensure(self, manifest: Json) -> Json:
        """Applies the manifest if the cached object differs from it, and returns the live object."""
        kind = Kind.of(manifest)
        applied = await apply.apply_if_changed(self.kubernetes, manifest, self.cache.get(kind, Key.of(manifest)))
        self.cache.put(kind, applied)
        return applied

    async def ensure_workload(self, manifest: Json, device: Device | None) -> Json:
        """Also applies what its pods need to get that device."""
        applied = await self.ensure(manifest)
        for companion in provider_of(device).companions(device, manifest | applied) if device else ():
            await self.ensure(companion)
        return applied

    async def delete(self, kind: Kind, key: Key) -> None:
        if live := self.cache.get(kind, key):
            log.info("deleting %s %s", kind.plural, key)
            await self.kubernetes.delete(kind, live, propagationPolicy="Background")

    async def set_pod_metadata(self, pod: Json, field: str, name: str, value: str | None) -> None:
        """Sets or removes one of a pod's labels or annotations. A failure is only logged."""
        if pod["metadata"].get(field, {}).get(name) != value:
            try:
                patch = {"metadata": {field: {name: value}}}
                self.cache.put(PODS, await self.kubernetes.merge(PODS.path(*Key.of(pod)), patch))
            except ApiError as error:
                log.warning("cannot set %s on the pod %s: %s", name, Key.of(pod), error)

    async def patch_node(self, node: Json, patch: Json) -> Json:
        """Fails with 409 if anyone has touched the node since it was read."""
        metadata = patch["metadata"] | {"resourceVersion": node["metadata"]["resourceVersion"]}
        log.info("changing the node %s: %s", node["metadata"]["name"], patch)
        written = await self.kubernetes.merge(NODES.path(*Key.of(node)), patch | {"metadata": metadata})
        self.cache.put(NODES, written)
        return written

    async def write_pool_status(self, pool: GpuPool, after: PoolStatus, now: datetime) -> None:
        body = self.cache.get(GPU_POOLS, Key("", pool.metadata.name))
        if body and after != pool.status:
            status = after.model_dump(mode="json", by_alias=True, exclude_none=True)
            await self._write_status(names.POOL_KIND, body, status, events.of_pool(pool.status, after), now)

    async def write_model_pool_status(self, pool: ModelPool, after: ModelPoolStatus, now: datetime) -> None:
        """Fails with 409 if the pool has changed since it was read."""
        body = self.cache.get(MODEL_POOLS, pool.key)
        if body and after != pool.status:
            read = body | {"metadata": body["metadata"] | {"resourceVersion": pool.metadata.resource_version}}
            status = after.model_dump(mode="json", by_alias=True, exclude_none=True)
            await self._write_status(names.MODEL_POOL_KIND, read, status, events.of_model_pool(pool.status, after), now)

    async def write_status(self, body: Json, before: Status, after: Status, now: datetime) -> None:
        if after != before:
            await self._write_status(names.KIND, body, after.wire(), events.between(Key.of(body), before, after), now)

    async def _write_status(
        self, kind: str, body: Json, status: Json, to_post: Iterable[events.StatusEvent], now: datetime
    ) -> None:
        head = {"apiVersion": names.API_VERSION, "kind": kind}
        written = await self.kubernetes.replace(head | body | {"status": status}, "status")
        self.cache.put(Kind.of(head), written)
        # Only one write of a change can succeed, so no other reconcile or operator announces the same verdict.
        for event in to_post:
            if event.verdict and self.webhooks:
                self.webhooks.announce(Key.of(body), event.verdict)
            await self._post_event(kind, body["metadata"], event, now)

    async def _post_event(self, kind: str, about: Json, event: events.StatusEvent, now: datetime) -> None:
        namespace = about.get("namespace", "")
        log.info("%s/%s: %s: %s", namespace, about["name"], event.reason, event.message)
        body = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": f"{about['name']}-", "namespace": namespace or "default"},
            "involvedObject": reference(about["name"], about["uid"], kind) | {"namespace": namespace},
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "message": event.message[:1024],  # The API server accepts no more.
            "source": {"component": names.MANAGER},
            "count": 1,
            "firstTimestamp": now.isoformat(),
            "lastTimestamp": now.isoformat(),
        }
        try:
            await self.kubernetes.create(body)
        except ApiError as error:
            log.warning("cannot post an Event: %s", error)
