"""Text tasks share this base, which tokenises, truncates and pads."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from functools import cache, partial
from itertools import cycle, islice
from typing import Any

import msgspec
import numpy as np
from transformers import AutoTokenizer

from slicewise_server.core import tensors
from slicewise_server.core.errors import BadRequestError, ForeignTokensError, LoadError, ParameterError
from slicewise_server.core.piece import Piece
from slicewise_server.core.tensors import Tensors, TensorSpec
from slicewise_server.engines.encoders.buckets import Shape
from slicewise_server.engines.encoders.runner import EncoderRunner
from slicewise_server.tasks import memory_estimates
from slicewise_server.tasks.checkpoints import networks
from slicewise_server.tasks.checkpoints.pretrained import Pretrained, can_pad
from slicewise_server.tasks.task import Parameters, Task
from slicewise_server.tasks.text import long_rows
from slicewise_server.tasks.text.truncation import Truncator

log = logging.getLogger(__name__)

Tokens = dict[str, Any]

# The length of the sample that hardware is measured with: a long sentence or a short paragraph.
_TYPICAL_TOKENS = 128
# A token takes this much in the tokenizer's lists, so a long row waits for the model in arrays.
_LISTED_TOKEN_BYTES = 56
_COMPACT_TYPES = {"input_ids": np.int32, "attention_mask": np.int8, "token_type_ids": np.int8}
# The rows that batching is checked on. Some are odd or short, since a few models mix neighbouring tokens.
_CHECKED_LENGTHS = (47, 24, 15, 9, 3, 1)


class BatchingMode(Enum):
    """Which rows may share a batch without changing each other's answers."""

    ANY_LENGTHS = auto()
    EQUAL_LENGTHS = auto()
    NONE = auto()


class TextParameters(msgspec.Struct, frozen=True):
    truncate: bool = True
    """If false, a text that is too long is refused and not cut."""


