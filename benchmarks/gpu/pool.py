"""Checks and measures a pool's eviction and waking, with three copies of BERT-large and room for one in each tier."""

import json
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.gpu import catalog, load, payloads, window
from benchmarks.gpu.options import Options
from benchmarks.gpu.results import Outcome, against_target, report
from benchmarks.gpu.served import served
from benchmarks.gpu.server import Server, serving
from tests.support.http import outputs, texts

MEMBERS = ("model", "second", "third")
_ROUNDS = 4
_WAKE_TARGET_SECONDS = 1
_RATE_TARGET = 0.9


def ask(server: Server, member: str, body: dict) -> tuple[list[float], float]:
    started = time.perf_counter()
    reply = server.post(f"/v2/models/{member}/infer", body)
    assert reply.status == 200, reply.data
    return outputs(reply.json())["score"], time.perf_counter() - started


def check_waking(server: Server, tier: str, members: tuple[str, ...], body: dict, options: Options) -> None:
    """Members that are asked in turn evict each other. Only the requests that found theirs in that tier are timed."""
    expected, _ = ask(server, members[0], body)
    seconds = []
    for member in members * _ROUNDS:
        before = server.metrics()[f"pool_loads_total:{tier}"]
        scores, took = ask(server, member, body)
        if scores != expected:
            report(options, f"waking from {tier}", Outcome.FAILED, f"{member} answered {scores}, and not {expected}")
            return
        if server.metrics()[f"pool_loads_total:{tier}"] > before:
            seconds.append(took)
    if not seconds:
        report(options, f"waking from {tier}", Outcome.FAILED, "no member was evicted to there")
        return
    median = statistics.median(seconds)
    outcome = against_target(options, _WAKE_TARGET_SECONDS / median, 1)
    report(options, f"waking from {tier}", outcome, f"{median * 1000:.0f} ms, with the same answers", seconds=median)


def check_memory(server: Server, size: int, options: Options) -> None:
    allocated = server.metrics()["gpu_memory_bytes:allocated"]
    detail = f"{allocated / size:.2f} times one member's weights are allocated"
    report(options, "eviction frees the card", Outcome.OK if allocated < 1.5 * size else Outcome.FAILED, detail)


def rate(server: Server, payload: payloads.Payload, seconds: float) -> float:
    started = time.perf_counter()
    done = load.infer(server.url, payload, seconds)
    assert not done.errors, done.errors[0]
    steady = window.steady([trace.times for trace in done.traces], warm_up=1)
    return (
        steady.per_second
        if steady
        else sum(len(trace.times) for trace in done.traces) / (time.perf_counter() - started)
    )


def main(options: Options) -> None:
    model = catalog.model("bert-large", options)
    folder = catalog.ensure_written(model, options)
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    request = texts(" ".join(f"w{index}" for index in range(10, 40)))
    batch = payloads.texts(model, payloads.batch_rows(options), tokens=128)
    seconds = 0.3 if options.is_rehearsal else 3
    with tempfile.TemporaryDirectory() as scratch:
        members = Path(scratch, "members.json")
        members.write_text(json.dumps([{"revision": each, "service": each, "uri": str(folder)} for each in MEMBERS]))
        # On the CPU a member also holds a packed copy of its weights, and its tokenizer.
        room = 2**20 if options.is_rehearsal else int(1.5 * size)
        flags = (f"--device={options.device}", f"--memory={room}", f"--host-memory={room}", f"--cache={scratch}/cache")
        with serving(members, *flags, log=Path(scratch, "log"), command="pool") as server:
            if not options.is_rehearsal:
                check_waking(server, "host", MEMBERS[:2], request, options)
                check_memory(server, size, options)
            check_waking(server, "disk", MEMBERS, request, options)
            pooled = rate(server, batch, seconds)
    with served(model, options) as server:
        share = pooled / rate(server, batch, seconds)
    report(
        options,
        "a loaded member",
        against_target(options, share, _RATE_TARGET),
        f"{share:.2f} of a dedicated server's rate",
        share=share,
    )


if __name__ == "__main__":
    main(Options.inherited())
