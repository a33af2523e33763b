"""Loading a transformers model, with no pickle and no repository code unless the user asked."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from slicewise_server.engines import blocks
from slicewise_server.engines.torch_engine import Engine
from slicewise_server.errors import LoadError
from slicewise_server.settings import Settings

# For a model that states no limit, as those with relative positions do. Most were trained on this many.
_USUAL_POSITIONS = 512


def has_weights(folder: Path, settings: Settings) -> bool:
    return any(folder.glob("*.safetensors")) or (settings.allow_pickle and any(folder.glob("pytorch_model*.bin")))


def ready_graph(folder: Path) -> Path | None:
    """Where Optimum's exports are, and those of `optimize`."""
    return next(filter(Path.is_file, (folder / "model.onnx", folder / "onnx/model.onnx", folder / "model.xml")), None)


def can_pad(tokenizer: Any, config: Any) -> bool:
    """A pad token that was added to the tokenizer alone has no embedding."""
    if tokenizer.pad_token_id is None or getattr(config, "pad_token_id", None) is None:
        return False
    return bool(tokenizer.pad_token_id < config.get_text_config().vocab_size)


def _reserved_positions(network: torch.nn.Module) -> int:
    """RoBERTa and its relatives give padding a row of the position table, and count from the row after it."""
    tables = [module for name, module in network.named_modules() if name.endswith("position_embeddings")]
    padding_rows = [getattr(table, "padding_idx", None) for table in tables]
    return max((row + 1 for row in padding_rows if row is not None), default=0)


@dataclass(frozen=True)
class Pretrained:
    folder: Path
    engine: Engine
    settings: Settings

    def options(self) -> dict[str, Any]:
        if not self.settings.allow_pickle and not any(self.folder.glob("*.safetensors")):
            raise LoadError(
                f"{self.settings.shown_uri} has no .safetensors weights; "
                "pickled weights can run code, and are loaded only with allowPickle (--allow-pickle)"
            )
        return {"use_safetensors": None if self.settings.allow_pickle else True}

    def model(self, auto_class: Any, *, unused: tuple[str, ...] = (), **options: Any) -> Any:
        model = self.unplaced(auto_class, unused=unused, **options)
        return model if "distributed_config" in options else self.engine.place(model)

    def unplaced(self, auto_class: Any, *, unused: tuple[str, ...] = (), **options: Any) -> Any:
        """`unused` are prefixes of weights that the task never reads, and that may be missing."""
        model, report = self.part(
            auto_class, dtype=self.engine.dtype or "auto", output_loading_info=True, **self.options(), **options
        )
        if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
            raise LoadError(f"the weights lack {', '.join(missing[:4])}, so the model would answer at random")
        if getattr(model.config, blocks.PRUNED, False):
            blocks.drop_silent_units(model)
        return model.eval()

    def positions(self, network: object = None, unstated: int = _USUAL_POSITIONS) -> int:
        """The most tokens that the model has positions for. Passing the loaded network saves building an empty one."""
        from transformers import AutoConfig

        config = self.part(AutoConfig)
        stated = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
        if stated <= 0:
            return unstated
        layers = network if isinstance(network, torch.nn.Module) else self._without_weights(config)
        return int(stated) - _reserved_positions(layers)

    def _without_weights(self, config: Any) -> torch.nn.Module:
        from transformers import AutoModel

        auto_class: Any = AutoModel
        network = torch.nn.Module()
        # An ONNX file may come with the config of an architecture that transformers cannot build.
        with suppress(ValueError, ImportError, OSError), torch.device("meta"):
            network = auto_class.from_config(config, trust_remote_code=self.settings.trust_remote_code)
        return network

    def part(self, auto_class: Any, **options: Any) -> Any:
        try:
            return auto_class.from_pretrained(self.folder, trust_remote_code=self.settings.trust_remote_code, **options)
        except ValueError as error:
            if "trust_remote_code" not in str(error):
                raise
            advice = "it runs only with trustRemoteCode (--trust-remote-code)"
            raise LoadError(f"{self.settings.shown_uri} needs code from its own repository; {advice}") from error
