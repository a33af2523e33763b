"""This package turns a model's URI into files on this machine."""

from collections.abc import Callable

from slicewise_server.core.errors import LoadError
from slicewise_server.core.settings import ModelSettings
from slicewise_server.storage.cache import ModelCache
from slicewise_server.storage.fit import GpuMemory
from slicewise_server.storage.source import FileSelection, Weights, WeightsSource
from slicewise_server.storage.sources.local import LocalFiles, is_local
from slicewise_server.storage.sources.mirror import MirroredSource

__all__ = ["Weights", "fetch", "source_of"]


def fetch(settings: ModelSettings, report: Callable[[str], None]) -> Weights:
    """Returns what the URI names now, for a program that reads it once. Local files are not copied."""
    source = source_of(settings, ModelCache.of(settings), report)
    return source.in_place() if isinstance(source, LocalFiles) else source.fetch(None)


def source_of(
    settings: ModelSettings,
    cache: ModelCache,
    report: Callable[[str], None],
    gpu_memory: GpuMemory | None = None,
    selection: FileSelection | None = None,
) -> WeightsSource:
    """`report` is told of each retry. `gpu_memory` is checked before a download whose size is known."""
    if is_local(settings.uri):
        return LocalFiles(settings, cache, selection)
    scheme = settings.uri.partition("://")[0]
    if scheme == "hf":
        from slicewise_server.storage.sources.hub import HubRepository

        return HubRepository(settings, cache, report, gpu_memory, selection)
    if scheme in ("s3", "gs"):
        from slicewise_server.storage.sources.bucket import Bucket

        return MirroredSource(scheme, Bucket(settings.uri, settings.stall_timeout), cache, report, selection)
    if scheme in ("http", "https"):
        from slicewise_server.storage.sources.web import WebFile

        return MirroredSource(scheme, WebFile(settings.uri, settings.stall_timeout), cache, report, selection)
    if scheme == "pvc":
        raise LoadError("pvc:// is for an InferenceService, which mounts the claim; here, give the folder's path")
    if scheme == "oci":
        raise LoadError("oci:// is for an InferenceService, which mounts the image; here, give a folder's path")
    raise LoadError(f"cannot load {scheme}://; the schemes are hf, s3, gs, https, http and file")
