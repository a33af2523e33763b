"""Writes a model with random weights, and the tokenizer or image processor that it needs."""

import json
import shutil
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

from benchmarks.gpu import catalog, payloads
from benchmarks.gpu.options import Options


def write_image_processor(folder: Path, side: int) -> None:
    """It is ResNet-50's own, which enlarges an image a little and then crops it."""
    settings = {
        "image_processor_type": "ConvNextImageProcessor",
        "size": {"shortest_edge": side},
        "crop_pct": 0.875,
        "image_mean": [0.485, 0.456, 0.406],
        "image_std": [0.229, 0.224, 0.225],
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


def write_tokenizer(folder: Path, size: int, max_tokens: int) -> None:
    """Token 7 is the word `w7`, so every id decodes to text, and a text has as many tokens as words."""
    words = {f"w{index}": index for index in range(size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=max_tokens).save_pretrained(folder)


def write_wordpiece_tokenizer(folder: Path, size: int, max_tokens: int) -> None:
    """BERT's tokenizer over the same words, so that it costs what a real one does. It adds two tokens to a text."""
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = special + [f"w{index}" for index in range(len(special), size)]
    vocabulary = {word: index for index, word in enumerate(words)}
    names = ["input_ids", "attention_mask"]
    tokenizer = transformers.BertTokenizer(vocab=vocabulary, model_max_length=max_tokens, model_input_names=names)
    tokenizer.save_pretrained(folder)


def write(model: catalog.Model, options: Options) -> None:
    """The folder gets its name only when it is whole, so that a later run can trust it."""
    folder = model.folder(options)
    if folder.exists():
        return
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    architecture = getattr(transformers, model.architecture)
    config = architecture.config_class(**model.config)
    torch.manual_seed(0)
    with torch.device(options.device):
        network = architecture._from_config(config, dtype=torch.bfloat16)
    # A shard passes through the host's memory whole.
    network.save_pretrained(partial, max_shard_size="2GB")
    if model.takes_images:
        write_image_processor(partial, payloads.image_side(options))
    elif model.is_generative:
        write_tokenizer(partial, config.vocab_size, config.max_position_embeddings)
    else:
        write_wordpiece_tokenizer(partial, config.vocab_size, config.max_position_embeddings)
    partial.rename(folder)


if __name__ == "__main__":
    inherited = Options.inherited()
    write(catalog.model(sys.argv[1], inherited), inherited)