class TextTask(Task):
    """Each row is a piece. Clients that tokenise for themselves may send `input_ids` in place of `text`."""

    inputs: Sequence[TensorSpec] = (TensorSpec("text", "BYTES", [-1]),)
    declared_parameters: type[msgspec.Struct] = TextParameters
    takes_token_ids = True
    prepare_rows = 32

    def __init__(self, source: Pretrained, model: Any, max_tokens: int | None = None, tokenizer: Any = None) -> None:
        """`max_tokens` and `tokenizer` are for a task whose library has its own."""
        if tokenizer is None:
            tokenizer = source.part(AutoTokenizer)
        self._tokenizer = tokenizer
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise LoadError(f"{source.settings.shown_uri} has no tokenizer files")
        config = model.config.get_text_config()
        self.network = model
        self._remembered = source.settings.remembered
        self._max_tokens = int(min(max_tokens or tokenizer.model_max_length, source.positions(model, max_tokens)))
        self._row_bytes = cache(partial(memory_estimates.of_text, config))
        self._truncator = Truncator(tokenizer, self._max_tokens)
        pads = can_pad(tokenizer, config) and not networks.scales_by_batch(model)
        # The model finds a row's last token, and numbers its positions, by the pad token of its config.
        self._padding = dict.fromkeys(tokenizer("a"), 0) | {"input_ids": config.pad_token_id if pads else 0}
        self._batching = BatchingMode.ANY_LENGTHS if pads else BatchingMode.NONE
        self.max_batch_rows = None if pads else 1
        self._engine = source.engine if pads else source.engine.with_max_rows(1)
        self._runner = EncoderRunner(
            self._engine, self._forward, model, may_capture=not source.settings.trust_remote_code
        )
        # CANINE has no vocabulary: it hashes each character's code point.
        self._vocabulary_size: int = getattr(config, "vocab_size", None) or len(tokenizer)
        # 0 for a model that looks no token types up.
        self._token_types: int = getattr(config, "type_vocab_size", None) or 0
        self._token_inputs = (
            TensorSpec("input_ids", "INT64", [-1, -1]),
            TensorSpec("attention_mask", "INT64", [-1, -1], range(2), optional=True),
            TensorSpec("token_type_ids", "INT64", [-1, -1], range(self._token_types or 1), optional=True),
        )
        marked = tokenizer("a", return_special_tokens_mask=True)
        self._end_tokens = {end: marked["input_ids"][end] for end in (0, -1) if marked["special_tokens_mask"][end]}
        self.detects_foreign_tokens = bool(self._end_tokens)

    @abstractmethod
    def _forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Maps padded tokens to tensors with one row for each text."""

    def check(self, inputs: Tensors) -> int:
        if "input_ids" not in inputs or not self.takes_token_ids:
            return super().check(inputs)
        tensors.check(inputs, self._token_inputs)
        for name, array in inputs.items():
            if array.shape != inputs["input_ids"].shape:
                raise BadRequestError(f"input {name!r} must have the shape of 'input_ids'")
        rows = tensors.count_rows(inputs)
        if inputs["input_ids"].min() < 0 or inputs["input_ids"].max() >= self._vocabulary_size:
            raise ForeignTokensError(f"must be from 0 to {self._vocabulary_size - 1}")
        return rows

    def enable_fast_paths(self) -> None:
        subject = f"batching up to {self._max_tokens} tokens, of {hash(self.network.config.to_json_string())}"
        self._batching = self._remembered(subject, self._safe_batching)
        if self._batching is not BatchingMode.ANY_LENGTHS:
            self._runner.forgo_graphs()
        if self._batching is BatchingMode.NONE:
            self._engine = self._engine.with_max_rows(1)
        self._runner.enable_fast_paths(
            self._random_batch, Shape(self._engine.max_rows, self._max_tokens), self._padding
        )
        self.overlaps = self._runner.overlaps
        self.compile_failure = self._runner.compile_failure

    def _safe_batching(self) -> BatchingMode:
        """Tries the model. Some, such as FNet, ConvBERT and XLNet, mix padding into their answers."""
        if self._batching is BatchingMode.NONE:
            return BatchingMode.NONE
        shrink = min(self._max_tokens / _CHECKED_LENGTHS[0], 1)
        lengths = [round(length * shrink) for length in _CHECKED_LENGTHS]
        if not long_rows.changes_with_length(self.network.config.get_text_config()) and self._answers_as_alone(lengths):
            return BatchingMode.ANY_LENGTHS
        if self._answers_as_alone([lengths[1]] * len(lengths)):
            log.warning("padding changes this model's answers, so only texts of equal length share a batch")
            return BatchingMode.EQUAL_LENGTHS
        log.warning("a batch changes this model's answers, so texts run one at a time")
        return BatchingMode.NONE

    def _answers_as_alone(self, lengths: Sequence[int]) -> bool:
        rows = self._random_rows(lengths, seed=0)
        return self._runner.answers_as_alone(self.batch(rows), [self.batch([row]) for row in rows])

    def _random_batch(self, shape: Shape, seed: int) -> Tensors:
        """Every second row has half the length."""
        lengths = islice(cycle([shape.length, shape.length // 2]), shape.rows)
        return self.batch(self._random_rows(list(lengths), seed))

    def _random_rows(self, lengths: Sequence[int], seed: int) -> list[Tokens]:
        """Returns random words between the tokenizer's special tokens."""
        generator = np.random.default_rng(seed)
        specials = [*self._tokenizer.all_special_ids, self._padding["input_ids"]]
        known = min(self._vocabulary_size, self._tokenizer.vocab_size)
        templates = {length: self._filler(length, return_special_tokens_mask=True).payload for length in set(lengths)}
        rows = []
        for template in (templates[length] for length in lengths):
            words = generator.integers(known, size=len(template["input_ids"]))
            is_kept = np.logical_or(template["special_tokens_mask"], np.isin(words, specials))
            rows.append(template | {"input_ids": np.where(is_kept, template["input_ids"], words)})
        return rows

    def examples(self) -> Iterable[Sequence[Piece]]:
        for rows, length in self._engine.warm_shapes(self._max_tokens):
            yield [self._filler(length)] * rows

    def sample(self) -> Piece:
        return self._filler(min(_TYPICAL_TOKENS, self._max_tokens))

    def _filler(self, length: int, **options: Any) -> Piece:
        length = max(length, self._tokenizer.num_special_tokens_to_add(), 1)
        return self._piece(dict(self._tokenizer("a " * length, truncation=True, max_length=length, **options)))

    def prepare(self, inputs: Tensors, parameters: Parameters, max_rows: int) -> list[Piece]:
        if "input_ids" in inputs:
            return [self._piece(self._own_tokens(inputs, row)) for row in range(len(inputs["input_ids"]))]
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
        """Returns a piece for each text, or for each pair if there are two columns."""
        pieces = []
        for tokens, is_truncated in self._truncator.encode(list(zip(*columns, strict=True)), **options):
            if is_truncated and not parameters.get("truncate", True):
                raise ParameterError(
                    "truncate", f"is false, and a text has more than the model's {self._max_tokens} tokens"
                )
            pieces.append(self._piece(tokens, is_truncated=is_truncated))
        return pieces

    def _own_tokens(self, inputs: Tensors, row: int) -> Tokens:
        """Returns a row of a client's ids, without its padding. Another tokenizer's would lack the special tokens."""
        ids = inputs["input_ids"][row]
        mask = inputs["attention_mask"][row] if "attention_mask" in inputs else np.ones(len(ids), bool)
        ends = {0: mask.argmax(), -1: -1 - mask[::-1].argmax()} if mask.any() else {}
        for end, expected in self._end_tokens.items():
            if ends and ids[ends[end]] != expected:
                token = self._tokenizer.convert_ids_to_tokens(expected)
                raise ForeignTokensError(f"must {'end' if end else 'start'} with {expected}, the model's {token}")
        self._check_length(int(np.count_nonzero(mask)))
        kept = np.flatnonzero(mask)
        tokens = {"attention_mask": np.ones_like(kept), "token_type_ids": np.zeros_like(kept)}
        tokens |= {name: array[row, kept] for name, array in inputs.items()}
        return tokens

    def _piece(self, tokens: Tokens, *, is_truncated: bool = False) -> Piece:
        length = len(tokens["input_ids"])
        self._check_length(length)
        self._check_indices(tokens)
        payload_bytes = length * _LISTED_TOKEN_BYTES
        if length > _TYPICAL_TOKENS:
            compact = {name: np.array(tokens[name], kind) for name, kind in _COMPACT_TYPES.items() if name in tokens}
            tokens |= compact
            payload_bytes = sum(each.nbytes for each in compact.values())
        return Piece(
            tokens,
            group=self._group(length),
            length=length,
            is_truncated=is_truncated,
            payload_bytes=payload_bytes,
            row_bytes=self._row_bytes(length) if self._engine.device.type == "cpu" else 0,
        )

    def _check_length(self, length: int) -> None:
        if not 0 < length <= self._max_tokens:
            raise BadRequestError(f"each row of 'text' or 'input_ids' must have from 1 to {self._max_tokens} tokens")

    def _group(self, length: int) -> object:
        if self._batching is BatchingMode.ANY_LENGTHS:
            return None
        return length if self._batching is BatchingMode.EQUAL_LENGTHS else object()

    def _check_indices(self, tokens: Tokens) -> None:
        """A tokenizer may know more than its model, and on a GPU an index out of range breaks the device."""
        largest = int(max(tokens["input_ids"]))
        if largest >= self._vocabulary_size:
            token = self._tokenizer.convert_ids_to_tokens(largest)
            raise BadRequestError(f"the text holds the token {token!r}, for which the model has no embedding")
        if "token_type_ids" not in tokens or not self._token_types:
            return
        if self._token_types == 1:  # The model was trained without types, whatever its tokenizer makes of a pair.
            tokens["token_type_ids"] = [0] * len(tokens["input_ids"])
        elif max(tokens["token_type_ids"]) >= self._token_types:
            raise BadRequestError(f"the text needs more token types than the model's {self._token_types}")
