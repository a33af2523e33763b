"""Reading requests per second from a table of counts, or from a log with a line for each request."""

import csv
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import pairwise
from typing import NamedTuple

from dateutil import parser

_TIME_NAMES = re.compile(r"(.* )?(time ?stamp|time|date ?time|date|ts|t|sec|seconds?|epoch|start ?utc)( .*)?")
_COUNT_NAMES = re.compile(r"(.* )?(requests?|reqs?|count|hits|arrivals|calls|queries|n)( count| total)?")
_RATE_NAMES = re.compile(r"(.* )?(rps|qps|rate|value|(requests?|reqs?|hits|calls|queries) (per )?s(ec|econd)?)")
_KNOWN = re.compile("|".join(each.pattern for each in (_TIME_NAMES, _COUNT_NAMES, _RATE_NAMES)))
_WEB_LOG = re.compile(r"\[(\d\d/\w{3}/\d{4}):(\d\d:\d\d:\d\d [-+]\d{4})\]")
_COMMENT = re.compile(r"sep=|```|#(?![A-Z/0]+[!?]|N/A)")  # A spreadsheet's errors begin with # too.
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}(\.\d{3})+")
_LONGEST_SECONDS = 35 * 86400

Row = tuple[int, list[str]]
"""The line's number, and its cells."""


class TraceError(Exception):
    pass


class Trace(NamedTuple):
    counts: list[float]
    first_second: int
    """What the file calls its first second, if it numbers them from the start; else 0."""
    reading: str
    """How the file was understood."""


def read(text: str, time_column: str | None = None, count_column: str | None = None) -> Trace:
    rows = list(_rows(text))
    header, rows = _split_header(rows)
    if not rows:
        raise TraceError("it has no rows of data; write `second,requests`, or a timestamp on each line")
    names = [_plain(each) for each in header]
    when = _column(header, time_column) if time_column else _first(names, _TIME_NAMES)
    others = ["" if place == when else name for place, name in enumerate(names)]
    # In a log, `request` may be the request itself.
    others = ["" if "/" in _cell(rows[0], place).replace("N/A", "") else name for place, name in enumerate(others)]
    count = _column(header, count_column) if count_column else _first(others, _COUNT_NAMES, _RATE_NAMES)
    if not header and len(rows[0][1]) == 2 and _NUMBER.fullmatch(rows[0][1][1]):
        count = 1
    if when is None and count != 0:
        when = 0
    times = _times(rows, when) if when is not None else [float(second) for second in range(len(rows))]
    first = math.floor(min(times))
    if max(times) - first > _LONGEST_SECONDS:
        raise TraceError("it spans over 35 days; are the times in seconds, and all in one format?")
    counts, seconds = [0.0] * (math.floor(max(times)) - first + 1), [math.floor(time) - first for time in times]
    offset = first if first < _LONGEST_SECONDS else 0
    if count is None:
        _check_is_log(header, rows, when, times, is_chosen=bool(time_column))
        for second in seconds:
            counts[second] += 1
        return Trace(counts, offset, "one request on each line")
    fractions = [row for row in rows if "." in _cell(row, count)]
    if 0 < len(fractions) < len(rows) and all(_GROUPED.fullmatch(_cell(row, count)) for row in fractions):
        number, text = fractions[0][0], _cell(fractions[0], count)
        raise TraceError(f"line {number}: the point in {text!r} may mark thousands; write numbers without separators")
    for second, row in zip(seconds, rows, strict=True):
        counts[second] += _count(row, count)
    step = math.gcd(*seconds) if len(rows) > 5 else 1
    if step <= 1:
        return Trace(counts, offset, "requests per second")
    is_rate = bool(names) and not _COUNT_NAMES.fullmatch(names[count]) and bool(_RATE_NAMES.fullmatch(names[count]))
    spread = [value if is_rate else value / step for value in counts[::step] for _ in range(step)]
    return Trace(spread, offset, f"a {'rate' if is_rate else 'count'} for every {step} s, which hides shorter bursts")


def _rows(text: str) -> Iterator[Row]:
    lines = [(number, line.strip(" \x1a")) for number, line in enumerate(text.splitlines(), 1)]
    lines = [(number, line) for number, line in lines if line.strip(",;\t ") and not _COMMENT.match(line)]
    if stamps := [(number, [" ".join(found.groups())]) for number, line in lines if (found := _WEB_LOG.search(line))]:
        yield from stamps
    elif any(line.startswith("{") for _, line in lines[:50]):
        yield from _json_rows(lines)
    else:
        sample = [line for _, line in lines[-50:]]
        delimiter = next((each for each in "\t;|," if sum(each in line for line in sample) > len(sample) / 2), None)
        is_spaced = delimiter is None and all(re.fullmatch(r"[\d.]+ +[\d.]+", line) for line in sample[1:])
        texts = ("\t".join(line.split()) if is_spaced else f"{line}\n" for _, line in lines)
        reader = csv.reader(texts, delimiter=delimiter or "\t", skipinitialspace=True)
        try:
            yield from ((lines[reader.line_num - 1][0], [cell.strip() for cell in cells]) for cells in reader)
        except csv.Error as error:
            raise TraceError(f"line {lines[reader.line_num - 1][0]}: {error}") from None


