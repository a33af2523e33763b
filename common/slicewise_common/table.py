"""Reads a table from CSV, TSV or JSON, as people and spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from slicewise_common.files import ReadError, json_values
from slicewise_common.limits import MAX_BODY_BYTES

# The comma is last, since it also stands in the sentences and numbers of files that have another separator.
_SEPARATORS = "\t;|,"
# These lines are dropped: Excel's sep= hint, Markdown's fences and header rule, and the end-of-file mark of DOS.
_DECORATION = re.compile(r"^(sep=.|```\w*|\|[-:| ]*-[-:| ]*\||\x1a)[ \t]*$", re.MULTILINE)
_JSON_START = re.compile(r"\s*(\{\s*[\"'}]|\[\s*[{\]])")
_JSON_COMMENT = re.compile(r"^(#|//).*", re.MULTILINE)
_VALUE = re.compile(r"[-+]?[\d.,]*\d[.,]?([eE][-+]?\d+)?|.*\d:\d\d.*")
_SPACED_NUMBERS = re.compile(r"\s*[\d.]+( +[\d.]+)+\s*")
# The separator and the header are found from this many rows, so that a long file is parsed only once.
_SAMPLE_ROWS = 60


class Row(NamedTuple):
    line: int
    cells: Sequence[Any]
    """They are strings, unless the file is JSON."""

    def cell(self, column: int) -> Any:
        return self.cells[column] if column < len(self.cells) else ""


class Table(NamedTuple):
    header: Sequence[str]
    """It is empty if no row has a name that the caller knows."""
    rows: Sequence[Row]
    separator: str | None = None


def plain(name: str) -> str:
    """Normalises a column's name: `RequestCount`, `request_count` and ` Request count` all give `request count`."""
    return re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).strip().casefold()


def is_value(cell: str) -> bool:
    """Whether it is a number or a time of day, and so hardly a column's name."""
    return bool(_VALUE.fullmatch(cell))


def usual_width(rows: Sequence[Row]) -> int:
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0] if rows else 0


def read(text: str, is_known: Callable[[str], bool]) -> Table:
    """`is_known` says whether a plain name is that of a column which the caller uses. Raises ReadError.

    Titles above the header, blank rows and repeats of the header are left out.
    """
    text = _undecorated(text)
    uncommented = _JSON_COMMENT.sub("", text)
    if _JSON_START.match(uncommented):
        return _from_json(uncommented)
    text = _with_tabs_for_spaces(text)
    samples = _samples(text)
    found = _find_header(samples, is_known)
    if not found:
        separator = next((each for each, rows in samples.items() if usual_width(rows) > 1), "\t")
        return Table([], _split(text, separator), separator)
    separator, header = found
    _check_names(header, is_known)
    rows = [row for row in _split(text, separator) if row.line > header.line and row.cells != header.cells]
    for row in rows:
        if any(row.cells[len(header.cells) :]):
            raise ReadError(f"line {row.line} has more cells than the header; quote a cell that holds {separator!r}")
    return Table(header.cells, rows, separator)


def stream(lines: Iterator[str], is_known: Callable[[str], bool]) -> Iterator[tuple[int, dict[str, str], str | None]]:
    """Reads a table of any length. Yields each row's line, its cells by their names, and what is wrong with it.

    Raises ReadError if there is no header, or if a stray quote may have joined several rows.
    """
    lines = (_DECORATION.sub("", line) for line in lines)
    sample = list(islice(lines, 2 * _SAMPLE_ROWS))
    found = _find_header(_samples("".join(sample)), is_known)
    if not found:
        raise ReadError("its first rows have no header with a column that the model takes; name one with --column")
    separator, header = found
    _check_names(header, is_known)
    for row in _stream_rows(chain(sample, lines), separator):
        if row.line > header.line and any(row.cells) and row.cells != header.cells:
            has_more = any(row.cells[len(header.cells) :])
            problem = f"has more cells than the header; quote a cell that holds {separator!r}" if has_more else None
            yield row.line, {name: row.cell(place) for place, name in enumerate(header.cells)}, problem


