"""Dynamic batching: whatever queues up while the model is busy becomes its next batch."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from slicewise_server.errors import UnavailableError
from slicewise_server.metrics import Metrics
from slicewise_server.piece import Piece

MAX_QUEUED_ROWS = 4096


@dataclass(eq=False, slots=True)
class _Job:
    piece: Piece
    result: asyncio.Future[Any]
    arrived: float


class Batcher:
    def __init__(
        self, run: Callable[[Sequence[Any]], Sequence[Any]], max_size: int, max_wait: float, metrics: Metrics
    ) -> None:
        """`run` takes a batch's payloads and returns one result for each. It is called on one thread."""
        self._run = run
        self._max_size = max_size
        self._max_wait = max_wait
        self._metrics = metrics
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="model")
        self._queue: dict[_Job, None] = {}
        self._queued_rows = 0
        self._reserved_rows = 0
        self._arrival = asyncio.Event()
        self._expected_rows = 1
        metrics.queued_rows.set_function(lambda: self._queued_rows)

    @contextmanager
    def reserve(self, rows: int) -> Iterator[None]:
        """A place for one request, taken before any work is spent on it."""
        if self._reserved_rows + rows > MAX_QUEUED_ROWS:
            raise UnavailableError("the model's queue is full")
        self._reserved_rows += rows
        try:
            yield
        finally:
            self._reserved_rows -= rows

    async def submit(self, pieces: Sequence[Piece]) -> list[Any]:
        loop, now = asyncio.get_running_loop(), time.monotonic()
        jobs = [_Job(piece, loop.create_future(), now) for piece in pieces]
        for job in jobs:
            self._queue[job] = None
            self._queued_rows += job.piece.rows
        self._arrival.set()
        try:
            return [await job.result for job in jobs]
        finally:
            # If the client has left or one piece has failed, the rest never reach the model.
            for job in jobs:
                self._dequeue(job)
                if not job.result.cancel() and not job.result.cancelled():
                    job.result.exception()

    async def serve(self) -> None:
        while True:
            await self._queued(1)
            # Waiting pays only if more is likely to come: as much as came last time, if that was several
            # requests. So a lone client never waits.
            patience = next(iter(self._queue)).arrived + self._max_wait - time.monotonic()
            if self._queued_rows < self._expected_rows and patience > 0:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._queued(self._expected_rows), patience)
            if self._queue:
                await self._execute(self._take())

    async def _queued(self, rows: int) -> None:
        while self._queued_rows < rows:
            self._arrival.clear()
            await self._arrival.wait()

    def _take(self) -> list[_Job]:
        """The oldest job, so that none starves, with the jobs nearest to it in length."""
        oldest = next(iter(self._queue)).piece
        mates = [job for job in self._queue if job.piece.group == oldest.group]
        mates.sort(key=lambda job: abs(job.piece.length - oldest.length))
        batch: list[_Job] = []
        rows = 0
        for job in mates:
            if not batch or rows + job.piece.rows <= self._max_size:
                batch.append(job)
                rows += job.piece.rows
                self._dequeue(job)
        self._expected_rows = rows if len({job.arrived for job in batch}) > 1 else 1
        self._metrics.batch_rows.observe(rows)
        self._metrics.queue_seconds.observe(time.monotonic() - batch[0].arrived)
        return batch

    def _dequeue(self, job: _Job) -> None:
        if job in self._queue:
            del self._queue[job]
            self._queued_rows -= job.piece.rows

    async def _execute(self, batch: list[_Job]) -> None:
        payloads = [job.piece.payload for job in batch]
        try:
            with self._metrics.batch_seconds.time():
                results = await asyncio.get_running_loop().run_in_executor(self._thread, self._run, payloads)
        except Exception as error:
            await self._isolate(batch, error)
            return
        for job, result in zip(batch, results, strict=True):
            if not job.result.done():
                job.result.set_result(result)

    async def _isolate(self, batch: list[_Job], error: Exception) -> None:
        """Run a failed batch again in halves, until only the job that causes the failure has it."""
        if len(batch) > 1:
            for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
                if wanted := [job for job in half if not job.result.done()]:
                    await self._execute(wanted)
        elif not batch[0].result.done():
            batch[0].result.set_exception(error)
