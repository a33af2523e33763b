"""Finds how many requests to keep in flight: more while they are answered, and half as many at a refusal."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic

_FIRST_LIMIT = 2
# The service drops a request after its timeout, 60 s by default. A queue this long keeps it busy, and is far from that.
_LONG_WAIT_SECONDS = 10


class BatchPacer:
    def __init__(self, max_in_flight: int) -> None:
        self.limit = float(min(_FIRST_LIMIT, max_in_flight))
        self._max_limit = max_in_flight
        self._in_flight = 0
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()
        self._has_slowed = False
        self._slowed_at = 0.0
        self._fastest_seconds = float("inf")

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[float]:
        """Yields the time at which the request may start. Requests get their slots in the order of asking."""
        async with self._turn:
            while self._in_flight >= int(self.limit):
                self._freed.clear()
                await self._freed.wait()
            self._in_flight += 1
        try:
            yield monotonic()
        finally:
            self._in_flight -= 1
            self._freed.set()

    def record_answer(self, sent_at: float) -> None:
        """The limit doubles with each round of answers until the first slowdown, and then grows by one."""
        seconds = monotonic() - sent_at
        self._fastest_seconds = min(self._fastest_seconds, seconds)
        if seconds < _LONG_WAIT_SECONDS + 2 * self._fastest_seconds:
            self.limit = min(self.limit + (1 / self.limit if self._has_slowed else 1), self._max_limit)

    def record_refusal(self, sent_at: float) -> None:
        """Requests that were sent before the last slowdown tell nothing new."""
        if sent_at > self._slowed_at:
            self.limit = max(self.limit / 2, 1)
            self._has_slowed = True
            self._slowed_at = monotonic()
