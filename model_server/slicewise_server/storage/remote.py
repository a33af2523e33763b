"""What the mirror needs from a store."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol


class TransientError(Exception):
    """The store is unreachable, overloaded or silent. Trying again may help; after a LoadError it would not."""


class RemoteFile(NamedTuple):
    path: str
    size: int | None
    tag: str | None
    """Changes when the content does."""


class Remote(Protocol):
    name: str
    """The URI without any secret, for messages."""
    identity: str

    def files(self) -> list[RemoteFile]: ...

    def read(self, file: RemoteFile, offset: int) -> Iterator[bytes]:
        """That very version of the file, from `offset` on."""
