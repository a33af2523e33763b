"""Options that several commands take."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from slicewise.api import schema
from slicewise_common import files

if TYPE_CHECKING:
    from slicewise.simulation.trace import Trace


class Output(StrEnum):
    TABLE = "table"
    JSON = "json"


def require(*rules: tuple[str, bool, str]) -> None:
    """Each is a flag, whether its rule holds, and the rule in words."""
    for flag, holds, rule in rules:
        if not holds:
            raise typer.BadParameter(rule, param_hint=flag)


def seconds_of(text: str, flag: str | None = None) -> float:
    try:
        seconds = schema.duration(text).total_seconds()
    except ValueError:
        seconds = -1
    if not 0 <= seconds < 100_000:
        raise typer.BadParameter(f"{text!r} is not a duration such as 500ms or 60s", param_hint=flag)
    return seconds


def duration(meaning: str) -> Any:
    return typer.Option(parser=seconds_of, metavar="DURATION", help=meaning)


def _check_picture(path: Path | None) -> Path | None:
    if path and path.suffix not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter("must end in .png, .svg or .pdf")
    return path


def picture(meaning: str) -> Any:
    return typer.Option(callback=_check_picture, help=f"{meaning} into a .png, .svg or .pdf file.")


def read_trace(name: str, time_column: str | None = None, count_column: str | None = None) -> "Trace":
    from slicewise.simulation import trace

    try:
        return trace.read(files.read_text(name), time_column, count_column)
    except files.ReadError as error:
        sys.exit(f"{name}: {error}")
