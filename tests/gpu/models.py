"""Small models with random weights, and how the tests ask them."""

import random
from concurrent.futures import ThreadPoolExecutor

from benchmarks.gpu.server import COMPLETIONS, INFER
from tests.support.http import outputs, texts

_VOCABULARY = 512
_MAX_TOKENS = 128
_WORDS = [f"w{index}" for index in range(5, _VOCABULARY)]
# Their lengths fall into several of the buckets that CUDA graphs are recorded for, and the last is truncated.
SENTENCES = [" ".join(random.Random(length).choices(_WORDS, k=length)) for length in (1, 3, 9, 14, 20, 45, 90, 300)]
# The KV cache would otherwise take most of the card, which other tests use at the same time.
SMALL_CACHE = "--cache-tokens=8192"


def write_classifier(folder):
    """Its weights are large enough for the sentences' scores to differ by far more than the tests allow."""
    import transformers

    from benchmarks.gpu.weights import write_wordpiece_tokenizer

    transformers.set_seed(1)
    config = transformers.DistilBertConfig(
        vocab_size=_VOCABULARY,
        max_position_embeddings=_MAX_TOKENS,
        dim=128,
        hidden_dim=256,
        n_layers=2,
        n_heads=2,
        initializer_range=0.1,
    )
    transformers.DistilBertForSequenceClassification(config).save_pretrained(folder)
    write_wordpiece_tokenizer(folder, _VOCABULARY, _MAX_TOKENS)
    return str(folder)


def reference_scores(folder):
    """What transformers answers on the CPU, in fp32."""
    import transformers

    classify = transformers.pipeline("text-classification", folder, device="cpu")
    return [answer["score"] for answer in classify(SENTENCES, truncation=True)]


def scores(server):
    """The sentences' scores from one request, followed by their scores from one request each, sent at once."""

    def ask(*sentences):
        reply = server.post(INFER, texts(*sentences))
        assert reply.status == 200, reply.data
        return outputs(reply.json())["score"]

    with ThreadPoolExecutor(len(SENTENCES)) as pool:
        return ask(*SENTENCES) + [score for (score,) in pool.map(ask, SENTENCES)]


def complete(server, prompt, **options):
    reply = server.post(COMPLETIONS, {"model": "model", "prompt": prompt, **options})
    assert reply.status == 200, reply.data
    return [choice["text"] for choice in reply.json()["choices"]]
