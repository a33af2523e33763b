"""Toy models of images, each with its own image processor."""

from contextlib import suppress

import torch
import transformers
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

from tests.support.media import picture
from tests.support.toys import toy_model

_MAX_PARAMETERS = 70_000_000
_SMALL_OVERRIDES = {
    "imagegpt": {"n_positions": 1024},
    "perceiver": {"d_model": 512, "d_latents": 32, "num_latents": 8, "num_self_attends_per_block": 1},
}


def save(auto_class, model_type, folder):
    """A model of several stages does not survive every change of its sizes, and is small enough as it is."""
    processor = _processor(model_type)
    processor.save_pretrained(folder)
    example = processor(images=picture(), return_tensors="pt")
    overrides = _SMALL_OVERRIDES.get(model_type, {})
    with suppress(Exception):
        model = toy_model(auto_class, model_type, **overrides)
        getattr(model, "get_image_features", model)(**example)
        model.save_pretrained(folder)
        return
    config = transformers.AutoConfig.for_model(model_type)
    with torch.device("meta"):
        size = auto_class.from_config(config).num_parameters()
    if size > _MAX_PARAMETERS:
        raise ValueError(f"{model_type} does not run at toy size, and has {size} parameters at its own")
    transformers.set_seed(1)
    auto_class.from_config(config).save_pretrained(folder)


def _processor(model_type):
    names = IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type.removesuffix("_vision_model"), {})
    size = getattr(transformers.AutoConfig.for_model(model_type), "image_size", None)
    if model_type == "imagegpt":
        clusters = [[each / 64 - 1, 1 - each / 64, each % 5 / 5] for each in range(128)]
        return transformers.ImageGPTImageProcessorPil(clusters=clusters, size={"height": 16, "width": 16})
    if names.get("pil") and model_type not in ("efficientnet", "donut-swin"):
        processor = getattr(transformers, names["pil"])()
        example = processor(images=picture(), return_tensors="pt")
        if not isinstance(size, int) or example["pixel_values"].shape[-1] == size:
            return processor
    side = size if isinstance(size, int) and model_type != "efficientnet" else 224
    return transformers.ViTImageProcessorPil(size={"height": side, "width": side})