def _json_rows(lines: Sequence[tuple[int, str]]) -> Iterator[Row]:
    """Other lines are a program's own messages, between those of its access log."""
    keys: list[str] = []
    for number, line in lines:
        if line.startswith("{"):
            try:
                entry = json.loads(line)
            except ValueError as error:
                raise TraceError(f"line {number} is not JSON: {error}") from None
            if not keys:
                yield 0, (keys := list(entry))
            yield number, [str(entry.get(key, "")) for key in keys]


def _split_header(rows: list[Row]) -> tuple[list[str], list[Row]]:
    """Of the lines of words before the data, the header has the most names that we know. Others are titles or units."""

    def is_data(cell: str) -> bool:
        return bool(re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?|.*\d:\d\d.*", cell))

    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0] if rows else 0
    start = next(
        (at for at, (_, cells) in enumerate(rows) if len(cells) >= width and any(map(is_data, cells))), len(rows)
    )
    above = [cells for _, cells in reversed(rows[:start])]
    header = max(above, key=lambda cells: sum(bool(_KNOWN.fullmatch(_plain(each))) for each in cells), default=[])
    return header, [row for row in rows[start:] if row[1] != header]


def _plain(name: str) -> str:
    return " ".join(re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def _first(names: Sequence[str], *patterns: re.Pattern[str]) -> int | None:
    return next((place for pattern in patterns for place, name in enumerate(names) if pattern.fullmatch(name)), None)


def _column(header: Sequence[str], name: str) -> int:
    if name not in header:
        raise TraceError(f"it has no column {name!r}, only {', '.join(header) or 'unnamed ones'}")
    return header.index(name)


def _check_is_log(header: list[str], rows: list[Row], when: int | None, times: list[float], *, is_chosen: bool) -> None:
    """Evenly spaced rows are hardly requests. They are counts, under a name that we do not know."""
    gaps = {later - earlier for earlier, later in pairwise(times)}
    if not is_chosen and len(gaps) == 1 and len(rows[0][1]) > 1:
        others = ", ".join(name for place, name in enumerate(header) if place != when)
        raise TraceError(f"it is not clear which column counts requests{others and f' ({others})'}; use --count-column")
    is_bare = not header and all(len(cells) == 1 and cells[0].isdigit() for _, cells in rows)
    if is_bare and max(times) < _LONGEST_SECONDS and times != sorted(times):
        raise TraceError("its numbers may be counts or times; put `requests` or `timestamp` on the first line")


def _cell(row: Row, column: int) -> str:
    return row[1][column] if column < len(row[1]) else ""


def _number(text: str) -> float | None:
    if re.fullmatch(r"\d{1,3}([, '\u00a0\u202f]\d{3})+(\.\d+)?", text):
        text = re.sub(r"[^\d.]", "", text)
    return float(text) if _NUMBER.fullmatch(text := text.replace(",", ".")) else None


def _count(row: Row, column: int) -> float:
    if (count := _number(text := _cell(row, column))) is None or not 0 <= count < 1e12:
        raise TraceError(f"line {row[0]}: {text!r} is not a number of requests")
    return count


def _times(rows: list[Row], column: int) -> list[float]:
    numbers = [_number(_cell(row, column)) for row in rows]
    if numbers[0] is None:
        return [_moment(row, column, rows[0]) for row in rows]
    for row, number in zip(rows, numbers, strict=True):
        if number is None or not math.isfinite(number):
            raise TraceError(f"line {row[0]}: {_cell(row, column)!r} is not a time")
    if 30_000 < numbers[0] < 80_000 and numbers[0] % 1 and abs((numbers[-1] or 0) - numbers[0]) < 35:
        raise TraceError("its times look like a spreadsheet's day numbers; export them as dates, or as seconds from 0")
    # Since 1970, in seconds or in thousandths, millionths or billionths of one.
    unit = next((10**power for power in (9, 6, 3) if numbers[0] > 10 ** (power + 8)), 1)
    return [(number or 0) / unit for number in numbers]


def _moment(row: Row, column: int, first: Row) -> float:
    text = _cell(row, column)
    with suppress(ValueError):
        return _seconds(datetime.fromisoformat(text))
    # Within one day it does not matter which number is the month.
    if (day := re.match(r"(\d\d?)[-/.](\d\d?)[-/.]\d+", text)) and not _cell(first, column).startswith(day[0]):
        raise TraceError(f"line {row[0]}: in {text!r} the day and month could be swapped; write dates as 2030-12-31")
    try:
        return _seconds(parser.parse(text, default=datetime(2000, 1, 1, tzinfo=UTC)))
    except (ValueError, OverflowError):
        raise TraceError(f"line {row[0]}: {text!r} is not a time") from None


def _seconds(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
