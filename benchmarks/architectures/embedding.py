"""Embeddings of a bare text model, against SentenceTransformer."""

from transformers.models.auto import modeling_auto as registry

from tests.support.sentences import embedding_case, save_network

_OF_TEXT = {
    *registry.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    *registry.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    *registry.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
}
ARCHITECTURES = [name for name in registry.MODEL_MAPPING_NAMES if name in _OF_TEXT]
OVERRIDES = {}


def case(model_type, folder):
    return embedding_case(save_network(folder, model_type, **OVERRIDES.get(model_type, {})), task="embedding")
