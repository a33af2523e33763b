"""This module works out how much memory a pool has for its members, and how much each one takes."""

import math
import resource
import sys
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from slicewise_common import cgroup
from slicewise_server.core.settings import ModelSettings
from slicewise_server.engines.gpu import device, offloading
from slicewise_server.pool.settings import PoolSettings

# The rest of the device is for batches, and for evicted models that the garbage collector has not yet freed.
_SHARE_OF_DEVICE = 0.8
# The host's memory also holds requests, and a model that is loading holds its weights twice for a moment.
_SHARE_OF_HOST = 0.6
_HOST_BYTES_WITHOUT_LIMIT = 2**30
# A loaded member's thread, queues and Python objects.
_BYTES_PER_MEMBER = 256 * 2**10
# A tokenizer's tables take about this many times the size of its file.
_TOKENIZER_FACTOR = 15
# A runtime or a tabular library keeps its own form of a model beside what it has read.
_RUNTIME_FACTOR = 2
# Other members allocate too while one loads, so the heap's growth is believed only beyond this.
_HEAP_FACTOR = 2
_HEAP_NOISE_BYTES = 2**20
# No precision makes weights smaller than this part of their file.
_SMALLEST_PART = 0.25
_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")


class Footprint(NamedTuple):
    """Bytes on the GPU and on the host. Without a GPU, all are on the host."""

    device: int = 0
    host: int = 0

    def plus(self, other: "Footprint") -> "Footprint":
        return Footprint(self.device + other.device, self.host + other.host)

    def minus(self, other: "Footprint") -> "Footprint":
        return Footprint(self.device - other.device, self.host - other.host)

    def fits_in(self, limit: "Footprint") -> bool:
        return self.device <= limit.device and self.host <= limit.host


def capacity(settings: PoolSettings, chosen: torch.device) -> Footprint:
    if chosen.type != "cuda":
        return Footprint(host=_host_bytes(settings.memory_bytes))
    free = int(device.free_bytes_on(chosen) * _SHARE_OF_DEVICE)
    return Footprint(min(settings.memory_bytes or free, free), _host_bytes(settings.host_memory_bytes))


def _host_bytes(asked: int | None) -> int:
    limit = cgroup.memory_limit()
    # Under cgroup v1, a container without a limit has one of exabytes.
    if math.log2(limit) > 60:
        return asked or _HOST_BYTES_WITHOUT_LIMIT
    spare = max(int(limit) - resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 2**10, 0)
    return min(asked, spare) if asked else int(spare * _SHARE_OF_HOST)


class HeapMeter:
    """Measures what native libraries have allocated since it was made. Libraries that were imported are no model's."""

    def __init__(self) -> None:
        self._modules = len(sys.modules)
        self._bytes = _heap_bytes()

    def growth(self) -> int:
        return _heap_bytes() - self._bytes if len(sys.modules) == self._modules else 0


def _heap_bytes() -> int:
    heap = psutil.heap_info()
    return int(heap.heap_used + heap.mmap_used)


class ModelFiles(NamedTuple):
    """The sizes of the files from which a member is loaded."""

    weights: int
    tokenizer: int

    @classmethod
    def at(cls, path: Path) -> "ModelFiles":
        """A folder may hold the same weights in several formats, of which one is loaded."""
        if path.is_file():
            return cls(path.stat().st_size, tokenizer=0)
        sizes = {file: file.stat().st_size for file in path.rglob("*") if file.is_file()}
        safetensors = sum(size for file, size in sizes.items() if file.suffix == ".safetensors")
        tokenizers = [size for file, size in sizes.items() if any(map(file.match, _TOKENIZER_FILES))]
        return cls(safetensors or max(sizes.values(), default=0), max(tokenizers, default=0))

    def at_least(self, settings: ModelSettings, device_type: str) -> Footprint:
        """Estimates the footprint before the first load. A handler may load only some of its files."""
        weights = 0 if settings.handler else int(self.weights * (_SMALLEST_PART if settings.precision else 1))
        return self._with_weights(weights, settings, device_type)

    def measure(self, task: object, settings: ModelSettings, device_type: str, heap_growth: int) -> Footprint:
        """What a library holds outside torch's tensors is estimated from the files, unless the heap shows far more."""
        weights = offloading.tensor_bytes(task, device_type)
        if weights >= self.weights * _SMALLEST_PART / 2:
            return self._with_weights(weights, settings, device_type)
        estimate = self._with_weights(self.weights * _RUNTIME_FACTOR, settings, device_type)
        is_far_off = heap_growth > _HEAP_FACTOR * estimate.host + _HEAP_NOISE_BYTES
        return estimate._replace(host=heap_growth) if is_far_off else estimate

    def _with_weights(self, weights: int, settings: ModelSettings, device_type: str) -> Footprint:
        host = _BYTES_PER_MEMBER + _TOKENIZER_FACTOR * self.tokenizer + (settings.feature_cache_bytes or 0)
        return Footprint(weights, host) if device_type == "cuda" else Footprint(0, host + weights)
