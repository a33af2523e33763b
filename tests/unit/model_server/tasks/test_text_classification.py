import asyncio

import pytest
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification, BertModel, pipeline, set_seed

from slicewise_server.errors import LoadError
from slicewise_server.settings import TaskName
from tests.support.http import outputs, tensor, texts
from tests.support.servers import SENTENCES, SST2, served


def tiny_model(folder, architecture=BertForSequenceClassification, **config):
    set_seed(1)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    architecture(BertConfig(initializer_range=0.5, **sizes, **config)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SST2).save_pretrained(folder)
    return str(folder)


async def assert_matches_the_pipeline(uri, reference):
    expected = pipeline("text-classification", reference, device="cpu")(SENTENCES, truncation=True)
    async with served(uri=uri) as server:
        together = outputs((await server.post(texts(*SENTENCES)))[1])
        apart = [outputs(reply) for _, reply in await asyncio.gather(*(server.post(texts(each)) for each in SENTENCES))]
    for answers in (together, {name: [each[name][0] for each in apart] for name in together}):
        assert answers["label"] == [each["label"] for each in expected]
        assert answers["score"] == pytest.approx([each["score"] for each in expected], abs=1e-4)


async def test_a_real_model_answers_as_transformers_does():
    await assert_matches_the_pipeline(f"hf://{SST2}", SST2)


@pytest.mark.parametrize(
    "config",
    [
        {"num_labels": 3, "problem_type": "multi_label_classification"},
        {"num_labels": 1},
        {"num_labels": 1, "problem_type": "regression"},
    ],
)
async def test_other_heads_are_scored_as_transformers_scores_them(tmp_path, config):
    folder = tiny_model(tmp_path, **config)
    await assert_matches_the_pipeline(folder, folder)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({"inputs": [tensor("text", "INT32", [1], [1])]}, "input 'text' must be BYTES, not INT32"),
        ({"inputs": [tensor("text", "BYTES", [1, 2], ["a", "b"])]}, "input 'text' must have shape [-1], not [1, 2]"),
        (texts(), "input 'text' has no rows; the first dimension counts them"),
        (texts(*["a"] * 1025), "a request may have 1024 rows, not 1025"),
        (texts("a") | {"outputs": [{"name": "logits"}]}, "unknown output 'logits'; the model gives label, score"),
    ],
)
async def test_a_bad_request_names_its_fault(tmp_path, body, complaint):
    async with served(uri=tiny_model(tmp_path)) as server:
        assert await server.post(body) == (400, {"error": complaint})


@pytest.mark.parametrize(
    ("task", "complaint"), [(None, "no built-in task for BertModel"), (TaskName.TEXT_CLASSIFICATION, "at random")]
)
async def test_a_model_with_no_classifier_is_refused(tmp_path, task, complaint):
    with pytest.raises(LoadError, match=complaint):
        async with served(uri=tiny_model(tmp_path, BertModel), task=task):
            pass


@pytest.mark.parametrize(("pattern", "complaint"), [("*.safetensors", "pickled weights"), ("tokenizer*", "tokenizer")])
async def test_an_incomplete_folder_is_refused(tmp_path, pattern, complaint):
    tiny_model(tmp_path)
    for file in tmp_path.glob(pattern):
        file.unlink()
    with pytest.raises(LoadError, match=complaint):
        async with served(uri=str(tmp_path)):
            pass
