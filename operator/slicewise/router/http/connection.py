"""One client's connection: parsing its requests, having them answered in order, and timing it out."""

import asyncio
import logging
import random
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import chain
from time import monotonic
from typing import cast

import httptools

from slicewise.router.call import Headers
from slicewise.router.http.request import Client, Request

log = logging.getLogger(__name__)

_HTTP2_PREFACE = b"PRI "
_MAX_HEAD_BYTES = 64 * 2**10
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


class Connection(asyncio.Protocol):
    _client: Client

    def __init__(
        self,
        answer: Callable[[Request], Awaitable[None]],
        to_http2: Callable[[asyncio.Transport, bytes], None],
        connections: set["Connection"],
    ) -> None:
        self._answer = answer
        self._to_http2 = to_http2
        self._connections = connections
        self._parser = httptools.HttpRequestParser(self)
        self._target, self._head_bytes = b"", 0
        self._headers: Headers = {}
        self._arriving: Request | None = None
        self._requests: deque[Request] = deque()
        self._worker: asyncio.Task[None] | None = None
        self._wanted: asyncio.Future[None] | None = None
        self._since = monotonic()
        self._awaits_head = True
        self._is_ending = False
        self.unsent_bytes = 0

    def retire(self) -> None:
        """The next reply asks the client to connect anew."""
        self._client.reusable_until = 0

    def abort(self) -> None:
        self._client.transport.abort()

    def expire(self, now: float, patience: Patience) -> None:
        """A client that is waiting for us has no limit here."""
        unsent = self._client.transport.get_write_buffer_size()
        if unsent != self.unsent_bytes:
            self.unsent_bytes, self._since = unsent, now
        if unsent:
            limit = patience.reading
        elif self._is_ending:
            limit = patience.unwanted_body
        elif self._requests:
            return
        else:
            limit = patience.head if self._awaits_head else patience.idle
        if now - self._since > limit:
            self.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._client = Client(cast(asyncio.Transport, transport))
        self._client.reusable_until = self._since + _LIFETIME_SECONDS * random.uniform(0.8, 1.2)
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        if self._worker:
            self._worker.cancel()
        del self._parser  # It refers back to us, and bodies should not wait for the garbage collector.

    def pause_writing(self) -> None:
        self._client.writable.clear()

    def resume_writing(self) -> None:
        self._client.writable.set()
        self._since = monotonic()

    def data_received(self, data: bytes) -> None:
        if self._worker is None and not self._head_bytes and data.startswith(_HTTP2_PREFACE):
            self._connections.discard(self)
            return self._to_http2(self._client.transport, data)
        if self._is_ending:
            return None
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return self._parse_again_without_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            if not isinstance(error.__context__, OverflowError):
                return self._reject(400, b"the request is not valid HTTP")
        if self._head_bytes > _MAX_HEAD_BYTES:
            return self._reject(431, b"the request's headers are too large")
        # Read no further ahead than is wanted. While paused, we would not notice the client leaving.
        arriving = self._arriving
        if len(self._requests) > 1 or (arriving and not arriving.wake_reader() and arriving.size > _MAX_HEAD_BYTES):
            self._client.transport.pause_reading()
        return None

    def on_message_begin(self) -> None:
        self._target, self._headers = b"", {}
        if not self._awaits_head:
            self._awaits_head, self._since = True, monotonic()

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        name, headers = name.lower(), self._headers
        headers[name] = headers[name] + b", " + value if name in headers else value

    def on_headers_complete(self) -> None:
        parser = self._parser
        # What has been read may be mostly body.
        if self._head_bytes > _MAX_HEAD_BYTES and sum(map(len, chain(*self._headers.items()))) > _MAX_HEAD_BYTES:
            raise OverflowError
        if parser.should_upgrade():
            return
        self._client.knows_chunks = parser.get_http_version() == "1.1"
        request = Request(self._client, parser.get_method(), self._target, self._headers, parser.should_keep_alive())
        # Trailers come by way of on_header too, and must not pass for headers.
        self._arriving, self._headers, self._head_bytes, self._awaits_head = request, {}, 0, False
        self._requests.append(request)
        if self._wanted and not self._wanted.done():
            self._wanted.set_result(None)
        elif self._worker is None:
            self._worker = asyncio.get_running_loop().create_task(self._work())

    def on_body(self, chunk: bytes) -> None:
        self._head_bytes = 0
        if request := self._arriving:
            request.chunks.append(chunk)
            request.size += len(chunk)

    def on_message_complete(self) -> None:
        if request := self._arriving:
            self._arriving, self._head_bytes, request.is_whole = None, 0, True
            request.wake_reader()

    async def _work(self) -> None:
        requests, client, loop = self._requests, self._client, asyncio.get_running_loop()
        while True:
            if not requests:
                self._wanted = loop.create_future()
                await self._wanted
            try:
                await self._answer(requests[0])
            except Exception:
                log.exception("a request failed")
                return self.abort()
            if not client.writable.is_set():
                await client.writable.wait()
            self._since = monotonic()
            if not requests.popleft().keeps_alive:
                return self._end()
            if len(requests) == 1:
                client.transport.resume_reading()

    def _end(self) -> None:
        transport = self._client.transport
        if transport.is_closing():
            return
        if self._arriving or self._requests or self._awaits_head:
            self._is_ending, self._arriving, self._since = True, None, monotonic()
            self._requests.clear()
            transport.resume_reading()
            transport.write_eof()
        else:
            transport.close()

    def _reject(self, status: int, message: bytes) -> None:
        if self._worker:
            self._worker.cancel()
        refused = self._requests[0] if self._requests else Request(self._client, b"GET", b"", {}, keeps_alive=False)
        if not refused.is_answered:
            refused.keeps_alive = False
            refused.answer(status, b"Content-Type: application/json\r\n", b'{"error": "%b"}' % message)
        self._awaits_head = True
        self._end()

    def _parse_again_without_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 with every request, and the parser will not read a body after an offer."""
        if self._headers.pop(b"upgrade", None) is None:
            return self._reject(400, b"CONNECT is not supported")
        head = [self._parser.get_method(), b" ", self._target, b" HTTP/1.1\r\n"]
        head += [b"%b: %b\r\n" % header for header in self._headers.items()]
        self._parser = httptools.HttpRequestParser(self)
        return self.data_received(b"".join([*head, b"\r\n", rest]))
