"""Giving a pipeline an image."""

from typing import Any

from slicewise_server.errors import OptionError
from slicewise_server.tasks.images.image_decoding import EncodedImage
from slicewise_server.tasks.pipelines.image_to_text import ImageToTextPipeline
from slicewise_server.tasks.task import Parameters


class Images:
    name = "image"

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self._takes_prompts = pipeline.task == "image-text-to-text" and not isinstance(pipeline, ImageToTextPipeline)
        self._captioner: Any = None
        # A model that chats needs a prompt with a place for the image.
        if self._takes_prompts and not getattr(pipeline.processor, "chat_template", None):
            self._captioner = ImageToTextPipeline(
                pipeline.model, pipeline.tokenizer, image_processor=pipeline.image_processor, device=pipeline.device
            )

    def read(self, value: bytes, parameters: Parameters) -> tuple[EncodedImage, bool]:
        """The image, and whether frames are left out. It is decoded only when its turn comes, being far larger then."""
        image = EncodedImage(self.name, value)
        if not parameters["truncate"]:
            image.require_one_frame()
        return image, image.has_more_frames

    def run(self, image: EncodedImage, keywords: dict[str, Any]) -> Any:
        if not self._takes_prompts or "text" in keywords:
            return self._pipeline(image.decode(), **keywords)
        if not self._captioner:
            raise OptionError("text", "must hold this model's prompt")
        if others := sorted(keywords.keys() - {"generate_kwargs"}):
            raise OptionError(others[0], "has no effect without a prompt in the parameter 'text'")
        return self._captioner(image.decode(), **keywords.get("generate_kwargs", {}))
