"""The task tensor serves a model from torch.export, TorchScript or ONNX, with tensors in and tensors out."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from slicewise_server.core import tensors
from slicewise_server.core.errors import BadRequestError, RowCountError
from slicewise_server.core.piece import Piece
from slicewise_server.core.tensors import DTYPES, UNNAMED, Tensors
from slicewise_server.engines.guards.index_guard import IndexGuard
from slicewise_server.tasks.checkpoints.pretrained import Pretrained
from slicewise_server.tasks.detection import graph_file
from slicewise_server.tasks.graphs import loading
from slicewise_server.tasks.rows import RowTask
from slicewise_server.tasks.task import Parameters

_REFUSALS = (RuntimeError, IndexError, AssertionError, torch.jit.Error)


class TensorModel(RowTask):
    def __init__(self, source: Pretrained) -> None:
        engine = source.engine
        graph = loading.load(graph_file(source.folder), source.settings, engine)
        self._graph = graph
        self.network = graph.source
        self._guard = IndexGuard(engine.device, defers=engine.compiles)
        self._engine = engine.with_max_rows(graph.max_rows or 1)
        self._runner = self._engine.runner(graph.forward, autocast=not engine.runtime, by_rows=bool(graph.max_rows))
        self.inputs = graph.inputs
        self.outputs = graph.outputs
        self.max_batch_rows = self._engine.max_rows
        # Where no shapes are declared, a request that lacks the dimension of rows gets as far as the outputs.
        self._refusals: tuple[type[Exception], ...] = _REFUSALS if self.inputs else (*_REFUSALS, RowCountError)

    def check(self, inputs: Tensors) -> int:
        required = self._graph.required
        if UNNAMED in inputs and len(required) == 1:
            inputs[required[0]] = inputs.pop(UNNAMED)
        tensors.check(inputs, self.inputs)
        if not self.inputs and not set(required) <= inputs.keys() <= {*required, *self._graph.optional}:
            raise BadRequestError(f"the model takes the inputs {', '.join(required)}, not {', '.join(inputs)}")
        return tensors.count_rows(inputs) if self._graph.max_rows else 1

    def examples(self) -> Iterator[list[Piece]]:
        """Yields batches of zeros, if all sizes but the number of rows are known."""
        if self.inputs and all(-1 not in spec.shape[bool(self._graph.max_rows) :] for spec in self.inputs):
            row = {
                spec.name: np.zeros([abs(size) for size in spec.shape], DTYPES[spec.datatype]) for spec in self.inputs
            }
            yield from (self.prepare(row, {}, 1) * rows for rows, _ in self._engine.warm_shapes())

    def prepare(self, inputs: Tensors, parameters: Parameters, max_rows: int) -> list[Piece]:
        return super().prepare(inputs, parameters, max_rows) if self._graph.max_rows else [Piece(inputs)]

    def run(self, payloads: Sequence[Tensors]) -> list[Tensors]:
        try:
            with self._guard.checking():
                return super().run(payloads) if self._graph.max_rows else [self._runner(payloads[0])]
        except self._refusals as error:
            # A graph is fixed, so what differs from call to call, and can be wrong, is the input.
            # The engine has already turned the GPU's own errors into kinds that are not caught here.
            reason = str(error).strip().rpartition("\n")[2]
            raise BadRequestError(f"the model refused the inputs {', '.join(payloads[0])}: {reason}") from None
