"""This module opens an ONNX or OpenVINO file, and tries it out to learn what the file does not state."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from time import thread_time
from typing import TYPE_CHECKING

import torch

from slicewise_server.core.errors import is_out_of_memory
from slicewise_server.core.tensors import count_rows
from slicewise_server.engines import conversion, cpu
from slicewise_server.engines.reference import Reference
from slicewise_server.tasks.checkpoints import probes
from slicewise_server.tasks.graphs.formats import SavedGraph

if TYPE_CHECKING:
    from slicewise_server.engines.runtimes.model_converter import ConvertedModel, Converter

# A larger graph is not tried on one thread. It would seldom be brief, and a pod has no room for a great many.
_LARGEST_TRIED_BYTES = 8 << 20
_TIMED_RUNS = 3


def load(file: Path, converter: "Converter") -> SavedGraph:
    settings = converter.settings
    device = converter.runtime.device
    graph = _on_one_thread(file, converter) or converter.open(file, probes.of_tensors)
    is_row_for_row = settings.remembered("row for row", lambda: _answers_row_for_row(graph, device))
    batch_rows = 1 if graph.scales_by_batch else settings.max_batch_rows
    names = [spec.name for spec in graph.inputs]
    return SavedGraph(graph.session, names, [], graph.inputs, graph.outputs, batch_rows if is_row_for_row else 0, graph)


def _on_one_thread(file: Path, converter: "Converter") -> "ConvertedModel | None":
    """Each session starts a thread for every core, and a pool may hold a thousand. A quick member needs only one."""
    runtime = converter.runtime
    settings = converter.settings
    is_small = file.suffix == ".onnx" and file.stat().st_size <= _LARGEST_TRIED_BYTES
    if not (settings.is_pooled and is_small and runtime.device.type == "cpu"):
        return None
    opened = cache(lambda: replace(converter, runtime=runtime.on_one_thread()).open(file, probes.of_tensors))
    is_brief = settings.remembered("brief", lambda: _is_brief(opened(), settings.max_batch_rows))
    return opened() if is_brief else None


def _is_brief(graph: "ConvertedModel", max_rows: int) -> bool:
    """Times a few rows, and scales that to a full batch. Where another size is open, an input may be of any cost."""
    if any(-1 in spec.shape[1:] for spec in graph.inputs):
        return False
    probe = probes.of_tensors(graph.inputs)[0]
    batch = conversion.to_torch(probe, torch.device("cpu"))
    try:
        seconds = min(_cpu_seconds(lambda: graph.session(batch)) for _ in range(_TIMED_RUNS))
    except RuntimeError:  # Our made-up values do not suit it.
        return False
    rows = next((len(probe[spec.name]) for spec in graph.inputs if spec.shape[:1] == [-1]), max_rows)
    return seconds * max_rows / rows < cpu.BRIEF_BATCH_SECONDS


def _cpu_seconds(compute: Callable[[], object]) -> float:
    started = thread_time()
    compute()
    return thread_time() - started


def _answers_row_for_row(graph: "ConvertedModel", device: torch.device) -> bool:
    """An open first dimension need not be rows: a detector's counts its boxes."""
    if any(spec.shape[:1] != [-1] for spec in graph.inputs):
        return False
    try:
        tried = Reference.of(graph.session, probes.of_tensors(graph.inputs), device)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        # Our made-up sizes do not suit it, so its declared shapes decide.
        return all(spec.shape[:1] == [-1] for spec in graph.outputs)
    pairs = zip(tried.inputs, tried.outputs, strict=True)
    return all(array.shape[:1] == (count_rows(given),) for given, answer in pairs for array in answer.values())
