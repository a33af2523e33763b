"""Where a request that names its model in its body is read, before any model's bounds can apply."""

from functools import partial
from typing import Any

from slicewise.router.call import Call
from slicewise.router.errors import MAX_BODY_BYTES, RefusalError, too_large

_SECONDS = 60


class Lobby:
    """When it is full, the oldest or the largest must go. To refuse the newest would let a few shut out all."""

    def __init__(self, max_requests: int = 1024, max_bytes: int = 4 * MAX_BODY_BYTES) -> None:
        self._max_requests = max_requests
        self._free_bytes = max_bytes
        self._sizes: dict[Call[Any], int] = {}

    async def receive(self, call: Call[Any]) -> None:
        call.allow(_SECONDS)
        if len(self._sizes) >= self._max_requests:
            self._evict(next(iter(self._sizes)))
        self._sizes[call] = 0
        try:
            await call.receive(partial(self._hold, call))
        finally:
            self._free_bytes += self._sizes.pop(call, 0)

    def _hold(self, call: Call[Any], size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise too_large()
        self._free_bytes -= size - self._sizes[call]
        self._sizes[call] = size
        while self._free_bytes < 0:
            if (largest := max(self._sizes, key=self._sizes.__getitem__)) is call:
                raise _full()
            self._evict(largest)

    def _evict(self, call: Call[Any]) -> None:
        self._free_bytes += self._sizes.pop(call)
        call.incoming.fail(_full())


def _full() -> RefusalError:
    return RefusalError(503, "the router is receiving too many requests at once")
