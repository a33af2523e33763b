"""A task checks a request, cuts it into pieces, computes batches of them, and joins their results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from slicewise_server.core import limits, parameters, tensors
from slicewise_server.core.piece import Piece
from slicewise_server.core.tensors import Tensors, TensorSpec
from slicewise_server.tasks import output_sizes

if TYPE_CHECKING:
    from slicewise_server.tasks.pipelines.transcription import Transcriber

Parameters = Mapping[str, Any]


class TaskInterface:
    """What the tensor protocols see of a model."""

    inputs: Sequence[TensorSpec] = ()
    outputs: Sequence[TensorSpec] = ()
    max_request_rows = limits.MAX_ROWS
    max_batch_rows: int | None = None
    declared_parameters: type[msgspec.Struct] = parameters.NoParameters
    detects_foreign_tokens = False
    """Whether `input_ids` from another tokenizer are refused, for lack of the model's own special tokens."""
    max_row_tokens: int | None = None
    """For a reranker, the tokens to which it cuts a pair."""
    transcriber: "Transcriber | None" = None
    vision_pipeline: Any = None
    """For a model that can chat about images, its transformers pipeline."""
    why_rows_cannot_be_cached: str | None = None
    """With None, a row's outputs follow from that row and the parameters alone."""

    def read_parameters(self, given: Mapping[str, Any]) -> Parameters:
        """Returns every declared parameter, with defaults filled in. An undeclared one raises ParameterError."""
        if not given:
            return parameters.defaults(self.declared_parameters)
        return msgspec.structs.asdict(parameters.parse(self.declared_parameters, given))

    def read_instances(self, given: Sequence[Any], parameters: Parameters) -> tuple[Tensors, Parameters] | None:
        """A task may read the instances of protocol v1 itself, if they need not be tensors of one type each."""
        return None

    def check(self, inputs: Tensors) -> int:
        """Refuses what is plainly wrong, before any work is spent on it. Returns the number of rows.

        Numbers are converted to their declared types, in place.
        """
        tensors.check(inputs, self.inputs)
        return tensors.count_rows(inputs)


class Task(TaskInterface, ABC):
    """`run` has the model's thread to itself. `prepare` and `finish` overlap with it."""

    network: Any = None
    """The transformers model or the saved graph, or what stands in for it on another engine."""
    prepares_slowly = True
    finishes_slowly = False
    """A slow step runs on a thread. A quick one runs on the event loop, which costs less than handing it over."""
    prepare_threads = 1
    """How many requests may be in `prepare` at once."""
    prepare_rows: int | None = None
    """If set, `prepare` treats each row by itself, and is given a request in parts of at most this many."""
    prepare_parameters: Sequence[str] | None = None
    """The only parameters that change what `prepare` makes of a row. If set, the feature cache keeps the pieces."""
    overlaps = False
    """Whether `launch` returns before the device has finished, so that the next batch can be launched behind it."""
    compile_failure: str | None = None
    """Why the model runs uncompiled, though compilation was asked for."""

    def enable_fast_paths(self) -> None:
        """Checks each fast path against the plain one, and turns on those that pass. Called once, before serving."""

    def examples(self) -> Iterable[Sequence[Piece]]:
        """Returns batches to warm up with."""
        return ()

    def sample(self) -> Piece | None:
        """Returns a piece of a typical size, to measure the hardware with."""
        return next((batch[0] for batch in self.examples() if batch), None)

    def is_cacheable(self, parameters: Parameters) -> bool:
        """Returns False if the same request might get another answer."""
        return True

    @abstractmethod
    def prepare(self, inputs: Tensors, parameters: Parameters, max_rows: int) -> list[Piece]:
        """Cuts one request into pieces of at most `max_rows` rows."""

    def reuse(self, piece: Piece, parameters: Parameters) -> Piece:
        """Copies a cached piece for a request with these parameters. A task with `prepare_parameters` needs it."""
        raise NotImplementedError

    def batch(self, payloads: Sequence[Any]) -> Tensors:
        """Joins the pieces into the network's inputs."""
        return tensors.join(payloads)

    @abstractmethod
    def run(self, payloads: Sequence[Any]) -> Sequence[Any]:
        """Computes one batch, and returns a result for each piece."""

    def launch(self, payloads: Sequence[Any]) -> Callable[[], Sequence[Any]]:
        """Starts one batch. The function that is returned gives what `run` would, and is called on another thread."""
        results = self.run(payloads)
        return lambda: results

    def result_bytes(self, result: Any) -> int:
        """Returns the memory that a piece's result holds until its request is finished, which bounds their sum."""
        return output_sizes.of_tensors(result) if type(result) is dict else 0

    @abstractmethod
    def finish(self, results: Sequence[Any]) -> Tensors:
        """Joins the results of one request's pieces."""
