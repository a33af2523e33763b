"""Threads that run calls for the event loop. A worker with one thread runs them in order."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from slicewise_server.errors import RequestError, one_line

T = TypeVar("T")


def contained(function: Callable[..., T], *arguments: Any) -> T:
    try:
        return function(*arguments)
    except BaseException as error:
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            raise
        # These may not cross into asyncio, and would end the thread. A panic in a library written in Rust is one.
        raise RequestError(f"the model's code raised {one_line(error)}") from error


class Worker:
    """Unlike an executor's, its threads do not keep the process alive, and a call costs a fraction as much."""

    def __init__(self, name: str, threads: int = 1) -> None:
        self._calls: SimpleQueue[tuple[asyncio.Future[Any], Callable[..., Any], tuple[Any, ...]] | None] = SimpleQueue()
        for _ in range(threads):
            threading.Thread(target=self._work, name=name, daemon=True).start()

    def call(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._calls.put((future, function, arguments))
        return future

    def close(self) -> None:
        self._calls.put(None)

    def _work(self) -> None:
        while call := self._calls.get():
            self._run(*call)
            del call  # It may hold a large batch.
        self.close()  # Passes the end on to the next thread.

    def _run(self, future: asyncio.Future[Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        if future.cancelled():
            return
        settle: Callable[[Any], None] = future.set_exception
        try:
            outcome, settle = contained(function, *arguments), future.set_result
        except Exception as error:
            outcome = error
        with suppress(RuntimeError):  # The loop has closed.
            future.get_loop().call_soon_threadsafe(lambda: None if future.cancelled() else settle(outcome))
