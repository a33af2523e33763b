"""Open Inference Protocol v2 messages, in JSON."""

import math
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import orjson

from slicewise_server.errors import BadRequestError, RequestError
from slicewise_server.tensors import DATATYPES, DTYPES, Array, Tensors, strings

_MAX_DIMENSIONS = 16
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}, "O": {str}}


@dataclass(frozen=True)
class InferRequest:
    id: str | None
    inputs: Tensors
    outputs: list[str]


def decode(body: bytes) -> InferRequest:
    try:
        message = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise BadRequestError(f"the body is not JSON: {error}") from None
    if not isinstance(message, dict) or not message.get("inputs"):
        raise BadRequestError("the body must be an object with a list of tensors in 'inputs'")
    if not isinstance(message.get("id"), str | None):
        raise BadRequestError("'id' must be a string")
    inputs = {name: _tensor(name, entry) for name, entry in _by_name(message, "inputs").items()}
    return InferRequest(message.get("id"), inputs, list(_by_name(message, "outputs")))


def encode(model: str, request: InferRequest, outputs: Tensors) -> bytes:
    if unknown := [name for name in request.outputs if name not in outputs]:
        raise BadRequestError(f"unknown output {unknown[0]!r}; the model gives {', '.join(outputs)}")
    message: dict[str, Any] = {"model_name": model} | ({} if request.id is None else {"id": request.id})
    message["outputs"] = [_describe(name, outputs[name]) for name in request.outputs or outputs]
    return orjson.dumps(message, option=orjson.OPT_SERIALIZE_NUMPY)


def _by_name(message: dict[str, Any], field: str) -> dict[str, dict[str, Any]]:
    entries = message.get(field) or []
    if not isinstance(entries, list):
        raise BadRequestError(f"{field!r} must be a list")
    named = {}
    for index, entry in enumerate(entries):
        if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
            raise BadRequestError(f"{field}[{index}] must be an object with a 'name'")
        if entry["name"] in named:
            raise BadRequestError(f"{field!r} names {entry['name']!r} twice")
        named[entry["name"]] = entry
    return named


def _tensor(name: str, entry: dict[str, Any]) -> Array:
    datatype, shape, data = entry.get("datatype"), entry.get("shape"), entry.get("data")
    if not isinstance(datatype, str) or datatype not in DTYPES:
        raise BadRequestError(f"input {name!r}: 'datatype' must be one of {', '.join(DTYPES)}")
    is_shape = isinstance(shape, list) and all(type(size) is int and 0 <= size < 2**31 for size in shape)
    if not is_shape or not isinstance(shape, list) or len(shape) > _MAX_DIMENSIONS:
        raise BadRequestError(f"input {name!r}: 'shape' must be a list of at most {_MAX_DIMENSIONS} sizes")
    if not isinstance(data, list):
        raise BadRequestError(f"input {name!r}: 'data' must be a list")
    for size in shape[1:]:
        if not data or not all(type(row) is list for row in data):
            break
        if any(len(row) != size for row in data):
            raise BadRequestError(f"input {name!r}: the nested lists in 'data' do not have the shape {shape}")
        data = list(chain.from_iterable(data))
    dtype = DTYPES[datatype]
    if not set(map(type, data)) <= _JSON_TYPES[dtype.kind]:
        raise BadRequestError(f"input {name!r}: 'data' holds values that are not {datatype}")
    if len(data) != math.prod(shape):
        raise BadRequestError(f"input {name!r}: shape {shape} needs {math.prod(shape)} values, not {len(data)}")
    try:
        with np.errstate(over="raise"):
            return (strings(data) if datatype == "BYTES" else np.array(data, dtype=dtype)).reshape(shape)
    except (OverflowError, FloatingPointError, ValueError):
        raise BadRequestError(f"input {name!r}: 'data' or 'shape' is out of range for {datatype}") from None


def _describe(name: str, array: Array) -> dict[str, Any]:
    try:
        data = [value.decode() for value in array.flat] if array.dtype == object else array.ravel()
    except UnicodeDecodeError:
        raise RequestError(f"output {name!r} is not UTF-8, so JSON cannot carry it") from None
    return {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape, "data": data}
