"""The options of a run, which the runner passes to each step's process in an environment variable."""

import os
from pathlib import Path
from typing import Self

import msgspec

_VARIABLE = "SLICEWISE_GPU_RUN"


class Options(msgspec.Struct, frozen=True):
    device: str
    output: Path
    models: Path
    server_flags: list[str]
    step: str = ""

    @property
    def is_rehearsal(self) -> bool:
        return self.device == "cpu"

    @property
    def rows_file(self) -> Path:
        return self.output / f"{self.step}.jsonl"

    @property
    def card_file(self) -> Path:
        return self.output / "card.json"

    def environment(self) -> dict[str, str]:
        return {_VARIABLE: msgspec.json.encode(self, enc_hook=str).decode(), "SLICEWISE_TEST_DEVICE": self.device}

    @classmethod
    def inherited(cls) -> Self:
        return msgspec.json.decode(os.environ[_VARIABLE], type=cls, dec_hook=lambda kind, text: kind(text))


class Card(msgspec.Struct, frozen=True):
    """What the first step measured, and later steps compare themselves with."""

    memory_bytes: int
    bytes_per_second: float

    @classmethod
    def read(cls, options: Options) -> Self:
        return msgspec.json.decode(options.card_file.read_bytes(), type=cls)
