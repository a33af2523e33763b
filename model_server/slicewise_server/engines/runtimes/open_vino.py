"""This module runs a graph on OpenVINO, which uses only the CPU."""

from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import openvino
import torch

from slicewise_server.core.settings import EngineName, Precision
from slicewise_server.core.tensors import DATATYPES, TensorSpec
from slicewise_server.engines.runtimes import onnx_files
from slicewise_server.engines.runtimes.profiles import Profile
from slicewise_server.engines.runtimes.runtime import GraphSignature, Runtime, Session

_HINTS = {Precision.FP32: "f32", Precision.FP16: "f16", Precision.BF16: "bf16", Precision.INT8: "f32"}


class OpenVino(Runtime):
    name = EngineName.OPENVINO

    def __init__(self, device: torch.device, precision: Precision) -> None:
        super().__init__(device, precision)
        self._core = openvino.Core()
        self._core.set_property({"ENABLE_MMAP": False})  # A change to a mapped file would change the answers.

    @property
    def exported_as(self) -> Precision:
        """OpenVINO takes fp32, and lowers the precision itself as it compiles."""
        return Precision.FP32

    def precisions(self) -> Sequence[Precision]:
        native = self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        return [precision for precision in Precision if precision.upper() in native]

    def quantize(self, graph: Path, folder: Path) -> None:
        """Quantizes only the weights, unless there are samples to learn the activations' range from."""
        import nncf

        model = self._core.read_model(graph)
        with onnx_files.quietly(), redirect_stdout(StringIO()):
            if self.samples:
                attends = any(node.get_type_name() == "Softmax" for node in model.get_ops())
                kind = nncf.ModelType.TRANSFORMER if attends else None
                model = nncf.quantize(model, nncf.Dataset(self.samples), model_type=kind, subset_size=len(self.samples))
            else:
                model = nncf.compress_weights(model)
        openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)

    def signature(self, graph: Path) -> GraphSignature:
        if graph.suffix == ".onnx":
            return onnx_files.signature(graph)
        model = self._core.read_model(graph)
        return GraphSignature(list(map(_spec, model.inputs)), list(map(_spec, model.outputs)))

    def open(self, graph: Path, profiles: Sequence[Profile], cache: Path) -> Session:
        options = {
            "INFERENCE_PRECISION_HINT": _HINTS[self.precision],
            "INFERENCE_NUM_THREADS": self.threads,
            "ENABLE_CPU_PINNING": False,  # Every pod on the node would choose the same cores.
        }
        compiled = self._core.compile_model(graph, "CPU", options)
        return _Session(compiled, self.signature(graph))


class _Session(Session):
    def __init__(self, compiled: Any, signature: GraphSignature) -> None:
        self._request = compiled.create_infer_request()
        self.inputs = [spec.name for spec in signature.inputs]
        self._outputs = [spec.name for spec in signature.outputs]

    def __call__(self, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        arrays = self._request.infer([batch[name].numpy() for name in self.inputs]).to_tuple()
        return {name: torch.from_numpy(array) for name, array in zip(self._outputs, arrays, strict=True)}


def _spec(port: Any) -> TensorSpec:
    shape = [size.get_length() if size.is_static else -1 for size in port.get_partial_shape()]
    return TensorSpec(port.get_any_name(), DATATYPES[port.get_element_type().to_dtype()], shape)
