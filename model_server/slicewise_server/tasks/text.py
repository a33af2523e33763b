"""The base of text tasks: tokenising, truncating and padding."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from slicewise_server import tensors
from slicewise_server.errors import BadRequestError, LoadError
from slicewise_server.piece import Piece
from slicewise_server.tasks.pretrained import Pretrained, can_pad
from slicewise_server.tasks.task import Parameters, Task
from slicewise_server.tensors import Tensors, TensorSpec

Tokens = dict[str, Any]

# Text beyond this many characters for each token of the limit is dropped unread, sparing the tokenizer megabytes.
_CHARACTERS_PER_TOKEN = 256

_TYPICAL_TOKENS = 128


class TextTask(Task):
    """Each row is a piece. Clients that tokenise for themselves may send `input_ids` in place of `text`."""

    inputs: Sequence[TensorSpec] = (TensorSpec("text", "BYTES", [-1]),)
    takes_token_ids = True

    def __init__(self, source: Pretrained, model: Any, max_tokens: int | None = None) -> None:
        self._tokenizer = tokenizer = source.part(AutoTokenizer)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise LoadError(f"{source.settings.shown_uri} has no tokenizer files")
        config = model.config
        self.network = model
        self._engine = source.engine
        if max_tokens:
            self._max_tokens = min(max_tokens, source.positions(model, unstated=max_tokens))
        else:
            self._max_tokens = min(tokenizer.model_max_length, source.positions(model))
        self._runner = source.engine.runner(self._forward)
        self._fields = list(tokenizer("a"))
        self._can_pad = can_pad(tokenizer, config)
        self.max_batch_rows = None if self._can_pad else 1
        self._vocabulary_size: int = config.get_text_config().vocab_size
        # 0 for a model that looks no token types up.
        self._token_types: int = getattr(config, "type_vocab_size", None) or 0
        self._token_inputs = (
            TensorSpec("input_ids", "INT64", [-1, -1], range(self._vocabulary_size)),
            TensorSpec("attention_mask", "INT64", [-1, -1], range(2), optional=True),
            TensorSpec("token_type_ids", "INT64", [-1, -1], range(self._token_types or 1), optional=True),
        )

    @abstractmethod
    def _forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        """From padded tokens to tensors with one row each."""

    def check(self, inputs: Tensors) -> int:
        if "input_ids" not in inputs or not self.takes_token_ids:
            return super().check(inputs)
        tensors.check(inputs, self._token_inputs)
        for name, array in inputs.items():
            if array.shape != inputs["input_ids"].shape:
                raise BadRequestError(f"input {name!r} must have the shape of 'input_ids'")
        return tensors.count_rows(inputs)

    def examples(self) -> Iterator[list[Piece]]:
        for rows, length in self._engine.with_max_rows(self.max_batch_rows or 2**31).warm_shapes(self._max_tokens):
            yield [self._filler(length)] * rows

    def sample(self) -> Piece:
        return self._filler(min(_TYPICAL_TOKENS, self._max_tokens))

    def _filler(self, length: int) -> Piece:
        return self._piece(dict(self._tokenizer("a " * length, truncation=True, max_length=length)))

    def prepare(self, inputs: Tensors, parameters: Parameters, max_rows: int) -> list[Piece]:
        if "input_ids" in inputs:
            return [self._piece(self._unpadded(inputs, row)) for row in range(len(inputs["input_ids"]))]
        return self._tokenised(parameters, tensors.texts(inputs, "text"))

    def batch(self, payloads: Sequence[Tokens]) -> Tensors:
        length = max(len(tokens["input_ids"]) for tokens in payloads)
        if self._can_pad:
            length = self._engine.padded_length(length, self._max_tokens)
        batch = {name: np.zeros((len(payloads), length), np.int64) for name in self._fields}
        batch["input_ids"].fill(self._tokenizer.pad_token_id or 0)
        # On the right, whatever the tokenizer prefers: padding on the left shifts absolute positions.
        for name, array in batch.items():
            for row, tokens in zip(array, payloads, strict=True):
                row[: len(tokens[name])] = tokens[name]
        return batch

    def run(self, payloads: Sequence[Tokens]) -> list[Any]:
        outputs = self._runner(self.batch(payloads))
        return [tensors.cut(outputs, row, row + 1) for row in range(len(payloads))]

    def finish(self, results: Sequence[Any]) -> Tensors:
        return tensors.join(results)

    def _tokenised(self, parameters: Parameters, *columns: list[str], **options: Any) -> list[Piece]:
        may_truncate = parameters.get("truncate", True)
        if not isinstance(may_truncate, bool):
            raise BadRequestError("the parameter 'truncate' must be true or false")
        cut = ([text[: self._max_tokens * _CHARACTERS_PER_TOKEN] for text in column] for column in columns)
        # One token over the limit is enough to know that a text is too long.
        encoded = self._tokenizer(*cut, truncation=True, max_length=self._max_tokens + (not may_truncate), **options)
        return [self._piece(dict(zip(encoded, row, strict=True))) for row in zip(*encoded.values(), strict=True)]

    def _unpadded(self, inputs: Tensors, row: int) -> Tokens:
        ids = inputs["input_ids"][row]
        given = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        given |= {name: array[row] for name, array in inputs.items()}
        return {name: values[given["attention_mask"] == 1] for name, values in given.items()}

    def _piece(self, tokens: Tokens) -> Piece:
        length = len(tokens["input_ids"])
        if not 0 < length <= self._max_tokens:
            raise BadRequestError(f"each row of 'text' or 'input_ids' must have from 1 to {self._max_tokens} tokens")
        self._check_indices(tokens)
        return Piece(tokens, length=length)

    def _check_indices(self, tokens: Tokens) -> None:
        """A tokenizer may know more than its model, and on a GPU an index out of range breaks the device."""
        if (largest := int(max(tokens["input_ids"]))) >= self._vocabulary_size:
            token = self._tokenizer.convert_ids_to_tokens(largest)
            raise BadRequestError(f"the text holds the token {token!r}, for which the model has no embedding")
        if "token_type_ids" not in tokens or not self._token_types:
            return
        if self._token_types == 1:  # The model was trained without types, whatever its tokenizer makes of a pair.
            tokens["token_type_ids"] = [0] * len(tokens["input_ids"])
        elif max(tokens["token_type_ids"]) >= self._token_types:
            raise BadRequestError(f"the text needs more token types than the model's {self._token_types}")
