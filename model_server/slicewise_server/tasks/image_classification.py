"""Image classification, from encoded images."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification

from slicewise_server import limits
from slicewise_server.engines import device
from slicewise_server.engines.buckets import Shape
from slicewise_server.engines.encoder_runner import EncoderRunner
from slicewise_server.piece import Piece
from slicewise_server.settings import FastPath
from slicewise_server.tasks import labels, media, networks, pixels, probes
from slicewise_server.tasks.pretrained import Pretrained
from slicewise_server.tasks.rows import RowTask, split
from slicewise_server.tasks.task import Parameters
from slicewise_server.tensors import Tensors, TensorSpec

_TYPICAL_SIZE = (224, 224)
# Pillow decodes and resizes without the interpreter's lock, but the rest holds it, which bounds what threads gain.
_MOST_DECODING_THREADS = 8
# A thread may hold several copies of the largest image allowed.
_BYTES_PER_THREAD = 2**30


class ImageClassification(RowTask):
    inputs = (TensorSpec("image", "BYTES", [-1]),)
    outputs = labels.OUTPUTS
    max_request_rows = limits.MAX_MEDIA_ROWS
    prepares_slowly = True
    _runner: EncoderRunner

    def __init__(self, source: Pretrained) -> None:
        self.network = networks.load(source, AutoModelForImageClassification, probes.of_images)
        self._engine = source.engine
        self._processor = source.part(AutoImageProcessor)
        self._normalizer: pixels.Normalizer | None = None
        may_capture = not source.settings.trust_remote_code
        self._runner = EncoderRunner(source.engine, self._forward, self.network, may_capture=may_capture)
        if source.engine.device.type == "cuda":  # On the CPU, the model needs the cores.
            threads = min(_MOST_DECODING_THREADS, device.usable_cores(), device.memory_limit() / _BYTES_PER_THREAD)
            self.prepare_threads = max(int(threads), 1)

    def enable_fast_paths(self) -> None:
        engine = self._engine
        if engine.fast_paths.allows(FastPath.OVERLAP) and not engine.runtime:
            self._normalizer = pixels.Normalizer.matching(self._processor, engine.device)
        self._runner.enable_fast_paths(self._random_batch, Shape(engine.max_rows, 1), padding={})
        self.overlaps = self._runner.overlaps
        self.compile_failure = self._runner.compile_failure

    def examples(self) -> Iterator[list[Piece]]:
        grey = self._pieces(Image.new("RGB", _TYPICAL_SIZE, "grey"))
        yield from (grey * rows for rows, _ in self._engine.warm_shapes())

    def prepare(self, inputs: Tensors, parameters: Parameters, max_rows: int) -> list[Piece]:
        return [piece for value in inputs["image"].flat for piece in self._pieces(media.image("image", value))]

    def launch(self, payloads: Sequence[Tensors]) -> Callable[[], list[Tensors]]:
        wait = self._runner.launch(self.batch(payloads))
        return lambda: split(wait(), payloads)

    def finish(self, results: Sequence[Tensors]) -> Tensors:
        return labels.named(super().finish(results), self.network.config)

    def _random_batch(self, shape: Shape, seed: int) -> Tensors:
        """Patches of colour. Fine noise would look the same to the model from every seed."""
        patches = np.random.default_rng(seed).integers(256, size=(shape.rows, 4, 4, 3), dtype=np.uint8)
        images = [Image.fromarray(each).resize(_TYPICAL_SIZE) for each in patches]
        return self.batch([piece.payload for image in images for piece in self._pieces(image)])

    def _pieces(self, image: Image.Image) -> list[Piece]:
        if self._normalizer:
            values = pixels.resized(self._processor, image)
        else:
            values = self._processor(images=image, return_tensors="pt")["pixel_values"].numpy()
        return super().prepare({"pixel_values": values}, {}, max_rows=1)

    def _forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        values = self._normalizer(batch["pixel_values"]) if self._normalizer else batch["pixel_values"]
        return labels.best(self.network(pixel_values=values.to(self.network.dtype)).logits, self.network.config)
