"""This module adds files to a bucket or a folder. A file appears whole or not at all, and is never replaced."""

import os
import re
import uuid
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Protocol

from obstore import exceptions
from obstore.store import GCSStore, S3Store

from slicewise_common.stores import open_store, reason_of
from slicewise_server.core.errors import LoadError
from slicewise_server.storage.sources.local import is_local, local_path

STORE_UNAVAILABLE = "the store cannot be reached, is overloaded, or does not answer in time"

# obstore has the store's answer only in an error's text, beside times and ids that differ at each attempt.
_STATUS = re.compile(r"status code: (\d{3})")
_ERROR_CODE = re.compile(r"<Code>([\w.]{1,64})</Code>")
_TRANSIENT_STATUSES = (408, 409, 429)


class WriteError(Exception):
    """Its message stays the same for as long as its cause does. The cause has the details."""


class Destination(Protocol):
    def create(self, path: str, content: bytes) -> None:
        """Returns once the file is stored, or if it already was. Raises WriteError."""


def destination_of(uri: str, stall_seconds: float) -> Destination:
    if is_local(uri):
        return FolderDestination(local_path(uri))
    if uri.startswith(("s3://", "gs://")):
        return BucketDestination(uri, stall_seconds)
    raise LoadError("the URI must be s3://, gs://, file:// or a path; pvc:// is for an InferenceService")


class FolderDestination:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def create(self, path: str, content: bytes) -> None:
        target = self._folder / path
        try:
            if not target.exists():
                _write_atomically(target, content)
        except OSError as error:
            raise WriteError(f"the volume refuses the files: {error.strerror}") from error


def _write_atomically(target: Path, content: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    # Query engines skip names that start with a dot.
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.rename(target)
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # Some network file systems cannot sync a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class BucketDestination:
    """It needs only the right to create objects, and none to read, list or delete them."""

    def __init__(self, uri: str, stall_seconds: float) -> None:
        scheme, _, location = uri.partition("://")
        bucket, _, prefix = location.partition("/")
        self._prefix = prefix.strip("/")
        try:
            self._store: S3Store | GCSStore = open_store(scheme, bucket, timedelta(seconds=stall_seconds))
        except (exceptions.BaseError, OSError, ValueError) as error:
            raise LoadError(f"cannot use {uri}; check its name and the credentials: {reason_of(error)}") from error

    def create(self, path: str, content: bytes) -> None:
        try:
            self._put(f"{self._prefix}/{path}".lstrip("/"), content)
        except (exceptions.BaseError, OSError, ValueError) as error:
            # obstore also takes S3's 409 for this, which only means that another attempt is under way.
            if not isinstance(error, exceptions.AlreadyExistsError) or _status(error) == 409:
                raise WriteError(_explain(error)) from OSError(reason_of(error))

    def _put(self, key: str, content: bytes) -> None:
        try:
            self._store.put(key, content, mode="create")
        except exceptions.BaseError as error:
            if _status(error) != 501:
                raise
            # This store has no conditional writes. Names are random, so only a retry can replace a file, by its equal.
            self._store.put(key, content, use_multipart=False)


def _status(error: Exception) -> int | None:
    found = _STATUS.search(str(error))
    return int(found[1]) if found else None


def _explain(error: Exception) -> str:
    status = _status(error)
    if isinstance(error, ValueError):
        return "the URI's path is not valid for a bucket"
    if "redirect" in reason_of(error):
        return "the store redirects the files; set AWS_REGION to the bucket's region"
    if status is None or status >= 500 or status in _TRANSIENT_STATUSES:
        return STORE_UNAVAILABLE
    code = _ERROR_CODE.search(str(error))
    answer = f"{status} {code[1]}" if code else status
    return f"the store refuses the files with {answer}; check the bucket's name and the credentials"
