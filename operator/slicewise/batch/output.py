"""Writes one line for each row, in the input's order. The file itself is the record of how far a batch has come."""

import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from slicewise.batch.errors import BatchError
from slicewise.batch.rows import BatchRow


class RowAnswer(NamedTuple):
    status: int | None
    """It is None for a row that could not be sent."""
    body: Any
    error: str | None = None
    request_id: str = ""


class _WrittenLine(msgspec.Struct):
    row: int
    digest: str
    error: msgspec.Raw


class BatchOutput:
    def __init__(self, path: Path) -> None:
        self.rows = 0
        self.failed = 0
        self.first_error = ""
        self._path = path
        try:
            self._file = path.open("a+b")
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BatchError(f"another batch is writing to {path}") from None
        except OSError as error:
            raise BatchError(f"cannot write to {path}: {error.strerror}") from None

    def resume(self, rows: Iterator[BatchRow]) -> None:
        """Takes the rows that have their answers already, and checks that those answers are theirs."""
        self._file.seek(0)
        for line in self._file:
            if not line.endswith(b"\n") and line.rstrip(b"\0")[:7] in b'{"row":':  # A kill has cut it short.
                self._file.truncate(self._file.tell() - len(line))
                break
            row = next(rows, None)
            written = _parsed(line)
            if not (row and written and (written.row, written.digest) == (row.number, row.digest)):
                raise BatchError(
                    f"line {self.rows + 1} of {self._path} is no answer to that row of this input, from this model; "
                    "choose another --output, or delete it"
                )
            self.rows += 1
            self.failed += bytes(written.error) != b"null"

    def write(self, rows: list[BatchRow], answers: list[RowAnswer]) -> None:
        lines = [msgspec.json.encode(_line(row, answer)) + b"\n" for row, answer in zip(rows, answers, strict=True)]
        try:
            self._file.write(b"".join(lines))
            self._file.flush()
        except OSError as error:
            raise BatchError(f"cannot write to {self._path}: {error.strerror}") from None
        errors = [answer.error for answer in answers if answer.error]
        self.rows += len(rows)
        self.failed += len(errors)
        self.first_error = self.first_error or next(iter(errors), "")

    def close(self) -> None:
        with self._file:
            os.fsync(self._file)


def _parsed(line: bytes) -> _WrittenLine | None:
    try:
        return msgspec.json.decode(line, type=_WrittenLine)
    except (msgspec.DecodeError, UnicodeError):
        return None


def _line(row: BatchRow, answer: RowAnswer) -> dict[str, Any]:
    error = answer.error and {"code": str(answer.status or "unreadable_row"), "message": answer.error}
    if row.is_openai:
        response = answer.status and {
            "status_code": answer.status,
            "request_id": answer.request_id,
            "body": answer.body,
        }
        fields = {"id": f"batch_req_{row.number}", "custom_id": row.id, "response": response}
    else:
        fields = {"id": row.id, "output": None if error else answer.body}
    return {"row": row.number, **fields, "error": error, "digest": row.digest}
