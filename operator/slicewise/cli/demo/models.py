"""The demo's model, and new versions of it."""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

from slicewise.local.errors import ClusterError

_REPOSITORY = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_WEIGHTS, _CONFIG = "model.safetensors", "config.json"
URI = f"hf://{_REPOSITORY}"


def download() -> Path:
    try:
        return Path(snapshot_download(_REPOSITORY, allow_patterns=["*.json", "*.txt", _WEIGHTS], ignore_patterns="*/*"))
    except Exception as error:  # The hub's client lets those of its HTTP library through.
        raise ClusterError(f"cannot download {URI}: {error}") from error


def copy(original: Path, folder: Path) -> str:
    """The same weights, published again."""
    folder.mkdir(parents=True)
    for file in original.iterdir():
        (folder / file.name).symlink_to(file.resolve())
    return f"file://{folder}"


def corrupt(original: Path, folder: Path) -> str:
    """A version whose rarer words have overflowed to NaN. It loads and passes its probes; only traffic shows it."""
    uri = copy(original, folder)
    tensors = load_file(original / _WEIGHTS)
    tensors["distilbert.embeddings.word_embeddings.weight"][10_000:] = np.nan
    (folder / _WEIGHTS).unlink()  # It is a link into the user's cache, which must not be written through.
    save_file(tensors, folder / _WEIGHTS, metadata={"format": "pt"})
    return uri


def mislabel(original: Path, folder: Path) -> str:
    """A version whose labels have changed places. It is as quick and as sure as ever, and always wrong."""
    uri, config = copy(original, folder), json.loads((original / _CONFIG).read_text())
    labels = list(config["id2label"].values())[::-1]
    config |= {"id2label": dict(enumerate(labels)), "label2id": {label: place for place, label in enumerate(labels)}}
    (folder / _CONFIG).unlink()
    (folder / _CONFIG).write_text(json.dumps(config))
    return uri
