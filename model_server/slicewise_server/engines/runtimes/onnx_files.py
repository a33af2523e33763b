"""This module reads and writes ONNX files."""

import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import torch
from google.protobuf.message import DecodeError

from slicewise_server.core.errors import LoadError, one_line
from slicewise_server.core.tensors import DATATYPES, TensorSpec
from slicewise_server.engines.runtimes.runtime import GraphSignature
from slicewise_server.storage.fingerprint import fingerprint

# A protobuf holds 2 GiB. Larger weights go into a file beside it.
_LARGEST_INLINE_BYTES = 3 << 29
_OF_INTEGERS = re.compile("(?i)quantize|QLinear|Integer|NBits")
# ONNX's DynamicQuantizeLinear, and ONNX Runtime's fusions of it.
_SCALING_BY_BATCH = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}


def export(program: Any, file: Path, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    with quietly():
        exported = torch.onnx.export(program, input_names=list(inputs), output_names=list(outputs), verbose=False)
    assert exported is not None
    for node in exported.model.graph:
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    exported.save(file)
    for weight in exported.model.graph.initializers.values():
        weight.const_value = None  # The graph itself stays, in onnxscript's global rules.


def signature(graph: Path) -> GraphSignature:
    parts = _structure(graph)
    weights = {each.name for each in parts.initializer}
    return GraphSignature(
        inputs=[_spec(each) for each in parts.input if each.name not in weights],
        outputs=list(map(_spec, parts.output)),
        scales_by_batch=_scales_by_batch(parts),
    )


def parts(file: Path) -> list[Path]:
    """Lists the graph's file, and the files that hold its weights."""
    if file.suffix == ".xml":
        return [file, file.with_suffix(".bin")]
    stored = (entry for each in _structure(file).initializer for entry in each.external_data)
    places = sorted({entry.value for entry in stored if entry.key == "location"})
    if outside := [place for place in places if Path(place).is_absolute() or ".." in Path(place).parts]:
        raise LoadError(f"{file.name} keeps weights outside its own folder, in {outside[0]}")
    return [file, *(file.parent / place for place in places)]


def identity(file: Path) -> list[str]:
    return list(map(fingerprint, parts(file)))


def is_quantized(file: Path) -> bool:
    return file.suffix == ".onnx" and any(_OF_INTEGERS.search(node.op_type) for node in _structure(file).node)


def for_quantizing(file: Path) -> tuple[onnx.ModelProto, bool]:
    """Returns the model, and whether it is too large for one file."""
    model = onnx.load(file)
    # The quantizer transposes some weights, and then trips over the shapes that the exporter noted for them.
    del model.graph.value_info[:]
    return model, sum(len(each.raw_data) for each in model.graph.initializer) > _LARGEST_INLINE_BYTES


@contextmanager
def quietly() -> Iterator[None]:
    """Exporters and quantizers warn at length of what does not concern the user. The result is checked instead."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _structure(file: Path) -> onnx.GraphProto:
    try:
        graph = onnx.load(file, format="protobuf", load_external_data=False).graph
    except DecodeError as error:
        raise LoadError(f"{file.name} is not a whole ONNX file: {one_line(error)}") from None
    if not graph.output:
        raise LoadError(f"{file.name} is not a whole ONNX file: it has no outputs")
    return graph


def _scales_by_batch(graph: onnx.GraphProto) -> bool:
    branches = (each.g for node in graph.node for each in node.attribute if each.HasField("g"))
    return any(node.op_type in _SCALING_BY_BATCH for node in graph.node) or any(map(_scales_by_batch, branches))


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    datatype = DATATYPES.get(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)) if tensor.elem_type else None
    if datatype in (None, "BYTES"):
        raise LoadError(f"the graph's {value.name!r} is not a tensor of numbers; such a model needs a handler")
    return TensorSpec(value.name, str(datatype), [size.dim_value or -1 for size in tensor.shape.dim])
