"""Serves a model of the catalog for a step, and reports what the server says about itself."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.gpu import catalog
from benchmarks.gpu.options import Options
from benchmarks.gpu.results import Outcome, report
from benchmarks.gpu.server import Server, serving

_STAGES = ("decode", "prepare", "queue", "model", "finish", "encode")


@contextmanager
def served(model: catalog.Model, options: Options) -> Iterator[Server]:
    """A fast path that fell back fails the run, although the server's answers are still right."""
    folder = catalog.ensure_written(model, options)
    flags = [f"--device={options.device}", "--precision=bf16", *options.server_flags]
    started = time.monotonic()
    with serving(folder, *flags, log=options.output / f"{options.step}.server-{model.name}.log") as server:
        seconds = time.monotonic() - started
        state = server.state()
        facts = [f"ready in {seconds:.0f} s", f"fast paths: {', '.join(state['fast_paths']) or 'none'}"]
        facts += [f"{path} fell back: {reason}" for path, reason in state["fallbacks"].items()]
        report(
            options,
            f"{model.name} starts",
            Outcome.FAILED if state["fallbacks"] else Outcome.OK,
            "; ".join(facts),
            seconds=seconds,
            fast_paths=state["fast_paths"],
            fallbacks=state["fallbacks"],
        )
        yield server


class Profile:
    """Where the server spent its time since this object was made, from its metrics."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._before = server.metrics()
        self._started = time.monotonic()

    def figures(self) -> dict[str, float]:
        seconds = time.monotonic() - self._started
        grown: Counter[str] = self._server.metrics() - self._before
        figures = {
            f"{stage}_ms": 1000 * grown[f"stage_seconds_sum:{stage}"] / count
            for stage in _STAGES
            if (count := grown[f"stage_seconds_count:{stage}"])
        }
        if batches := grown["batch_rows_count"]:
            figures["rows_per_batch"] = grown["batch_rows_sum"] / batches
        figures["model_busy"] = grown["stage_seconds_sum:model"] / seconds
        figures["server_cores"] = grown["process_cpu_seconds_total"] / seconds
        return figures


def describe(figures: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.2f}" for name, value in figures.items())
