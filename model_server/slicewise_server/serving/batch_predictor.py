"""The batch predictor admits a request, has its task cut it into pieces, batches them and joins the results."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import TypeVar

from slicewise_server.batching.admission import RowAdmission
from slicewise_server.batching.batcher import Batcher
from slicewise_server.batching.execution import BatchExecutor
from slicewise_server.batching.overlapped_execution import OverlappedExecutor
from slicewise_server.batching.selection import BatchLimits
from slicewise_server.batching.usage import RequestCost
from slicewise_server.core import tensors
from slicewise_server.core.errors import BadRequestError, OutOfMemoryError, RequestError
from slicewise_server.core.metrics import Metrics
from slicewise_server.core.piece import Piece
from slicewise_server.core.tensors import Tensors
from slicewise_server.fairness.context import RequestContext
from slicewise_server.serving.feature_cache import FeatureCache
from slicewise_server.serving.held_memory import HeldMemory, RequestMemory
from slicewise_server.serving.request_parts import parts
from slicewise_server.serving.result import InferenceResult
from slicewise_server.serving.threads import ModelThreads
from slicewise_server.tasks.task import Parameters, Task

T = TypeVar("T")

# The queue holds this many requests of the largest size, so that one of them never fills it.
_LARGEST_REQUESTS_QUEUED = 4
# Joining the results of more pieces than this would hold the event loop up for milliseconds.
_MOST_PIECES_ON_THE_LOOP = 128


class BatchPredictor:
    def __init__(
        self,
        task: Task,
        threads: ModelThreads,
        batch_limits: BatchLimits,
        held_memory: HeldMemory,
        metrics: Metrics,
        *,
        max_wait_seconds: float,
        may_run_inline: bool,
        feature_cache: FeatureCache | None = None,
    ) -> None:
        """With `may_run_inline`, the model is not bound to its thread, so very short batches may run on the loop."""
        if task.max_batch_rows:
            batch_limits.max_rows = min(batch_limits.max_rows, task.max_batch_rows)
        if task.prepare_threads > 1:
            threads.widen_preparer(task.prepare_threads)
        executor: BatchExecutor | OverlappedExecutor
        if task.overlaps:
            executor = OverlappedExecutor(task.launch, threads.model, threads.add_collector())
        else:
            executor = BatchExecutor(task.run, threads.model, may_run_inline=may_run_inline)
        self._task = task
        self._batcher = Batcher(executor, batch_limits, max_wait_seconds, metrics)
        self._preparer = threads.preparer
        self._metrics = metrics
        self._admission = RowAdmission(_LARGEST_REQUESTS_QUEUED * task.max_request_rows)
        self._held = held_memory
        self._feature_cache = feature_cache

    async def warm_up(self, *, records_graphs: bool) -> None:
        examples: list[Sequence[Piece]] = await self._preparer.call(list, self._task.examples())
        await self._batcher.warm_up(examples, records_graphs=records_graphs)

    async def measure(self) -> tuple[float | None, float | None]:
        """Returns a typical request's seconds alone, and how many are answered per second, if the task has a sample."""
        sample = await self._preparer.call(self._task.sample)
        return await self._batcher.measure(sample) if sample else (None, None)

    async def serve(self) -> None:
        await self._batcher.serve()

    async def predict(
        self, inputs: Tensors, rows: int, parameters: Parameters, context: RequestContext
    ) -> InferenceResult:
        parameters = self._task.read_parameters(parameters)
        entered = monotonic()
        abandoned = False
        memory = RequestMemory(self._held)
        self._admission.enter(context, rows, self._batcher.seconds_per_row, entered)
        try:
            if self._feature_cache and context.may_use_cache and self._task.is_cacheable(parameters):
                answer = await self._compute_missing(self._feature_cache, inputs, rows, parameters, context, memory)
            else:
                answer = await self._compute(inputs, rows, parameters, self._batcher.piece_rows(rows), context, memory)
        except asyncio.CancelledError:
            abandoned = True
            raise
        finally:
            memory.release()
            self._admission.leave(context, rows, entered, monotonic(), abandoned=abandoned)
        if output := tensors.first_not_finite(answer.outputs):
            raise _not_finite_error(inputs, output)
        return answer

    async def run_alone(self, compute: Callable[[], T], context: RequestContext, usage: RequestCost) -> T:
        """Queues a function as one row of a pipeline, and returns its result."""
        entered = monotonic()
        self._admission.enter(context, 1, self._batcher.seconds_per_row, entered)
        try:
            results: list[T] = await self._batcher.submit([Piece(compute)], context, usage)
        finally:
            # A client may leave a stream at any point, so that is no sign of overload.
            self._admission.leave(context, 1, entered, monotonic(), abandoned=False)
        return results[0]

    async def _compute_missing(
        self,
        cache: FeatureCache,
        inputs: Tensors,
        rows: int,
        parameters: Parameters,
        context: RequestContext,
        memory: RequestMemory,
    ) -> InferenceResult:
        """Gives the model only the rows that the cache lacks."""
        look_up = partial(cache.look_up, inputs, rows, parameters, context.cache_scope)
        (lookup,), looking = await self._preparer.run(context, rows, [look_up])
        missing = len(lookup.missing_keys)
        self._metrics.feature_cache_rows.update(hit=rows - missing, miss=missing)
        computed = None
        if missing:
            memory.add_pieces(sum([array.nbytes for array in lookup.missing_inputs.values()]))
            piece_rows = self._batcher.piece_rows(missing)
            computed = await self._compute(lookup.missing_inputs, missing, parameters, piece_rows, context, memory)

        def join() -> InferenceResult:
            if computed:
                cache.store(lookup, computed)
            return lookup.answer()

        (answer,), joining = await self._preparer.run(context, rows, [join])
        cost = computed.usage if computed else RequestCost()
        answer.usage = RequestCost(cost.unloaded_latency + looking + joining, max(cost.service_time, looking + joining))
        return answer

    async def _compute(
        self,
        inputs: Tensors,
        rows: int,
        parameters: Parameters,
        piece_rows: int,
        context: RequestContext,
        memory: RequestMemory,
    ) -> InferenceResult:
        task = self._task
        usage = RequestCost()

        def prepare(part: Tensors) -> list[Piece]:
            if self._feature_cache and context.may_use_cache and task.prepare_parameters is not None:
                pieces = self._feature_cache.prepare(task, context.cache_scope, part, parameters, piece_rows)
            else:
                pieces = task.prepare(part, parameters, piece_rows)
            memory.add_pieces(sum([piece.payload_bytes for piece in pieces]))
            return pieces

        def count(result: object) -> None:
            memory.add_result(task.result_bytes(result))

        started = monotonic()
        if task.prepares_slowly:
            steps = [partial(prepare, part) for part in parts(inputs, rows, task.prepare_rows)]
            prepared, preparing = await self._preparer.run(context, rows, steps)
            pieces = [piece for part in prepared for piece in part]
        else:
            pieces = task.prepare(inputs, parameters, piece_rows)
            preparing = monotonic() - started
        self._metrics.prepare.observe(monotonic() - started)
        try:
            results = await self._batcher.submit(pieces, context, usage, count)
        except OutOfMemoryError:
            # The batcher splits batches, but only the task can split a piece.
            largest = max(piece.rows for piece in pieces)
            if piece_rows == 1 or largest == 1:
                raise
            memory.start_again()
            return await self._compute(inputs, rows, parameters, largest // 2, context, memory)
        started = monotonic()
        if task.finishes_slowly or len(pieces) > _MOST_PIECES_ON_THE_LOOP:
            (outputs,), finishing = await self._preparer.run(context, rows, [partial(task.finish, results)])
        else:
            outputs = task.finish(results)
            finishing = monotonic() - started
        self._metrics.finish.observe(monotonic() - started)
        # Preparing and finishing overlap with the model, so whichever takes longer limits the replica.
        usage.unloaded_latency += preparing + finishing
        usage.service_time = max(usage.service_time, (preparing + finishing) / task.prepare_threads)
        sizes = [piece.length for piece in pieces]
        truncated_rows = [row for row, piece in enumerate(pieces) if piece.is_truncated]
        return InferenceResult(outputs, sizes, task.is_cacheable(parameters), usage, truncated_rows)


def _not_finite_error(inputs: Tensors, output: str) -> RequestError:
    """Blames the request if its values explain the output, and otherwise the model."""
    if name := tensors.first_not_finite(inputs):
        return BadRequestError(f"input {name!r} holds NaN or infinity, and so would the answer")
    if name := tensors.first_enormous(inputs):
        return BadRequestError(f"input {name!r} holds values so large that the answer overflows")
    return RequestError(f"the model's output {output!r} holds NaN or infinity")