def _stream_rows(lines: Iterator[str], separator: str) -> Iterator[Row]:
    taken: list[str] = []

    def taking() -> Iterator[str]:
        for text in lines:
            taken.append(text)
            yield text

    csv.field_size_limit(max(MAX_BODY_BYTES, csv.field_size_limit()))
    reader = csv.reader(taking(), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    while True:
        try:
            cells: Sequence[str] = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if len(taken) > 1:
                raise ReadError(_unclosed_quote(line)) from None
            # Many tools write TSV with no quoting, and people leave a space after a closing quote.
            cells = taken[0].split("\t") if separator == "\t" else next(_parse(taken[0], separator), Row(0, [])).cells
        if separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            raise ReadError(_unclosed_quote(line))
        yield Row(line, [cell.strip() for cell in cells])
        line += len(taken)
        taken.clear()


def _unclosed_quote(line: int) -> str:
    return f'line {line}: a quote may never be closed; within a quoted cell, write " as ""'


def _samples(text: str) -> dict[str, list[Row]]:
    samples = {separator: list(islice(_parse(text, separator), _SAMPLE_ROWS)) for separator in _SEPARATORS}
    if not all(samples.values()):
        raise ReadError("it is empty")
    return samples


def _check_names(header: Row, is_known: Callable[[str], bool]) -> None:
    names = list(map(plain, header.cells))
    if repeated := [name for name in names if names.count(name) > 1 and is_known(name)]:
        raise ReadError(f"line {header.line}: two columns are called {repeated[0]!r}; rename one")


def read_lines(text: str) -> Table:
    """Reads each line as a row of one cell, whatever separators it holds."""
    lines = enumerate(_undecorated(text).split("\n"), 1)
    return Table([], [Row(number, [line.strip()]) for number, line in lines if line.strip()])


def _undecorated(text: str) -> str:
    """Every line keeps its number. Files that were joined may each have brought a byte order mark."""
    return _DECORATION.sub("", re.sub("\r\n?", "\n", text).replace("\ufeff", ""))


def _with_tabs_for_spaces(text: str) -> str:
    """Spaces separate cells only in a table of numbers."""
    below_header = text.strip().split("\n", _SAMPLE_ROWS)[1:_SAMPLE_ROWS]
    if below_header and all(_SPACED_NUMBERS.fullmatch(line) for line in below_header if line):
        return "\n".join("\t".join(line.split()) for line in text.split("\n"))
    return text


def _find_header(samples: dict[str, list[Row]], is_known: Callable[[str], bool]) -> tuple[str, Row] | None:
    """The header has the most known names. Among equals it is as wide as the rows below, and has the most names."""
    ranked = []
    for separator, rows in samples.items():
        for index, row in enumerate(rows):
            known = sum(is_known(plain(cell)) for cell in row.cells)
            is_unsplit = len(row.cells) == 1 and any(each in row.cells[0] for each in _SEPARATORS)
            if known > 1 or (known and not is_unsplit and not any(map(is_value, row.cells))):
                fits = len(row.cells) == usual_width(rows[index + 1 :])
                ranked.append(((known, fits, sum(map(bool, row.cells))), separator, row))
    if not ranked:
        return None
    best_rank, best_separator, best = max(ranked, key=lambda each: each[0])
    for rank, separator, row in ranked:
        if (rank, separator) == (best_rank, best_separator) and row.cells != best.cells:
            raise ReadError(f"line {best.line} or line {row.line} may be the header; remove the one that is not")
    return best_separator, best


def _split(text: str, separator: str) -> list[Row]:
    """Many tools write TSV with no quoting, so that a cell may begin with a quote and never close it."""
    with suppress(csv.Error):
        rows = list(_parse(text, separator, strict=True))
        if separator != "\t" or not any("\t" in cell and "\n" in cell for row in rows for cell in row.cells):
            return rows
    if separator == "\t":
        return list(_parse(text, separator, quoting=csv.QUOTE_NONE))
    rows = list(_parse(text, separator))
    for row in rows:
        if any("\n" in cell for cell in row.cells):
            raise ReadError(_unclosed_quote(row.line))
    return rows


def _parse(text: str, separator: str, **dialect: Any) -> Iterator[Row]:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, **dialect)
    line = 1
    for cells in reader:
        stripped = [cell.strip() for cell in cells]
        if any(stripped):
            yield Row(line, stripped)
        line = reader.line_num + 1


def _from_json(text: str) -> Table:
    names: dict[str, str] = {}
    entries = []
    values = list(json_values(text))
    if len(values) == 1 and isinstance(values[0][1], list):
        # The parser does not say where an array's items are, so their places in it stand in for lines.
        values = list(enumerate(values[0][1], 1))
    for line, entry in values:
        if not isinstance(entry, dict):
            raise ReadError(f"line {line} is not a JSON object")
        names |= {key: plain(key) for key in entry if key not in names}
        if entry:
            entries.append((line, {names[key]: value for key, value in entry.items()}))
    if not entries:
        raise ReadError("it is empty")
    header = {name: key for key, name in names.items()}
    return Table(list(header.values()), [Row(line, [entry.get(name) for name in header]) for line, entry in entries])
