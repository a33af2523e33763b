"""An engine says where and how a model runs: its device, its precision and its runtime."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import torch

from slicewise_server.core.errors import LoadError
from slicewise_server.core.settings import DeviceKind, EngineName, FastPath, ModelSettings, Precision
from slicewise_server.engines import cpu, int8, runtimes
from slicewise_server.engines.encoders import buckets
from slicewise_server.engines.gpu import device, faults, tf32
from slicewise_server.engines.gpu.fast_paths import FastPaths
from slicewise_server.engines.runner import Forward, ForwardRunner
from slicewise_server.engines.runtimes.runtime import Runtime

log = logging.getLogger(__name__)
T = TypeVar("T")

_DTYPES = {Precision.FP32: torch.float32, Precision.FP16: torch.float16, Precision.BF16: torch.bfloat16}


@dataclass(frozen=True)
class Engine:
    device: torch.device
    max_rows: int
    fast_paths: FastPaths
    dtype: torch.dtype | None = None
    """None keeps the weights as they are stored."""
    compiles: bool = False
    uses_buckets: bool = False
    """Whether torch.compile records CUDA graphs of the user's code, whose rows are then padded to powers of two."""
    quantizes: bool = False
    runtime: Runtime | None = None
    """What runs the network in torch's place. What a task does before and after it stays with torch."""

    @classmethod
    def create(cls, settings: ModelSettings) -> Self:
        """Raises LoadError for what cannot run here."""
        name = settings.engine or EngineName.TORCH
        precision = settings.precision
        rows = settings.max_batch_rows
        is_for_cpu = name is EngineName.OPENVINO and settings.device is DeviceKind.AUTO
        chosen = device.select(DeviceKind.CPU if is_for_cpu else settings.device)
        fast_paths = FastPaths(chosen, settings.disabled_fast_paths, settings.crashed_fast_paths)
        if chosen.type == "cuda":
            # These are torch's defaults, which hold until a runner has checked TF32.
            tf32.allow(matmuls=False, convolutions=fast_paths.allows(FastPath.TF32))
        if name is EngineName.TENSORRT and device.share_bytes():
            log.warning("TensorRT allocates by itself, and is not held to this pod's share of the GPU's memory")
        if name is not EngineName.TORCH:
            if settings.compile:
                raise LoadError(f"compile is for the engine torch, not {name}")
            runtime = runtimes.create(name, chosen, precision or Precision.FP32)
            return cls(chosen, rows, fast_paths, _DTYPES[runtime.exported_as], runtime=runtime)
        if precision is Precision.INT8:
            # On a GPU only the weights are int8, and the rest stays as it is stored.
            dtype = torch.float32 if chosen.type == "cpu" else None
            quantizes = True
        else:
            dtype = _DTYPES[precision] if precision else None
            quantizes = False
        uses_buckets = settings.compile and fast_paths.allows(FastPath.CUDA_GRAPHS)
        return cls(
            chosen, rows, fast_paths, dtype, compiles=settings.compile, uses_buckets=uses_buckets, quantizes=quantizes
        )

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
        int8.use_kernel(model, self.fast_paths)
        if self.device.type == "cpu" and not (self.compiles or self.quantizes):
            cpu.pack_linear_layers(model)
        return model

    def memory(self) -> dict[str, int]:
        return device.memory(self.device)

    def used_mib(self) -> int | None:
        """Returns the device's used memory, with what CUDA itself takes and torch's own counts leave out."""
        if self.device.type != "cuda":
            return None
        free, total = torch.cuda.mem_get_info(self.device)
        return (total - free) >> 20

    def warm_shapes(self, max_length: int = 1) -> Iterator[tuple[int, int]]:
        """Yields the rows and lengths to run before serving, small ones first."""
        row_counts = buckets.row_counts(self.max_rows) if self.uses_buckets else [min(4, self.max_rows)]
        yield from dict.fromkeys([(1, min(8, max_length)), *((rows, min(32, max_length)) for rows in row_counts)])

    def runner(self, forward: Forward, *, autocast: bool = False, by_rows: bool = True) -> ForwardRunner:
        """`autocast` is for code whose weights we cannot convert. Without `by_rows`, shapes are left alone."""
        return ForwardRunner(self, forward, autocast=autocast, by_rows=by_rows, pads=self.uses_buckets)

    def guarded(self, compute: Callable[[], T]) -> T:
        with torch.inference_mode():
            return faults.guarded(self.device, compute)

    def check_device(self) -> None:
        faults.check_device(self.device)
