"""Runs each step in a process group of its own, so that a crash or a hang costs only that step."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec

from benchmarks.gpu import results
from benchmarks.gpu.options import Card, Options
from benchmarks.gpu.results import Outcome, Row
from benchmarks.gpu.steps import Step
from tests.support.paths import ROOT

_ENVIRONMENT = {
    "PYTHONUNBUFFERED": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "OTEL_SDK_DISABLED": "true",
    # The machine may have plugins for another version of pytest.
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_ADDOPTS": "-v -p asyncio -p timeout -p no:cacheprovider --durations=5",
}
# A step of checks runs a few small servers, and each has a CUDA context of about half a gigabyte.
_CORES_PER_STEP = 2
_BYTES_PER_STEP = 8 * 2**30


class Runner:
    def __init__(self, options: Options, deadline_seconds: float, limit_scale: float = 1) -> None:
        self._options = options
        self._started = time.monotonic()
        self._deadline_seconds = deadline_seconds
        self._limit_scale = limit_scale
        self._interrupted = threading.Event()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def run(self, stages: list[list[Step]], chosen: Collection[str]) -> list[Row]:
        """The first stage is one step that measures the card. It always runs, and nothing runs without its figures."""
        (first,), *others = stages
        self._options.card_file.unlink(missing_ok=True)
        rows = self._run_stage([first], workers=1)
        if not self._options.card_file.exists():
            return rows
        cores = len(os.sched_getaffinity(0))
        workers = max(1, min(cores // _CORES_PER_STEP, Card.read(self._options).memory_bytes // _BYTES_PER_STEP))
        for stage in others:
            rows += self._run_stage([step for step in stage if step.name in chosen], workers)
        return rows

    def _run_stage(self, steps: list[Step], workers: int) -> list[Row]:
        with ThreadPoolExecutor(workers) as pool:
            futures = [pool.submit(self._run_step, step) for step in steps]
            try:
                for future in futures:
                    future.result()
            except KeyboardInterrupt:
                self._interrupted.set()
        return [row for future in futures for row in future.result()]

    def _run_step(self, step: Step) -> list[Row]:
        if self._is_over():
            return [self._unfinished(step, f"it did not start before {self._ending()}")]
        options = msgspec.structs.replace(self._options, step=step.name)
        log = options.output / f"{step.name}.log"
        junit = options.output / f"{step.name}.xml"
        options.rows_file.unlink(missing_ok=True)
        junit.unlink(missing_ok=True)
        command = [sys.executable, "-m", step.module, *step.arguments]
        if step.module == "pytest":
            command.append(f"--junitxml={junit}")

        started = self.seconds
        limit = step.limit_seconds * self._limit_scale
        status = self._execute(command, options, log, started + limit)
        print(f"{step.name} took {self.seconds - started:.0f} s", flush=True)

        rows = results.from_junit(step.name, junit) if junit.exists() else results.reported(options)
        if status is None and self._is_over():
            rows.append(self._unfinished(step, f"it did not finish before {self._ending()}"))
        elif status is None:
            rows.append(Row(step.name, "step", Outcome.FAILED, f"it was stopped at its limit of {limit:.0f} s"))
        elif status and not any(row.outcome is Outcome.FAILED for row in rows):
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
            rows.append(Row(step.name, "step", Outcome.FAILED, f"exit status {status}: {last_line[:300]}"))
        return rows

    def _execute(self, command: list[str], options: Options, log: Path, stop_at: float) -> int | None:
        """Returns the exit status, or None if time ran out. Whatever the command started ends with it."""
        with log.open("wb") as file:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | _ENVIRONMENT | options.environment(),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                process_group=0,
            )
        while process.poll() is None and self.seconds < stop_at and not self._is_over():
            self._interrupted.wait(0.1)
        status = process.returncode
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        # A process that is stuck in the driver does not end even now.
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        return status

    def _is_over(self) -> bool:
        return self._interrupted.is_set() or self.seconds >= self._deadline_seconds

    def _ending(self) -> str:
        return "the run was interrupted" if self._interrupted.is_set() else "the deadline"

    def _unfinished(self, step: Step, reason: str) -> Row:
        return Row(step.name, "step", Outcome.SKIPPED if step.is_optional else Outcome.FAILED, reason)
