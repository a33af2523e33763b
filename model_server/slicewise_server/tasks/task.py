"""What the server needs from a task."""

from collections.abc import Sequence
from typing import Any, Protocol

from slicewise_server.piece import Piece
from slicewise_server.tensors import Tensors, TensorSpec


class Task(Protocol):
    """`prepare` and `finish` share one thread, and overlap with `run` on another."""

    @property
    def inputs(self) -> Sequence[TensorSpec]: ...

    @property
    def outputs(self) -> Sequence[TensorSpec]: ...

    def example(self) -> Tensors | None:
        """A request to warm up with, if the task can make one."""

    def prepare(self, inputs: Tensors, max_rows: int) -> list[Piece]:
        """Cut one request into pieces of at most `max_rows` rows."""

    def run(self, payloads: Sequence[Any]) -> Sequence[Any]:
        """Compute one batch, and return a result for each piece."""

    def finish(self, results: Sequence[Any]) -> Tensors:
        """Join the results of one request's pieces."""
