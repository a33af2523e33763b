"""Text classification, with the answers of transformers' pipeline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from slicewise_server.engines.device import move
from slicewise_server.errors import BadRequestError, LoadError
from slicewise_server.piece import Piece
from slicewise_server.tensors import Tensors, TensorSpec, strings

# No token is this long, so cutting a text here changes no answer, and spares the tokenizer megabytes.
_CHARACTERS_PER_TOKEN = 256


class TextClassification:
    inputs = (TensorSpec("text", "BYTES", [-1]),)
    outputs = (TensorSpec("label", "BYTES", [-1]), TensorSpec("score", "FP32", [-1]))

    def __init__(self, folder: Path, device: torch.device) -> None:
        if not any(folder.glob("*.safetensors")):
            raise LoadError(f"{folder} has no .safetensors weights; pickled weights can run code and are not loaded")
        model, report = AutoModelForSequenceClassification.from_pretrained(
            folder, dtype="auto", use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):
            raise LoadError(f"the weights lack {', '.join(missing[:4])}, so the model would answer at random")
        self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids):
            raise LoadError(f"{folder} has no tokenizer files")
        self._model, self._device, config = model.to(device).eval(), device, model.config
        self._labels = config.id2label
        self._independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
        self._is_regression = config.problem_type == "regression"
        self._max_tokens = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 512))
        self._can_pad = self._tokenizer.pad_token_id is not None and config.pad_token_id is not None

    def example(self) -> Tensors:
        return {"text": strings(["a", "a a a a"])}

    def prepare(self, inputs: Tensors, max_rows: int) -> list[Piece]:
        try:
            texts = [text.decode()[: self._max_tokens * _CHARACTERS_PER_TOKEN] for text in inputs["text"].flat]
        except UnicodeDecodeError as error:
            raise BadRequestError(f"input 'text' is not UTF-8: {error}") from None
        encoded = self._tokenizer(texts, truncation=True, max_length=self._max_tokens)
        rows = [dict(zip(encoded.keys(), values, strict=True)) for values in zip(*encoded.values(), strict=True)]
        return [Piece(row, group=None if self._can_pad else object(), length=len(row["input_ids"])) for row in rows]

    @torch.inference_mode()
    def run(self, payloads: Sequence[dict[str, list[int]]]) -> list[tuple[str, float]]:
        # On the right, whatever the tokenizer prefers: padding on the left shifts absolute positions.
        batch = self._tokenizer.pad(list(payloads), padding=self._can_pad, padding_side="right", return_tensors="pt")
        scores = self._model(**{name: move(tensor, self._device) for name, tensor in batch.items()}).logits.float()
        if not self._is_regression:
            scores = scores.sigmoid() if self._independent else scores.softmax(-1)
        best, indices = scores.cpu().max(-1)
        return [(self._labels[index], score) for index, score in zip(indices.tolist(), best.tolist(), strict=True)]

    def finish(self, results: Sequence[tuple[str, float]]) -> Tensors:
        labels, scores = zip(*results, strict=True)
        return {"label": strings(labels), "score": np.array(scores, dtype=np.float32)}
