"""Scoring texts against a query, as sentence-transformers' CrossEncoder does."""

from typing import Any

from transformers import AutoModelForSequenceClassification

from slicewise_server import tensors
from slicewise_server.engines.encoder_runner import LOGITS
from slicewise_server.errors import BadRequestError, LoadError
from slicewise_server.piece import Piece
from slicewise_server.tasks import networks, probes
from slicewise_server.tasks.pretrained import Pretrained
from slicewise_server.tasks.sentence_modules import activation
from slicewise_server.tasks.task import Parameters
from slicewise_server.tasks.text import TextTask
from slicewise_server.tensors import Tensors, TensorSpec


class Reranking(TextTask):
    inputs = (TensorSpec("query", "BYTES", [-1]), TensorSpec("text", "BYTES", [-1]))
    outputs = (TensorSpec("score", "FP32", [-1]),)

    def __init__(self, source: Pretrained) -> None:
        super().__init__(source, networks.load(source, AutoModelForSequenceClassification, probes.of_text))
        config = self.network.config
        if config.num_labels != 1:
            raise LoadError(f"a reranker gives one score, but this model has {config.num_labels} labels")
        stated = getattr(config, "sentence_transformers", {}).get("activation_fn")
        self._activation = activation(
            stated or getattr(config, "sbert_ce_default_activation_function", None) or "Sigmoid"
        )

    def check(self, inputs: Tensors) -> int:
        if "input_ids" in inputs:
            return super().check(inputs)
        tensors.check(inputs, self.inputs)
        rows = tensors.count_rows({"text": inputs["text"]})
        if len(inputs["query"]) not in (1, rows):
            raise BadRequestError("input 'query' must have one row, or one for each text")
        return rows

    def prepare(self, inputs: Tensors, parameters: Parameters, max_rows: int) -> list[Piece]:
        if "input_ids" in inputs:
            return super().prepare(inputs, parameters, max_rows)
        queries, texts = tensors.texts(inputs, "query"), tensors.texts(inputs, "text")
        return self._tokenised(parameters, queries * (len(texts) // len(queries)), texts)

    def _forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        logits = self.network(**batch).logits
        return {"score": self._activation(logits.float())[:, 0], LOGITS: logits}
