"""Every protocol's inference request takes this path: it is decoded, given to the model, and encoded."""

import logging
from collections.abc import Callable
from functools import partial
from time import monotonic
from types import TracebackType
from typing import TYPE_CHECKING, TypeVar

from slicewise_common.errors import RefusalError
from slicewise_common.headers import OBJECTIVE, Headers
from slicewise_common.transport.request import Request
from slicewise_server.core.errors import RequestError, one_line
from slicewise_server.core.tensors import Tensors
from slicewise_server.fairness.context import RequestContext
from slicewise_server.protocols.headers import context_of, request_id, seconds
from slicewise_server.protocols.request import reserve_reply
from slicewise_server.serving.model import ServedModel
from slicewise_server.serving.request_parts import total_bytes
from slicewise_server.serving.result import InferenceResult
from slicewise_server.tasks.task import Parameters

if TYPE_CHECKING:
    from slicewise_server.protocols.tracing import ServerTracing

log = logging.getLogger(__name__)

# About what the event loop spends on a request besides decoding and encoding it.
_OVERHEAD_SECONDS = 5e-5
LARGE_BYTES = 64 * 2**10
"""A larger request or reply takes over a millisecond to decode or encode, so that is done off the event loop."""

Reply = TypeVar("Reply")
Decoded = tuple[Tensors, Parameters, Callable[[InferenceResult], Reply]]
"""The inputs, their parameters, and how to encode the answer."""


async def run_inference(
    model: ServedModel,
    decode: Callable[[], Decoded[Reply]],
    request: Request,
    timeout_seconds: float | None,
    tracing: "ServerTracing | None",
    size: int = 0,
) -> tuple[Reply, bool, bytes]:
    """Returns the reply, whether it may be cached, and its Server-Timing. `size` is the bytes to decode."""
    metrics = model.metrics
    with RequestScope(model, request.headers, timeout_seconds, tracing) as context:
        started = monotonic()
        if size > LARGE_BYTES:
            ((inputs, parameters, encode),), decoding = await model.process.codec.run(context, size, [decode])
        else:
            inputs, parameters, encode = decode()
            decoding = monotonic() - started
        metrics.decode.observe(decoding)
        answer = await model.infer(inputs, parameters, context)
        started = monotonic()
        size = total_bytes(answer.outputs)
        if size > LARGE_BYTES:
            # The model may be faster than the encoder, and the outputs that wait for it would otherwise pile up.
            reserve_reply(request, size)
            (reply,), encoding = await model.process.codec.run(context, size, [partial(encode, answer)])
        else:
            reply = encode(answer)
            encoding = monotonic() - started
        metrics.encode.observe(encoding)
    metrics.truncated_rows += len(answer.truncated_rows)
    overhead = decoding + encoding + _OVERHEAD_SECONDS
    timing = server_timing(context, answer.usage.unloaded_latency + overhead, max(answer.usage.service_time, overhead))
    return (
        reply,
        answer.is_cacheable,
        b"%b, %b" % (timing, answer.untimed_because) if answer.untimed_because else timing,
    )


def server_timing(context: RequestContext, unloaded_latency: float, service_time: float) -> bytes:
    """Routers know the two times as `alone` and `work`. Low priority takes only idle time, so it reports no work."""
    work = 0 if context.is_low_priority else service_time
    return b"alone;dur=%.3f, work;dur=%.3f" % (1000 * unloaded_latency, 1000 * work)


class RequestScope:
    """Surrounds a request. It counts and traces however that ends, and turns any error into a RequestError."""

    __slots__ = ("_context", "_headers", "_model", "_started", "_trace")

    def __init__(
        self, model: ServedModel, headers: Headers, timeout: float | None, tracing: "ServerTracing | None"
    ) -> None:
        self._model = model
        self._headers = headers
        self._started = monotonic()
        self._context = context_of(headers, timeout)
        self._trace = tracing.begin(model.name, headers) if tracing else None

    def __enter__(self) -> RequestContext:
        if self._trace:
            self._context.on_batch = self._trace.add_batch
        self._model.set_latency_objective(seconds(self._headers.get(OBJECTIVE)))
        self._model.watchdog.requests[self._context] = self._started
        return self._context

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        status = 200 if error is None else _status_of(error)
        del self._model.watchdog.requests[self._context]
        self._model.metrics.answered(status, monotonic() - self._started)
        if self._trace:
            self._trace.end(status)
        if error is None or status != 500:
            return
        if isinstance(error, RefusalError):
            log.error("%s failed: %s", _described(self._headers), one_line(error))
            return
        log.error("%s failed", _described(self._headers), exc_info=error)
        raise RequestError(f"the model failed: {one_line(error)}") from error


def _status_of(error: BaseException) -> int:
    if isinstance(error, RefusalError):
        return error.status
    return 500 if isinstance(error, Exception) else 499  # As nginx counts a client that left.


def _described(headers: Headers) -> str:
    identifier = request_id(headers)
    return f"request {identifier!r}" if identifier else "a request"
