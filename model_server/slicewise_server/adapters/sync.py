"""This module loads, swaps and unloads an engine's adapters so that they match a file, which may change at any time.

Each adapter has a task of its own, so one that fails or is slow does not hold up the rest. The old content of a name is
served until the new one has loaded, and for as long as that fails.
"""

import asyncio
import logging
import math
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from slicewise_common.adapters import AdapterEntry, AdapterState
from slicewise_server.adapters.download import AdapterFiles, download
from slicewise_server.core.errors import LoadError, one_line
from slicewise_server.core.settings import ModelSettings, without_secrets

log = logging.getLogger(__name__)

# Reading the small file costs nothing.
_POLL_SECONDS = 0.5
# Adapters are small, so a few at a time fill the network. Those that have failed before wait in a line of their own.
_CONCURRENT_LOADS = 4
_CONCURRENT_RETRIES = 2
# The pause doubles after each failure, so that a wrong name does not use up the Hub's limit on requests.
_FIRST_RETRY_SECONDS = 5
_LAST_RETRY_SECONDS = 300
# A removed adapter is served this much longer, for the requests that routers have already sent on.
_LINGER_SECONDS = 3
# An engine may read the files again for a request that has begun, so they stay in the cache this much longer.
_KEEP_FILES_SECONDS = 600
# After this long, the model and the adapters that have loaded are served while the rest go on.
_STARTUP_SECONDS = 300
# The operator keeps no more of a reason.
_MAX_ERROR_CHARS = 300


@dataclass
class _Slot:
    """What is known of one name."""

    entry: AdapterEntry
    files: AdapterFiles | None = None
    """What the engine serves."""
    version: str | None = None
    """What was loaded for `entry`."""
    error: str | None = None
    was_tried: bool = False
    retry_seconds: float = 0
    retry_at: float = 0
    unload_at: float = math.inf
    task: asyncio.Task[None] | None = None
    is_engine_busy: bool = False
    """Whether the task is waiting for the engine, and so must not be cancelled."""

    @property
    def is_current(self) -> bool:
        return self.version is not None and self.entry.version in (None, self.version)


