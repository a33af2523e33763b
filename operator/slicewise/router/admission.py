"""Bounds on what the router holds at once. Each model has its own, so that one's flood leaves room for the rest."""

from dataclasses import dataclass
from typing import Any

from slicewise.router.call import Call
from slicewise.router.errors import MAX_BODY_BYTES, RefusalError, too_large

MAX_REQUESTS = 1024
_MAX_BYTES = 4 * MAX_BODY_BYTES
# A model that holds less than this is let in even when others have used up the router's memory.
_OWN_BYTES = 2**20


@dataclass(slots=True)
class Memory:
    """The request bodies of all models together."""

    free: int = 3 * _MAX_BYTES


@dataclass(slots=True)
class Admission:
    model: str
    memory: Memory
    max_requests: int = MAX_REQUESTS
    max_bytes: int = _MAX_BYTES
    requests: int = 0
    held_bytes: int = 0

    def enter(self) -> None:
        if self.requests >= self.max_requests:
            raise RefusalError(503, f"model {self.model!r} has too many requests in flight")
        self.requests += 1

    def hold(self, call: Call[Any], size: int) -> None:
        """A body is counted as it arrives, whatever length it claimed."""
        if size > MAX_BODY_BYTES:
            raise too_large()
        more = size - call.held_bytes
        total = self.held_bytes + more
        if total > self.max_bytes or (more > self.memory.free and total > _OWN_BYTES):
            raise RefusalError(503, f"model {self.model!r} has too many bytes in flight")
        self.held_bytes, call.held_bytes = total, size
        self.memory.free -= more

    def leave(self, call: Call[Any]) -> None:
        self.requests -= 1
        self.held_bytes -= call.held_bytes
        self.memory.free += call.held_bytes
        call.held_bytes = 0
