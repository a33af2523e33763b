"""What every protocol does with an inference request, whatever its format."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

from slicewise_server.errors import RequestError, one_line
from slicewise_server.model import Answer, Model
from slicewise_server.protocols.headers import OBJECTIVE_HEADER, Headers, request_id, seconds
from slicewise_server.scheduling.batcher import Watcher
from slicewise_server.tasks.task import Parameters
from slicewise_server.tensors import Tensors

if TYPE_CHECKING:
    from slicewise_server.protocols.tracing import Tracing

log = logging.getLogger(__name__)

# About what the event loop spends on a request besides decoding and encoding it.
_OVERHEAD_SECONDS = 5e-5

Reply = TypeVar("Reply")
Decoded = tuple[Tensors, Parameters, Callable[[Answer], Reply]]
"""The inputs, their parameters, and how to encode the answer."""


async def exchange(
    model: Model,
    decode: Callable[[], Decoded[Reply]],
    headers: Headers,
    timeout_seconds: float | None,
    tracing: "Tracing | None",
) -> tuple[Reply, bool, bytes]:
    """The reply, whether it may be cached, and its Server-Timing."""
    metrics, started = model.metrics, monotonic()
    with accounted(model, headers, tracing) as watcher:
        inputs, parameters, encode = decode()
        metrics.decode.observe(decoding := monotonic() - started)
        answer = await model.infer(inputs, parameters, timeout_seconds, watcher)
        answered = monotonic()
        reply = encode(answer)
        metrics.encode.observe(encoding := monotonic() - answered)
    metrics.truncated_rows += len(answer.truncated_rows)
    on_the_loop, usage = decoding + encoding + _OVERHEAD_SECONDS, answer.usage
    return reply, answer.is_cacheable, timing(usage.alone + on_the_loop, max(usage.work, on_the_loop))


def timing(alone: float, work: float) -> bytes:
    return b"alone;dur=%.3f, work;dur=%.3f" % (1000 * alone, 1000 * work)


@contextmanager
def accounted(model: Model, headers: Headers, tracing: "Tracing | None") -> Iterator[Watcher | None]:
    """Lets only RequestError out, and counts and traces any end."""
    started, status = monotonic(), 499  # As nginx counts a client that left.
    trace = tracing.begin(model.name, headers) if tracing else None
    model.aim_for(seconds(headers.get(OBJECTIVE_HEADER)))
    try:
        yield trace.add_batch if trace else None
        status = 200
    except RequestError as error:
        status = error.status
        if status == 500:
            log.error("%s failed: %s", _described(headers), one_line(error))
        raise
    except Exception as error:
        log.exception("%s failed", _described(headers))
        status = 500
        raise RequestError(f"the model failed: {one_line(error)}") from error
    finally:
        model.metrics.answered(status, monotonic() - started)
        if trace:
            trace.end(status)


def _described(headers: Headers) -> str:
    return f"request {identifier!r}" if (identifier := request_id(headers)) else "a request"
