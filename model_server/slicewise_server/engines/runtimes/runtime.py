"""This module defines what the server needs from an engine that runs ONNX graphs."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

import torch

from slicewise_server.core.settings import EngineName, Precision
from slicewise_server.core.tensors import Tensors, TensorSpec
from slicewise_server.engines.runtimes.profiles import Profile

# TensorRT asks this of every address. torch's CUDA allocator gives it, but a view need not keep it.
_ALIGNMENT_BYTES = 256


def addressable(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor as a runtime must read it by address: dense, aligned, and not at null even if empty."""
    if not tensor.numel():
        return tensor.new_empty(1)
    if tensor.is_contiguous() and not tensor.storage_offset() * tensor.itemsize % _ALIGNMENT_BYTES:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class GraphSignature:
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    scales_by_batch: bool = False
    """Whether one row's values decide how coarsely the other rows are rounded. If so, rows must run one at a time."""


class Session(ABC):
    """A graph that is ready to run."""

    inputs: Sequence[str]

    @abstractmethod
    def __call__(self, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Fails as torch would: with RuntimeError, or with its OutOfMemoryError."""


class Runtime(ABC):
    name: ClassVar[EngineName]

    def __init__(self, device: torch.device, precision: Precision) -> None:
        self.device = device
        self.precision = precision
        self.threads = torch.get_num_threads()
        self.samples: Sequence[Tensors] = ()
        """Real batches to calibrate int8 on. Only `optimize` has any."""

    @property
    def exported_as(self) -> Precision:
        return Precision.FP32 if self.precision is Precision.INT8 else self.precision

    def on_one_thread(self) -> Self:
        runtime = copy.copy(self)
        runtime.threads = 1
        return runtime

    @abstractmethod
    def precisions(self) -> Sequence[Precision]: ...

    @abstractmethod
    def quantize(self, graph: Path, folder: Path) -> None:
        """Writes the graph in int8, as model.onnx or model.xml."""

    @abstractmethod
    def signature(self, graph: Path) -> GraphSignature: ...

    @abstractmethod
    def open(self, graph: Path, profiles: Sequence[Profile], cache: Path) -> Session:
        """Loads the graph. Only TensorRT reads `profiles`, since it must know the shapes before it runs them."""
