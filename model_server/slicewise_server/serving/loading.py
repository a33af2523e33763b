"""This module fetches a model's files and loads them onto its device.

It imports torch, which takes seconds. So it is imported on the model's thread, while the server answers its probes.
"""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from slicewise_common.server_state import StartupPhase
from slicewise_server.core.deferred_imports import deferring_imports, paused_collection
from slicewise_server.core.errors import UnsupportedModelError
from slicewise_server.core.metrics import Metrics
from slicewise_server.core.settings import EngineName, ModelSettings
from slicewise_server.engines import compile_cache
from slicewise_server.engines.engine import Engine
from slicewise_server.engines.gpu import unloading
from slicewise_server.generation.followers import OnLost
from slicewise_server.serving.status import StartupClock, StartupStatus
from slicewise_server.serving.weights import ServedWeights
from slicewise_server.storage.fit import GpuMemory
from slicewise_server.storage.sources.local import is_local, local_path
from slicewise_server.tasks.checkpoints.pretrained import Pretrained
from slicewise_server.tasks.detection import task_name
from slicewise_server.tasks.loading import load_task, resolve_settings
from slicewise_server.tasks.registry import TaskName
from slicewise_server.tasks.task import Task

if TYPE_CHECKING:
    from slicewise_server.generation.task import TextGeneration

log = logging.getLogger(__name__)

_MODELING = "transformers.modeling_utils"


@dataclass(frozen=True)
class LoadedModel:
    task: "Task | TextGeneration"
    engine: Engine


def load_model(
    settings: ModelSettings,
    served_weights: ServedWeights,
    status: StartupStatus,
    metrics: Metrics,
    on_lost: OnLost,
    *,
    is_standalone: bool,
) -> LoadedModel:
    """Reports its progress in `status`. Raises LoadError."""
    engine = Engine.create(settings)
    metrics.gpu_memory = engine.memory
    if is_standalone:
        compile_cache.keep_in(settings, engine.device)  # The compiler reads its folder as it is imported.
    # A handler may load only some of the files, so their size says nothing of whether it fits.
    total_bytes = None if settings.handler else engine.memory().get("total")
    gpu_memory = GpuMemory(total_bytes, settings.ranks, settings.precision) if total_bytes else None
    with deferring_imports() if is_standalone and _may_defer_imports(settings) else nullcontext():
        if is_standalone:
            _fetch_while_importing(settings, partial(served_weights.fetch, gpu_memory), status.clock)
        with served_weights.loading(gpu_memory) as weights:
            if gpu_memory:
                gpu_memory.check({}, weights.mebibytes() << 20)
            settings = replace(resolve_settings(weights.path, settings), pinned_version=weights.version)
            engine = Engine.create(settings)
            status.engine = settings.engine or EngineName.TORCH
            status.phase = StartupPhase.LOADING
            status.note = ""
            status.weights_mib = weights.mebibytes()
            log.info("loading %s on %s, with %s", weights.path, engine.device, status.engine)
            if is_standalone:
                _import_libraries(weights.path, settings)
            status.clock.count_as("imports")
            return LoadedModel(load_any_task(weights.path, settings, engine, on_lost), engine)


def _may_defer_imports(settings: ModelSettings) -> bool:
    """The user's own code must find every library as it is, and the others here need what would be deferred."""
    runs_code = settings.handler or settings.trust_remote_code or settings.allow_pickle
    return not (runs_code or settings.compile or settings.ranks > 1) and settings.engine in (None, EngineName.TORCH)


@paused_collection()
def _fetch_while_importing(settings: ModelSettings, fetch: Callable[[], object], clock: StartupClock) -> None:
    """Nearly every model on the Hub needs transformers. A handler's requirements may replace it, and so come first."""
    is_local_checkpoint = is_local(settings.uri) and any(local_path(settings.uri).glob("config.json"))
    is_checkpoint = settings.uri.startswith("hf://") or is_local_checkpoint
    with ThreadPoolExecutor(1, "download") as downloads:
        fetching = downloads.submit(fetch)
        if is_checkpoint and not settings.handler:
            import_module(_MODELING)
        clock.count_as("imports")
        fetching.result()
        clock.count_as("download")


@paused_collection()
def _import_libraries(path: Path, settings: ModelSettings) -> None:
    """Loading would import them too. Here their time is not counted as the model's."""
    if settings.handler:
        return
    if (path / "config.json").exists():
        import_module(_MODELING)
    name = task_name(path, settings)
    if name in tuple(TaskName) and name != TaskName.TEXT_GENERATION:
        TaskName(name).import_class()


def load_any_task(path: Path, settings: ModelSettings, engine: Engine, on_lost: OnLost) -> "Task | TextGeneration":
    """A language model that continuous batching cannot run becomes a pipeline, unless the user named its task."""
    if settings.handler or task_name(path, settings) != TaskName.TEXT_GENERATION:
        return load_task(path, settings, engine)
    from slicewise_server.generation.task import TextGeneration

    paths_before = set(engine.fast_paths.in_use)
    try:
        return TextGeneration(Pretrained(path, engine, settings), on_lost)
    except UnsupportedModelError as error:
        if settings.task or settings.ranks > 1:
            raise
        # A log record that held the error would hold the model too, through the traceback.
        log.warning("%s, and so it will", str(error))
    # The pipeline loads the weights again, and uses none of generation's fast paths.
    unloading.free_dropped_models()
    engine.fast_paths.in_use &= paths_before
    return load_task(path, settings, engine, TaskName.PIPELINE)
