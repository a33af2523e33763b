"""This module runs a graph on ONNX Runtime, on the CPU or a GPU."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch.utils.dlpack import from_dlpack

from slicewise_server.core.errors import LoadError
from slicewise_server.core.settings import EngineName, Precision
from slicewise_server.engines.gpu.device import free_bytes_on, share_bytes
from slicewise_server.engines.runtimes import onnx_files, row_scaling
from slicewise_server.engines.runtimes.profiles import Profile
from slicewise_server.engines.runtimes.runtime import Runtime, Session, addressable

_CUDA = "CUDAExecutionProvider"
_FATAL_ONLY = 4
# Each session starts threads of its own, and a pool has many sessions. Only operators that CUDA lacks use them.
_MOST_THREADS_BESIDE_A_GPU = 4
# How ONNX Runtime's arena and cuBLAS say that memory ran out. core/errors.py knows CUDA's own messages.
_LACKS_MEMORY = re.compile("Failed to allocate memory|is smaller than requested bytes|resource allocation failed")


class OnnxRuntime(Runtime):
    name = EngineName.ONNXRUNTIME
    signature = staticmethod(onnx_files.signature)

    def precisions(self) -> Sequence[Precision]:
        if self.device.type == "cpu":
            return Precision.FP32, Precision.INT8
        if _CUDA not in onnxruntime.get_available_providers():
            raise LoadError("this onnxruntime is built for the CPU; a GPU needs Slicewise's extra onnxruntime-gpu")
        return Precision.FP32, Precision.FP16

    def quantize(self, graph: Path, folder: Path) -> None:
        """Activations are scaled as each row runs, so no calibration is needed. Convolutions would get slower."""
        from onnxruntime.quantization import QuantType, quantize_dynamic

        model, is_large = onnx_files.for_quantizing(graph)
        with onnx_files.quietly():
            quantize_dynamic(
                model,
                folder / "model.onnx",
                op_types_to_quantize=["MatMul", "Gather"],
                nodes_to_exclude=_products_with_vectors(model.graph),
                per_channel=True,
                weight_type=QuantType.QInt8,
                reduce_range=True,  # Without VNNI, sums of full-range products overflow.
                use_external_data_format=is_large,
            )
        row_scaling.rewrite(folder / "model.onnx")

    def open(self, graph: Path, profiles: Sequence[Profile], cache: Path) -> Session:
        options = onnxruntime.SessionOptions()
        is_on_gpu = self.device.type == "cuda"
        options.intra_op_num_threads = min(self.threads, _MOST_THREADS_BESIDE_A_GPU) if is_on_gpu else self.threads
        options.log_severity_level = _FATAL_ONLY
        # Between batches, the cores are for HTTP.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        provider = _CUDA if is_on_gpu else "CPUExecutionProvider"
        # It copies weights that it is handed. Those that it reads itself stay mapped, and change with their file.
        files = onnx_files.parts(graph)[1:]
        contents = [np.memmap(file, mode="r") for file in files]
        names = [str(file.relative_to(graph.parent)) for file in files]
        if files:
            options.add_external_initializers_from_files_in_memory(names, contents, list(map(len, contents)))
        limit = {"gpu_mem_limit": free_bytes_on(self.device)} if is_on_gpu and share_bytes() else {}
        with _as_torch_errors():
            session = onnxruntime.InferenceSession(graph, options, [provider], [limit], enable_fallback=False)
        if session.get_providers()[0] != provider:
            raise LoadError("onnxruntime cannot use the GPU, as its log above says; refusing to serve on the CPU")
        return BoundSession(session, self.device) if is_on_gpu else _CpuSession(session)


class _CpuSession(Session):
    """On the CPU, NumPy shares torch's memory at less cost than a binding."""

    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        self.inputs = [each.name for each in session.get_inputs()]
        self._outputs = [each.name for each in session.get_outputs()]
        self._session = session

    def __call__(self, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        with _as_torch_errors():
            arrays = self._session.run(self._outputs, {name: batch[name].numpy() for name in self.inputs})
        return {name: torch.from_numpy(each) for name, each in zip(self._outputs, arrays, strict=True)}


class BoundSession(Session):
    """Reads torch's tensors in place and leaves its outputs on the device, so that nothing crosses the bus."""

    def __init__(self, session: onnxruntime.InferenceSession, device: torch.device) -> None:
        self.inputs = [each.name for each in session.get_inputs()]
        self._outputs = session.get_outputs()
        self._session = session
        self._device = device

    def __call__(self, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        inputs = {name: addressable(batch[name].to(self._device)) for name in self.inputs}
        # ONNX Runtime has a stream of its own. torch must have written these inputs, and read the last outputs.
        torch.get_device_module(self._device).synchronize(self._device)
        place = self._device.type, self._device.index or 0
        with _as_torch_errors():
            binding = self._session.io_binding()
            for name, memory in inputs.items():
                binding.bind_input(name, *place, _numpy_type(memory.dtype), batch[name].shape, memory.data_ptr())
            for output in self._outputs:
                # It allocates each output itself, since only the run tells a size that depends on the data.
                binding.bind_output(output.name, *place)
            self._session.run_with_iobinding(binding)  # It returns once its stream has finished.
            results = binding.get_outputs_as_ortvaluevector().to_dlpacks(from_dlpack)
        # A copy is torch's own, so its allocator keeps it for any stream that reads it. DLPack gave bool as uint8.
        return {
            output.name: result.to(torch.bool if output.type == "tensor(bool)" else result.dtype, copy=True)
            for output, result in zip(self._outputs, results, strict=True)
        }


def _products_with_vectors(graph: onnx.GraphProto) -> list[str]:
    """Returns the names of the nodes that multiply by a vector of weights, and gives a name to any that lacks one.

    The quantizer would turn them into an invalid graph.
    """
    vectors = {each.name for each in graph.initializer if len(each.dims) == 1}
    nodes = [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in vectors]
    for node in nodes:
        node.name = node.name or node.output[0]
    return [node.name for node in nodes]


@functools.cache
def _numpy_type(dtype: torch.dtype) -> type[np.generic]:
    kind: type[np.generic] = torch.empty(0, dtype=dtype).numpy().dtype.type
    return kind


@contextmanager
def _as_torch_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its errors have no base class of their own.
        kind = torch.OutOfMemoryError if _LACKS_MEMORY.search(str(error)) else RuntimeError
        raise kind(str(error)) from None
