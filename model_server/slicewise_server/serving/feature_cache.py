"""The feature cache keeps finished rows and prepared inputs by their content, so that requests share the work."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import NamedTuple

import msgspec
from cachetools import LRUCache

from slicewise_server.core import tensors
from slicewise_server.core.errors import RequestError, RowCountError
from slicewise_server.core.piece import Piece
from slicewise_server.core.tensors import Array, Tensors
from slicewise_server.serving.result import InferenceResult
from slicewise_server.tasks import output_sizes
from slicewise_server.tasks.task import Parameters, Task

_KEY_BYTES = 20
# These estimate the memory that an entry, and each array in it, take beside the outputs' own bytes.
_ENTRY_BYTES = 500
_ARRAY_BYTES = 150


class FinishedRow(NamedTuple):
    outputs: Tensors
    size: int
    is_truncated: bool
    output_bytes: int


@dataclass
class RowLookup:
    """What the cache has of one request."""

    keys: list[bytes]
    """One for each row."""
    found: dict[bytes, FinishedRow]
    missing_keys: list[bytes]
    missing_inputs: Tensors
    """The rows to compute. One that the request repeats is among them only once."""

    def answer(self) -> InferenceResult:
        """Joins the rows, which must all have been found or stored."""
        rows = [self.found[key] for key in self.keys]
        # A request may repeat one row with a large answer, so this is more than the model has computed.
        output_sizes.check(sum(row.output_bytes for row in rows))
        try:
            outputs = tensors.join([row.outputs for row in rows])
        except (KeyError, ValueError):
            raise RequestError("the rows' outputs differ in shape, so the model cannot use a feature cache") from None
        truncated_rows = [place for place, row in enumerate(rows) if row.is_truncated]
        untimed_because = b"cached" if len(self.missing_keys) < len(self.found) else b""
        return InferenceResult(
            outputs, [row.size for row in rows], truncated_rows=truncated_rows, untimed_because=untimed_because
        )


class FeatureCache:
    """It evicts what was used least recently. Its methods may be called on any thread.

    A prepared input is far larger than a finished row and saves less, so it gets only the room that those rows leave.
    """

    def __init__(self, max_bytes: int) -> None:
        self._rows = LRUCache[bytes, FinishedRow](max_bytes, _entry_bytes)
        self._prepared = LRUCache[bytes, list[Piece]](max_bytes, _prepare_parameterstes)
        self._lock = threading.Lock()

    @property
    def used_bytes(self) -> int:
        return int(self._rows.currsize + self._prepared.currsize)

    def look_up(self, inputs: Tensors, rows: int, parameters: Parameters, scope: bytes) -> RowLookup:
        keys = _row_keys(inputs, rows, parameters, scope)
        with self._lock:
            found = {key: self._rows[key] for key in keys if key in self._rows}
        missing = {key: place for place, key in enumerate(keys) if key not in found}
        places = list(missing.values())
        # An input without a value for each row, such as a query, goes with all of them.
        missing_inputs = {name: array[places] if len(array) == rows else array for name, array in inputs.items()}
        return RowLookup(keys, found, list(missing), missing_inputs)

    def store(self, lookup: RowLookup, computed: InferenceResult) -> None:
        """Takes the result for the missing inputs, and adds its rows to the cache and to the lookup."""
        count = len(lookup.missing_keys)
        for name, array in computed.outputs.items():
            if array.shape[:1] != (count,):
                raise RowCountError(f"the feature cache needs one row of the output {name!r} for each row of input")
        sizes = _row_sizes(computed.sizes, count)
        truncated_rows = set(computed.truncated_rows)
        # NaN may come from a failing device, and not from the input.
        may_keep = tensors.first_not_finite(computed.outputs) is None
        for place, key in enumerate(lookup.missing_keys):
            # A view would keep the whole request's array alive.
            outputs = {name: array[place : place + 1].copy() for name, array in computed.outputs.items()}
            row = FinishedRow(outputs, sizes[place], place in truncated_rows, output_sizes.of_tensors(outputs))
            lookup.found[key] = row
            if may_keep and _entry_bytes(row) <= self._rows.maxsize:
                with self._lock:
                    self._rows[key] = row
                    self._evict_prepared()

    def prepare(self, task: Task, scope: bytes, inputs: Tensors, parameters: Parameters, max_rows: int) -> list[Piece]:
        """Returns what `task.prepare` would, for a task with `prepare_parameters`."""
        deciding = {name: parameters[name] for name in task.prepare_parameters or ()}
        key = _digest(b"".join(_row_keys(inputs, tensors.count_rows(inputs), deciding, scope)))
        with self._lock:
            pieces = self._prepared.get(key)
        if pieces is None:
            pieces = task.prepare(inputs, parameters, max_rows)
            with self._lock:
                if _prepare_parameterstes(pieces) <= self._rows.maxsize - self._rows.currsize:
                    self._prepared[key] = pieces
                    self._evict_prepared()
        return [task.reuse(piece, parameters) for piece in pieces]

    def _evict_prepared(self) -> None:
        while self.used_bytes > self._rows.maxsize:
            self._prepared.popitem()


def _prepare_parameterstes(pieces: Sequence[Piece]) -> int:
    return sum(_ENTRY_BYTES + piece.payload_bytes for piece in pieces)


def _entry_bytes(row: FinishedRow) -> int:
    return _ENTRY_BYTES + _ARRAY_BYTES * len(row.outputs) + row.output_bytes


def _row_sizes(piece_sizes: Sequence[int], rows: int) -> Sequence[int]:
    """The tasks whose replies count tokens have a piece for each row. For the others, an equal share will do."""
    return piece_sizes if len(piece_sizes) == rows else [sum(piece_sizes) // rows] * rows


def _row_keys(inputs: Tensors, rows: int, parameters: Parameters, scope: bytes) -> list[bytes]:
    """The inputs' order is a part of the key, since a model that declares none may take them by position."""
    layout = [(name, array.dtype.str, array.shape[1:]) for name, array in inputs.items()]
    request = _digest(msgspec.json.encode([scope, layout, dict(parameters)]))
    columns = [
        _row_digests(array) if len(array) == rows else _row_digests(array[None]) * rows for array in inputs.values()
    ]
    return [_digest(request + b"".join(row)) for row in zip(*columns, strict=True)]


def _row_digests(array: Array) -> list[bytes]:
    rows = array.reshape(len(array), -1)
    if array.dtype.hasobject:
        return [_digest(msgspec.msgpack.encode(row)) for row in rows.tolist()]
    return [_digest(row.tobytes()) for row in rows]


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=_KEY_BYTES).digest()
