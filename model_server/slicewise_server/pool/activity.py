"""This module finds out which member has ended the server's process.

Each call into a member's code is noted in a mapped file for as long as it runs. What the file still holds when the next
process starts was running at the end.
"""

import faulthandler
import mmap
import re
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_CALLS = "calls"
_FAULT = "fault"
_ENDING = "ending"
# A slot has a thread's identifier and a revision's name. It is free while the identifier is 0.
_SLOT = struct.Struct("Q64s")
_FREE = bytes(8)
# This is more than the calls that can run at once: one on each loaded member's own thread, and a few on shared ones.
_SLOTS = 4096
_FAULTING_THREAD = re.compile(r"Current thread 0x([0-9a-f]+)")


class Crash(NamedTuple):
    suspects: frozenset[str]
    """The revisions that may have caused it."""
    ending: str | None
    """How the process ended. It is None if it was killed from outside, as it is when the pod runs out of memory."""


def running_members(folder: Path) -> dict[int, str]:
    """Returns by thread the revisions whose calls have not returned."""
    with suppress(FileNotFoundError, struct.error):
        slots = _SLOT.iter_unpack((folder / _CALLS).read_bytes())
        return {thread: name.rstrip(b"\0").decode() for thread, name in slots if thread}
    return {}


def record_ending(folder: Path, ending: str) -> None:
    (folder / _ENDING).write_text(ending)


def last_crash(folder: Path) -> Crash | None:
    running = running_members(folder)
    if not running:
        return None
    fault = _text_of(folder / _FAULT)
    print(fault, end="", file=sys.stderr)
    faulting = _FAULTING_THREAD.search(fault)
    culprit = faulting and running.get(int(faulting[1], 16))
    return Crash(frozenset([culprit] if culprit else running.values()), _text_of(folder / _ENDING) or None)


def _text_of(file: Path) -> str:
    return file.read_text(errors="replace") if file.exists() else ""


class ActivityLog:
    """Creating it forgets what the last process was doing."""

    def __init__(self, folder: Path) -> None:
        (folder / _ENDING).unlink(missing_ok=True)
        (folder / _CALLS).write_bytes(bytes(_SLOT.size * _SLOTS))
        with (folder / _CALLS).open("r+b") as file:
            self._calls = mmap.mmap(file.fileno(), 0)
        self._free = list(range(0, len(self._calls), _SLOT.size))
        self._fault_file = (folder / _FAULT).open("w")
        faulthandler.enable(self._fault_file)

    def noting(self, revision: str, function: Callable[P, T]) -> Callable[P, T]:
        name = revision.encode()

        def noted(*arguments: P.args, **keywords: P.kwargs) -> T:
            offset = self._free.pop()
            _SLOT.pack_into(self._calls, offset, threading.get_ident(), name)
            try:
                return function(*arguments, **keywords)
            finally:
                self._calls[offset : offset + len(_FREE)] = _FREE
                self._free.append(offset)

        return noted

    def close(self) -> None:
        """Calls that are still running at a planned end have not caused it."""
        self._calls[:] = bytes(len(self._calls))
        self._calls = mmap.mmap(-1, len(self._calls))
