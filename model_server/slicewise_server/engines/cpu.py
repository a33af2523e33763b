"""This module gets more from the CPU without changing a model's precision."""

import os
import threading
from time import thread_time

import torch
from torch import nn

BRIEF_BATCH_SECONDS = 0.002  # Waking other threads costs a shorter batch about as much as they save.
_TYPICAL_TOKENS = 256  # oneDNN lays weights out for this many rows. Other sizes still work.
_MOST_PACKED_BYTES = 2**30  # Packed weights are a second copy, which a larger model may have no memory for.


class ThreadGovernor(threading.local):
    """Brief batches run on one thread. torch's others would gain nothing, and spin on the cores that HTTP needs."""

    def __init__(self, all_threads: int) -> None:
        self._all = all_threads
        self._threads = 0
        self._recent_peak = 0.0

    def __enter__(self) -> None:
        self._started = thread_time()

    def __exit__(self, *_: object) -> None:
        self._recent_peak = max(0.9 * self._recent_peak, thread_time() - self._started)
        threads = 1 if self._recent_peak < BRIEF_BATCH_SECONDS else self._all
        if threads != self._threads:
            torch.set_num_threads(threads)
            self._threads = threads


def has_onednn() -> bool:
    """Whether torch has oneDNN's kernels for packed weights, and the CPU the vectors that make them quick."""
    has_vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return has_vectors and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def limit_kernel_caches() -> None:
    """oneDNN and torch each keep a kernel for every shape seen. Left at 1,024, they grow for minutes."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")


def pack_linear_layers(model: nn.Module) -> None:
    """Lays weights out for oneDNN once. Otherwise each call does so again, which is much of a small batch's time.

    The original weights stay, since some models read them directly; so large models are left alone.
    """
    layers = [each for each in model.modules() if type(each) is nn.Linear and each.weight.dtype == torch.float32]
    if not has_onednn():
        return
    if sum(layer.weight.nbytes for layer in layers) <= _MOST_PACKED_BYTES:
        limit_kernel_caches()
        for layer in layers:
            _pack(layer)


def _pack(layer: nn.Linear) -> None:
    packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _TYPICAL_TOKENS)

    def forward(input: torch.Tensor) -> torch.Tensor:  # noqa: A002
        result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(input, packed, layer.bias, "none", [], "")
        return result

    layer.forward = forward  # type: ignore[method-assign]
