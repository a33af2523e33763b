"""Measures the card's own memory bandwidth and matrix rate."""

import platform
import sys
import time
from collections.abc import Callable
from importlib.metadata import version

import msgspec
import psutil
import torch

from benchmarks.gpu.options import Card, Options
from benchmarks.gpu.results import Outcome, report


def seconds_per_call(call: Callable[[], object], device: str, seconds: float) -> float:
    """Calls ten times between two waits for the device, for at least that long, after a round of warming up."""

    def ten_calls() -> int:
        for _ in range(10):
            call()
        torch.get_device_module(device).synchronize()
        return 10

    ten_calls()
    calls = 0
    started = time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        calls += ten_calls()
    return elapsed / calls


def bandwidth(device: str, size: int, seconds: float) -> float:
    """A copy's bytes count twice: once read, and once written."""
    source = torch.randint(256, (size,), dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    return 2 * size / seconds_per_call(lambda: target.copy_(source), device, seconds)


def matrix_rate(device: str, side: int, seconds: float) -> float:
    """The values are random, since a GPU multiplies zeros faster."""
    left, right = torch.randn(2, side, side, dtype=torch.bfloat16, device=device)
    return 2 * side**3 / seconds_per_call(lambda: left @ right, device, seconds)


def main(options: Options) -> None:
    if options.is_rehearsal:
        name = "the CPU, at toy sizes"
        memory = psutil.virtual_memory().total
        bytes_per_second = bandwidth("cpu", 2**24, 0.1)
        flops = matrix_rate("cpu", 128, 0.1)
    elif torch.cuda.is_available():
        name = torch.cuda.get_device_name()
        memory = torch.cuda.get_device_properties(0).total_memory
        # A gibibyte is twenty times an H100's L2 cache.
        bytes_per_second = bandwidth("cuda", 2**30, 0.5)
        flops = matrix_rate("cuda", 8192, 0.5)
    else:
        sys.exit(f"torch {torch.__version__} sees no GPU; --device cpu rehearses the steps without one")
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, transformers {version('transformers')}"
    report(options, "device", Outcome.OK, f"{name}; {memory / 2**30:.0f} GiB; {versions}", memory_bytes=memory)
    report(options, "bandwidth", Outcome.OK, f"{bytes_per_second / 1e9:,.0f} GB/s", bytes_per_second=bytes_per_second)
    report(options, "matrix rate", Outcome.OK, f"{flops / 1e12:,.2f} TFLOP/s in bf16", flops=flops)
    options.card_file.write_bytes(msgspec.json.encode(Card(memory, bytes_per_second)))


if __name__ == "__main__":
    main(Options.inherited())
