"""The rows that steps report, and the table that ends a run."""

import textwrap
from collections import Counter
from enum import StrEnum
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import msgspec

from benchmarks.gpu.options import Options

_DETAIL_WIDTH = 100


class Outcome(StrEnum):
    OK = "ok"
    FAILED = "FAILED"
    MISSED = "missed"
    """A speed is under its target. That does not fail the run."""
    SKIPPED = "skipped"


class Row(msgspec.Struct, frozen=True):
    step: str
    name: str
    outcome: Outcome
    detail: str
    figures: dict[str, Any] = {}


def report(options: Options, name: str, outcome: Outcome, detail: str, **figures: Any) -> None:
    """Writes the row at once, so that it outlasts a step that later hangs or crashes."""
    print(f"{name}: {outcome}: {detail}", flush=True)
    with options.rows_file.open("ab") as file:
        file.write(msgspec.json.encode(Row(options.step, name, outcome, detail, figures)) + b"\n")


def against_target(options: Options, share: float, target: float) -> Outcome:
    """A rehearsal's toy models have no target."""
    return Outcome.OK if share >= target or options.is_rehearsal else Outcome.MISSED


def reported(options: Options) -> list[Row]:
    if not options.rows_file.exists():
        return []
    return msgspec.json.Decoder(Row).decode_lines(options.rows_file.read_bytes())


def from_junit(step: str, file: Path) -> list[Row]:
    """Returns a row for the tests that passed, one for each reason to skip, and one for each failure."""
    passed = []
    skipped: dict[str, list[str]] = {}
    failures = []
    for case in ElementTree.parse(file).iter("testcase"):
        name = case.attrib["name"]
        if faults := case.findall("failure") + case.findall("error"):
            failures.append(Row(step, "test", Outcome.FAILED, f"{name}: {faults[0].get('message', '')[:200]}"))
        elif (skip := case.find("skipped")) is not None:
            skipped.setdefault(skip.get("message", ""), []).append(name)
        else:
            passed.append(name)
    rows = [Row(step, "tests", Outcome.OK, f"{len(passed)} passed", {"tests": passed})] if passed else []
    for reason, names in skipped.items():
        rows.append(Row(step, "tests", Outcome.SKIPPED, f"{len(names)}: {reason}", {"tests": names}))
    return rows + failures


def save(rows: list[Row], file: Path) -> None:
    file.write_bytes(msgspec.json.format(msgspec.json.encode(rows)) + b"\n")


def table(rows: list[Row]) -> str:
    cells = [("Step", "What", "Result", ""), *((row.step, row.name, row.outcome, row.detail) for row in rows)]
    widths = [max(len(line[column]) for line in cells) + 2 for column in range(3)]
    lines = []
    for *columns, detail in cells:
        start = "".join(map(str.ljust, columns, widths))
        lines.append(start + f"\n{' ' * len(start)}".join(textwrap.wrap(detail, _DETAIL_WIDTH)))
    return "\n".join(lines)


def summary(rows: list[Row]) -> str:
    counts = Counter(row.outcome for row in rows)
    return ", ".join(f"{counts[outcome]} {outcome.lower()}" for outcome in Outcome)
