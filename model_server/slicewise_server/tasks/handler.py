"""The user's own Python class, adapted to a task. docs/handlers.md is its contract."""

import importlib.util
import sys
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import torch

from slicewise_server.engines.device import move
from slicewise_server.errors import BadRequestError, LoadError, RequestError, one_line
from slicewise_server.piece import Piece
from slicewise_server.tensors import DATATYPES, DTYPES, Array, Tensors, TensorSpec, strings

Column = torch.Tensor | list[Any]
Columns = dict[str, Column]


class _Inputs(dict[str, Column]):
    def __missing__(self, name: str) -> NoReturn:
        raise BadRequestError(f"input {name!r} is missing")


class Handler:
    def __init__(self, model: Any, device: torch.device) -> None:
        if not callable(getattr(model, "predict", None)):
            raise LoadError(f"the handler {type(model).__name__} has no method predict")
        self._model = model
        self._device = device
        self.inputs = _declared(model, "inputs")
        self.outputs = _declared(model, "outputs")

    @classmethod
    def load(cls, folder: Path, reference: str, device: torch.device) -> Self:
        file, _, class_name = reference.partition(":")
        path = folder / file
        if not class_name or Path(file).is_absolute() or ".." in Path(file).parts:
            raise LoadError(f"the handler must be FILE.py:CLASS, inside the model's folder, not {reference}")
        spec = importlib.util.spec_from_file_location("slicewise_handler", path)
        if spec is None or spec.loader is None or not path.is_file():
            raise LoadError(f"the handler {path} is not a Python file that exists")
        sys.path.insert(0, str(path.parent))  # The handler may import its neighbours.
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        if not hasattr(module, class_name):
            raise LoadError(f"{path} has no class {class_name}")
        return cls(getattr(module, class_name)(folder, device), device)

    def example(self) -> None:
        return None

    def prepare(self, inputs: Tensors, max_rows: int) -> list[Piece]:
        columns: Columns = {
            name: array.ravel().tolist() if array.dtype == object else torch.from_numpy(array)
            for name, array in inputs.items()
        }
        if hasattr(self._model, "prepare"):
            columns = self._call("prepare", columns)
        counts = {len(column) for column in columns.values()}
        if len(counts) != 1:
            raise RequestError(f"the inputs for predict must all have the same number of rows, not {sorted(counts)}")
        (rows,) = counts
        group = tuple(sorted((name, _layout(column)) for name, column in columns.items()))
        bounds = pairwise([*range(0, rows, max_rows), rows])
        return [Piece(_slice(columns, start, end), end - start, group) for start, end in bounds]

    @torch.inference_mode()
    def run(self, payloads: Sequence[Columns]) -> list[Columns]:
        batch = {
            name: move(column, self._device) if isinstance(column, torch.Tensor) else column
            for name, column in _join(payloads).items()
        }
        outputs = self._call("predict", batch)
        edges = [0, *accumulate(len(next(iter(payload.values()))) for payload in payloads)]
        for name, column in outputs.items():
            if len(column) != edges[-1]:
                raise RequestError(f"predict was given {edges[-1]} rows, but its output {name!r} has {len(column)}")
        # A copy, since the handler may write its next batch into the same tensor.
        on_cpu = {
            name: column.to("cpu", copy=True) if isinstance(column, torch.Tensor) else column
            for name, column in outputs.items()
        }
        return [_slice(on_cpu, start, end) for start, end in pairwise(edges)]

    def finish(self, results: Sequence[Columns]) -> Tensors:
        outputs = _join(results)
        if hasattr(self._model, "finish"):
            outputs = self._call("finish", outputs)
        return {name: _array(name, column) for name, column in outputs.items()}

    def _call(self, method: str, columns: Columns) -> Columns:
        is_of_inputs = method != "finish"
        try:
            return _columns(getattr(self._model, method)(_Inputs(columns) if is_of_inputs else columns), method)
        except ValueError as error:  # This is how a handler says that the request is at fault.
            raise (BadRequestError if is_of_inputs else RequestError)(str(error)) from None
        except (StopIteration, SystemExit) as error:  # Neither may cross into asyncio.
            raise RequestError(f"{method} raised {one_line(error)}") from error


def _declared(model: Any, method: str) -> list[TensorSpec]:
    try:
        declared: Any = getattr(model, method, dict)()
        specs = [TensorSpec(name, datatype, list(shape)) for name, (datatype, shape) in declared.items()]
        if all(spec.datatype in DTYPES for spec in specs):
            return specs
    except (TypeError, ValueError, AttributeError):
        pass
    raise LoadError(f'the handler\'s method {method} must return a dict like {{"x": ("FP32", [-1, 4])}}')


def _columns(returned: object, method: str) -> Columns:
    if not isinstance(returned, Mapping) or not returned:
        raise RequestError(f"{method} must return a dict of tensors, not {type(returned).__name__}")
    columns: Columns = {}
    for name, value in returned.items():
        if isinstance(value, np.ndarray):
            value = value.tolist() if value.dtype.kind in "OSU" else torch.tensor(value)
        if not (isinstance(value, list) or (isinstance(value, torch.Tensor) and value.ndim)):
            raise RequestError(f"{method} returned {name!r} with no rows; it must be a tensor or a list")
        columns[str(name)] = value
    return columns


def _layout(column: Column) -> object:
    return (column.dtype, column.shape[1:]) if isinstance(column, torch.Tensor) else None


def _slice(columns: Columns, start: int, end: int) -> Columns:
    return {name: column[start:end] for name, column in columns.items()}


def _join(parts: Sequence[Columns]) -> Columns:
    def joined(columns: list[Any]) -> Column:
        return torch.cat(columns) if isinstance(columns[0], torch.Tensor) else list(chain(*columns))

    return {name: joined([part[name] for part in parts]) for name in parts[0]}


def _array(name: str, column: Column) -> Array:
    if isinstance(column, torch.Tensor):
        array = (column.float() if column.dtype == torch.bfloat16 else column).numpy(force=True)
    elif all(isinstance(value, str | bytes) for value in column):
        return strings(column)
    else:
        array = np.array(column)
    if array.dtype not in DATATYPES or array.dtype == object:
        raise RequestError(f"output {name!r} has the type {array.dtype}, which the protocol cannot carry")
    return array
