"""This module finds a model that hangs, and ends the process so that its pod is restarted."""

import asyncio
import ctypes
import faulthandler
import logging
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic, process_time, thread_time

from slicewise_server.core import limits
from slicewise_server.core.errors import LoadError
from slicewise_server.fairness.context import RequestContext
from slicewise_server.fairness.worker import Worker

log = logging.getLogger(__name__)

# A hang is measured in minutes, so a check each second finds it soon enough.
_CHECK_SECONDS = 1.0
# A call may be this many times as slow as the slowest so far, since inputs differ and cores are shared.
_SLOWDOWN = 5
# Below this share of a core, the threads beside the event loop are only waiting.
_IDLE_SHARE = 0.05


class Watchdog:
    """A call is stalled once it has run for longer than the model has given reason to expect.

    It hangs if, besides, no client is left who was waiting when it began. So a call that someone could still gain from
    is not cut short, and a pod is not held by one that no one can.
    """

    def __init__(self, workers: Sequence[Worker] = (), *, sets_alarm: bool = False) -> None:
        """With `sets_alarm`, the process also ends if its event loop stands still."""
        self.workers = workers
        self.is_stalled = False
        self.requests: dict[RequestContext, float] = {}
        """The requests in flight, each with the time at which it arrived."""
        self._sets_alarm = sets_alarm
        self._computed_at = 0.0

    async def watch(self) -> None:
        """Runs until cancelled. Raises LoadError when a call hangs."""
        if self._sets_alarm:
            _exit_on_alarm()
        try:
            while True:
                if self._sets_alarm:
                    signal.alarm(round(max(limits.FROZEN_SECONDS, _SLOWDOWN * self._slowest_seconds())))
                await self._wait_for_next_check()
                self.check(monotonic())
        finally:
            if self._sets_alarm:
                signal.alarm(0)

    def check(self, now: float) -> None:
        slowest = self._slowest_seconds()
        longest = max(limits.LONGEST_CALL_SECONDS, 2 * slowest)
        expected = min(max(limits.STALL_SECONDS, _SLOWDOWN * slowest), longest)
        self.is_stalled = False
        for worker in self.workers:
            for thread, started in worker.busy_since.copy().items():
                if now - started <= expected:
                    continue
                self.is_stalled = True
                if now - started > longest or not self._is_awaited(started, now, expected):
                    raise _hang(worker, thread, expected)

    async def _wait_for_next_check(self) -> None:
        """The process's CPU time is read only during a call, since that walks its threads, and a pool has thousands."""
        if not any(worker.busy_since for worker in self.workers):
            await asyncio.sleep(_CHECK_SECONDS)
            return
        cpu_seconds = process_time() - thread_time()
        await asyncio.sleep(_CHECK_SECONDS)
        if process_time() - thread_time() - cpu_seconds > _IDLE_SHARE * _CHECK_SECONDS:
            self._computed_at = monotonic()

    def _slowest_seconds(self) -> float:
        return max(worker.slowest_seconds for worker in self.workers)

    def _is_awaited(self, started: float, now: float, expected: float) -> bool:
        """Whether a client still waits for the call. One with no timeout counts until the process is long idle."""
        is_idle = now - max(started, self._computed_at) > 2 * expected
        return any(
            now < arrived + context.timeout if context.timeout else not is_idle
            for context, arrived in self.requests.items()
            if arrived <= started
        )


def _hang(worker: Worker, thread: int, seconds: float) -> LoadError:
    place = ""
    with suppress(KeyError):
        stack = traceback.extract_stack(sys._current_frames()[thread])
        log.error("the %s thread is stuck at:\n%s", worker.name, "".join(stack.format()))
        place = f", in {stack[-1].name} at {stack[-1].filename.rpartition('/')[2]}:{stack[-1].lineno}"
    return LoadError(f"the model hangs: its {worker.name} thread made no progress for over {seconds:.0f} s{place}")


def _exit_on_alarm() -> None:
    """Makes SIGALRM log every thread's stack and end the process, with the signal's number as its exit code.

    No Python runs while a call holds the interpreter's lock, so the handler is the C library's own `_exit`. The
    signal's default action would not do, since a container's first process ignores it.
    """
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGALRM, libc._exit)
    faulthandler.register(signal.SIGALRM, chain=True)
