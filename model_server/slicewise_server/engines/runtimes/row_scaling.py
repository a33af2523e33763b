"""This module makes a dynamically quantized ONNX graph scale each row of its activations by that row's own range.

ONNX's DynamicQuantizeLinear takes one range for a whole tensor, so a request with large values would coarsen the others
in its batch. The quantizer writes `x @ w` as

    levels, step, zero = DynamicQuantizeLinear(x)
    y = Cast(MatMulInteger(levels, w, zero, w_zero)) * (step * w_step)

Here each row of `x` is first divided by its largest magnitude, which makes `step` and `zero` constants, and `y` is then
multiplied by that magnitude. A row is a vector along the last axis, which in a transformer is one token.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_node

_STEP = np.float32(1 / 127)
_ZERO = np.uint8(128)
# A row of zeros is divided by this.
_SMALLEST_RANGE = np.float32(1e-30)
_FIRST_OPSET_WITH_AXES_AS_INPUT = 18
# All layers share the constants with these names.
_SMALLEST_RANGE_NAME = "row_scaling/smallest"
_LAST_AXIS_NAME = "row_scaling/axes"


def rewrite(file: Path) -> None:
    """Changes the graph in place. Weights in a file beside it stay as they are."""
    model = onnx.load(file, load_external_data=False)
    nodes = list(_RowScaling(model).nodes())
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    onnx.save(model, file)


class _RowScaling:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = model.graph
        self._opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        self._readers = {name: node for node in model.graph.node for name in node.input}

    def nodes(self) -> Iterator[onnx.NodeProto]:
        # A product may also take levels whose step is fixed, such as the rows of a quantized embedding.
        dynamic = {node.output[0] for node in self._graph.node if node.op_type == "DynamicQuantizeLinear"}
        levels_of = {
            self._result_of(node): node.input[0]
            for node in self._graph.node
            if node.op_type == "MatMulInteger" and node.input[0] in dynamic
        }
        yield _constant(_SMALLEST_RANGE_NAME, _SMALLEST_RANGE)
        yield _constant(_LAST_AXIS_NAME, np.array([-1], np.int64))
        for node in self._graph.node:
            if node.op_type == "DynamicQuantizeLinear":
                yield from self._quantizing(node)
            elif node.output[0] in levels_of:
                yield from _rescaling(node, levels_of[node.output[0]])
            else:
                yield node

    def _result_of(self, product: onnx.NodeProto) -> str:
        cast = self._readers[product.output[0]]
        result: str = self._readers[cast.output[0]].output[0]
        return result

    def _quantizing(self, node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
        (values,) = node.input
        levels, step, zero = node.output
        yield _constant(step, _STEP)
        yield _constant(zero, _ZERO)
        yield make_node("Abs", [values], [f"{levels}/magnitudes"])
        yield self._row_maxima(f"{levels}/magnitudes", f"{levels}/largest")
        yield make_node("Max", [f"{levels}/largest", _SMALLEST_RANGE_NAME], [f"{levels}/ranges"])
        yield make_node("Div", [values, f"{levels}/ranges"], [f"{levels}/normalized"])
        yield make_node("QuantizeLinear", [f"{levels}/normalized", step, zero], [levels])

    def _row_maxima(self, values: str, maxima: str) -> onnx.NodeProto:
        if self._opset < _FIRST_OPSET_WITH_AXES_AS_INPUT:
            return make_node("ReduceMax", [values], [maxima], axes=[-1])
        return make_node("ReduceMax", [values, _LAST_AXIS_NAME], [maxima])


def _rescaling(last: onnx.NodeProto, levels: str) -> Iterator[onnx.NodeProto]:
    (result,) = last.output
    yield make_node(last.op_type, last.input, [f"{result}/normalized"])
    yield make_node("Mul", [f"{result}/normalized", f"{levels}/ranges"], [result])


def _constant(name: str, value: object) -> onnx.NodeProto:
    return make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(np.asarray(value)))
