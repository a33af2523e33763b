"""The router's port: accepting connections, shedding the slow and the idle, and draining."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from time import monotonic

from slicewise.router.clients import Connection, Patience
from slicewise.router.grpc.connection import Answer, GrpcConnection
from slicewise.router.http.connection import HttpConnection
from slicewise.router.http.request import Request

_MAX_CONNECTIONS = 20_000
_MAX_UNSENT_BYTES = 128 * 2**20
# A connection that has been quiet for this long is taken to have no request on its way.
_QUIET_SECONDS = 1


class Listener:
    _server: asyncio.Server

    def __init__(self, answer: Callable[[Request], Awaitable[None]], answer_call: Answer) -> None:
        self.patience = Patience()
        self._connections: set[Connection] = set()
        self._answer = answer
        self._http2 = partial(GrpcConnection, answer_call, self._connections)

    async def start(self, host: str | None, port: int) -> None:
        self._server = await asyncio.get_running_loop().create_server(self._accept, host, port, backlog=4096)

    def sweep(self, now: float, *, is_pressed: bool = False) -> None:
        patience = self.patience
        if is_pressed or len(self._connections) > _MAX_CONNECTIONS / 2:
            patience = replace(patience, head=_QUIET_SECONDS, idle=_QUIET_SECONDS)
        connections = list(self._connections)
        for connection in connections:
            connection.expire(now, patience)
        excess = sum(connection.unsent_bytes for connection in connections) - _MAX_UNSENT_BYTES
        if excess > 0:
            for connection in sorted(connections, key=lambda each: -each.unsent_bytes):
                connection.abort()
                if (excess := excess - connection.unsent_bytes) <= 0:
                    break

    async def drain(self, seconds: float) -> None:
        """Accepts no more connections, and returns when those it has are answered or the time is up."""
        self._server.close()
        deadline = monotonic() + seconds
        while True:
            await asyncio.sleep(0.02)  # First, so that connections accepted just now have registered.
            for connection in self._connections:
                connection.retire()
            self.sweep(monotonic(), is_pressed=True)
            if not self._connections or monotonic() > deadline:
                break
        for connection in list(self._connections):
            connection.abort()

    def _accept(self) -> asyncio.Protocol:
        if len(self._connections) >= _MAX_CONNECTIONS:
            return _Unwelcome()
        return HttpConnection(self._answer, self._http2, self._connections)


class _Unwelcome(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()
