"""Loading a transformers model, with no pickle and no repository code unless the user asked."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slicewise_server.engines.torch_engine import Engine
from slicewise_server.errors import LoadError
from slicewise_server.settings import Settings


@dataclass(frozen=True)
class Pretrained:
    folder: Path
    engine: Engine
    settings: Settings

    def options(self) -> dict[str, Any]:
        if not self.settings.allow_pickle and not any(self.folder.glob("*.safetensors")):
            raise LoadError(
                f"{self.settings.uri} has no .safetensors weights; "
                "pickled weights can run code, and are loaded only with allowPickle (--allow-pickle)"
            )
        return {"use_safetensors": None if self.settings.allow_pickle else True}

    def model(self, auto_class: Any, *, unused: tuple[str, ...] = (), **options: Any) -> Any:
        """`unused` are prefixes of weights that the task never reads, and that may be missing."""
        model, report = self.part(
            auto_class, dtype=self.engine.dtype or "auto", output_loading_info=True, **self.options(), **options
        )
        if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
            raise LoadError(f"the weights lack {', '.join(missing[:4])}, so the model would answer at random")
        return model.eval() if "distributed_config" in options else self.engine.place(model)

    def part(self, auto_class: Any, **options: Any) -> Any:
        try:
            return auto_class.from_pretrained(self.folder, trust_remote_code=self.settings.trust_remote_code, **options)
        except ValueError as error:
            if "trust_remote_code" not in str(error):
                raise
            advice = "it runs only with trustRemoteCode (--trust-remote-code)"
            raise LoadError(f"{self.settings.uri} needs code from its own repository; {advice}") from error
