"""Keeps a store equal to one collection of the API server, by listing it and then watching for changes.

After any fault, such as an outage or a resourceVersion that has expired, the collection is listed again. That finds the
deletions which the watch has missed. Meanwhile the store keeps what it has.
"""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Protocol

from slicewise.api.schema import Json
from slicewise.kube.client import ApiError, Kind, Kubernetes

log = logging.getLogger(__name__)

# The delay is random, so that all routers do not list at the same moment after an outage.
_RETRY_SECONDS = (0.5, 2)
# A kind that the cluster lacks is asked for this often.
_ABSENT_SECONDS = 15


class Store(Protocol):
    def put(self, body: Json) -> None: ...

    def remove(self, body: Json) -> None: ...

    async def replace(self, listed: AsyncIterator[Json]) -> None:
        """Makes the store hold exactly these objects. If the listing fails, nothing is removed."""


class MemoryStore:
    """Holds the objects by their uid, and calls `on_change` after each change."""

    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        self.objects: dict[str, Json] = {}
        self.synced = False
        self._on_change = on_change

    def put(self, body: Json) -> None:
        self.objects[body["metadata"]["uid"]] = without_managed_fields(body)
        self._on_change()

    def remove(self, body: Json) -> None:
        self.objects.pop(body["metadata"]["uid"], None)
        self._on_change()

    async def replace(self, listed: AsyncIterator[Json]) -> None:
        self.objects = {body["metadata"]["uid"]: without_managed_fields(body) async for body in listed}
        self.synced = True
        self._on_change()


def without_managed_fields(body: Json) -> Json:
    """Returns the object without its managedFields, which are half of its size."""
    return body | {"metadata": {name: value for name, value in body["metadata"].items() if name != "managedFields"}}


@dataclass
class Informer:
    kubernetes: Kubernetes
    kind: Kind
    store: Store
    namespace: str = ""
    selector: str = ""
    watch_seconds: int = 45
    """How long each watch lasts. A connection that has died silently is noticed soon after that."""
    is_optional: bool = False
    """Whether the cluster may lack the kind. The collection then counts as empty."""
    _version: str | None = field(default=None, init=False)

    async def sync(self) -> None:
        """Lists the collection into the store once. It raises ApiError, where `run` would try again."""
        self._version = None
        await self.store.replace(self._list())

    async def run(self) -> None:
        while True:
            started = time.monotonic()
            try:
                if self._version is None:
                    await self.sync()
                await (self._watch() if self._version else asyncio.sleep(_ABSENT_SECONDS))
            except ApiError as error:
                self._version = None
                if error.status != 410:  # An expired resourceVersion is routine.
                    log.warning("lost the watch on %s, and will list again: %s", self.kind.path(self.namespace), error)
            # A proxy that ends each watch at once must not cause a busy loop.
            if self._version is None or time.monotonic() - started < _RETRY_SECONDS[0]:
                await asyncio.sleep(random.uniform(*_RETRY_SECONDS))

    async def _list(self) -> AsyncIterator[Json]:
        try:
            async for page in self.kubernetes.pages(self.kind, self.namespace, labelSelector=self.selector):
                for body in page["items"]:
                    yield body
        except ApiError as error:
            if not (self.is_optional and error.status == 404):
                raise
        else:
            self._version = page["metadata"]["resourceVersion"]

    async def _watch(self) -> None:
        query = {"labelSelector": self.selector, "resourceVersion": self._version or ""}
        async with aclosing(self.kubernetes.watch(self.kind, self.namespace, query, self.watch_seconds)) as events:
            async for event in events:
                body = event["object"]
                self._version = body["metadata"]["resourceVersion"]
                if event["type"] == "DELETED":
                    self.store.remove(body)
                elif event["type"] != "BOOKMARK":
                    self.store.put(body)
