"""The base of tasks that read a text of any length, in windows that overlap. Each window is a piece."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slicewise_server.errors import BadRequestError, LoadError, OptionError, RequestError
from slicewise_server.piece import Piece
from slicewise_server.tasks.checkpoints import networks, probes
from slicewise_server.tasks.checkpoints.pretrained import Pretrained
from slicewise_server.tasks.task import Parameters
from slicewise_server.tasks.text.text_task import TextTask, Tokens
from slicewise_server.tasks.text.truncation import count_tokens
from slicewise_server.tensors import Array, Tensors

# What one request may cost. A token takes about 300 bytes until the request is answered.
MAX_WINDOWS = 4096
MAX_TOKENS = 2**20

Window = tuple[Tokens, Array]
"""A window's tokens, and the model's logits for each of them."""


@dataclass(frozen=True)
class Split:
    """How one row is cut into windows."""

    texts: tuple[str, ...]
    long_text: int
    """The place in `texts` of the one that is cut. The other is in every window."""
    length: int
    stride: int
    """How many tokens a window shares with the one before it."""


class WindowedTask(TextTask):
    takes_token_ids = False
    finishes_slowly = True
    _stride_parameter: str
    _pads_last_window = False

    def __init__(self, source: Pretrained, auto_class: Any) -> None:
        super().__init__(source, networks.load(source, auto_class, probes.of_text))
        if not self._tokenizer.is_fast:
            raise LoadError("the task needs a tokenizer that reports offsets, and the model's does not")

    @abstractmethod
    def _splits(self, inputs: Tensors, parameters: Parameters) -> Iterator[Split]:
        """One for each row."""

    @abstractmethod
    def _answers(self, rows: Sequence[Sequence[Window]], parameters: Parameters) -> Tensors:
        """From the windows of each row to a request's outputs."""

    def prepare(self, inputs: Tensors, parameters: Parameters, max_rows: int) -> list[Piece]:
        pieces: list[Piece] = []
        tokens = 0
        for split in self._splits(inputs, parameters):
            count, length = self._measured(split)
            tokens += count * length
            if len(pieces) + count > MAX_WINDOWS or tokens > MAX_TOKENS:
                raise BadRequestError(
                    f"a request may have {MAX_WINDOWS:,} windows and {MAX_TOKENS:,} tokens in them; "
                    f"send less text at once, or lower {self._stride_parameter!r}"
                )
            pieces += self._windows(split, parameters, is_long=count > 1)
        return pieces

    def _measured(self, split: Split) -> tuple[int, int]:
        """How many windows there will be, and how long. The tokenizer panics if they cannot move on."""
        counts = [count_tokens(self._tokenizer, text) for text in split.texts]
        whole = sum(counts) + self._tokenizer.num_special_tokens_to_add(pair=len(counts) > 1)
        if whole <= split.length:
            return 1, whole
        room = split.length - (whole - counts[split.long_text])
        if room <= 0:
            raise BadRequestError(f"a window of {split.length} tokens has no room left for the text that is searched")
        if split.stride >= room:
            raise OptionError(self._stride_parameter, f"must be below {room}, the room that a window has for the text")
        return 1 + math.ceil((whole - split.length) / (room - split.stride)), split.length

    def _windows(self, split: Split, parameters: Parameters, *, is_long: bool) -> Iterator[Piece]:
        encoded = self._tokenizer(
            *split.texts,
            truncation=("only_first", "only_second")[split.long_text],
            max_length=split.length,
            stride=split.stride if is_long else 0,
            padding=self._pads_last_window and self.max_batch_rows != 1,
            return_overflowing_tokens=True,
        )
        for place, encoding in enumerate(encoded.encodings):
            tokens = {name: encoded[name][place] for name in self._padding}
            context = {"encoding": encoding, "split": split, "parameters": parameters, "is_first": not place}
            yield self._piece(tokens | context)

    def _forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {"token_logits": networks.main_output(self.network(**batch)).float()}

    def _split(self, outputs: Tensors, payloads: Sequence[Tokens]) -> list[Window]:
        rows = zip(payloads, outputs["token_logits"], strict=True)
        return [(tokens, logits[: len(tokens["input_ids"])]) for tokens, logits in rows]

    def finish(self, results: Sequence[Window]) -> Tensors:
        rows: list[list[Window]] = []
        for tokens, logits in results:
            if np.isnan(logits).any() or np.isposinf(logits).any():
                raise RequestError("the model's scores hold NaN or infinity")
            if tokens["is_first"]:
                rows.append([])
            rows[-1].append((tokens, logits))
        return self._answers(rows, results[0][0]["parameters"])
