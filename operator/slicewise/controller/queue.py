"""A work queue that holds each key once, and never gives one key to two workers."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from slicewise.api.service import Key
from slicewise.clients.kubernetes import ApiError

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.1
_LAST_RETRY_SECONDS = 30


class WorkQueue:
    def __init__(self) -> None:
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._wanted: set[Key] = set()
        self._running: dict[Key, float] = {}
        self._failures: Counter[Key] = Counter()
        self._retries: dict[Key, asyncio.TimerHandle] = {}

    def add(self, key: Key) -> None:
        if key not in self._wanted and key not in self._running:
            self._ready.put_nowait(key)
        self._wanted.add(key)

    def longest_run(self) -> float:
        """For how many seconds the oldest reconcile in progress has been running."""
        now = time.monotonic()
        return now - min(self._running.values(), default=now)

    async def work(self, handle: Callable[[Key], Awaitable[None]]) -> None:
        while True:
            key = await self._ready.get()
            self._wanted.remove(key)
            if retry := self._retries.pop(key, None):
                retry.cancel()
            self._running[key] = time.monotonic()
            try:
                await handle(key)
                del self._failures[key]
            except Exception as error:
                self._retry(key, error)
            del self._running[key]
            if key in self._wanted:
                self._ready.put_nowait(key)
            await asyncio.sleep(0)  # A settled service awaits nothing, and a thousand would starve the Lease.

    def _retry(self, key: Key, error: Exception) -> None:
        if not isinstance(error, ApiError):
            log.error("reconciling %s failed", key, exc_info=error)
        elif error.status != 409:  # A conflict only means that a newer version is on its way.
            log.warning("reconciling %s failed: %s", key, error)
        delay = min(_FIRST_RETRY_SECONDS * 2 ** min(self._failures[key], 16), _LAST_RETRY_SECONDS)
        self._failures[key] += 1
        self._retries[key] = asyncio.get_running_loop().call_later(delay, self.add, key)
