"""The layers that sentence-transformers puts after a transformer, read from the files that it saves."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from slicewise_server.errors import LoadError

# Each takes the token vectors, and a mask of shape (rows, tokens, 1). Padding is on the right.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda vectors, mask: _at(vectors, mask.argmax(1)),
    "max": lambda vectors, mask: vectors.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": lambda vectors, mask: _weighted_mean(vectors, mask),
    "mean_sqrt_len_tokens": lambda vectors, mask: _weighted_mean(vectors, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda vectors, mask: _weighted_mean(vectors, mask * torch.ones_like(mask).cumsum(1)),
    "lasttoken": lambda vectors, mask: _at(vectors, mask.cumsum(1).argmax(1)),
}
_OLD_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


def _at(vectors: Tensor, places: Tensor) -> Tensor:
    return vectors.take_along_dim(places.unsqueeze(1), 1).squeeze(1)


def _weighted_mean(vectors: Tensor, weights: Tensor) -> Tensor:
    return (vectors * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def activation(dotted_name: str) -> nn.Module:
    """Only torch's own: the name comes from the model's files, and must not choose what to import."""
    name = dotted_name.rpartition(".")[2]
    if name != "Identity" and name not in nn.modules.activation.__all__:
        raise LoadError(f"the model asks for the activation {dotted_name}, which is not one of torch's")
    module: nn.Module = getattr(nn, name)()
    return module


class SentenceHead(nn.Module):
    """A model without sentence-transformers' files gets mean pooling, as it would there."""

    def __init__(self, folder: Path, *, allow_pickle: bool) -> None:
        super().__init__()
        self.transformer = folder
        self.includes_prompt = True
        self._poolings = ["mean"]
        self._layers: list[Callable[[Tensor], Tensor]] = []
        self._dense = nn.ModuleList()
        for module in read_json(folder / "modules.json"):
            kind, path = module["type"].rpartition(".")[2], folder / module["path"]
            if kind == "Transformer":
                self.transformer = path
            elif kind == "Pooling":
                self._read_pooling(read_json(path / "config.json"))
            elif kind == "Dense":
                self._read_dense(path, allow_pickle)
            elif kind == "Normalize":
                self._layers.append(nn.functional.normalize)
            else:
                raise LoadError(f"the sentence-transformers module {module['type']} needs a handler")

    def forward(self, vectors: Tensor, mask: Tensor) -> Tensor:
        vectors, mask = vectors.float(), mask.unsqueeze(-1).float()
        pooled = torch.cat([_POOLINGS[name](vectors, mask) for name in self._poolings], -1)
        for layer in self._layers:
            pooled = layer(pooled)
        return pooled

    def _read_pooling(self, config: dict[str, Any]) -> None:
        modes = config.get("pooling_mode") or [
            name for flag, name in _OLD_FLAGS.items() if config.get(f"pooling_mode_{flag}")
        ]
        self._poolings = [modes] if isinstance(modes, str) else modes
        self.includes_prompt = config.get("include_prompt", True)
        if not self._poolings or not set(self._poolings) <= _POOLINGS.keys():
            raise LoadError(f"the model's pooling is missing or unknown: {self._poolings}")

    def _read_dense(self, folder: Path, allow_pickle: bool) -> None:
        config, safe = read_json(folder / "config.json"), folder / "model.safetensors"
        if not safe.exists() and not allow_pickle:
            raise LoadError(f"{folder.name} has no .safetensors weights; pickled ones need allowPickle")
        weights = load_file(safe) if safe.exists() else torch.load(folder / "pytorch_model.bin", "cpu")
        linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        linear.load_state_dict({name.removeprefix("linear."): value for name, value in weights.items()})
        self._dense.append(linear)
        self._layers += [linear, activation(config.get("activation_function", "Tanh"))]
