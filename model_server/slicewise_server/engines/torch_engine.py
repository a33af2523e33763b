"""Running a batch: precision, compilation, bucketed shapes, and what to make of a failure."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from slicewise_server import tensors
from slicewise_server.engines import conversion, cpu, device, faults, int8, runtimes
from slicewise_server.engines.fast_paths import FastPaths
from slicewise_server.engines.runtimes.runtime import Runtime
from slicewise_server.errors import LoadError, RowsError
from slicewise_server.settings import Device, EngineName, Precision, Settings
from slicewise_server.tensors import Tensors

Forward = Callable[[dict[str, Any]], object]
Runner = Callable[[Tensors], Tensors]

_DTYPES = {Precision.FP32: torch.float32, Precision.FP16: torch.float16, Precision.BF16: torch.bfloat16}
_SHORTEST_BUCKET = 16


def _buckets(smallest: int, largest: int) -> list[int]:
    return [*(size for power in range(32) if (size := smallest << power) < largest), largest]


@dataclass(frozen=True)
class Engine:
    device: torch.device
    max_rows: int
    fast_paths: FastPaths
    dtype: torch.dtype | None = None
    """None keeps the weights as they are stored."""
    compiles: bool = False
    uses_buckets: bool = False
    """A CUDA graph is recorded for one shape, so batches are padded to a few: powers of two."""
    quantizes: bool = False
    runtime: Runtime | None = None
    """What runs the network in torch's place. What a task does before and after it stays with torch."""

    @classmethod
    def create(cls, settings: Settings) -> Self:
        """Raises LoadError for what cannot run here."""
        name, precision, rows = settings.engine or EngineName.TORCH, settings.precision, settings.max_batch_rows
        is_for_cpu = name is EngineName.OPENVINO and settings.device is Device.AUTO
        chosen = device.select(Device.CPU if is_for_cpu else settings.device)
        fast_paths = FastPaths(chosen, settings.disabled_fast_paths, settings.crashed_fast_paths)
        if name is not EngineName.TORCH:
            if settings.compile:
                raise LoadError(f"compile is for the engine torch, not {name}")
            runtime = runtimes.create(name, chosen, precision or Precision.FP32)
            return cls(chosen, rows, fast_paths, _DTYPES[runtime.exported_as], runtime=runtime)
        if precision is Precision.INT8:
            # On a GPU only the weights are int8, and the rest stays as it is stored.
            dtype, quantizes = torch.float32 if chosen.type == "cpu" else None, True
        else:
            dtype, quantizes = _DTYPES[precision] if precision else None, False
        uses_buckets = settings.compile and chosen.type == "cuda"
        return cls(chosen, rows, fast_paths, dtype, settings.compile, uses_buckets, quantizes)

    def require_plain_torch(self, what: str) -> None:
        if self.runtime or self.quantizes:
            asked = f"the engine {self.runtime.name}" if self.runtime else "int8"
            raise LoadError(f"{what} runs only on torch, in fp32, fp16 or bf16; it cannot be converted to {asked}")

    def with_max_rows(self, rows: int) -> Self:
        return replace(self, max_rows=min(self.max_rows, rows))

    def place(self, model: torch.nn.Module) -> torch.nn.Module:
        if self.quantizes:
            int8.quantize(model, multiplies_integers=self.device.type == "cpu" and not self.compiles)
        model = model.to(self.device).eval()
        if self.device.type == "cpu" and not (self.compiles or self.quantizes):
            cpu.pack_linear_layers(model)
        return model

    def memory(self) -> dict[str, int]:
        if self.device.type != "cuda":
            return {}
        total = torch.cuda.get_device_properties(self.device).total_memory
        return {"allocated": torch.cuda.memory_allocated(), "reserved": torch.cuda.memory_reserved(), "total": total}

    def used_mib(self) -> int | None:
        """With what CUDA itself takes, which torch's own counts leave out."""
        if self.device.type != "cuda":
            return None
        free, total = torch.cuda.mem_get_info(self.device)
        return (total - free) >> 20

    def padded_length(self, length: int, limit: int) -> int:
        return self._padded(length, _SHORTEST_BUCKET, limit)

    def warm_shapes(self, max_length: int = 1) -> Iterator[tuple[int, int]]:
        """The rows and lengths to run before serving, small ones first."""
        if self.uses_buckets:
            lengths = _buckets(_SHORTEST_BUCKET, max_length)
            yield from ((rows, length) for rows in _buckets(1, self.max_rows) for length in lengths)
        else:
            yield from dict.fromkeys([(1, min(8, max_length)), (min(4, self.max_rows), min(32, max_length))])

    def runner(self, forward: Forward, *, autocast: bool = False, by_rows: bool = True) -> Runner:
        """`autocast` is for code whose weights we cannot convert. Without `by_rows`, shapes are left alone."""
        if self.compiles:
            forward = torch.compile(forward, dynamic=True, mode="reduce-overhead" if self.uses_buckets else None)
        is_reduced = autocast and self.dtype in (torch.float16, torch.bfloat16)
        # Another runtime has threads of its own, and torch's would spin on their cores.
        threads = cpu.ThreadGovernor(1 if self.runtime else torch.get_num_threads())

        def run(batch: Tensors) -> Tensors:
            rows = tensors.count_rows(batch) if by_rows else 0
            padded = self._padded(rows, 1, self.max_rows) if rows else 0
            if padded > rows:
                repeated = np.minimum(np.arange(padded), rows - 1)
                batch = {name: array[repeated] for name, array in batch.items()}
            with threads, torch.autocast(self.device.type, self.dtype) if is_reduced else nullcontext():
                outputs = self.guarded(lambda: conversion.to_arrays(forward(conversion.to_torch(batch, self.device))))
            for name, array in outputs.items() if by_rows else ():
                if not array.ndim or len(array) != padded:
                    found = len(array) if array.ndim else "no rows"
                    raise RowsError(f"the model was given {padded} rows, but its output {name!r} has {found}")
            return tensors.cut(outputs, 0, rows) if padded > rows else outputs

        return run

    def guarded(self, compute: Callable[[], Any]) -> Any:
        with torch.inference_mode():
            if self.uses_buckets:
                torch.compiler.cudagraph_mark_step_begin()
            return faults.guarded(self.device, compute)

    def _padded(self, size: int, smallest: int, largest: int) -> int:
        buckets = _buckets(smallest, largest) if self.uses_buckets else ()
        return next((bucket for bucket in buckets if bucket >= size), size)

    def check_device(self) -> None:
        faults.check_device(self.device)
