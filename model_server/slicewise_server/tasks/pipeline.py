"""Any other transformers pipeline: text, an image or audio in, and JSON out."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import orjson
import torch
from PIL import Image
from transformers import AutoConfig, pipeline
from transformers.pipelines import SUPPORTED_TASKS, TASK_ALIASES

from slicewise_server import limits, tensors
from slicewise_server.engines.index_guard import IndexGuard
from slicewise_server.errors import BadRequestError, LoadError, RequestError
from slicewise_server.parameters import undeclared
from slicewise_server.piece import Piece
from slicewise_server.settings import TaskName
from slicewise_server.tasks import media
from slicewise_server.tasks.pretrained import Pretrained
from slicewise_server.tasks.sampling import Sampling
from slicewise_server.tasks.task import Parameters, Task
from slicewise_server.tensors import Tensors, TensorSpec

# For these a pipeline would fetch media, start processes, or run code from the Hub.
_FORBIDDEN = {
    *("image", "images", "video", "videos", "audio", "inputs"),
    *("num_workers", "batch_size"),
    *("custom_generate", "trust_remote_code"),
}
_SCALARS = (str, int, float, bool)
_SEQUENCE_COUNTS = ("num_beams", "num_return_sequences")
_ABOUT_THE_VOCABULARY = ("token_id", "_ids", "suppress_tokens", "top_k")


def _name(wanted: str, architectures: Sequence[str]) -> str:
    if wanted != TaskName.PIPELINE:
        if TASK_ALIASES.get(wanted, wanted) not in SUPPORTED_TASKS:
            raise LoadError(
                f"there is no task {wanted}; the tasks are {', '.join(sorted({*TaskName, *SUPPORTED_TASKS}))}"
            )
        return wanted
    task: Any
    for name, task in SUPPORTED_TASKS.items():
        for auto_class in task["pt"]:
            for known in auto_class._model_mapping._model_mapping.values():
                if set(architectures) & ({known} if isinstance(known, str) else set(known)):
                    return str(name)
    raise LoadError(f"no task is known for {' or '.join(architectures) or 'this model'}; name a task or a handler")


class Pipeline(Task):
    """Rows run one at a time: with padding, many of these models answer differently."""

    outputs = (TensorSpec("output", "BYTES", [-1], holds_json=True),)
    max_request_rows = limits.MAX_MEDIA_ROWS
    max_batch_rows = 1
    finishes_slowly = True

    def __init__(self, source: Pretrained, wanted: str) -> None:
        self._engine = engine = source.engine
        name: Any = _name(wanted, source.part(AutoConfig).architectures or [])
        self._pipeline: Any = pipeline(
            name,
            model=str(source.folder),
            device=engine.device,
            dtype=engine.dtype or "auto",
            trust_remote_code=source.settings.trust_remote_code,
            model_kwargs=source.options(),
        )
        self._guard = IndexGuard(engine.device)
        self._sampling = Sampling(self._pipeline)
        if engine.compiles:
            self._pipeline.model.compile(dynamic=True)
        self._rate = getattr(self._pipeline.feature_extractor, "sampling_rate", None)
        sees = self._pipeline.image_processor is not None or "image" in name
        self._kind = "audio" if self._rate and name != "text-to-audio" else "image" if sees else "text"
        self.inputs = (TensorSpec(self._kind, "BYTES", [-1]),)

    def examples(self) -> Iterator[list[Piece]]:
        """Many pipelines need parameters that only the user knows. Speech recognition and the like do not."""
        if self._kind == "audio" and "zero-shot" not in self._pipeline.task:
            yield [Piece((np.zeros(self._rate or 1, np.float32), {}))]

    def read_parameters(self, given: Mapping[str, Any]) -> Parameters:
        wanted = undeclared(given)
        for name, value in wanted.items():
            _check_parameter(name, value if isinstance(value, list) else [value])
        return wanted

    def is_cacheable(self, parameters: Parameters) -> bool:
        return not self._sampling.is_possible(parameters)

    def prepare(self, inputs: Tensors, parameters: Parameters, max_rows: int) -> list[Piece]:
        if self._kind == "text":
            return [Piece((text, parameters)) for text in tensors.texts(inputs, "text")]
        # Media are decoded only when their turn comes, since they are far larger then.
        return [Piece((value, parameters)) for value in inputs[self._kind].flat]

    def run(self, payloads: Sequence[tuple[Any, Parameters]]) -> list[Any]:
        ((value, parameters),) = payloads
        if isinstance(value, bytes):
            value = (
                media.audio("audio", value, self._rate or 0) if self._kind == "audio" else media.image("image", value)
            )
        try:
            return [self._engine.guarded(lambda: self._call(value, parameters))]
        except RequestError:  # The engine has turned the GPU's own errors into these.
            raise
        except Exception as error:  # Pipelines raise all kinds for a bad input, and have no kind for it.
            raise BadRequestError(f"the pipeline refused input {self._kind!r} or its parameters: {error}") from None

    def _call(self, value: Any, parameters: Parameters) -> Any:
        with self._guard.checking():
            return self._pipeline(value, **parameters)

    def finish(self, results: Sequence[Any]) -> Tensors:
        return {"output": tensors.strings(orjson.dumps(_plain(result)) for result in results)}


def _check_parameter(name: str, values: Sequence[object]) -> None:
    if name in _FORBIDDEN or not all(isinstance(each, _SCALARS) for each in values):
        raise BadRequestError(f"the parameter {name!r} is not allowed, or is not a plain value or a list of them")
    if name.endswith(_ABOUT_THE_VOCABULARY):
        return
    # Pipelines allocate whatever a length or a count asks for, and the process would be killed for it.
    most = limits.MAX_PIPELINE_SEQUENCES if name in _SEQUENCE_COUNTS else limits.MAX_PIPELINE_NUMBER
    if any(isinstance(each, int | float) and abs(each) > most for each in values):
        raise BadRequestError(f"the parameter {name!r} may be at most {most} in size")


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, Image.Image):
        value.save(png := io.BytesIO(), "PNG")
        return base64.b64encode(png.getvalue()).decode()
    if isinstance(value, float) and not np.isfinite(value):
        raise RequestError("the model's output holds NaN or infinity")
    return value
