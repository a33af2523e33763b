"""Dynamic batching: whatever queues up while the model is busy is there to choose its next batch from."""

import asyncio
import logging
import math
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from time import monotonic, time
from typing import Any

from slicewise_server.errors import DeviceLostError, OutOfMemoryError
from slicewise_server.metrics import Metrics
from slicewise_server.piece import Piece
from slicewise_server.scheduling.cost import CostModel
from slicewise_server.scheduling.overlap import OverlappedPlacement
from slicewise_server.scheduling.placement import Placement
from slicewise_server.scheduling.selection import Ceilings, choose, padded_size
from slicewise_server.scheduling.usage import Usage, charge

log = logging.getLogger(__name__)

# How far into the queue a batch looks for company.
_HORIZON = 1024
# CUDA graphs are recorded on a shape's second run, and replayed from the third.
_WARM_UP_RUNS = 3


@dataclass(frozen=True, slots=True)
class BatchRecord:
    number: int
    rows: int
    padded_size: int
    started_ns: int
    """Since the epoch, as is the end."""
    ended_ns: int
    failed: bool


Watcher = Callable[[BatchRecord], None]
"""Is told once of each batch that held rows of its request."""


@dataclass(eq=False, slots=True)
class _Job:
    piece: Piece
    result: asyncio.Future[Any]
    arrived: float
    watcher: Watcher | None
    usage: Usage


