"""Named entities, as transformers' pipeline gives them with its `simple` aggregation."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
import orjson
from transformers import AutoModelForTokenClassification

from slicewise_server import tensors
from slicewise_server.engines.encoder_runner import LOGITS
from slicewise_server.errors import LoadError, RequestError
from slicewise_server.piece import Piece
from slicewise_server.tasks import networks, probes
from slicewise_server.tasks.pretrained import Pretrained
from slicewise_server.tasks.task import Parameters
from slicewise_server.tasks.text import TextTask, Tokens
from slicewise_server.tensors import Tensors, TensorSpec


class TokenClassification(TextTask):
    outputs = (TensorSpec("entities", "BYTES", [-1], holds_json=True),)
    takes_token_ids = False
    finishes_slowly = True

    def __init__(self, source: Pretrained) -> None:
        super().__init__(source, networks.load(source, AutoModelForTokenClassification, probes.of_text))
        if not self._tokenizer.is_fast:
            raise LoadError("token classification needs a tokenizer that reports offsets")

    def prepare(self, inputs: Tensors, parameters: Parameters, max_rows: int) -> list[Piece]:
        texts = tensors.texts(inputs, "text")
        pieces = self._tokenised(parameters, texts, return_offsets_mapping=True, return_special_tokens_mask=True)
        for piece, text in zip(pieces, texts, strict=True):
            piece.payload["text"] = text
        return pieces

    def _forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        logits = self.network(**batch).logits
        score, index = logits.float().softmax(-1).max(-1)
        return {"index": index, "score": score, LOGITS: logits}

    def _split(self, outputs: Tensors, payloads: Sequence[Tokens]) -> list[Any]:
        return list(zip(payloads, super()._split(outputs, payloads), strict=True))

    def finish(self, results: Sequence[tuple[Tokens, Tensors]]) -> Tensors:
        return {"entities": tensors.strings(orjson.dumps(list(self._entities(*result))) for result in results)}

    def _entities(self, tokens: Tokens, outputs: Tensors) -> Iterator[dict[str, Any]]:
        spans: list[tuple[str, list[int]]] = []
        for place in compress(range(len(tokens["input_ids"])), np.logical_not(tokens["special_tokens_mask"])):
            label = self.network.config.id2label[int(outputs["index"][0, place])]
            kind = label[2:] if label.startswith(("B-", "I-")) else label
            if not spans or spans[-1][0] != kind or label.startswith("B-"):
                spans.append((kind, []))
            spans[-1][1].append(place)
        for kind, places in spans:
            if not np.isfinite(score := outputs["score"][0, places].mean()):
                raise RequestError("the model's scores hold NaN or infinity")
            if kind != "O":
                start, end = tokens["offset_mapping"][places[0]][0], tokens["offset_mapping"][places[-1]][1]
                word = self._tokenizer.convert_tokens_to_string([self._token(tokens, place) for place in places])
                yield {"entity_group": kind, "score": float(score), "word": word, "start": start, "end": end}

    def _token(self, tokens: Tokens, place: int) -> str:
        if (token := tokens["input_ids"][place]) == self._tokenizer.unk_token_id:
            return str(tokens["text"][slice(*tokens["offset_mapping"][place])])
        return str(self._tokenizer.convert_ids_to_tokens(token))
