"""This module fetches the one set of weights that a model runs, and holds it to its revision's pin.

In a cluster, the operator pins a revision to what its first pod loaded, and each pod finds that version in a mounted
file. A server that starts with the file loads that version or fails. One that started before the file appeared, and
loaded something else, ends, so that its container restarts with the pin.
"""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from slicewise_server import storage
from slicewise_server.core.errors import LoadError
from slicewise_server.core.settings import ModelSettings
from slicewise_server.storage import requirements
from slicewise_server.storage.cache import ModelCache
from slicewise_server.storage.fit import GpuMemory
from slicewise_server.storage.source import Weights, WeightsSource
from slicewise_server.storage.sources.local import LocalFiles
from slicewise_server.storage.sources.remote import TransientError

log = logging.getLogger(__name__)

# Reading the small pin file costs nothing, and a pod with the wrong weights should stop at once.
_PIN_POLL_SECONDS = 0.5


class ServedWeights:
    def __init__(self, settings: ModelSettings, report: Callable[[str], None]) -> None:
        self.version: str | None = None
        """It is set once the weights have loaded."""
        self.is_retrying = False
        """Whether the download that is under way has failed before."""
        self._settings = settings
        self._report = report
        self._cache = ModelCache.of(settings)
        self._source: WeightsSource | None = None
        self._fetched: Weights | None = None
        self._source_version: str | None = None
        self._next_poll = 0.0

    def fetch(self, gpu_memory: GpuMemory | None = None) -> Weights:
        """Downloads or copies the files, the first time that it is called."""
        if self._fetched is None:
            self._source = storage.source_of(self._settings, self._cache, self._report_retry, gpu_memory)
            if isinstance(self._source, LocalFiles):
                self._source.parts_of_graph = _parts_of_graph
            self._fetched = self._source.fetch(self._pinned())
            self.is_retrying = False
            self._cache.make_room()
        return self._fetched

    @contextmanager
    def loading(self, gpu_memory: GpuMemory | None) -> Iterator[Weights]:
        """Fetches the files and a handler's requirements, for a block that loads them."""
        weights = self.fetch(gpu_memory)
        source = self._source
        if self._settings.requirements:
            self._report(f"installing {self._settings.requirements}")
            requirements.install(weights, self._settings, self._cache)
        try:
            yield weights
        except LoadError as error:
            if isinstance(source, LocalFiles):  # The user knows the files by their own path, not by the copy's.
                error.args = (str(error).replace(str(weights.path), str(source.original)),)
            raise
        finally:
            weights.check_unchanged()
        self._cache.make_room()  # Loading may have converted the model.
        self.version = weights.version

    def check_pin(self) -> None:
        pinned = self._pinned()
        if pinned and self.version and pinned != self.version:
            raise LoadError(f"this pod loaded the weights {self.version}, but its revision was pinned to {pinned}")

    async def watch_pin(self) -> None:
        """Raises LoadError once the revision is pinned to other weights than those that were loaded."""
        while self._settings.pin_file:
            self.check_pin()
            await asyncio.sleep(_PIN_POLL_SECONDS)

    def poll_source(self) -> str | None:
        """Returns what the URI named when it was last read, and reads it again in the background if that is due.

        The operator asks only one pod of each revision, so the store is not asked by every replica.
        """
        if self._source and self.version and time.monotonic() >= self._next_poll:
            self._next_poll = math.inf
            threading.Thread(target=self._read_source, args=[self._source], daemon=True).start()
        return self._source_version

    def release(self) -> None:
        self._cache.release()

    def _read_source(self, source: WeightsSource) -> None:
        try:
            self._source_version = source.current_version()
        except (LoadError, TransientError, OSError) as error:
            log.warning("cannot tell whether %s has changed: %s", self._settings.shown_uri, error)
        finally:
            self._next_poll = time.monotonic() + source.poll_seconds

    def _report_retry(self, note: str) -> None:
        self.is_retrying = True
        self._report(note)

    def _pinned(self) -> str | None:
        if self._settings.pin_file:
            with suppress(FileNotFoundError):
                return self._settings.pin_file.read_text().strip() or None
        return self._settings.pinned_version


def _parts_of_graph(file: Path) -> list[Path]:
    if not find_spec("onnx"):
        return [file]  # Loading will say which extra is missing.
    from slicewise_server.engines import reference
    from slicewise_server.engines.runtimes import onnx_files

    return [*filter(Path.exists, [*onnx_files.parts(file), file.with_name(reference.FILE)])]
