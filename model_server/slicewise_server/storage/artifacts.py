"""This module builds files that are slow to make, such as converted models, once for all pods that share the cache."""

import functools
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from slicewise_server.storage.cache import CONVERTED, ModelCache, digest, writing


def get_or_build(cache: Path, key: object, make: Callable[[Path], object]) -> Path:
    """Returns the folder of a converted model, which this process then holds until it ends."""
    with writing(cache):
        return build_once(_holder(cache).hold(cache / CONVERTED / digest(key)), make)


@functools.cache
def _holder(cache: Path) -> ModelCache:
    """A pool loads the same model again and again, and must hold it only once."""
    return ModelCache(cache)


def build_once(folder: Path, make: Callable[[Path], object]) -> Path:
    """Calls `make` to fill the folder, under a lock and another name, so that nothing partial is ever seen."""
    if folder.exists():
        return folder  # Without a write, so that a full cache may be read-only.
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                make(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder
