"""What clients' connections have in common, whichever protocol they speak."""

import asyncio
import random
from abc import ABC, abstractmethod
from dataclasses import dataclass
from time import monotonic
from typing import cast

# Clients that never reconnect would never find a router that was added for their load.
_LIFETIME_SECONDS = 60


@dataclass(frozen=True)
class Patience:
    """How long a client may take, in seconds. Its body has until the request's own deadline."""

    head: float = 10
    idle: float = 120
    reading: float = 30
    # Closing on unread input resets the connection, and the client would never see why it was refused.
    unwanted_body: float = 5


class Client:
    """The socket of one connection."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.host: str = (transport.get_extra_info("peername") or [""])[0]
        self.writable = asyncio.Event()
        self.writable.set()
        self.reusable_until = monotonic() + _LIFETIME_SECONDS * random.uniform(0.8, 1.2)

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)


class Connection(asyncio.Protocol, ABC):
    client: Client

    def __init__(self, connections: set["Connection"]) -> None:
        self.connections = connections
        self.since = monotonic()
        self.unsent_bytes = 0

    @abstractmethod
    def retire(self) -> None:
        """Asks the client to connect anew, at no cost to its requests."""

    @abstractmethod
    def limit(self, patience: Patience) -> float | None:
        """How long after `since` the client has; None while it is the one who waits."""

    def backlog(self) -> int:
        return self.client.transport.get_write_buffer_size()

    def expire(self, now: float, patience: Patience) -> None:
        unsent = self.backlog()
        if unsent != self.unsent_bytes:
            self.unsent_bytes, self.since = unsent, now
        limit = patience.reading if unsent else self.limit(patience)
        if limit is not None and now - self.since > limit:
            self.abort()

    def abort(self) -> None:
        self.client.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.client = Client(cast(asyncio.Transport, transport))
        self.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.connections.discard(self)

    def pause_writing(self) -> None:
        self.client.writable.clear()

    def resume_writing(self) -> None:
        self.client.writable.set()
        self.since = monotonic()
