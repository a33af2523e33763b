"""Keeps HTTP/1.1 connections to pods open between requests, and parses the replies that arrive on them."""

import asyncio
import socket
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import cast

import httptools

from slicewise.router.core.call import CONNECT_SECONDS, ServerTiming, read_timing
from slicewise.router.core.endpoint import Address
from slicewise.router.core.errors import PodUnreachableError
from slicewise_common.budget import Reservation
from slicewise_common.limits import MAX_HEAD_BYTES
from slicewise_common.transport.write_batch import WriteBatch

# A reply up to this size is read whole before the client gets any, so that it can still be retried, or be cached.
_MAX_BUFFERED_BYTES = 4 * 2**20
# Reading of a streamed reply pauses while this much of it waits for the client.
STREAM_BUFFER_BYTES = 64 * 2**10
_NOT_FORWARDED = frozenset(
    b"connection keep-alive proxy-authenticate trailer upgrade x-request-id slicewise-revision slicewise-cache".split()
)
# A lost node closes no connection. With these options the kernel notices within 8 s, whether the connection is idle or
# has unacknowledged data. A pod that is merely busy still answers the kernel's probes.
_KEEPALIVE = {"TCP_KEEPIDLE": 3, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 5}
_UNACKNOWLEDGED_MILLISECONDS = 8000


class PodConnection(asyncio.Protocol):
    """One connection to a pod, with what has arrived of the reply to its latest request."""

    transport: asyncio.Transport
    _chunks: list[bytes]
    _buffered_bytes: int
    _reservation: Reservation | None = None

    def __init__(self, writes: WriteBatch) -> None:
        self._writes = writes
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[None] | None = None
        self.is_lost = False
        self.is_reusable = False
        self._was_small = False
        self._reset()
        self.is_complete = True

    def send(self, head: bytes, body: bytes, reservation: Reservation | None) -> None:
        """A reply for which the reservation has no room is streamed, and not held whole."""
        self._reset()
        self._reservation = reservation
        is_small = len(body) < STREAM_BUFFER_BYTES
        if is_small != self._was_small:
            # The timeout is off for a large body, since it would also run while a busy pod leaves that unread.
            self._set_tcp_options({"TCP_USER_TIMEOUT": _UNACKNOWLEDGED_MILLISECONDS if is_small else 0})
            self._was_small = is_small
        if is_small:
            self._writes.add(self.transport, head + body)
        else:
            self.transport.writelines((head, body))

    async def wait(self, seconds: float) -> None:
        """Waits until the reply is complete, or is a stream with something to pass on, or the connection is lost."""
        if self._is_readable():
            return
        waiter = self._waiter = self._loop.create_future()
        timer = self._loop.call_later(seconds, _time_out, waiter)
        try:
            await waiter
        finally:
            timer.cancel()

    def take(self) -> bytes:
        data = b"".join(self._chunks)
        self._chunks = []
        if self._is_stream and not self.is_lost:
            self.transport.resume_reading()
        self._buffered_bytes = 0
        return data

    @property
    def is_event_stream(self) -> bool:
        return self.status < 400 and b"text/event-stream" in self.lines

    def _reset(self) -> None:
        self.status = 0
        self.lines = b""
        self.is_complete = False
        self.is_cacheable = True
        self.length: int | None = None
        self.received_bytes = self._buffered_bytes = 0
        self.max_buffered_bytes = _MAX_BUFFERED_BYTES
        self.timing: ServerTiming | None = None
        self._chunks = []
        self._is_chunked = self._is_stream = False

    def _is_readable(self) -> bool:
        return self.is_complete or self.is_lost or (self._is_stream and self._buffered_bytes > 0)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._set_tcp_options(_KEEPALIVE)

    def _set_tcp_options(self, options: dict[str, int]) -> None:
        for option, value in options.items():
            if hasattr(socket, option):
                self.transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def connection_lost(self, exc: Exception | None) -> None:
        if exc is None and self.status and self.length is None and not (self._is_chunked or self.is_lost):
            self.is_complete = True  # With neither a length nor chunks, closing is how a reply ends.
        self.is_lost = True
        del self._parser
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def data_received(self, data: bytes) -> None:
        self.received_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._abort()
            return
        if not self.status and self.received_bytes > MAX_HEAD_BYTES:
            self._abort()
            return
        if self._buffered_bytes > self.max_buffered_bytes:
            self._is_stream = True
            self.transport.pause_reading()
        if self._waiter and not self._waiter.done() and self._is_readable():
            self._waiter.set_result(None)

    def _abort(self) -> None:
        self.is_lost = True
        self.transport.abort()

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise ValueError("a reply that was not asked for")

    def on_header(self, name: bytes, value: bytes) -> None:
        lowered = name.lower()
        if lowered == b"server-timing":
            self.timing = read_timing(value)
        if self.status:
            return  # This is a trailer, which is not forwarded.
        if lowered == b"content-length":
            self.length = int(value)
        elif lowered == b"transfer-encoding":
            self._is_chunked = True
        elif lowered not in _NOT_FORWARDED:
            self.lines += b"%b: %b\r\n" % (name, value)
            if lowered == b"set-cookie" or (lowered == b"cache-control" and _forbids_storing(value.lower())):
                self.is_cacheable = False

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 200:
            self.lines = b""
            return
        self.status = status
        self._is_stream = status < 400 and not self._may_buffer()
        if self._is_stream:
            self.max_buffered_bytes = STREAM_BUFFER_BYTES

    def _may_buffer(self) -> bool:
        if self.length is None or self.length > _MAX_BUFFERED_BYTES:
            return False
        return (
            self.length <= STREAM_BUFFER_BYTES or self._reservation is None or self._reservation.try_grow(self.length)
        )

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._buffered_bytes += len(chunk)

    def on_message_complete(self) -> None:
        if self.status:
            self.is_complete = True
            self.is_reusable = self._parser.should_keep_alive()


