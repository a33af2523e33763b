"""A request as it arrives, and the way back to its client."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from time import monotonic

from slicewise.router.call import Headers, RefusalError

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_WORTH_A_COPY_BYTES = 2**16


class Client:
    """The socket of one connection."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.host: str = (transport.get_extra_info("peername") or [""])[0]
        self.writable = asyncio.Event()
        self.writable.set()
        self.reusable_until = 0.0
        self.knows_chunks = True


class Request:
    """It is handed on as soon as its headers are in, so that a refusal need not wait for its body."""

    size = 0
    is_whole = False
    is_answered = False
    is_chunking = False
    _progress: asyncio.Future[None] | None = None

    def __init__(self, client: Client, method: bytes, target: bytes, headers: Headers, keeps_alive: bool) -> None:
        self.client = client
        self.method = method
        self.target = target
        self.headers = headers
        self.keeps_alive = keeps_alive
        self.chunks: list[bytes] = []

    def wake_reader(self) -> bool:
        """Whether anyone was waiting for more of the body."""
        if self._progress is None:
            return False
        if not self._progress.done():
            self._progress.set_result(None)
        return True

    def take_body(self) -> bytes:
        body, self.chunks = b"".join(self.chunks), []
        return body

    async def read_body(self, hold: Callable[[int], None], deadline: float) -> bytes:
        hold(self.size)
        if not self.is_whole and b"expect" in self.headers:
            self.client.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            async with asyncio.timeout(deadline - monotonic()):
                while not self.is_whole:
                    self._progress = asyncio.get_running_loop().create_future()
                    self.client.transport.resume_reading()
                    await self._progress
                    hold(self.size)
        except TimeoutError:
            raise RefusalError(408, "the request's body did not arrive in time") from None
        finally:
            self._progress = None
        return self.take_body()

    def answer(self, status: int, lines: bytes, body: bytes) -> None:
        """`lines` are header lines, each with its ending."""
        if status not in (204, 304):
            lines += b"Content-Length: %d\r\n" % len(body)
        head, transport = self._head(status, lines), self.client.transport
        if transport.is_closing():
            return
        if self.method == b"HEAD":
            transport.write(head)
        elif len(body) < _WORTH_A_COPY_BYTES:
            transport.write(head + body)
        else:
            transport.writelines((head, body))

    def begin_stream(self, status: int, lines: bytes, length: int | None) -> None:
        if length is not None:
            lines += b"Content-Length: %d\r\n" % length
        elif self.client.knows_chunks:
            lines += b"Transfer-Encoding: chunked\r\n"
            self.is_chunking = True
        else:
            self.keeps_alive = False
        self._write(self._head(status, lines))

    async def stream(self, data: bytes, *, is_last: bool) -> None:
        if self.is_chunking:
            data = (data and b"%x\r\n%b\r\n" % (len(data), data)) + (b"0\r\n\r\n" if is_last else b"")
        if self.method != b"HEAD":
            self._write(data)
        await self.client.writable.wait()

    def _write(self, data: bytes) -> None:
        if not self.client.transport.is_closing():
            self.client.transport.write(data)

    def _head(self, status: int, lines: bytes) -> bytes:
        self.is_answered = True
        if not self.is_whole or monotonic() > self.client.reusable_until:
            self.keeps_alive = False
        ending = b"Connection: keep-alive\r\n\r\n" if self.keeps_alive else b"Connection: close\r\n\r\n"
        return (_STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status) + lines + ending
