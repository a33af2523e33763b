"""This module sets aside the members that fail, for longer each time. Its record outlives the server's process."""

import logging
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from slicewise_common.members import FailureKind, MemberFailure
from slicewise_server.pool.activity import Crash

log = logging.getLogger(__name__)

# A failed load harms no other member, and is often a store's passing fault. It is tried again after 5 s, 10 s, ...
_FIRST_LOAD_PAUSE_SECONDS = 5
_LONGEST_LOAD_PAUSE_SECONDS = 300
# A crash or a hang makes every member load again. Its member is set aside for 30 s, 2 min, 8 min, ...
_FIRST_CRASH_PAUSE_SECONDS = 30
_LONGEST_CRASH_PAUSE_SECONDS = 3600
# A crash that comes this long after the last one counts as the first.
_MEMORY_SECONDS = 2 * _LONGEST_CRASH_PAUSE_SECONDS
_MAX_MESSAGE_CHARS = 300


class _FailureRecord(msgspec.Struct):
    failures: dict[str, MemberFailure] = {}
    last_suspects: frozenset[str] = frozenset()


class MemberFailures:
    def __init__(self, folder: Path) -> None:
        self._file = folder / "failures.json"
        self._record = _FailureRecord()
        with suppress(FileNotFoundError, msgspec.DecodeError):
            self._record = msgspec.json.decode(self._file.read_bytes(), type=_FailureRecord)

    def is_set_aside(self, revision: str) -> bool:
        failure = self._record.failures.get(revision)
        return failure is not None and time.time() < failure.at + _pause_seconds(failure)

    def current(self, revision: str) -> MemberFailure | None:
        """A failed load holds until one succeeds. After a crash, only a request can show that all is well again."""
        failure = self._record.failures.get(revision)
        return failure if self.has_failed_to_load(revision) or self.is_set_aside(revision) else None

    def has_failed_to_load(self, revision: str) -> bool:
        failure = self._record.failures.get(revision)
        return failure is not None and failure.kind is FailureKind.LOAD_FAILED

    def add(self, revision: str, kind: FailureKind, message: str) -> None:
        now = time.time()
        last = self._record.failures.get(revision)
        count = last.count + 1 if last and now - last.at < _MEMORY_SECONDS else 1
        failure = self._record.failures[revision] = MemberFailure(kind, message[:_MAX_MESSAGE_CHARS], count, now)
        log.error("%s is set aside for %d s: %s", revision, _pause_seconds(failure), message)
        if kind is not FailureKind.LOAD_FAILED:
            self._save()

    def blame(self, crash: Crash) -> None:
        """A member is blamed at once only if it alone was running, and the process was not killed from outside."""
        is_certain = crash.ending and len(crash.suspects) == 1
        ending = crash.ending or "was killed, perhaps for lack of memory"
        for revision in crash.suspects if is_certain else crash.suspects & self._record.last_suspects:
            self.add(revision, FailureKind.CRASHED, f"while it was running, the pool's server {ending}")
        self._record.last_suspects = crash.suspects
        self._save()

    def forget(self, revision: str) -> None:
        failure = self._record.failures.pop(revision, None)
        if failure and failure.kind is not FailureKind.LOAD_FAILED:
            self._save()

    def _save(self) -> None:
        partial = self._file.with_suffix(".partial")
        partial.write_bytes(msgspec.json.encode(self._record))
        partial.replace(self._file)


def _pause_seconds(failure: MemberFailure) -> int:
    earlier = min(failure.count - 1, 10)
    if failure.kind is FailureKind.LOAD_FAILED:
        return min(_FIRST_LOAD_PAUSE_SECONDS << earlier, _LONGEST_LOAD_PAUSE_SECONDS)
    return min(_FIRST_CRASH_PAUSE_SECONDS << 2 * earlier, _LONGEST_CRASH_PAUSE_SECONDS)
