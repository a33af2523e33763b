"""Sends an HTTP request to a pod. A small reply is returned whole, and any other is streamed to the client."""

from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from slicewise.api import names
from slicewise.router.core.call import MAX_COPIED_REPLY_BYTES, Call, Purpose, Reply
from slicewise.router.core.endpoint import Endpoint
from slicewise.router.core.errors import ConnectionDroppedError, TruncatedReplyError
from slicewise.router.upstream.connections import STREAM_BUFFER_BYTES, ConnectionPool, PodConnection
from slicewise.router.upstream.event_stream import EventStream
from slicewise_common.headers import MEMBER, TIMEOUT
from slicewise_common.transport.http_request import HttpRequest

ROUTER_LINES = f"{names.REVISION_HEADER}: %b\r\n{names.REQUEST_ID_HEADER}: %b\r\n".encode()
"""The header lines that the router adds to every reply."""
SERVED_BY_LINE = f"{names.SERVED_BY_HEADER}: %b\r\n".encode()

_NOT_FORWARDED = frozenset(
    b"connection content-length expect host http2-settings keep-alive proxy-authorization proxy-connection te "
    b"trailer transfer-encoding upgrade slicewise-member slicewise-timeout".split()
)
_NOT_FORWARDED_IF_EDITED = _NOT_FORWARDED | {b"content-encoding"}
# A stream's last event is held back for up to this long, until the pod has ended its reply.
_DONE_GRACE_SECONDS = 1
_HEAD = b"%b %b HTTP/1.1\r\nhost: %b\r\n%bcontent-length: %d\r\n" + TIMEOUT + b": %.3f\r\n\r\n"


@dataclass(slots=True)
class HttpReply(Reply):
    lines: bytes
    """The pod's header lines, as they will go to the client."""


