"""A request's body while it arrives."""

import asyncio
import zlib
from collections.abc import Callable
from time import monotonic

from slicewise.router.errors import MAX_BODY_BYTES, RefusalError, too_large


class Incoming:
    """A request is handed on as soon as its headers are in, so that a refusal need not wait for its body."""

    size = 0
    is_whole = False
    _progress: asyncio.Future[None] | None = None
    _failure: RefusalError | None = None

    def __init__(self) -> None:
        self.chunks: list[bytes] = []

    def wake_reader(self) -> bool:
        """Whether anyone was waiting for more of the body."""
        if self._progress is None:
            return False
        if not self._progress.done():
            self._progress.set_result(None)
        return True

    def fail(self, refusal: RefusalError) -> None:
        self._failure, self.chunks = refusal, []
        self.wake_reader()

    def take_body(self) -> bytes:
        body, self.chunks = b"".join(self.chunks), []
        return body

    async def read_body(self, hold: Callable[[int], None], deadline: float) -> bytes:
        """`hold` is told each size that the body reaches, and raises to end it."""
        try:
            async with asyncio.timeout(deadline - monotonic()):
                while self._failure is None:
                    hold(self.size)
                    if self.is_whole:
                        return self.take_body()
                    self._progress = asyncio.get_running_loop().create_future()
                    self.ask_for_more()
                    await self._progress
        except TimeoutError:
            raise RefusalError(408, "the request's body did not arrive in time") from None
        finally:
            self._progress = None
        raise self._failure

    def ask_for_more(self) -> None:
        """For a protocol that reads no further than it is asked to."""


def inflated(data: bytes) -> bytes:
    """From gzip or deflate."""
    try:
        content = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(data, MAX_BODY_BYTES + 1)
    except zlib.error:
        raise RefusalError(400, "the body is neither gzip nor deflate") from None
    if len(content) > MAX_BODY_BYTES:
        raise too_large()
    return content