class Batcher:
    def __init__(
        self, placement: Placement | OverlappedPlacement, ceilings: Ceilings, max_wait: float, metrics: Metrics
    ) -> None:
        self.ceilings = ceilings
        self.seconds_per_row = 0.0
        self._placement = placement
        self._max_wait = max_wait
        self._metrics = metrics
        self._cost = CostModel()
        self._queue: dict[_Job, None] = {}
        self._batches = 0
        self._queued_rows = 0
        self._expected_rows = 1
        self._awaited_rows = 1
        self._wake = asyncio.Event()
        metrics.queued_rows = lambda: self._queued_rows

    async def warm_up(self, batches: Iterable[Sequence[Piece]]) -> None:
        """Pays for first runs before any client does, and gives the cost model its first points."""
        for pieces in batches:
            if (size := padded_size(pieces)) > self.ceilings.size:
                continue
            try:
                for _ in range(_WARM_UP_RUNS):
                    _, seconds = await self._placement.run([piece.payload for piece in pieces], math.inf)
            except OutOfMemoryError:
                if sum(piece.rows for piece in pieces) == 1 and not self._cost.seconds(1):
                    raise
                self._lower_ceiling(size)
            else:
                self._cost.observe(size, seconds)

    async def measure(self, piece: Piece) -> tuple[float, float]:
        """The seconds that it takes alone, and how many are run per second in the largest batch that fits."""

        async def seconds(count: int) -> float:
            runs = [await self._placement.run([piece.payload] * count, math.inf) for _ in range(2 * _WARM_UP_RUNS)]
            return max(statistics.median(seconds for _, seconds in runs[_WARM_UP_RUNS:]), 1e-6)

        alone, count = await seconds(1), max(self.ceilings.rows // piece.rows, 1)
        while count > 1:
            with suppress(OutOfMemoryError):
                return alone, count / await seconds(count)
            count //= 2
        return alone, 1 / alone

    async def submit(
        self, pieces: Sequence[Piece], watcher: Watcher | None = None, usage: Usage | None = None
    ) -> list[Any]:
        loop, now = asyncio.get_running_loop(), monotonic()
        jobs = [_Job(piece, loop.create_future(), now, watcher, usage or Usage()) for piece in pieces]
        for job in jobs:
            self._queue[job] = None
            self._queued_rows += job.piece.rows
        if self._queued_rows >= self._awaited_rows:
            self._wake.set()
        try:
            return [await job.result for job in jobs]
        except BaseException:
            # The client has left or one piece has failed, so the rest never reach the model.
            for job in jobs:
                self._dequeue(job)
                if not job.result.cancel() and not job.result.cancelled():
                    job.result.exception()
            raise

    async def serve(self) -> None:
        """Runs until cancelled, or until the device is lost."""
        while True:
            await self._queued(1)
            # Waiting pays only if more is likely to come: as much as came last time, if that was several requests.
            # So a lone client never waits. Nor is it worth more than the fixed cost that it might save.
            patience = next(iter(self._queue)).arrived + min(self._max_wait, self._cost.fixed) - monotonic()
            if self._queued_rows < self._expected_rows and patience > 0:
                with suppress(TimeoutError):
                    async with asyncio.timeout(patience):
                        await self._queued(self._expected_rows)
            if not self._queue:
                continue
            if self._placement.depth > 1:
                await self._execute_overlapped()
            else:
                await self._execute(self._take())

    async def _execute_overlapped(self) -> None:
        """Runs a batch, and others behind it for as long as a full one is waiting. Returns with the device idle.

        A batch that is not full waits for the device instead, since more rows may yet join it.
        """
        in_flight = [self._start_batch()]
        try:
            while in_flight:
                has_room = len(in_flight) < self._placement.depth
                if in_flight[0].done():
                    in_flight.pop(0).result()
                elif has_room and self._queued_rows >= self.ceilings.rows:
                    in_flight.append(self._start_batch())
                else:
                    self._awaited_rows = self.ceilings.rows if has_room else sys.maxsize
                    self._wake.clear()
                    await self._wake.wait()
        finally:
            for batch in in_flight:
                batch.cancel()
            await asyncio.gather(*in_flight, return_exceptions=True)

    def _start_batch(self) -> asyncio.Task[None]:
        batch = asyncio.create_task(self._execute(self._take()))
        batch.add_done_callback(lambda _: self._wake.set())
        return batch

    async def _queued(self, rows: int) -> None:
        self._awaited_rows = rows
        while self._queued_rows < rows:
            self._wake.clear()
            await self._wake.wait()

    def _take(self) -> list[_Job]:
        waiting, now = list(islice(self._queue, _HORIZON)), monotonic()
        batch = [waiting[place] for place in choose([job.piece for job in waiting], self._cost, self.ceilings)]
        before = self._queued_rows
        for job in batch:
            self._dequeue(job)
            self._metrics.queue.observe(now - job.arrived)
        rows = before - self._queued_rows
        self._expected_rows = rows if any(job.arrived != batch[0].arrived for job in batch) else 1
        self._metrics.batch_rows.observe(rows)
        return batch

    def _dequeue(self, job: _Job) -> None:
        if job in self._queue:
            del self._queue[job]
            self._queued_rows -= job.piece.rows

    async def _execute(self, batch: list[_Job]) -> None:
        pieces = [job.piece for job in batch]
        size = padded_size(pieces)
        try:
            results, seconds = await self._placement.run([piece.payload for piece in pieces], self._cost.seconds(size))
        except Exception as error:
            self._report(batch, size, failed=True)
            if isinstance(error, DeviceLostError):
                raise
            if isinstance(error, OutOfMemoryError):
                self._lower_ceiling(size)
            await self._isolate(batch, error)
            return
        self._report(batch, size, failed=False)
        self._learn(sum([piece.rows for piece in pieces]), size, seconds)
        charge([(job.usage, job.piece) for job in batch], size, seconds, self._cost, self.ceilings)
        for job, result in zip(batch, results, strict=True):
            if not job.result.done():
                job.result.set_result(result)

    def _report(self, batch: list[_Job], size: int, *, failed: bool) -> None:
        self._batches += 1
        if watchers := {job.watcher for job in batch if job.watcher}:
            epoch = time() - monotonic()
            started, ended = (int((epoch + moment) * 1e9) for moment in self._placement.last_run)
            record = BatchRecord(self._batches, sum(job.piece.rows for job in batch), size, started, ended, failed)
            for watcher in watchers:
                watcher(record)

    def _learn(self, rows: int, size: int, seconds: float) -> None:
        self._metrics.model.observe(seconds)
        self._cost.observe(size, seconds)
        # Only batches from a backlog show how fast a backlog drains.
        if self._queued_rows:
            self.seconds_per_row += 0.1 * (seconds / rows - self.seconds_per_row)

    def _lower_ceiling(self, failed_size: int) -> None:
        self._metrics.out_of_memory += 1
        self.ceilings.size = min(self.ceilings.size, max(failed_size * 3 // 4, 1))
        log.warning("out of memory; batches are now held to a padded size of %d", self.ceilings.size)

    async def _isolate(self, batch: list[_Job], error: Exception) -> None:
        """Run a failed batch again in halves, until only the job that causes the failure has it."""
        if len(batch) > 1:
            for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
                if wanted := [job for job in half if not job.result.done()]:
                    await self._execute(wanted)
        elif not batch[0].result.done():
            batch[0].result.set_exception(error)
