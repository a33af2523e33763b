"""Joining a client's HTTP/2 connection to grpcio, which cannot take over a socket and so listens on a private one."""

import asyncio
import socket
from contextlib import suppress


class _Half(asyncio.Protocol):
    """One of two joined connections. Each is read only as fast as the other can be written."""

    def __init__(self, other: asyncio.Transport, ended: asyncio.Future[None]) -> None:
        self._other = other
        self._ended = ended

    def data_received(self, data: bytes) -> None:
        if not self._other.is_closing():
            self._other.write(data)

    def pause_writing(self) -> None:
        self._other.pause_reading()

    def resume_writing(self) -> None:
        self._other.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._ended.done():
            self._ended.set_result(None)


class Bridge:
    def __init__(self, address: str, most: int) -> None:
        self._address = address
        self._most = most
        self._crossings: set[asyncio.Task[None]] = set()

    def take(self, client: asyncio.Transport, received: bytes) -> None:
        client.pause_reading()
        if len(self._crossings) >= self._most:
            return client.abort()
        crossing = asyncio.create_task(self._cross(client, received))
        self._crossings.add(crossing)
        return crossing.add_done_callback(self._crossings.discard)

    async def emptied(self, seconds: float) -> None:
        """grpcio has finished with a reply before the last of it has crossed."""
        if self._crossings:
            await asyncio.wait(self._crossings, timeout=seconds)

    async def _cross(self, client: asyncio.Transport, received: bytes) -> None:
        loop, inner = asyncio.get_running_loop(), socket.socket(socket.AF_UNIX)
        inner.setblocking(False)
        client_ended, server_ended = loop.create_future(), loop.create_future()
        try:
            await loop.sock_connect(inner, self._address)  # uvloop's own connect cuts an abstract address short.
            server, _ = await loop.create_unix_connection(lambda: _Half(client, server_ended), sock=inner)
        except OSError:
            inner.close()
            return client.abort()
        if not client.is_closing():
            client.set_protocol(_Half(server, client_ended))
            server.write(received)
            client.resume_reading()
            await asyncio.wait([client_ended, server_ended], return_when=asyncio.FIRST_COMPLETED)
            client.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(client_ended, 30)
        client.abort()
        return server.abort()
