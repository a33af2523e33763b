"""This module defines what the served model gives a protocol to encode."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from slicewise_server.batching.usage import RequestCost
from slicewise_server.core.tensors import Tensors


@dataclass(slots=True)
class InferenceResult:
    outputs: Tensors
    sizes: Sequence[int]
    """The size of each of the request's pieces as the model saw it; for text, its tokens."""
    is_cacheable: bool = True
    usage: RequestCost = field(default_factory=RequestCost)
    truncated_rows: Sequence[int] = ()
    """The rows of the request that were cut to fit the model."""
    untimed_because: bytes = b""
    """Why its latency says little of the model's: some rows were `cached`, or it waited for a `cold` model to load."""
