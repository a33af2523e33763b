"""Measures an encoder through HTTP, as a share of the bare compiled model on the same shapes."""

import subprocess
import sys

from benchmarks.gpu import catalog, load, payloads, window
from benchmarks.gpu.options import Options
from benchmarks.gpu.results import Outcome, against_target, report
from benchmarks.gpu.served import Profile, describe, served
from benchmarks.gpu.server import Server

TARGET = 0.9


def bare_rate(model: catalog.Model, options: Options, seconds: float) -> float | None:
    """If torch.compile fails, the server is still worth measuring."""
    command = [sys.executable, "-m", "benchmarks.gpu.bare", model.name, str(seconds)]
    finished = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if finished.returncode:
        report(options, "bare, compiled", Outcome.FAILED, f"exit status {finished.returncode}; see {options.step}.log")
        return None
    rate = float(finished.stdout.split()[-1])
    report(options, "bare, compiled", Outcome.OK, f"{rate:,.0f} rows/s", rows_per_second=rate)
    return rate


def measure(
    server: Server, options: Options, name: str, payload: payloads.Payload, seconds: float, bare: float | None
) -> None:
    profile = Profile(server)
    done = load.infer(server.url, payload, seconds)
    if done.errors:
        report(options, name, Outcome.FAILED, f"{len(done.errors)} requests failed, as with {done.errors[0]}")
        return
    figures = profile.figures() | {"client_busy": done.client_busy}
    steady = window.steady([trace.times for trace in done.traces], warm_up=1)
    if steady is None:
        report(options, name, Outcome.FAILED, f"one connection had no reply until another ended; {describe(figures)}")
        return
    rate = steady.per_second * payload.rows
    if bare is None:
        report(options, name, Outcome.OK, f"{rate:,.0f} rows/s", rows_per_second=rate, **figures)
        return
    outcome = against_target(options, rate / bare, TARGET)
    detail = f"{rate:,.0f} rows/s, {rate / bare:.0%} of the bare model (target {TARGET:.0%})"
    if outcome is Outcome.MISSED:
        detail += f"; {describe(figures)}"
    report(options, name, outcome, detail, rows_per_second=rate, share=rate / bare, **figures)


def main(name: str, options: Options) -> None:
    model = catalog.model(name, options)
    catalog.ensure_written(model, options)
    seconds = 0.3 if options.is_rehearsal else 3
    rows = payloads.batch_rows(options)
    bare = bare_rate(model, options, seconds)
    if model.takes_images:
        requests = {"served, JPEG": payloads.images(rows, payloads.image_side(options))}
    else:
        requests = {"served, token ids": payloads.token_ids(model, rows), "served, text": payloads.texts(model, rows)}
    with served(model, options) as server:
        for kind, payload in requests.items():
            measure(server, options, kind, payload, seconds, bare)


if __name__ == "__main__":
    main(sys.argv[1], Options.inherited())
