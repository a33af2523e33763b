"""Opens the input, on disk or in a store, as a file that is read a piece at a time."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import obstore
from obstore.exceptions import BaseError

from slicewise_common.files import ReadError
from slicewise_common.stores import open_store, reason_of

_STALL = timedelta(seconds=30)
_RETRIES = 10
_BUFFER_BYTES = 2**20


class InputFile(NamedTuple):
    content: BinaryIO
    size: int


class _StoredObject(io.RawIOBase):
    """Each read is a request of its own, so that no connection has to outlast a slow batch."""

    def __init__(self, uri: str) -> None:
        scheme, _, location = uri.partition("://")
        bucket, _, self._key = location.partition("/")
        with _as_read_error():
            self._store = open_store(scheme, bucket, _STALL, retries=_RETRIES)
            found = self._store.head(self._key)
        self.size = found["size"]
        self._tag = found["e_tag"]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self.size)
        if end <= self._position:
            return 0
        # With the tag, the store refuses to give a piece of another version of the object.
        options: Any = {"range": (self._position, end)} | ({"if_match": self._tag} if self._tag else {})
        with _as_read_error():
            data = bytes(obstore.get(self._store, self._key, options=options).bytes())
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


@contextmanager
def _as_read_error() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ReadError("there is no such object") from None
    except (BaseError, OSError, ValueError) as error:
        raise ReadError(reason_of(error)) from None


def open_input(name: str) -> InputFile:
    """Raises ReadError."""
    if name.startswith(("s3://", "gs://")):
        stored = _StoredObject(name)
        return InputFile(io.BufferedReader(stored, _BUFFER_BYTES), stored.size)
    path = Path(name.removeprefix("file://"))
    if "://" in str(name).removeprefix("file://") or name == "-" or path.is_fifo():
        raise ReadError("it must be a file on disk, or at s3:// or gs://")
    try:
        return InputFile(path.open("rb"), path.stat().st_size)
    except OSError as error:
        raise ReadError(error.strerror) from error
