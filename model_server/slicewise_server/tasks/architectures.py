"""The task of a transformers model, from the name of its class."""

from typing import Any

from slicewise_server.settings import TaskName


def task_of(architecture: str, config: dict[str, Any], processor: dict[str, Any]) -> TaskName:
    """`processor` holds the saved settings for images or audio, and is empty for a model of text."""
    from transformers.models.auto import modeling_auto as registry

    def is_in(names: dict[str, Any]) -> bool:
        return any(architecture in ([each] if isinstance(each, str) else each) for each in names.values())

    # The same classes serve as masked models, whose config then says that they are no decoder.
    is_decoder = config.get("is_decoder") is not False and config.get("causal") is not False
    if architecture.endswith("ForCausalLM") or (is_in(registry.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) and is_decoder):
        return TaskName.TEXT_GENERATION
    if architecture.endswith("ForTokenClassification"):
        return TaskName.TOKEN_CLASSIFICATION
    if is_in(registry.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES):
        return TaskName.QUESTION_ANSWERING
    if "ForImageClassification" in architecture:
        return TaskName.IMAGE_CLASSIFICATION
    if is_in(registry.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES) and not processor:
        return TaskName.TEXT2TEXT_GENERATION
    if not architecture.endswith("Model") or architecture.endswith("HeadModel"):
        return TaskName.PIPELINE
    if not processor:
        return TaskName.EMBEDDING
    if "text_config" in config or "decoder" in config:
        return TaskName.PIPELINE
    hears = "sampling_rate" in processor or "sampling_rate" in processor.get("feature_extractor", {})
    return TaskName.AUDIO_EMBEDDING if hears else TaskName.IMAGE_EMBEDDING
