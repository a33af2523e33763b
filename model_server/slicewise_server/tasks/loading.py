"""This module builds the task of a model that runs in batches, and applies the settings that its files decide."""

from dataclasses import replace
from pathlib import Path

from slicewise_server.core.errors import LoadError
from slicewise_server.core.settings import EngineName, ModelSettings
from slicewise_server.engines.engine import Engine
from slicewise_server.storage import optimization_record
from slicewise_server.tasks.checkpoints.pretrained import Pretrained, has_weights, ready_graph
from slicewise_server.tasks.detection import graph_file, task_name
from slicewise_server.tasks.handler import Handler
from slicewise_server.tasks.registry import TaskName
from slicewise_server.tasks.task import Task


def load_task(path: Path, settings: ModelSettings, engine: Engine, name: str | None = None) -> Task:
    """Without `name`, the task is the one that the settings name, or else the one that the files show."""
    if settings.handler:
        engine.require_plain_torch("a handler")
        return Handler.load(path if path.is_dir() else path.parent, settings.handler, engine)
    name = name or task_name(path, settings)
    if settings.ranks > 1:
        raise LoadError(
            f"only a language model is split over GPUs, and the task {name} would leave all but one of "
            f"{settings.ranks} idle; set gpu.count to 1 (--gpus 1) with no gpu.nodes, and add replicas"
        )
    task_class = next((task for task in TaskName if task == name), TaskName.PIPELINE).import_class()
    return task_class(Pretrained(path, engine, settings))


def resolve_settings(path: Path, settings: ModelSettings) -> ModelSettings:
    """Adds what the model's files decide: an optimized folder names its engine, and torch cannot run ONNX."""
    if settings.handler:
        return settings
    if found := optimization_record.read(path):
        return found.applied_to(settings)
    if task_name(path, settings) == TaskName.TENSOR:
        needs_runtime = graph_file(path).suffix == ".onnx"
    else:
        needs_runtime = bool(ready_graph(path)) and not has_weights(path, settings)
    if needs_runtime:
        if settings.engine is EngineName.TORCH:
            raise LoadError(f"{settings.shown_uri} is in ONNX, which the engine torch does not run; use onnxruntime")
        return replace(settings, engine=settings.engine or EngineName.ONNXRUNTIME)
    return settings
