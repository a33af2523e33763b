"""Accepting connections, timing them out, and draining them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from time import monotonic

from slicewise_server import limits
from slicewise_server.errors import LoadError
from slicewise_server.protocols.http.connection import Connection, Shared
from slicewise_server.protocols.http.messages import Request, Response

# While draining, a connection that has been quiet this long is taken to have no request on its way.
_QUIET_SECONDS = 0.5


class Listener:
    def __init__(self, shared: Shared, server: asyncio.Server) -> None:
        self._shared = shared
        self._server = server

    async def drain(self, tunnelled_calls: Callable[[], int] = int) -> None:
        """Accepts no more connections, and returns when those it has are answered, or the time is up."""
        self._server.close()
        self._shared.is_draining = True
        deadline = monotonic() + limits.DRAIN_SECONDS
        calm_since = None
        while True:
            await asyncio.sleep(0.02)  # First, so that connections accepted just now have registered.
            self.expire(_QUIET_SECONDS)
            # gRPC asks its clients to leave, but then waits for those that do not answer.
            now = monotonic()
            calm_since = None if tunnelled_calls() else calm_since or now
            if calm_since and now - calm_since > _QUIET_SECONDS:
                for tunnel in list(self._shared.tunnels):
                    tunnel.expire(now, _QUIET_SECONDS)
            if not (self._shared.connections or self._shared.tunnels) or now > deadline:
                return

    def expire(self, idle_seconds: float) -> None:
        now = monotonic()
        for connection in list(self._shared.connections):
            connection.expire(now, idle_seconds)


@asynccontextmanager
async def listening(
    handle: Callable[[Request], Awaitable[Response]], http2_socket: str, host: str | None, port: int
) -> AsyncIterator[Listener]:
    shared = Shared(handle, http2_socket)
    try:
        server = await asyncio.get_running_loop().create_server(lambda: Connection(shared), host, port, backlog=2048)
    except OSError as error:
        raise LoadError(f"cannot listen on port {port}: {error.strerror}") from error
    listener = Listener(shared, server)

    async def sweep() -> None:
        while True:
            await asyncio.sleep(1)
            listener.expire(limits.IDLE_SECONDS)

    sweeping = asyncio.create_task(sweep())
    try:
        yield listener
    finally:
        sweeping.cancel()
        server.close()
        # A caller retries elsewhere after a broken connection, but not after a call that gRPC has cancelled.
        for connection in list(shared.connections):
            connection.abort()
        for tunnel in list(shared.tunnels):
            tunnel.abort()
