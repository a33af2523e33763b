"""The cache is a folder of downloads and conversions that many servers may share. This module bounds its size.

Each entry is a folder, with a lock file in `.slicewise` that holds its path. A server keeps a shared lock on every
entry that it uses, which the kernel lifts however the server ends. Only an entry without such a lock is evicted.
"""

import fcntl
import hashlib
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from slicewise_server.core.errors import LoadError
from slicewise_server.core.settings import ModelSettings

log = logging.getLogger(__name__)

LOCKS = ".slicewise"
CONVERTED = "converted"
HUB = "huggingface"
LOCAL = "local"
REQUIREMENTS = "requirements"
# Entries that no later server will ask for.
TEMPORARY = "temporary"
# An entry grows under one of these suffixes, and is renamed when it is whole.
_UNFINISHED = (".partial", ".unpacking")
# The rest of a volume is for what is being written, whose size is not always known beforehand.
_SHARE_OF_A_VOLUME = 0.8
# Without --cache, the folder is on a disk that has other uses. This holds a few models of the usual size.
DEFAULT_BYTES = 20 * 2**30
# Making room reads every entry, which takes longer than loading a small model. A pool does it now and then instead.
_UNCHECKED_BYTES_IN_POOL = 16 * 2**20


@dataclass(frozen=True)
class _Entry:
    lock: Path
    folder: Path
    size: int
    is_reusable: bool


class ModelCache:
    def __init__(self, folder: Path, max_bytes: int | None = None, unchecked_bytes: int = 0) -> None:
        """Without `max_bytes`, the cache may fill most of its volume. No room is made for under `unchecked_bytes`."""
        self.folder = folder
        self._max_bytes = max_bytes
        self._unchecked_bytes = unchecked_bytes
        self._held: dict[Path, int] = {}

    @classmethod
    def of(cls, settings: ModelSettings) -> Self:
        max_bytes = settings.cache_size or (None if settings.cache else DEFAULT_BYTES)
        return cls(settings.cache_folder, max_bytes, _UNCHECKED_BYTES_IN_POOL if settings.is_pooled else 0)

    def hold(self, entry: Path) -> Path:
        """Keeps an entry from eviction until `release` or the end of the process. It need not exist yet."""
        name = str(entry.relative_to(self.folder))
        with suppress(OSError):  # A cache may be read-only, and can still be used.
            if entry not in self._held:
                descriptor = _lock_shared(self.folder / LOCKS / digest(name))
                self._held[entry] = descriptor
                os.pwrite(descriptor, name.encode(), 0)  # This also records the time of use.
        return entry

    def release(self) -> None:
        while self._held:
            _, descriptor = self._held.popitem()
            with suppress(OSError):
                os.utime(descriptor)
            os.close(descriptor)

    def make_room(self, needed: int = 0) -> None:
        """Evicts unused entries, the least recently used first, until `needed` more bytes fit."""
        if needed < self._unchecked_bytes:
            return
        try:
            volume = shutil.disk_usage(self.folder)
        except OSError:
            return
        if 0 < volume.total < needed:
            return  # No eviction would help.
        entries = self._entries()
        limit = self._max_bytes or volume.total * _SHARE_OF_A_VOLUME
        # Some network file systems report no size at all.
        over_limit = sum(entry.size for entry in entries) + needed - limit if limit else 0
        excess = max(over_limit, needed - volume.free if volume.total else 0)
        for entry in sorted(entries, key=lambda each: each.is_reusable):
            if (excess > 0 or entry.folder.parent.name == TEMPORARY or not entry.size) and _evict(entry):
                excess -= entry.size
        if excess > 0:
            log.warning("the cache %s is %d MiB too small for the models that are in use", self.folder, excess // 2**20)

    def _entries(self) -> list[_Entry]:
        """Lists the entries, the least recently used first. A file that several share counts for the newest."""
        found = []
        for lock in (self.folder / LOCKS).glob("*"):
            with suppress(OSError, ValueError):
                name = Path(lock.read_text())
                if len(name.parts) > 1 and not name.is_absolute() and ".." not in name.parts:
                    found.append((lock.stat().st_mtime_ns, lock, self.folder / name))
        entries = []
        counted: set[int] = set()
        for _, lock, folder in sorted(found, reverse=True):
            size = sum(size_of(each, counted) for each in _folders_of(folder))
            entries.append(_Entry(lock, folder, size, folder.exists() and folder.parent.name != TEMPORARY))
        return entries[::-1]


def size_of(folder: Path, counted: set[int] | None = None) -> int:
    """Follows links to files, and skips the inodes in `counted`, to which it adds."""
    counted = set() if counted is None else counted
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                facts = Path(parent, name).stat()
                total += 0 if facts.st_ino in counted else facts.st_size
                counted.add(facts.st_ino)
    return total


def _folders_of(entry: Path) -> list[Path]:
    return [entry, *map(entry.with_suffix, _UNFINISHED)]


def _is_current(descriptor: int, lock: Path) -> bool:
    """An eviction deletes the lock file, perhaps between another server's opening and locking it."""
    return lock.exists() and os.path.samestat(os.fstat(descriptor), lock.stat())


def _lock_shared(lock: Path) -> int:
    lock.parent.mkdir(parents=True, exist_ok=True)
    while True:
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        if _is_current(descriptor, lock):
            return descriptor
        os.close(descriptor)


def _evict(entry: _Entry) -> bool:
    """Returns False if the entry is in use, or cannot be removed."""
    try:
        with entry.lock.open("r+b") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                entry.lock.touch()  # A server that is killed cannot record its last use.
                return False
            if not _is_current(lock.fileno(), entry.lock) or (not entry.size and entry.folder.exists()):
                return False
            _remove(entry.folder)
            entry.lock.unlink()
    except OSError as error:
        log.warning("cannot evict %s from the cache: %s", entry.folder, error)
        return False
    if entry.size and entry.is_reusable:
        log.info("evicted %s from the cache, %d MiB", entry.folder, entry.size // 2**20)
    return True


def _remove(entry: Path) -> None:
    if entry.parent.name == "snapshots":
        from slicewise_server.storage.sources import hub

        hub.remove_snapshot(entry)
        return
    for suffix in _UNFINISHED:
        shutil.rmtree(entry.with_suffix(suffix), ignore_errors=True)
    if entry.exists():
        # Renamed first, so that a removal that is interrupted leaves nothing that looks whole or can be resumed.
        shutil.rmtree(entry.rename(entry.with_suffix(".unpacking")))
    entry.with_suffix(".lock").unlink(missing_ok=True)


@contextmanager
def writing(cache: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LoadError(f"cannot write to the cache {cache}: {error.strerror or error}") from error


def digest(value: object) -> str:
    """Hashes the value's repr. Stored versions depend on it, so the types that are passed must keep their names."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