class HttpCall(Call[HttpReply]):
    def __init__(self, request: HttpRequest, model: str | None, purpose: Purpose, pool: ConnectionPool) -> None:
        super().__init__(request, request.method, purpose)
        self.model = model
        self._request = request
        self._pool = pool
        if TIMEOUT in self.headers:
            with suppress(ValueError):
                seconds = float(self.headers[TIMEOUT])
                if seconds > 0:
                    self.client_deadline = self.started + seconds

    async def _exchange(self, endpoint: Endpoint, edited_body: bytes | None = None) -> HttpReply:
        address = endpoint.pod.address
        pool = self._pool
        # The last attempt gets a new connection, so that it is not lost to an idle one that the pod has closed.
        reused = None if self.broken_attempts else pool.reuse(address)
        while True:
            connection = reused or await pool.connect(address, self.deadline)
            try:
                left = self.deadline - monotonic()
                reservation = None if self.is_mirrored else self._request.reservation
                connection.send(self._head(endpoint, left, edited_body), edited_body or self.body, reservation)
                await connection.wait(left)
                has_events = self.purpose is Purpose.GENERATION and connection.is_event_stream and not self.is_mirrored
                if connection.is_complete and not has_events:
                    # This runs for every request, and keywords would slow it.
                    return HttpReply(
                        connection.status,
                        connection.take(),
                        endpoint.revision,
                        monotonic(),
                        connection.is_cacheable,
                        connection.timing,
                        connection.lines,
                    )
                if connection.is_complete or not connection.is_lost:
                    read_rest = self._collect if self.is_mirrored else self._stream
                    return await read_rest(connection, endpoint)
                if not reused or connection.received_bytes or self.has_other_pods:
                    raise ConnectionDroppedError
            finally:
                pool.release(address, connection)
            # The pod may have closed an idle connection just as it was reused, which a new connection will show. Or
            # this request crashed the pod, so the attempt counts, and the last one goes to another pod if there is any.
            self.broken_attempts += 1
            reused = None

    send_to = _exchange  # A method that only passed the call on would slow every request.

    def _head(self, endpoint: Endpoint, seconds: float, edited_body: bytes | None) -> bytes:
        headers = self.headers
        left_out = _NOT_FORWARDED_IF_EDITED if edited_body else _NOT_FORWARDED
        lines = b"".join([b"%b: %b\r\n" % each for each in headers.items() if each[0] not in left_out])
        if endpoint.pod.pool_load:
            lines += b"%b: %b\r\n" % (MEMBER, endpoint.revision.encode())
        # The parser cannot be told that a reply to HEAD has no body.
        method = b"GET" if self.method == b"HEAD" else self.method
        host = headers.get(b"host") or endpoint.pod.name.encode()
        return _HEAD % (method, self.path, host, lines, len(edited_body or self.body), seconds)

    async def _collect(self, connection: PodConnection, endpoint: Endpoint) -> HttpReply:
        """Reads a streamed reply to a mirrored call, but no more of it than could be compared."""
        body = bytearray(connection.take())
        while not connection.is_complete and len(body) <= MAX_COPIED_REPLY_BYTES:
            if connection.is_lost:
                raise ConnectionDroppedError
            await connection.wait(self.deadline - monotonic())
            body += connection.take()
        reply = _streamed_reply(connection, endpoint, bytes(body), first_byte_at=monotonic())
        reply.is_cacheable = connection.is_cacheable
        return reply

    def _begin_events(self, endpoint: Endpoint) -> EventStream:
        return EventStream()

    def _take_part(self, connection: PodConnection) -> bytes:
        return connection.take()

    async def _take_events(self, connection: PodConnection, events: EventStream) -> bytes:
        data = self._read_events(connection, events)
        if events.is_done:
            # Clients hang up at the last event. If the end of the reply came later, they would seem to have given up.
            with suppress(TimeoutError):
                await connection.wait(_DONE_GRACE_SECONDS)
            data += self._read_events(connection, events)
        return data

    def _read_events(self, connection: PodConnection, events: EventStream) -> bytes:
        data = events.read(connection.take(), is_last=connection.is_complete)
        self.seconds_per_token = events.seconds_per_token
        self.usage = events.usage
        return data

    async def _stream(self, connection: PodConnection, endpoint: Endpoint) -> HttpReply:
        """Passes the reply on as it comes, and reads it no faster than the client does."""
        first_byte_at = monotonic()
        lines = connection.lines + ROUTER_LINES % (endpoint.revision.encode(), self.id)
        if endpoint.pod.address.remote:
            lines += SERVED_BY_LINE % endpoint.pod.name.encode()
        events = self._begin_events(endpoint) if connection.is_event_stream else None
        self._request.begin_stream(connection.status, lines, None if events and events.is_edited else connection.length)
        self.is_streamed = True
        self.streamed_lines = connection.lines
        connection.max_buffered_bytes = STREAM_BUFFER_BYTES
        endpoint.long_running += 1
        try:
            while True:
                data = await self._take_events(connection, events) if events else self._take_part(connection)
                # These are read before the next wait, during which more of the reply may arrive.
                is_complete = connection.is_complete
                is_lost = connection.is_lost
                if self.on_reply_part and data:
                    self.on_reply_part(data)
                await self._request.stream(data, is_last=is_complete)
                if is_complete and not (events and events.has_failed):
                    return _streamed_reply(connection, endpoint, b"", first_byte_at)
                if is_complete or is_lost:
                    raise TruncatedReplyError
                since = monotonic()
                await connection.wait(min(self.timeout, self.client_deadline - since))
                endpoint.silent_since = endpoint.last_progress_at = monotonic()
                if events:
                    events.waited_seconds += endpoint.last_progress_at - since
        except TimeoutError:
            if monotonic() >= self.client_deadline - 0.01:  # A timer may fire a little early.
                raise  # The client's own deadline has passed, which is no fault of the pod's.
            raise TruncatedReplyError from None
        finally:
            endpoint.long_running -= 1


def _streamed_reply(connection: PodConnection, endpoint: Endpoint, body: bytes, first_byte_at: float) -> HttpReply:
    return HttpReply(
        status=connection.status,
        body=body,
        revision=endpoint.revision,
        first_byte_at=first_byte_at,
        is_cacheable=False,
        timing=connection.timing,
        lines=connection.lines,
    )
