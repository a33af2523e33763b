"""Text embeddings, as sentence-transformers' `encode` gives them."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec
import numpy as np
from transformers import AutoConfig, AutoModel, AutoModelForTextEncoding

from slicewise_server.piece import Piece
from slicewise_server.tasks import networks, probes
from slicewise_server.tasks.pretrained import Pretrained
from slicewise_server.tasks.sentence_modules import SentenceHead, read_json
from slicewise_server.tasks.task import Parameters
from slicewise_server.tasks.text import TextParameters, TextTask
from slicewise_server.tensors import TensorSpec


class EmbeddingParameters(TextParameters, frozen=True):
    prompt_name: str | None = None
    prompt: str | None = None
    normalize: bool | None = None
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None


class Embedding(TextTask):
    declared_parameters = EmbeddingParameters

    def __init__(self, source: Pretrained) -> None:
        self._head = SentenceHead(source.folder, allow_pickle=source.settings.allow_pickle).to(source.engine.device)
        general = read_json(source.folder / "config_sentence_transformers.json")
        source = replace(source, folder=self._head.transformer)
        own = read_json(source.folder / "sentence_bert_config.json")
        is_t5 = "t5" in source.part(AutoConfig).model_type
        model = networks.load(
            source, AutoModelForTextEncoding if is_t5 else AutoModel, probes.of_text, unused=("pooler.",)
        )
        super().__init__(source, model, own.get("max_seq_length"))
        self._lowers = own.get("do_lower_case", False)
        self._prompt = (general.get("prompts") or {}).get(general.get("default_prompt_name")) or ""
        self._unpooled = 0
        if self._prompt and not self._head.includes_prompt:
            ids = self._tokenizer(self._prompt)["input_ids"]
            self._unpooled = len(ids) - (ids[-1] in self._tokenizer.all_special_ids)
        (example,) = self.run([piece.payload for piece in self._tokenised({}, ["a"])])
        self.outputs = (TensorSpec("embedding", "FP32", [-1, np.size(example["embedding"])]),)

    def _tokenised(self, parameters: Parameters, *columns: list[str], **options: Any) -> list[Piece]:
        texts = [self._prompt + text for text in columns[0]]
        return super()._tokenised(parameters, [text.lower() for text in texts] if self._lowers else texts, **options)

    def _forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        pooled = batch["attention_mask"].clone()
        pooled[:, : self._unpooled] = 0
        return {"embedding": self._head(self.network(**batch)[0], pooled)}
