"""The dynamic batcher queues rows while the model is busy, and makes each batch from those that wait."""

import asyncio
import logging
import math
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from time import monotonic, time
from typing import Any

from slicewise_server.batching.cost_model import CostModel, DrainRate
from slicewise_server.batching.execution import BatchExecutor
from slicewise_server.batching.overlapped_execution import OverlappedExecutor
from slicewise_server.batching.row_queue import QueuedPiece, RowQueue, Submission
from slicewise_server.batching.selection import BatchLimits, padded_size
from slicewise_server.batching.usage import RequestCost, charge
from slicewise_server.core.errors import DeviceLostError, OutOfMemoryError, RequestError
from slicewise_server.core.metrics import Metrics
from slicewise_server.core.piece import Piece
from slicewise_server.fairness.context import BatchRecord, RequestContext

log = logging.getLogger(__name__)

# CUDA graphs are recorded on a shape's second run, and replayed from the third.
_WARM_UP_RUNS = 3
# A piece takes some 5 microseconds to handle, which is little if a batch has one for each 100 that the model takes.
_SECONDS_PER_PIECE = 1e-4


class Batcher:
    def __init__(
        self, executor: BatchExecutor | OverlappedExecutor, batch_limits: BatchLimits, max_wait: float, metrics: Metrics
    ) -> None:
        self.batch_limits = batch_limits
        self.seconds_per_row = 0.0
        self._executor = executor
        self._max_wait = max_wait
        self._metrics = metrics
        self._cost = CostModel()
        self._drain_rate = DrainRate()
        self._normal = RowQueue()
        self._low = RowQueue()
        self._batches = 0
        self._row_length = 1
        self._expected_rows = 1
        self._awaited_rows = 1
        self._wake = asyncio.Event()
        metrics.queued_rows = lambda: self._normal.rows
        metrics.low_priority_rows = lambda: self._low.rows

    def piece_rows(self, request_rows: int) -> int:
        """Returns the most rows for a piece. A large request is cut finely, so that it can fill up others' batches."""
        rows = self.batch_limits.max_rows
        if request_rows <= rows:
            return rows
        full_seconds = self._cost.seconds(rows * self._row_length) or math.inf
        pieces = max(full_seconds / _SECONDS_PER_PIECE, 1)
        return next(size for size in range(1, rows + 1) if rows % size == 0 and size * pieces >= rows)

    @property
    def _queue(self) -> RowQueue:
        """The queue that the next batch comes from. Low priority runs only while nothing else waits."""
        return self._normal if self._normal.rows else self._low

    async def warm_up(self, batches: Iterable[Sequence[Piece]], *, records_graphs: bool = True) -> None:
        """Runs each batch a few times, so that no client pays for a first run and the cost model has some points."""
        for pieces in batches:
            size = padded_size(pieces)
            if size > self.batch_limits.max_padded_size:
                continue
            try:
                for _ in range(_WARM_UP_RUNS if records_graphs else _WARM_UP_RUNS - 1):
                    _, seconds = await self._executor.run([piece.payload for piece in pieces], math.inf)
            except OutOfMemoryError:
                if sum(piece.rows for piece in pieces) == 1 and not self._cost.seconds(1):
                    raise
                self._lower_size_limit(size)
            else:
                self._cost.observe(size, seconds)

    async def measure(self, piece: Piece) -> tuple[float, float]:
        """Returns the seconds that a piece takes alone, and how many run per second in the largest batch that fits."""

        async def seconds(count: int) -> float:
            runs = [await self._executor.run([piece.payload] * count, math.inf) for _ in range(2 * _WARM_UP_RUNS)]
            return max(statistics.median(seconds for _, seconds in runs[_WARM_UP_RUNS:]), 1e-6)

        unloaded_latency = await seconds(1)
        count = max(self.batch_limits.max_rows // piece.rows, 1)
        while count > 1:
            with suppress(OutOfMemoryError):
                return unloaded_latency, count / await seconds(count)
            count //= 2
        return unloaded_latency, 1 / unloaded_latency

    async def submit(
        self,
        pieces: Sequence[Piece],
        context: RequestContext | None = None,
        usage: RequestCost | None = None,
        on_result: Callable[[Any], None] | None = None,
    ) -> list[Any]:
        """Queues one request's pieces, and returns their results in the same order."""
        context = context or RequestContext()
        submission = Submission(
            context,
            size=sum([piece.rows for piece in pieces]),
            waiting=dict(enumerate(pieces)),
            results=[None] * len(pieces),
            missing=len(pieces),
            done=asyncio.get_running_loop().create_future(),
            arrived=monotonic(),
            usage=usage or RequestCost(),
            on_result=on_result,
        )
        queue = self._low if context.is_low_priority else self._normal
        queue.add(submission)
        if queue.rows >= self._awaited_rows:
            self._wake.set()
        try:
            await submission.done
        except asyncio.CancelledError:
            queue.drop(submission)
            raise
        return submission.results

    async def serve(self) -> None:
        """Runs until cancelled, or until the device is lost."""
        while True:
            await self._wait_for_rows(1)
            # Waiting pays only if more is likely to come: as much as came last time, if that was several requests.
            # So a lone client never waits. Nor is it worth more than the fixed cost that it might save.
            deadline = next(iter(self._queue)).arrived + min(self._max_wait, self._cost.fixed)
            timeout = deadline - monotonic()
            if self._queue.rows < self._expected_rows and timeout > 0:
                with suppress(TimeoutError):
                    async with asyncio.timeout(timeout):
                        await self._wait_for_rows(self._expected_rows)
            if not self._queue:
                continue
            if self._executor.depth > 1:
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
                has_room = len(in_flight) < self._executor.depth
                if in_flight[0].done():
                    in_flight.pop(0).result()
                elif has_room and self._queue.rows >= self.batch_limits.max_rows:
                    in_flight.append(self._start_batch())
                else:
                    self._awaited_rows = self.batch_limits.max_rows if has_room else sys.maxsize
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

    async def _wait_for_rows(self, rows: int) -> None:
        self._awaited_rows = rows
        while self._queue.rows < rows:
            self._wake.clear()
            await self._wake.wait()

    def _take(self) -> list[QueuedPiece]:
        queue = self._queue
        rows = queue.rows
        batch = queue.take(self._cost, self.batch_limits)
        rows -= queue.rows
        if queue is self._normal:
            now = monotonic()
            for submission, _, _ in batch:
                self._metrics.queue.observe(now - submission.arrived)
        self._expected_rows = rows if any(submission is not batch[0][0] for submission, _, _ in batch) else 1
        self._metrics.batch_rows.observe(rows)
        return batch

    async def _execute(self, batch: list[QueuedPiece]) -> None:
        queue = self._low if batch[0][0].context.is_low_priority else self._normal
        pieces = [piece for _, _, piece in batch]
        size = padded_size(pieces)
        try:
            results, seconds = await self._executor.run([piece.payload for piece in pieces], self._cost.seconds(size))
        except Exception as error:
            started, ended = self._executor.last_run
            queue.settle(batch, ended - started)
            self._report(batch, size, failed=True)
            if isinstance(error, DeviceLostError):
                raise
            if isinstance(error, OutOfMemoryError):
                self._lower_size_limit(size)
            await self._retry_in_halves(queue, batch, error)
            return
        queue.settle(batch, seconds)
        self._report(batch, size, failed=False)
        self._metrics.model.observe(seconds)
        self._cost.observe(size, seconds)
        self._row_length = pieces[0].length
        # Only batches from a backlog show how fast a backlog drains.
        if queue is self._normal and queue.rows:
            self._drain_rate.observe(sum([piece.rows for piece in pieces]), seconds)
            self.seconds_per_row = self._drain_rate.seconds_per_row
        charge(
            [(submission.usage, piece) for submission, _, piece in batch], size, seconds, self._cost, self.batch_limits
        )
        for (submission, place, _), result in zip(batch, results, strict=True):
            if not submission.done.done():
                _deliver(queue, submission, place, result)

    def _report(self, batch: list[QueuedPiece], size: int, *, failed: bool) -> None:
        self._batches += 1
        if listeners := {submission.context.on_batch for submission, _, _ in batch if submission.context.on_batch}:
            epoch = time() - monotonic()
            started, ended = (int((epoch + moment) * 1e9) for moment in self._executor.last_run)
            record = BatchRecord(self._batches, sum(piece.rows for _, _, piece in batch), size, started, ended, failed)
            for listener in listeners:
                listener(record)

    def _lower_size_limit(self, failed_size: int) -> None:
        self._metrics.out_of_memory += 1
        self.batch_limits.max_padded_size = min(self.batch_limits.max_padded_size, max(failed_size * 3 // 4, 1))
        log.warning("out of memory; batches are now held to a padded size of %d", self.batch_limits.max_padded_size)

    async def _retry_in_halves(self, queue: RowQueue, batch: list[QueuedPiece], error: Exception) -> None:
        """Runs a failed batch again in halves, until only the piece that causes the failure has it."""
        if len(batch) > 1:
            for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
                if wanted := [job for job in half if not job[0].done.done()]:
                    await self._execute(wanted)
            return
        submission, _, _ = batch[0]
        queue.drop(submission)
        if not submission.done.done():
            submission.done.set_exception(error)


def _deliver(queue: RowQueue, submission: Submission, place: int, result: Any) -> None:
    try:
        if submission.on_result:
            submission.on_result(result)
    except RequestError as error:
        queue.drop(submission)
        submission.done.set_exception(error)
        return
    submission.results[place] = result
    submission.missing -= 1
    if not submission.missing:
        submission.done.set_result(None)
