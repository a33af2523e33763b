"""The unit that tasks make and the scheduler batches."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Piece:
    """Some rows of one request."""

    payload: Any
    rows: int = 1
    group: Hashable = None
    """Only pieces of one group can share a batch."""
    length: int = 0
    """A batch is padded to its longest piece, so pieces of similar length are put together."""
