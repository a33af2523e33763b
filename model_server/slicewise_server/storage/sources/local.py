"""This module serves a model from a folder or file of this machine, which someone may overwrite at any time.

Libraries map weights into memory, and a handler may open a file at any request. So the server loads its own copy, in
the cache. A large model that is read into memory whole is loaded in place instead, and checked afterwards.
"""

import logging
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from slicewise_common.variables import IMMUTABLE_SOURCE_VARIABLE
from slicewise_server.core.errors import LoadError
from slicewise_server.core.settings import ModelSettings
from slicewise_server.storage import archives, artifacts, fingerprint, optimization_record
from slicewise_server.storage.cache import LOCAL, TEMPORARY, ModelCache, digest, writing
from slicewise_server.storage.source import FileSelection, SourceChangedError, Weights

log = logging.getLogger(__name__)

# Copying this much adds a few seconds to a start. A copy of a large language model would add minutes.
_LARGEST_NEEDLESS_COPY = 2 * 2**30
# These may keep their weights in other files.
_GRAPHS_IN_PARTS = (".onnx", ".xml")
# These may hold instances of classes from the modules beside them.
_PICKLES = (".pkl", ".pickle", ".joblib", ".skops")


def is_local(uri: str) -> bool:
    return uri.startswith("file://") or "://" not in uri


def local_path(uri: str) -> Path:
    return Path(unquote(uri.removeprefix("file://")) if uri.startswith("file://") else uri).absolute()


@dataclass(frozen=True)
class _Listing:
    paths: Mapping[str, Path]
    """Files and folders, by their names in a copy."""
    stamps: Mapping[str, tuple[int, int, int, int]]
    """Each file's size, inode and times of change. `cp -p` can set the time of modification, but not ctime."""

    @property
    def size(self) -> int:
        return sum(stamp[0] for stamp in self.stamps.values())


class LocalFiles:
    poll_seconds = 10.0

    def __init__(self, settings: ModelSettings, cache: ModelCache, selection: FileSelection | None = None) -> None:
        self._path = local_path(settings.uri)
        self._has_handler = settings.handler is not None
        self._is_immutable = bool(os.environ.get(IMMUTABLE_SOURCE_VARIABLE)) and selection is None
        self._cache = cache
        self._selection = selection
        # A pod's restarted container, or another pod, may need the copy after the original has changed.
        self._copies = cache.folder / (LOCAL if settings.cache or settings.pin_file else TEMPORARY)
        self._known: tuple[_Listing, str] | None = None
        self.parts_of_graph: Callable[[Path], list[Path]] = lambda file: [file]
        """Names the files that a graph file needs."""

    @property
    def original(self) -> Path:
        """The path that is copied. A handler is given the folder, also when the URI names one file in it."""
        is_plain_file = self._path.is_file() and not self._is_archive
        return self._path.parent if self._has_handler and is_plain_file else self._path

    def fetch(self, pinned: str | None) -> Weights:
        if pinned and self._entry(pinned).exists():
            return self._copy_of(pinned)
        if self._selection:
            self._selection.check_size(self._list().size)
        listing, version = self._identify()
        if pinned and version != pinned:
            raise SourceChangedError(str(self._path), pinned, version)
        if self._is_archive:
            with writing(self._cache.folder):
                return self._copy(listing, version)
        if self._is_worth_copying(listing) and not self._is_immutable:
            try:
                return self._copy(listing, version)
            except OSError as error:
                self._check_unchanged(listing)
                log.warning(
                    "cannot copy %s to the cache, so do not change it while it is served: %s", self._path, error
                )
        return Weights(self._path.resolve(), version, partial(self._check_unchanged, listing))

    def in_place(self) -> Weights:
        self._check_exists()
        return self.fetch(None) if self._is_archive else Weights(self._path.resolve())

    def current_version(self) -> str:
        return self._identify()[1]

    @property
    def _is_archive(self) -> bool:
        return archives.is_archive(self._path.name) and self._path.is_file()

    def _check_exists(self) -> None:
        if not self._path.exists():
            raise LoadError(f"the model's folder {self._path} does not exist")

    def _list(self) -> _Listing:
        self._check_exists()
        try:
            original = self.original
            if original.is_dir():
                paths = fingerprint.contents(original, has_handler=self._has_handler)
            else:
                paths = {str(part.relative_to(original.parent)): part for part in self._parts_of(original)}
            if self._selection and not self._is_archive:
                paths = {name: paths[name] for name in self._selection.choose(paths)}
            facts = {name: path.stat() for name, path in paths.items() if path.is_file()}
        except OSError as error:
            raise LoadError(f"cannot read {error.filename}: {error.strerror}") from error
        stamps = {name: (each.st_size, each.st_ino, each.st_mtime_ns, each.st_ctime_ns) for name, each in facts.items()}
        return _Listing(paths, stamps)

    def _parts_of(self, file: Path) -> list[Path]:
        if file.suffix in _GRAPHS_IN_PARTS:
            return self.parts_of_graph(file)
        if file.suffix not in _PICKLES:
            return [file]
        packages = [file.parent / "code", *(marker.parent for marker in file.parent.glob("*/__init__.py"))]
        return [file, *file.parent.glob("*.py"), *(module for each in packages for module in each.rglob("*.py"))]

    def _identify(self) -> tuple[_Listing, str]:
        listing = self._list()
        if self._known is None or self._known[0] != listing:
            try:
                version = fingerprint.digest_of(listing.paths)
            finally:
                self._check_unchanged(listing)
            self._known = listing, version
        return self._known

    def _check_unchanged(self, listing: _Listing) -> None:
        if changes := self._list().stamps.items() ^ listing.stamps.items():
            raise LoadError(f"{min(changes)[0]} changed in {self._path} while the model was loading")

    def _is_worth_copying(self, listing: _Listing) -> bool:
        """transformers' weights are read into memory. Any other model may keep its files open."""
        has_safetensors = any(name.endswith(".safetensors") and "/" not in name for name in listing.stamps)
        is_optimized = optimization_record.FILE in listing.stamps
        is_transformers = has_safetensors and "config.json" in listing.stamps and not is_optimized
        return self._has_handler or not is_transformers or listing.size <= _LARGEST_NEEDLESS_COPY

    def _entry(self, version: str) -> Path:
        return self._cache.hold(self._copies / digest((version, self._path.name)))

    def _copy_of(self, version: str) -> Weights:
        """The copy has the original's name, since a file's suffix says what it is."""
        return Weights(self._entry(version) / self._path.name, version)

    def _copy(self, listing: _Listing, version: str) -> Weights:
        def fill(entry: Path) -> None:
            self._cache.make_room(listing.size)
            if self._is_archive:
                archives.unpack(self._path, entry / self._path.name, self._selection)
            else:
                _copy_files(listing, entry / self._path.name if self.original.is_dir() else entry)
            self._check_unchanged(listing)
            if self._copies.name != TEMPORARY:
                _flush(entry)

        artifacts.build_once(self._entry(version), fill)
        return self._copy_of(version)


def _flush(folder: Path) -> None:
    """A node that loses power must not leave a folder that looks whole and has empty files."""
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb") as content:
            os.fsync(content.fileno())


def _copy_files(listing: _Listing, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    # A node evicts pods long before its disk is full.
    if 2 * listing.size > shutil.disk_usage(folder).free:
        raise OSError("it would take more than half of the free space")
    for name, path in listing.paths.items():
        if name in listing.stamps:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder / name)
        else:
            (folder / name).mkdir(parents=True, exist_ok=True)
