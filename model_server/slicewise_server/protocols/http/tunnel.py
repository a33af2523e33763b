"""Passing an HTTP/2 connection on to the gRPC server's private socket, so that one port serves both."""

import asyncio
import socket
from time import monotonic

from slicewise_server import limits


class _End(asyncio.Protocol):
    """Writes what it receives to `other`, and stops reading `other` while its own side cannot keep up."""

    def __init__(self, other: asyncio.Transport, tunnel: "Tunnel") -> None:
        self._tunnel = tunnel
        self._other = other
        self.closed = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self._tunnel.used_at = monotonic()
        if not self._other.is_closing():
            self._other.write(data)

    def pause_writing(self) -> None:
        self._other.pause_reading()

    def resume_writing(self) -> None:
        self._other.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._other.close()
        self.closed.set()


class Tunnel(asyncio.Protocol):
    def __init__(self, client: asyncio.Transport, received: bytes, address: str, open_tunnels: set["Tunnel"]) -> None:
        self.used_at = monotonic()
        self._client = client
        client.pause_reading()
        client.set_protocol(self)
        open_tunnels.add(self)
        self._task = asyncio.create_task(self._carry(client, received, address))
        self._task.add_done_callback(lambda _: open_tunnels.discard(self))

    def expire(self, now: float, idle_seconds: float) -> None:
        """Only for when no call is in flight. A client that has a reply still to read gets longer."""
        if now - self.used_at > (limits.IDLE_SECONDS if self._client.get_write_buffer_size() else idle_seconds):
            self.abort()

    def abort(self) -> None:
        self._client.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._task.cancel()

    async def _carry(self, client: asyncio.Transport, received: bytes, address: str) -> None:
        loop, inner = asyncio.get_running_loop(), socket.socket(socket.AF_UNIX)
        inner.setblocking(False)
        try:
            await loop.sock_connect(inner, address)  # uvloop's own connect cuts an abstract address short.
            server, _ = await loop.create_unix_connection(lambda: _End(client, self), sock=inner)
        except OSError:
            inner.close()
            client.close()
            return
        inbound = _End(server, self)
        client.set_protocol(inbound)
        inbound.data_received(received)
        client.resume_reading()
        await inbound.closed.wait()