def _forbids_storing(directives: bytes) -> bool:
    return b"no-store" in directives or b"no-cache" in directives or b"private" in directives


def _time_out(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_exception(TimeoutError())


class ConnectionPool:
    """The latest connection is reused first, so that those left over from a peak stay idle until the pod ends them."""

    def __init__(self) -> None:
        self._idle: dict[Address, list[PodConnection]] = {}
        self._writes = WriteBatch()

    def keep_only(self, addresses: Collection[Address]) -> None:
        before = self._idle
        self._idle = {}
        for address in addresses:
            self._idle[address] = [connection for connection in before.pop(address, ()) if not connection.is_lost]
        for connections in before.values():
            for connection in connections:
                connection.transport.close()

    def reuse(self, address: Address) -> PodConnection | None:
        idle = self._idle.get(address)
        while idle:
            connection = idle.pop()
            if not connection.transport.is_closing():
                return connection
        return None

    async def connect(self, address: Address, deadline: float) -> PodConnection:
        left = deadline - monotonic()
        try:
            async with asyncio.timeout(min(CONNECT_SECONDS, left)):
                connection = await self._open(address)
        except OSError as error:
            if isinstance(error, TimeoutError) and left < CONNECT_SECONDS:
                raise
            raise PodUnreachableError from error
        if connection.transport.is_closing():
            raise PodUnreachableError
        return connection

    async def _open(self, address: Address) -> PodConnection:
        remote = address.remote
        *others, last = await remote.resolve() if remote else [address.host]
        tls = remote.tls if remote else None
        name = address.host if tls else None

        async def connect(host: str) -> PodConnection:
            _, connection = await asyncio.get_running_loop().create_connection(
                partial(PodConnection, self._writes), host, address.port, ssl=tls, server_hostname=name
            )
            return connection

        for host in others:
            with suppress(OSError):
                return await connect(host)
        return await connect(last)

    def release(self, address: Address, connection: PodConnection) -> None:
        """Closing a connection in the middle of a request is what tells the pod to drop it."""
        idle = self._idle.get(address)
        # A pod that answers before it has read the whole request may take the rest for the next one.
        is_clean = connection.is_complete and connection.is_reusable and not connection.is_lost
        if is_clean and idle is not None and not connection.transport.get_write_buffer_size():
            idle.append(connection)
        else:
            connection.transport.abort()
