"""A shared worker is one thread on which several models take fair turns."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from slicewise_server.fairness.context import RequestContext
from slicewise_server.fairness.fair_worker import FairWorker
from slicewise_server.fairness.worker import Worker

T = TypeVar("T")


class SharedWorker(FairWorker):
    """Whichever model has had the least of the thread's time goes next.

    A call cannot be interrupted. So when one takes long, another thread takes over, and the surplus one ends later.
    """

    def __init__(self, name: str, longest_turn_seconds: float) -> None:
        super().__init__(name)
        self._longest_turn_seconds = longest_turn_seconds
        self._threads = 1

    def share(self, owner: str) -> Worker:
        return _WorkerShare(self, owner)

    async def replace_held_threads(self) -> None:
        """Runs until cancelled."""
        while True:
            await asyncio.sleep(self._longest_turn_seconds / 4)
            overdue = monotonic() - self._longest_turn_seconds
            wanted = 1 + sum(started < overdue for started in self.busy_since.copy().values())
            for _ in range(wanted - self._threads):
                threading.Thread(target=self._work, name=self.name, daemon=True).start()
            for _ in range(self._threads - wanted):
                self._calls.put(_end_thread)
            self._threads = wanted


def _end_thread() -> None:
    raise SystemExit


class _WorkerShare(Worker):
    """To its model, this is a worker of its own. It keeps the times of that model's calls alone, for the watchdog."""

    def __init__(self, shared: SharedWorker, owner: str) -> None:
        super().__init__(shared.name, threads=0)
        self._shared = shared
        self._context = RequestContext(caller=owner.encode())

    def call(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.ensure_future(self._in_turn(partial(self._watched, function, *arguments)))

    async def _in_turn(self, compute: Callable[[], T]) -> T:
        (result,), _ = await self._shared.run(self._context, 0, [compute])
        return result
