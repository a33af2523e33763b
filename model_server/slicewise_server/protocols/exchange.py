"""What every protocol does with an inference request, whatever its format."""

import logging
from collections.abc import Callable, Collection
from time import monotonic
from typing import TypeVar

from slicewise_server.errors import BadRequestError, RequestError, one_line
from slicewise_server.model import Answer, Model
from slicewise_server.tasks.task import Parameters
from slicewise_server.tensors import Tensors

log = logging.getLogger(__name__)

Reply = TypeVar("Reply")
Decoded = tuple[Tensors, Parameters, Callable[[Answer], Reply]]
"""The inputs, their parameters, and how to encode the answer."""


async def exchange(model: Model, decode: Callable[[], Decoded[Reply]]) -> Reply:
    """Raises only RequestError. The request is timed and counted however it ends."""
    metrics, started, status = model.metrics, monotonic(), 499  # As nginx counts a client that left.
    try:
        inputs, parameters, encode = decode()
        metrics.decode.observe(monotonic() - started)
        answer = await model.infer(inputs, parameters)
        answered = monotonic()
        reply, status = encode(answer), 200
        metrics.encode.observe(monotonic() - answered)
        return reply
    except RequestError as error:
        status = error.status
        raise
    except Exception as error:
        log.exception("a request failed")
        status = 500
        raise RequestError(f"the model failed: {one_line(error)}") from error
    finally:
        metrics.answered(status, monotonic() - started)


def selected(outputs: Tensors, names: Collection[str]) -> Tensors:
    """The outputs that a request named or, if it named none, all."""
    for name in names:
        if name not in outputs:
            raise BadRequestError(f"unknown output {name!r}; the model gives {', '.join(outputs)}")
    return {name: outputs[name] for name in names} if names else outputs
