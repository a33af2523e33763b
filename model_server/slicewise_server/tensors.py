"""Tensors as protocols and tasks exchange them: NumPy arrays, with BYTES as arrays of `bytes` objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slicewise_server.errors import BadRequestError

Array = NDArray[Any]
Tensors = dict[str, Array]

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class TensorSpec:
    """A model's input or output. In `shape`, -1 stands for any size."""

    name: str
    datatype: str
    shape: Sequence[int]

    def fits(self, shape: Sequence[int]) -> bool:
        sizes = zip(self.shape, shape, strict=False)
        # Triton's clients send a list of strings as a column.
        is_column = self.datatype == "BYTES" and len(self.shape) == 1 and list(shape[1:]) == [1]
        return (is_column or len(shape) == len(self.shape)) and all(want in (-1, got) for want, got in sizes)


def strings(values: Sequence[str | bytes]) -> Array:
    array = np.empty(len(values), dtype=object)
    array[:] = [value.encode() if isinstance(value, str) else value for value in values]
    return array


def check(inputs: Tensors, specs: Sequence[TensorSpec]) -> None:
    """A model that declares no inputs takes any."""
    expected = [spec.name for spec in specs]
    if specs and (unknown := [name for name in inputs if name not in expected]):
        raise BadRequestError(f"unknown input {unknown[0]!r}; the model takes {', '.join(expected)}")
    for spec in specs:
        if (array := inputs.get(spec.name)) is None:
            raise BadRequestError(f"input {spec.name!r} is missing")
        if DATATYPES[array.dtype] != spec.datatype:
            raise BadRequestError(f"input {spec.name!r} must be {spec.datatype}, not {DATATYPES[array.dtype]}")
        if not spec.fits(array.shape):
            raise BadRequestError(f"input {spec.name!r} must have shape {list(spec.shape)}, not {list(array.shape)}")


def count_rows(inputs: Tensors) -> int:
    counts = {name: len(array) if array.ndim else 0 for name, array in inputs.items()}
    for name, count in counts.items():
        if not count:
            raise BadRequestError(f"input {name!r} has no rows; the first dimension counts them")
    if len(set(counts.values())) != 1:
        raise BadRequestError(f"all inputs must have the same number of rows, not {counts}")
    return next(iter(counts.values()))
