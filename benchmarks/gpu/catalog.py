"""The models of a run, in real shapes and in the toy shapes of a rehearsal. This module does not import torch."""

import hashlib
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.gpu.options import Card, Options

BF16_BYTES = 2
# The margin over a model's weights that the server advises, for activations, a cache and CUDA itself.
_MEMORY_MARGIN = 1.2


@dataclass(frozen=True)
class Model:
    name: str
    architecture: str
    config: dict[str, Any]
    """What differs from the defaults of the architecture's config in transformers."""

    @property
    def is_generative(self) -> bool:
        return self.architecture.endswith("ForCausalLM")

    @property
    def takes_images(self) -> bool:
        return self.architecture.endswith("ForImageClassification")

    def folder(self, options: Options) -> Path:
        return options.models / f"{self.name}-{hashlib.sha256(repr(self).encode()).hexdigest()[:8]}"


def _llama(hidden: int, intermediate: int, layers: int, heads: int, kv_heads: int, **more: Any) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": hidden // heads,
        "vocab_size": 128_256,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
    } | more


def _bert(hidden: int, layers: int, heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": 4 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "vocab_size": vocabulary,
    }


_TOY_LLAMA = _llama(64, 128, 2, 4, 2, vocab_size=512)
# Each has its architecture, its real shape and its toy shape.
_MODELS = {
    "llama-8b": ("LlamaForCausalLM", _llama(4096, 14336, 32, 32, 8), _TOY_LLAMA),
    "llama-1b": ("LlamaForCausalLM", _llama(2048, 8192, 16, 32, 8, tie_word_embeddings=True), _TOY_LLAMA),
    "distilbert": (
        "DistilBertForSequenceClassification",
        {"vocab_size": 30_522},
        {"vocab_size": 512, "dim": 32, "hidden_dim": 64, "n_layers": 1, "n_heads": 2},
    ),
    "resnet-50": (
        "ResNetForImageClassification",
        {"num_labels": 1000},
        {"num_labels": 10, "embedding_size": 8, "hidden_sizes": [16], "depths": [1]},
    ),
    "bert-large": ("BertForSequenceClassification", _bert(1024, 24, 16, 30_522), _bert(32, 1, 2, 512)),
}
NAMES = list(_MODELS)


def model(name: str, options: Options) -> Model:
    architecture, real, toy = _MODELS[name]
    return Model(name, architecture, toy if options.is_rehearsal else real)


def bytes_read_per_step(llama: Model) -> int:
    """A decode step reads each layer's weights and the output head, but only a few rows of the input embedding."""
    config = llama.config
    hidden = config["hidden_size"]
    attention = 2 * hidden * config["head_dim"] * (config["num_attention_heads"] + config["num_key_value_heads"])
    layer = attention + 3 * hidden * config["intermediate_size"] + 2 * hidden
    return BF16_BYTES * (config["num_hidden_layers"] * layer + hidden + hidden * config["vocab_size"])


def kv_bytes_per_token(llama: Model) -> int:
    config = llama.config
    return BF16_BYTES * 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]


def weight_bytes(llama: Model) -> int:
    config = llama.config
    embedding = 0 if config["tie_word_embeddings"] else config["hidden_size"] * config["vocab_size"]
    return bytes_read_per_step(llama) + BF16_BYTES * embedding


def obstacle(wanted: Model, options: Options) -> str | None:
    """Says why this machine cannot have the model. Only the language models are large enough to ask."""
    if not wanted.is_generative or wanted.folder(options).exists():
        return None
    needed = weight_bytes(wanted) * _MEMORY_MARGIN
    options.models.mkdir(parents=True, exist_ok=True)
    room = {"the card": Card.read(options).memory_bytes, str(options.models): shutil.disk_usage(options.models).free}
    for place, available in room.items():
        if available < needed:
            return f"{wanted.name} needs {needed / 1e9:.0f} GB, and {place} has {available / 1e9:.0f}"
    return None


def ensure_written(wanted: Model, options: Options) -> Path:
    """Another process writes the model, so that this one holds none of the card's memory."""
    if not wanted.folder(options).exists():
        subprocess.run([sys.executable, "-m", "benchmarks.gpu.weights", wanted.name], check=True)
    return wanted.folder(options)
