"""The base of text tasks: tokenising, truncating and padding."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from typing import Any

import msgspec
import numpy as np
from transformers import AutoTokenizer

from slicewise_server import tensors
from slicewise_server.engines.buckets import Shape
from slicewise_server.engines.encoder_runner import EncoderRunner
from slicewise_server.errors import BadRequestError, LoadError
from slicewise_server.piece import Piece
from slicewise_server.tasks.pretrained import Pretrained, can_pad
from slicewise_server.tasks.task import Parameters, Task
from slicewise_server.tensors import Tensors, TensorSpec

Tokens = dict[str, Any]

# Text beyond this many characters for each token of the limit is dropped unread, sparing the tokenizer megabytes.
_CHARACTERS_PER_TOKEN = 256

_TYPICAL_TOKENS = 128
# Room for a word beside the special tokens.
_FEWEST_TOKENS = 4


class TextParameters(msgspec.Struct, frozen=True):
    truncate: bool = True
    """If false, a text that is too long is refused and not cut."""


class TextTask(Task):
    """Each row is a piece. Clients that tokenise for themselves may send `input_ids` in place of `text`."""

    inputs: Sequence[TensorSpec] = (TensorSpec("text", "BYTES", [-1]),)
    declared_parameters: type[msgspec.Struct] = TextParameters
    takes_token_ids = True

    def __init__(self, source: Pretrained, model: Any, max_tokens: int | None = None) -> None:
        self._tokenizer = tokenizer = source.part(AutoTokenizer)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise LoadError(f"{source.settings.shown_uri} has no tokenizer files")
        config = model.config
        self.network = model
        if max_tokens:
            self._max_tokens = min(max_tokens, source.positions(model, unstated=max_tokens))
        else:
            self._max_tokens = min(tokenizer.model_max_length, source.positions(model))
        self._padding = dict.fromkeys(tokenizer("a"), 0) | {"input_ids": tokenizer.pad_token_id or 0}
        pads = can_pad(tokenizer, config)
        self.max_batch_rows = None if pads else 1
        self._engine = source.engine if pads else source.engine.with_max_rows(1)
        may_capture = pads and not source.settings.trust_remote_code
        self._runner = EncoderRunner(self._engine, self._forward, model, may_capture=may_capture)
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

    def enable_fast_paths(self) -> None:
        self._runner.enable_fast_paths(
            self._random_batch, Shape(self._engine.max_rows, self._max_tokens), self._padding
        )
        self.overlaps = self._runner.overlaps
        self.compile_failure = self._runner.compile_failure

    def _random_batch(self, shape: Shape, seed: int) -> Tensors:
        """Random words between the tokenizer's special tokens. Every second row has half the length."""
        generator = np.random.default_rng(seed)
        specials = self._tokenizer.all_special_ids
        known = min(self._vocabulary_size, self._tokenizer.vocab_size)
        templates = [
            self._tokenizer("a " * length, truncation=True, max_length=length, return_special_tokens_mask=True)
            for length in (shape.length, max(shape.length // 2, min(shape.length, _FEWEST_TOKENS)))
        ]
        rows = []
        for template in islice(cycle(templates), shape.rows):
            words = generator.integers(known, size=len(template["input_ids"]))
            is_kept = np.logical_or(template["special_tokens_mask"], np.isin(words, specials))
            rows.append(dict(template) | {"input_ids": np.where(is_kept, template["input_ids"], words)})
        return self.batch([self._piece(tokens).payload for tokens in rows])

    def examples(self) -> Iterator[list[Piece]]:
        for rows, length in self._engine.warm_shapes(self._max_tokens):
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
        batch = {name: np.full((len(payloads), length), value, np.int64) for name, value in self._padding.items()}
        # On the right, whatever the tokenizer prefers: padding on the left shifts absolute positions.
        for name, array in batch.items():
            for row, tokens in zip(array, payloads, strict=True):
                row[: len(tokens[name])] = tokens[name]
        return batch

    def run(self, payloads: Sequence[Tokens]) -> list[Any]:
        return self._split(self._runner(self.batch(payloads)), payloads)

    def launch(self, payloads: Sequence[Tokens]) -> Callable[[], list[Any]]:
        wait = self._runner.launch(self.batch(payloads))
        return lambda: self._split(wait(), payloads)

    def _split(self, outputs: Tensors, payloads: Sequence[Tokens]) -> list[Any]:
        return [tensors.cut(outputs, row, row + 1) for row in range(len(payloads))]

    def finish(self, results: Sequence[Any]) -> Tensors:
        return tensors.join(results)

    def _tokenised(self, parameters: Parameters, *columns: list[str], **options: Any) -> list[Piece]:
        may_truncate = parameters["truncate"]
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
