"""Named entities in the whole of a text, as transformers' pipeline finds them with a `stride`."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
import orjson
import torch
from transformers import AutoModelForTokenClassification
from transformers.pipelines.token_classification import AggregationStrategy, TokenClassificationPipeline

from slicewise_server import tensors
from slicewise_server.tasks.checkpoints.pretrained import Pretrained
from slicewise_server.tasks.task import Parameters
from slicewise_server.tasks.text.text_task import TextParameters
from slicewise_server.tasks.text.windows import Split, Window, WindowedTask
from slicewise_server.tensors import Tensors, TensorSpec

# By default windows overlap by a quarter, up to this many tokens, so that an entity at an edge keeps its context.
_USUAL_STRIDE = 128


class EntityParameters(TextParameters, frozen=True):
    stride: Annotated[int, msgspec.Meta(ge=0)] | None = None
    aggregation_strategy: Literal["none", "simple", "first", "average", "max"] = "simple"
    ignore_labels: frozenset[str] = frozenset({"O"})


class _Postprocessor(TokenClassificationPipeline):
    """The pipeline's last step alone. Its constructor would move the model, and takes no other engine's."""

    def __init__(self, network: Any, tokenizer: Any) -> None:
        self.model = network
        self.tokenizer = tokenizer


class TokenClassification(WindowedTask):
    outputs = (TensorSpec("entities", "BYTES", [-1], holds_json=True),)
    declared_parameters = EntityParameters
    _stride_parameter = "stride"
    _pads_last_window = True  # As the pipeline does, which matters to a model that mixes padding in.

    def __init__(self, source: Pretrained) -> None:
        super().__init__(source, AutoModelForTokenClassification)
        self._pipeline: Any = _Postprocessor(self.network, self._tokenizer)

    def _splits(self, inputs: Tensors, parameters: Parameters) -> Iterator[Split]:
        stride = min(_USUAL_STRIDE, self._max_tokens // 4) if parameters["stride"] is None else parameters["stride"]
        for text in tensors.texts(inputs, "text"):
            yield Split((text,), 0, self._max_tokens, stride)

    def _answers(self, rows: Sequence[Sequence[Window]], parameters: Parameters) -> Tensors:
        strategy = AggregationStrategy(parameters["aggregation_strategy"])
        found = (
            self._pipeline.postprocess(list(map(_as_pipeline_output, windows)), strategy, parameters["ignore_labels"])
            for windows in rows
        )
        return {"entities": tensors.strings(orjson.dumps(entities, default=float) for entities in found)}


def _as_pipeline_output(window: Window) -> dict[str, Any]:
    tokens, logits = window
    return {
        "sentence": tokens["split"].texts[0],
        "logits": torch.from_numpy(logits)[None],
        "input_ids": [tokens["input_ids"]],
        "offset_mapping": [tokens["encoding"].offsets],
        "special_tokens_mask": torch.tensor([tokens["encoding"].special_tokens_mask]),
    }
