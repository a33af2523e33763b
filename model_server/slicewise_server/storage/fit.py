"""This module refuses a model whose weights alone are more than its GPUs hold, before time is spent on it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from slicewise_server.core.errors import ModelTooLargeError
from slicewise_server.core.settings import Precision

# The advice asks for a fifth more than the weights, for activations, a KV cache and CUDA itself.
_ADVISED = 1.2
_LARGEST_GPU_BYTES = 288 * 2**30
_MOST_GPUS_IN_A_NODE = 8
_BYTES = {Precision.FP32: 4, Precision.FP16: 2, Precision.BF16: 2, Precision.INT8: 1}


class GpuMemory(NamedTuple):
    bytes_per_gpu: int
    gpus: int
    precision: Precision | None
    is_for_vllm: bool = False

    def check(self, parameters: Mapping[str, int], stored_bytes: int) -> None:
        """`parameters` are counted by safetensors' names of types, if they are known."""
        if self.precision and parameters:
            floats = sum(count for kind, count in parameters.items() if kind in ("F32", "F16", "BF16"))
            needed = floats * _BYTES[self.precision]
        else:
            needed = stored_bytes * min(_BYTES[self.precision], 2) // 4 if self.precision else stored_bytes
        if needed > self.bytes_per_gpu * self.gpus:
            advised = needed * _ADVISED
            have = (self.bytes_per_gpu * self.gpus) >> 20
            several = f"{_spread(math.ceil(advised / self.bytes_per_gpu))} of this size for a language model"
            several += "" if self.is_for_vllm else ". A large or quantized one runs best with server.engine: vllm"
            one = f"gpu.memory: {math.ceil(advised / 2**30)}Gi, or " if advised <= _LARGEST_GPU_BYTES else ""
            raise ModelTooLargeError(needed >> 20, f" of {have}. Ask for {one}{several}")


def _spread(gpus: int) -> str:
    nodes = math.ceil(gpus / _MOST_GPUS_IN_A_NODE)
    return f"gpu.count: {gpus}" if nodes == 1 else f"gpu.nodes: {nodes} with gpu.count: {_MOST_GPUS_IN_A_NODE}"
