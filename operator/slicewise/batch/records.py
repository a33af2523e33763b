"""Reads the rows of a JSON Lines, CSV or Parquet file one at a time. The content tells which of them it is."""

import base64
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, BinaryIO, NamedTuple, cast

import webencodings

from slicewise.batch.source import InputFile
from slicewise_common import table
from slicewise_common.files import ReadError
from slicewise_common.limits import MAX_BODY_BYTES, MIB

_PARQUET_MARK = b"PAR1"
_GZIP_MARK = b"\x1f\x8b"
_PARQUET_ROWS = 256
_NOT_UTF_8 = "is not UTF-8 text; save the file as UTF-8 (in Excel, as CSV UTF-8)"
# The format is told from this many lines, so that one damaged line does not decide it.
_SAMPLE_LINES = 20


class Record(NamedTuple):
    place: str
    """Where it is in the file, as in `line 7`."""
    value: Any = None
    problem: str | None = None
    is_text: bool = False
    """Whether it is from a table, in which every value is a string."""


class RecordReader:
    def __init__(self, file: InputFile, is_known: Callable[[str], bool]) -> None:
        """`is_known` says whether a plain name is that of a column which the model can use."""
        self._file = file
        self._is_known = is_known
        self._parquet_progress: float | None = None

    @property
    def progress(self) -> float:
        """The part of the file that has been read."""
        return self._parquet_progress or self._file.content.tell() / max(self._file.size, 1)

    def __iter__(self) -> Iterator[Record]:
        """Raises ReadError where the rest of the file cannot be told apart into rows."""
        content = self._file.content
        try:
            mark = _peek(content, len(_PARQUET_MARK))
            if mark == _PARQUET_MARK:
                yield from self._parquet()
            elif mark.startswith(_GZIP_MARK):
                with gzip.open(content) as inflated:
                    yield from self._text(cast(BinaryIO, inflated))
            else:
                yield from self._text(content)
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            raise ReadError(f"it is damaged: {error}") from error

    def _parquet(self) -> Iterator[Record]:
        import pyarrow
        from pyarrow import parquet

        try:
            file = parquet.ParquetFile(self._file.content, buffer_size=MIB, pre_buffer=False)
            pieces = file.iter_batches(_PARQUET_ROWS, use_threads=False)
            for number, row in enumerate(chain.from_iterable(each.to_pylist() for each in pieces), 1):
                self._parquet_progress = number / file.metadata.num_rows
                yield Record(f"row {number}", _as_json(row))
        except pyarrow.ArrowException as error:
            raise ReadError(f"it is damaged: {error}") from error

    def _text(self, content: BinaryIO) -> Iterator[Record]:
        lines = _lines(content)
        sample = list(islice(lines, _SAMPLE_LINES))
        lines = chain(sample, lines)
        written = [line.strip() for line in sample if not _is_skipped(line)]
        if written and (written[0] in ("[", "{") or written[0].replace(" ", "").startswith("[{")):
            raise ReadError("it is one JSON document; write one row on each line, as jq -c '.[]' FILE does")
        if _is_json_lines(written, self._is_known):
            yield from (_json_record(number, line) for number, line in enumerate(lines, 1) if not _is_skipped(line))
            return
        for line, cells, problem in table.stream(lines, self._is_known):
            is_utf_8 = all(map(_is_utf_8, cells.values()))
            yield Record(f"line {line}", cells, problem if is_utf_8 else _NOT_UTF_8, is_text=True)


def _peek(content: BinaryIO, count: int) -> bytes:
    start = content.read(count)
    content.seek(0)
    return start


def _lines(content: BinaryIO) -> Iterator[str]:
    """A byte that is no UTF-8 is kept as a surrogate, so that it spoils only its own row."""
    _, encoding = webencodings.decode(_peek(content, 3), "utf-8")
    text = io.TextIOWrapper(content, encoding.name, errors="surrogateescape")
    try:
        while line := text.readline(MAX_BODY_BYTES):
            if "\0" in line:
                raise ReadError(f"it has zero bytes, so it {_NOT_UTF_8}")
            if len(line) == MAX_BODY_BYTES:
                raise ReadError(f"a line is longer than {MAX_BODY_BYTES // MIB} MiB, which is the limit of a request")
            yield line.lstrip("\ufeff")
    finally:
        if not text.closed:
            text.detach()  # It would close the file, whose position is still asked for.


def _is_skipped(line: str) -> bool:
    return not line.strip("\x1a \t\n") or line.startswith(("#", "//", "```"))


def _is_json_lines(written: list[str], is_known: Callable[[str], bool]) -> bool:
    """A line in quotes is a JSON string, unless it is a table's header."""
    if not written or (any(line.startswith("{") for line in written[:2]) and not is_known(table.plain(written[0]))):
        return True
    first = _json_record(1, written[0]).value
    return isinstance(first, list) or (isinstance(first, str) and not is_known(table.plain(first)))


def _json_record(number: int, line: str) -> Record:
    place = f"line {number}"
    if not _is_utf_8(line):
        return Record(place, problem=_NOT_UTF_8)
    try:
        return Record(place, json.loads(line))
    except (ValueError, RecursionError) as error:
        return Record(place, problem=f"is not JSON: {getattr(error, 'msg', error)}")


def _is_utf_8(text: str) -> bool:
    return text.isascii() or text.encode(errors="ignore").decode() == text


def _as_json(value: Any) -> Any:
    """Bytes, such as an image, become KServe's `b64`. Dates and decimals become text."""
    if isinstance(value, dict):
        return {name: _as_json(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, bytes):
        return {"b64": base64.b64encode(value).decode()}
    return value if isinstance(value, str | int | float | None) else str(value)
