"""Image tasks share this base. Only images of one size share a batch, so none is padded."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor

from slicewise_common.cgroup import memory_limit
from slicewise_server.core import limits, tensors
from slicewise_server.core.errors import BadRequestError, LoadError
from slicewise_server.core.piece import Piece
from slicewise_server.core.settings import FastPath
from slicewise_server.core.tensors import Array, Tensors, TensorSpec
from slicewise_server.engines.encoders.buckets import Shape
from slicewise_server.engines.encoders.runner import EncoderRunner
from slicewise_server.engines.gpu import device
from slicewise_server.tasks import media, memory_estimates
from slicewise_server.tasks.checkpoints import networks
from slicewise_server.tasks.checkpoints.pretrained import Pretrained
from slicewise_server.tasks.images import pixels
from slicewise_server.tasks.images.decoding import EncodedImage
from slicewise_server.tasks.task import Parameters, Task

_TYPICAL_SIZE = (224, 224)
# Pillow decodes and resizes without the interpreter's lock, but the rest holds it, which bounds what threads gain.
_MOST_DECODING_THREADS = 8
# A thread may hold several copies of the largest image allowed.
_BYTES_PER_THREAD = 2**30
# What a processor may make of one image, which is 64 MiB in floats.
_MOST_VALUES = 2**24


class ImageRow(NamedTuple):
    features: Tensors
    parameters: Parameters


class ImageResult(NamedTuple):
    vector: Array
    parameters: Parameters


class ImageTask(Task):
    inputs = (TensorSpec("image", "BYTES", [-1]),)
    declared_parameters: type[msgspec.Struct] = media.MediaParameters
    max_request_rows = limits.MAX_MEDIA_ROWS
    prepare_rows = 1
    prepare_parameters = ("truncate",)

    def __init__(self, source: Pretrained, network: Any) -> None:
        self.network = network
        self._engine = source.engine
        self.max_batch_rows = 1 if networks.scales_by_batch(network) else None
        self._processor = source.part(AutoImageProcessor)
        self._normalizer: pixels.Normalizer | None = None
        self._is_grey = getattr(network.config, "num_channels", None) == 1
        example = self._grey_piece().payload.features
        if any(len(array) != 1 for array in example.values()):
            raise LoadError(f"{type(self._processor).__name__} does not give one row for an image; name a handler")
        # Other inputs, such as the shape of a grid of patches, are read on the host.
        self._takes_only_pixels = example.keys() == {"pixel_values"}
        may_capture = self._takes_only_pixels and not source.settings.trust_remote_code
        self._runner = EncoderRunner(source.engine, self._forward, network, may_capture=may_capture)
        if source.engine.device.type == "cuda":  # On the CPU, the model needs the cores.
            threads = min(_MOST_DECODING_THREADS, device.usable_cores(), memory_limit() / _BYTES_PER_THREAD)
            self.prepare_threads = max(int(threads), 1)

    def enable_fast_paths(self) -> None:
        engine = self._engine
        takes_rgb_bytes = self._takes_only_pixels and not self._is_grey and not engine.runtime
        if engine.fast_paths.allows(FastPath.OVERLAP) and takes_rgb_bytes:
            self._normalizer = pixels.Normalizer.matching(self._processor, engine.device)
        self._runner.enable_fast_paths(self._random_batch, Shape(engine.max_rows, 1), padding={})
        self.overlaps = self._runner.overlaps
        self.compile_failure = self._runner.compile_failure

    def examples(self) -> Iterator[list[Piece]]:
        grey = self._grey_piece()
        yield from ([grey] * rows for rows, _ in self._engine.warm_shapes())

    def prepare(self, inputs: Tensors, parameters: Parameters, max_rows: int) -> list[Piece]:
        pieces = []
        for value in inputs["image"].flat:
            image = EncodedImage("image", value)
            if not parameters["truncate"]:
                image.require_one_frame()
            piece = self._piece(self._decoded(image), parameters)
            piece.is_truncated = image.has_more_frames
            pieces.append(piece)
        return pieces

    def reuse(self, piece: Piece, parameters: Parameters) -> Piece:
        features = {name: array.copy() for name, array in piece.payload.features.items()}
        return replace(piece, payload=ImageRow(features, parameters))

    def _decoded(self, encoded: EncodedImage) -> Image.Image:
        """Refuses an image that the processor would leave, or make, too large for the model."""
        image = encoded.decode()
        width, height = image.size
        size = getattr(self._processor, "size", None) or {}
        resizes = getattr(self._processor, "do_resize", True)
        is_cropped = getattr(self._processor, "do_center_crop", False) or hasattr(self._processor, "crop_pct")
        if not resizes:
            made = width * height
        elif size.get("shortest_edge") and not size.get("longest_edge") and not is_cropped:
            made = size["shortest_edge"] ** 2 * max(width, height) // min(width, height)
        else:
            return image
        if 3 * made > _MOST_VALUES:
            raise BadRequestError(f"the model may get {_MOST_VALUES // 3:,} pixels of input 'image', not {made:,}")
        return image

    def batch(self, payloads: Sequence[ImageRow]) -> Tensors:
        return tensors.join([row.features for row in payloads])

    def run(self, payloads: Sequence[ImageRow]) -> list[ImageResult]:
        return _split(self._runner(self.batch(payloads)), payloads)

    def launch(self, payloads: Sequence[ImageRow]) -> Callable[[], list[ImageResult]]:
        wait = self._runner.launch(self.batch(payloads))
        return lambda: _split(wait(), payloads)

    def finish(self, results: Sequence[ImageResult]) -> Tensors:
        return self._answer(np.stack([each.vector for each in results]), results[0].parameters)

    @abstractmethod
    def _answer(self, vectors: Array, parameters: Parameters) -> Tensors:
        """Returns one request's outputs, from the network's logits for each of its images."""

    def _grey_piece(self) -> Piece:
        return self._piece(Image.new("RGB", _TYPICAL_SIZE, "grey"), self.read_parameters({}))

    def _random_batch(self, shape: Shape, seed: int) -> Tensors:
        """Returns images of coloured patches. Fine noise would look the same to the model from every seed."""
        patches = np.random.default_rng(seed).integers(256, size=(shape.rows, 4, 4, 3), dtype=np.uint8)
        images = [Image.fromarray(each).resize(_TYPICAL_SIZE) for each in patches]
        return self.batch([self._piece(image, {}).payload for image in images])

    def _piece(self, image: Image.Image, parameters: Parameters) -> Piece:
        if self._is_grey:
            image = image.convert("L")
        if self._normalizer:
            features = {"pixel_values": pixels.resized(self._processor, image)}
        else:
            made = self._processor(images=image, return_tensors="pt")
            features = {name: value.numpy() for name, value in made.items() if isinstance(value, torch.Tensor)}
        shapes = {name: array.shape for name, array in features.items()}
        values = sum(each.size for each in features.values())
        row_bytes = memory_estimates.of_image(values) if self._engine.device.type == "cpu" else 0
        size = sum(each.nbytes for each in features.values())
        return Piece(
            ImageRow(features, parameters), group=shapes, length=values, payload_bytes=size, row_bytes=row_bytes
        )

    def _forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        if self._normalizer:
            batch = {"pixel_values": self._normalizer(batch["pixel_values"])}
        typed = {
            name: each.to(self.network.dtype) if each.is_floating_point() else each for name, each in batch.items()
        }
        return {"vector": self.network(**typed).logits.float()}


def _split(outputs: Tensors, payloads: Sequence[ImageRow]) -> list[ImageResult]:
    return [ImageResult(vector, row.parameters) for vector, row in zip(outputs["vector"], payloads, strict=True)]
