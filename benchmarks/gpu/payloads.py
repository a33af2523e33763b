"""The requests that encoders are measured with. Each is one full batch, in the v2 protocol's binary form."""

import io
import json
import struct
from dataclasses import dataclass

import numpy as np
from PIL import Image

from benchmarks.gpu.catalog import Model
from benchmarks.gpu.options import Options

TEXT_TOKENS = 128
_SPECIAL_TOKENS = 5


@dataclass(frozen=True)
class Payload:
    rows: int
    body: bytes
    headers: dict[str, str]


def batch_rows(options: Options) -> int:
    """32 is the server's default for a batch."""
    return 2 if options.is_rehearsal else 32


def image_side(options: Options) -> int:
    return 32 if options.is_rehearsal else 224


def token_ids(model: Model, rows: int, tokens: int = TEXT_TOKENS) -> Payload:
    ids = _random_ids(model, rows, tokens)
    ids[:, [0, -1]] = 2, 3  # [CLS] and [SEP], without which the server takes the ids for another tokenizer's.
    return _payload("input_ids", "INT64", [rows, tokens], ids.astype("<i8").tobytes())


def texts(model: Model, rows: int, tokens: int = TEXT_TOKENS) -> Payload:
    # The tokenizer adds [CLS] and [SEP].
    sentences = [" ".join(f"w{index}" for index in row) for row in _random_ids(model, rows, tokens - 2)]
    return _strings("text", [sentence.encode() for sentence in sentences])


def images(rows: int, side: int) -> Payload:
    """Enlarged noise makes a JPEG about as large as a photograph's."""
    files = []
    for noise in np.random.default_rng(0).integers(256, size=(rows, 28, 28, 3), dtype=np.uint8):
        file = io.BytesIO()
        Image.fromarray(noise).resize((side, side)).save(file, "JPEG")
        files.append(file.getvalue())
    return _strings("image", files)


def _random_ids(model: Model, rows: int, tokens: int) -> np.ndarray:
    return np.random.default_rng(0).integers(_SPECIAL_TOKENS, model.config["vocab_size"], size=(rows, tokens))


def _strings(name: str, values: list[bytes]) -> Payload:
    return _payload(name, "BYTES", [len(values)], b"".join(struct.pack("<I", len(value)) + value for value in values))


def _payload(name: str, datatype: str, shape: list[int], data: bytes) -> Payload:
    tensor = {"name": name, "datatype": datatype, "shape": shape, "parameters": {"binary_data_size": len(data)}}
    head = json.dumps({"inputs": [tensor]}).encode()
    return Payload(shape[0], head + data, {"Inference-Header-Content-Length": str(len(head))})
