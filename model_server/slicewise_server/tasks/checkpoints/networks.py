"""This module loads a task's transformers model on the engine, and in the precision, that were asked for."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers.modeling_outputs import SequenceClassifierOutput

from slicewise_server.core.errors import LoadError
from slicewise_server.core.settings import EngineName, Precision
from slicewise_server.core.tensors import Tensors, TensorSpec
from slicewise_server.engines import conversion
from slicewise_server.engines.gpu import unloading
from slicewise_server.engines.reference import Reference
from slicewise_server.tasks.checkpoints import adapters
from slicewise_server.tasks.checkpoints.pretrained import Pretrained, has_weights, ready_graph
from slicewise_server.tasks.text import long_rows

if TYPE_CHECKING:
    from slicewise_server.engines.runtimes.model_converter import ConvertedModel

Probes = Callable[[Pretrained], list[Tensors]]
_CPU = torch.device("cpu")
_SPAN_OUTPUTS = ["start_logits", "end_logits"]


def main_output(outputs: Any) -> torch.Tensor:
    """Returns a model's first output. A model that finds answers has two, which are stacked into one."""
    if isinstance(outputs, Mapping) and _SPAN_OUTPUTS[0] in outputs:
        return torch.stack([outputs[name] for name in _SPAN_OUTPUTS], dim=-1)
    first: torch.Tensor = next(iter(outputs.values() if isinstance(outputs, Mapping) else outputs))
    return first


class RuntimeAdapter:
    """Lets a task call another runtime as it would a transformers model. The output is both `.logits` and `[0]`."""

    dtype = torch.float32

    def __init__(self, converted: "ConvertedModel", config: Any) -> None:
        self.file = converted.file
        self.scales_by_batch = converted.scales_by_batch
        self.config = config
        self._session = converted.session
        names = [spec.name for spec in converted.outputs]
        self._outputs = _SPAN_OUTPUTS if set(_SPAN_OUTPUTS) <= set(names) else names[:1]

    def __call__(self, **batch: torch.Tensor) -> Any:
        outputs = self._session(_with_types(batch))
        first: Any = main_output({name: outputs[name] for name in self._outputs})
        return SequenceClassifierOutput(logits=first)


def scales_by_batch(network: Any) -> bool:
    """Whether the network is a graph that rounds by the whole batch's range, so that rows must run one at a time."""
    return isinstance(network, RuntimeAdapter) and network.scales_by_batch


class _FirstOutput(torch.nn.Module):
    """Takes and gives fp32, whatever it computes in: NumPy has no bf16."""

    def __init__(self, model: Any, names: Sequence[str]) -> None:
        super().__init__()
        self.model = model
        self._names = names

    def forward(self, values: list[torch.Tensor]) -> torch.Tensor:
        values = [value.to(self.model.dtype) if value.is_floating_point() else value for value in values]
        first = main_output(self.model(**dict(zip(self._names, values, strict=True))))
        return first.float()

    def answer(self, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"output": self([batch[name] for name in self._names])}


def load(source: Pretrained, auto_class: Any, probes: Probes, unused: tuple[str, ...] = ()) -> Any:
    engine = source.engine
    original = partial(_without_cache, source, auto_class, unused)
    if engine.runtime:
        return _converted(source, auto_class.__name__, original, probes)
    if not engine.quantizes:
        return engine.place(original())
    batches = probes(source)
    network = _FirstOutput(original(), list(batches[0]))
    reference = Reference.of(network.answer, batches, _CPU)
    engine.place(network.model)
    reference.check(network.answer, engine.device, EngineName.TORCH, Precision.INT8)
    return network.model


def _without_cache(source: Pretrained, auto_class: Any, unused: tuple[str, ...]) -> Any:
    """A decoder would keep its keys and values for a next token, which these tasks never ask for."""
    model = source.unplaced(auto_class, unused=unused)
    for config in (model.config, model.config.get_text_config()):
        if getattr(config, "use_cache", False):
            config.use_cache = False
    return model


def _converted(source: Pretrained, kind: str, original: Callable[[], Any], probes: Probes) -> RuntimeAdapter:
    from slicewise_server.engines.runtimes import model_converter, onnx_files

    def export(file: Path) -> Reference:
        batches = probes(source)
        device = source.engine.device
        network = _FirstOutput(original().to(device), list(batches[0])).eval()
        example = list(conversion.to_torch(batches[0], device).values())
        program = torch.export.export(
            network, (example,), dynamic_shapes=(model_converter.varying(batches),), strict=False
        )
        onnx_files.export(program, file, list(batches[0]), ["output"])
        reference = Reference.of(network.answer, batches, device)
        unloading.discard_weights(program)
        return reference

    def fitting(inputs: Sequence[TensorSpec]) -> list[Tensors]:
        batches = [conversion.to_arrays(_with_types(conversion.to_torch(each, _CPU))) for each in probes(source)]
        if unknown := [spec.name for spec in inputs if spec.name not in batches[0]]:
            raise LoadError(f"the graph takes {', '.join(unknown)}, which its task does not give; use the task tensor")
        return batches

    assert source.engine.runtime
    converter = model_converter.Converter(source.engine.runtime, source.settings, source.positions(), splits_rows=True)
    if not has_weights(source.folder, source.settings) and (ready := ready_graph(source.folder)):
        if adapters.has_weights(source.folder):
            adapter = adapters.PeftAdapter(source.folder, source.settings)
            raise adapter.refusal(f"{ready.name} has no weights to merge into")
        file = converter.ready(ready)
    else:
        long_rows.require_exportable(source.config())
        file = converter.exported(source.folder, kind, export)
    return RuntimeAdapter(converter.open(file, fitting), source.config())


def _with_types(batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A graph may ask for token types that its tokenizer leaves out."""
    return {"token_type_ids": torch.zeros_like(batch["input_ids"])} | batch if "input_ids" in batch else batch
