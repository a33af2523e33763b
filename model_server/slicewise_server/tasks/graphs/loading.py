"""This module loads a saved graph on the engine that was asked for."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from slicewise_server.core.errors import LoadError
from slicewise_server.core.settings import ModelSettings
from slicewise_server.engines.engine import Engine
from slicewise_server.engines.gpu import unloading
from slicewise_server.engines.reference import Reference
from slicewise_server.tasks.checkpoints import probes
from slicewise_server.tasks.graphs import formats, ready_graphs
from slicewise_server.tasks.graphs.formats import SavedGraph

if TYPE_CHECKING:
    from slicewise_server.engines.runtimes.model_converter import Converter

# An ONNX file states no limits, and TensorRT needs some.
_LONGEST_DIMENSION = 1024


def load(file: Path, settings: ModelSettings, engine: Engine) -> SavedGraph:
    if not engine.runtime:
        if engine.quantizes:
            raise LoadError("a saved graph runs in int8 on the engines onnxruntime and openvino, not on torch")
        return formats.load(file, engine.device, allow_pickle=settings.allow_pickle)

    from slicewise_server.engines.runtimes.model_converter import Converter

    converter = Converter(engine.runtime, settings, _LONGEST_DIMENSION)
    if file.suffix in (".onnx", ".xml"):
        return ready_graphs.load(converter.ready(file), converter)

    exported, signature = _exported(file, converter, engine)
    unloading.free_dropped_models()
    converted = converter.open(exported, probes.of_tensors)
    return replace(signature, forward=converted.session, source=converted)


def _exported(file: Path, converter: "Converter", engine: Engine) -> tuple[Path, SavedGraph]:
    """Returns the ONNX file, and the graph without torch's copy of its weights."""
    from slicewise_server.engines.runtimes import onnx_files

    graph = formats.load(file, engine.device, allow_pickle=converter.settings.allow_pickle)
    if graph.source is None:
        raise LoadError(f"{file.name} is TorchScript, which runs only on torch; save it with torch.export")

    def export(into: Path) -> Reference:
        onnx_files.export(graph.source, into, graph.required, [spec.name for spec in graph.outputs])
        return Reference.of(lambda batch: graph.forward(dict(batch)), probes.of_tensors(graph.inputs), engine.device)

    exported = converter.exported(file, "tensor", export)
    unloading.discard_weights(graph.source)
    return exported, replace(graph, forward=dict, source=None)
