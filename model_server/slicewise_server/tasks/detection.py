"""Reading the task from a model's files."""

import json
from pathlib import Path
from typing import Any

from slicewise_server.errors import LoadError
from slicewise_server.settings import Settings, TaskName

_ALIASES = {
    "feature-extraction": TaskName.EMBEDDING,
    "text-ranking": TaskName.RERANKING,
    "translation": TaskName.TEXT2TEXT_GENERATION,
    "summarization": TaskName.TEXT2TEXT_GENERATION,
}


def task_name(path: Path, settings: Settings) -> str:
    return _ALIASES.get(settings.task or "", settings.task) or detect(path)


def detect(path: Path) -> TaskName:
    config = _json(path / "config.json")
    architecture = "".join((config.get("architectures") or [])[:1])
    library_type = _json(path / "config_sentence_transformers.json").get("model_type")
    if architecture.endswith("ForSequenceClassification"):
        is_reranker = library_type == "CrossEncoder" or not config.get("problem_type")
        has_one_output = len(config.get("id2label", "two")) == 1
        return TaskName.RERANKING if has_one_output and is_reranker else TaskName.TEXT_CLASSIFICATION
    if (path / "modules.json").exists():
        return TaskName.RERANKING if library_type == "CrossEncoder" else TaskName.EMBEDDING
    if "model_type" not in config and not architecture:
        return TaskName.TENSOR
    return _by_architecture(path, config, architecture)


def _by_architecture(path: Path, config: dict[str, Any], architecture: str) -> TaskName:
    from transformers.models.auto import modeling_auto as registry

    def is_in(names: dict[str, Any]) -> bool:
        return any(architecture in ([each] if isinstance(each, str) else each) for each in names.values())

    processor = _json(path / "preprocessor_config.json") | _json(path / "processor_config.json")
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


def _json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (ValueError, TypeError) as error:
        raise LoadError(f"{file} is not a JSON object: {error}") from error
