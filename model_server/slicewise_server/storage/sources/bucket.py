"""This module reads S3 and Google Cloud Storage through obstore. The mirror does the retrying."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from obstore import exceptions

from slicewise_common.stores import open_store, reason_of
from slicewise_server.core.errors import LoadError
from slicewise_server.storage.sources.remote import RemoteFile, StoreUnreachableError, TransientError

_CHUNK_BYTES = 2**20
_REFUSALS = ("400 Bad Request", "401 Unauthorized", "403 Forbidden", "404 Not Found", "redirect")
# obstore has one class for all network faults, and names the kind in its text.
_NO_CONNECTION = re.compile(r"\bConnect(Error)?\b")


class Bucket:
    """A URI names either everything under a prefix, or one object."""

    def __init__(self, uri: str, stall_seconds: float) -> None:
        scheme, _, location = uri.partition("://")
        bucket, _, key = location.partition("/")
        self.name = uri
        self.identity = f"{uri} {os.environ.get('AWS_ENDPOINT_URL', '')}"
        self._key = key.strip("/")
        self._keys: dict[str, str] = {}
        with self._translated():
            self._store = open_store(scheme, bucket, timedelta(seconds=stall_seconds))

    def files(self) -> list[RemoteFile]:
        with self._translated():
            found = self._store.list(self._key or None).collect()
            folders = {each["path"].rpartition("/")[0] for each in found} | {self._key}
            # Consoles store an empty object for each folder.
            named = {
                each["path"].removeprefix(self._key).lstrip("/"): each
                for each in found
                if each["size"] or each["path"] not in folders
            }
            named = named or {self._key.rpartition("/")[2]: self._store.head(self._key)}
        self._keys = {path: each["path"] for path, each in named.items()}
        return [RemoteFile(path, each["size"], each["e_tag"]) for path, each in named.items()]

    def single_object(self) -> RemoteFile:
        """Returns the object that the URI names. This needs no right to list the bucket."""
        with self._translated():
            found = self._store.head(self._key)
        self._keys = {self._key: self._key}
        return RemoteFile(self._key, found["size"], found["e_tag"])

    def read(self, file: RemoteFile, offset: int) -> Iterator[bytes]:
        options: Any = ({"range": {"offset": offset}} if offset else {}) | ({"if_match": file.tag} if file.tag else {})
        with self._translated():
            yield from map(bytes, self._store.get(self._keys[file.path], options=options).stream(_CHUNK_BYTES))

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, exceptions.NotFoundError) as error:
            raise LoadError(f"there is nothing at {self.name}") from error
        except (exceptions.BaseError, OSError, ValueError) as error:
            reason = reason_of(error)
            is_final = isinstance(error, ValueError) or any(refusal in reason for refusal in _REFUSALS)
            if is_final:
                raise LoadError(f"cannot read {self.name}; check its name and the credentials: {reason}") from error
            has_stalled = "timedout" in str(error).lower().replace(" ", "")
            kind = StoreUnreachableError if _NO_CONNECTION.search(str(error)) else TransientError
            raise kind("it stalled" if has_stalled else reason) from error