class AdapterSync:
    def __init__(
        self,
        file: Path | None,
        load: Callable[[str, Path], Awaitable[None]],
        unload: Callable[[str], Awaitable[None]],
        settings: ModelSettings,
    ) -> None:
        """`load` raises LoadError, and replaces an adapter of the same name. Several names may load at once.

        `settings` are the model's. They give the cache, the rule on pickles, and adapters to serve besides the file's.
        """
        self._file = file
        self._load = load
        self._unload = unload
        self._settings = settings
        self._content = b""
        self._listed: Sequence[AdapterEntry] = ()
        self._slots: dict[str, _Slot] = {}
        self._loads = asyncio.Semaphore(_CONCURRENT_LOADS)
        self._retries = asyncio.Semaphore(_CONCURRENT_RETRIES)
        self._all_tried = asyncio.Event()

    @property
    def states(self) -> tuple[AdapterState, ...]:
        return tuple(
            AdapterState(name, slot.entry.id, slot.version, slot.error, is_served=slot.files is not None)
            for name, slot in self._slots.items()
        )

    async def wait_until_tried(self) -> None:
        """Returns once `run` has loaded every listed adapter or has failed to. A pod is not ready before that."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_STARTUP_SECONDS):
                await self._all_tried.wait()

    async def run(self) -> None:
        """Follows the file until it is cancelled. With no file and no adapters, there is nothing to follow."""
        try:
            while True:
                self._reconcile({entry.name: entry for entry in (*self._read(), *self._settings.adapters)})
                if not self._file and not self._slots:
                    return
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            for slot in self._slots.values():
                if slot.task:
                    slot.task.cancel()
                if slot.files:
                    slot.files.release()

    def _read(self) -> Sequence[AdapterEntry]:
        """A missing file lists nothing. While it cannot be read, the last list stands."""
        try:
            content = self._file.read_bytes() if self._file else b"[]"
        except OSError as error:
            content = b"[]" if isinstance(error, FileNotFoundError) else str(error).encode()
        if content != self._content:
            self._content = content
            try:
                self._listed = msgspec.json.decode(content, type=list[AdapterEntry])
            except (msgspec.DecodeError, UnicodeError) as error:
                log.warning("%s is not a readable JSON list of adapters with a name and a uri: %s", self._file, error)
        return self._listed

    def _reconcile(self, wanted: dict[str, AdapterEntry]) -> None:
        for name, entry in wanted.items():
            self._slots.setdefault(name, _Slot(entry))
        for name, slot in list(self._slots.items()):
            if slot.is_engine_busy:
                continue
            if name in wanted:
                self._keep(slot, wanted[name])
            else:
                self._remove(slot)
        self._note_progress()

    def _keep(self, slot: _Slot, entry: AdapterEntry) -> None:
        if (entry.uri, entry.id) != (slot.entry.uri, slot.entry.id):
            if slot.task:
                slot.task.cancel()
            slot = self._slots[entry.name] = _Slot(entry, slot.files)
        elif entry.version != slot.entry.version:
            slot.retry_at = 0  # Another pod has just loaded it.
        slot.entry = entry
        slot.unload_at = math.inf
        is_idle = slot.task is None or slot.task.done()
        if is_idle and not slot.is_current and time.monotonic() >= slot.retry_at:
            slot.task = asyncio.create_task(self._try_to_load(slot))

    def _remove(self, slot: _Slot) -> None:
        if slot.task:
            slot.task.cancel()
        slot.unload_at = min(slot.unload_at, time.monotonic() + _LINGER_SECONDS)
        if slot.files is None:
            del self._slots[slot.entry.name]
        elif time.monotonic() >= slot.unload_at:
            slot.is_engine_busy = True
            slot.task = asyncio.create_task(self._try_to_unload(slot))

    def _note_progress(self) -> None:
        if all(slot.was_tried for slot in self._slots.values()):
            self._all_tried.set()

    async def _try_to_load(self, slot: _Slot) -> None:
        name = slot.entry.name
        try:
            async with self._retries if slot.error else self._loads:
                await self._download_and_load(slot)
        except Exception as error:  # Whatever is wrong with one adapter, the server goes on.
            reason = (str(error) if isinstance(error, LoadError) else one_line(error))[:_MAX_ERROR_CHARS]
            log.warning("cannot load the adapter %r: %s", name, reason)
            if _without_numbers(reason) != _without_numbers(slot.error or ""):
                slot.error = reason
            slot.retry_seconds = min(2 * slot.retry_seconds or _FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS)
            slot.retry_at = time.monotonic() + slot.retry_seconds
        else:
            log.info("loaded the adapter %r, %s", name, slot.version)
            slot.error = None
        slot.was_tried = True
        self._note_progress()

    async def _download_and_load(self, slot: _Slot) -> None:
        entry = slot.entry

        def report_retry(note: str) -> None:
            log.warning("adapter %r: %s", entry.name, note)
            # No pod has ever loaded it, so nothing is lost if this one starts without it.
            slot.was_tried |= entry.version is None and bool(entry.id)

        files = await download(entry, self._settings, report_retry)
        slot.is_engine_busy = True
        try:
            await self._load(entry.name, files.folder)
        except BaseException as error:
            files.release()
            if isinstance(error, LoadError):  # The user knows the files by their URI, not by their place in the cache.
                error.args = (str(error).replace(str(files.folder), without_secrets(entry.uri)),)
            raise
        finally:
            slot.is_engine_busy = False
        _release_later(slot.files)
        slot.files = files
        slot.version = files.version

    async def _try_to_unload(self, slot: _Slot) -> None:
        name = slot.entry.name
        files = slot.files
        slot.files = None
        try:
            await self._unload(name)
        except Exception as error:  # Routers send it no more requests, so it only takes memory.
            log.warning("cannot unload the adapter %r: %s", name, one_line(error))
        else:
            log.info("unloaded the adapter %r", name)
        finally:
            _release_later(files)
            del self._slots[name]


def _release_later(files: AdapterFiles | None) -> None:
    if files:
        asyncio.get_running_loop().call_later(_KEEP_FILES_SECONDS, files.release)


def _without_numbers(reason: str) -> str:
    """Stores put timings and request ids in their errors, and a status must not change with each retry."""
    return re.sub(r"\S*\d\S*", "", reason)
