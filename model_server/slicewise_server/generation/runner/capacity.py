"""This module divides the memory that the weights leave between the KV cache and the steps that run on it."""

from typing import NamedTuple

import psutil
import torch

from slicewise_common.cgroup import memory_limit
from slicewise_server.core.settings import ModelSettings
from slicewise_server.engines.gpu.device import free_bytes_on
from slicewise_server.generation.step import BLOCK_TOKENS

# The cache takes this share of the free memory. Activations, CUDA graphs and sampling have the rest.
_CACHE_SHARE = 0.8
_SAMPLING_SHARE = 0.1
# Adapters may take this share too. A step that then finds too little memory is made smaller.
_ADAPTER_SHARE = 0.05
# With top_p, a logit has several fp32 copies, and the sort has an int64 index and buffers of its own.
_SAMPLING_BYTES_PER_LOGIT = 40
# On the CPU, memory is shared with the rest of the process and perhaps with other pods.
_CPU_CACHE_SHARE = 0.25
_MAX_CPU_CACHE_BYTES = 2 * 2**30
# These bound the scheduler's own work. Past 512 streams, every GPU is short of compute and not of streams.
_MAX_CACHE_TOKENS = 2**22
_MAX_STREAMS = 512
# A step scores prompts with at most this many logits, which take about 200 MiB with their copies.
MAX_SCORED_LOGITS = 2**24


class CacheCapacity(NamedTuple):
    blocks: int
    streams: int


def free_memory(device: torch.device) -> float:
    if device.type != "cuda":
        return min(_MAX_CPU_CACHE_BYTES, memory_limit() * _CPU_CACHE_SHARE) / _CACHE_SHARE
    torch.cuda.empty_cache()
    return free_bytes_on(device)


def adapter_bytes(device: torch.device, free_bytes: float, cache_bytes: int, ranks: int) -> int:
    """Returns what one rank's adapters may take. They also get whatever the cache was told to leave of its share."""
    if device.type == "cuda":
        return int(free_bytes * (_CACHE_SHARE + _ADAPTER_SHARE) - cache_bytes)
    # The cache's pages are not resident yet. Half of the rest is left for requests and steps.
    limit = min(memory_limit(), psutil.virtual_memory().total) / ranks
    return int(max((limit - psutil.Process().memory_info().rss - cache_bytes) / 2, limit * _ADAPTER_SHARE))


def divide(free_bytes: float, bytes_per_token: int, vocabulary: int, settings: ModelSettings) -> CacheCapacity:
    """Whether a stream starts depends on the free blocks. `streams` only caps how many run when all are short."""
    tokens = min(free_bytes * _CACHE_SHARE / bytes_per_token, settings.cache_tokens or _MAX_CACHE_TOKENS)
    blocks = int(tokens // BLOCK_TOKENS)
    sampled_rows = int(free_bytes * _SAMPLING_SHARE // (vocabulary * _SAMPLING_BYTES_PER_LOGIT))
    streams = settings.max_batch_size or min(sampled_rows, _MAX_STREAMS)
    # A running stream holds a block, and the scheduler keeps another free for it to grow into.
    return CacheCapacity(blocks, max(min(streams, blocks // 2), 1))
