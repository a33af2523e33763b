"""Each task on a real model, against its reference library: all rows in one request, and as separate ones."""

import base64
import io
import json

import numpy as np
import pytest
import soundfile
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import pipeline

from tests.support.http import outputs, tensor, texts
from tests.support.servers import SENTENCES, served, tiny_model


def encoded(save):
    save(file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


async def assert_embeds_as(uri, reference):
    expected = reference.encode(SENTENCES).ravel()
    async with served(uri=uri) as server:
        for answers in await server.together_and_apart(SENTENCES):
            np.testing.assert_allclose(answers["embedding"], expected, atol=1e-4)


async def test_embedding():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    await assert_embeds_as(f"hf://{name}", SentenceTransformer(name, device="cpu"))


@pytest.mark.parametrize("includes_prompt", [True, False])
async def test_every_pooling_with_a_dense_layer_and_a_prompt(tmp_path, includes_prompt):
    modes = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    layers = [
        modules.Transformer(tiny_model(tmp_path / "base", "BertModel"), max_seq_length=20),
        modules.Pooling(8, modes, include_prompt=includes_prompt),
        modules.Dense(48, 5),
    ]
    reference = SentenceTransformer(modules=layers, device="cpu", prompts={"q": "query: "}, default_prompt_name="q")
    reference.save(str(tmp_path / "saved"), create_model_card=False)
    await assert_embeds_as(str(tmp_path / "saved"), reference)


async def test_reranking():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "Was the film any good?"
    expected = CrossEncoder(name, device="cpu").predict([(query, text) for text in SENTENCES])
    asked = tensor("query", "BYTES", [1], [query])
    async with served(uri=f"hf://{name}") as server:
        together = await server.post({"inputs": [asked, *texts(*SENTENCES)["inputs"]]})
        pairs = {"instances": [{"query": query, "text": SENTENCES[2]}]}
        alone = await server.post(pairs, "/v1/models/m:predict")
    np.testing.assert_allclose(outputs(together[1])["score"], expected, atol=1e-4)
    assert alone[1]["predictions"] == pytest.approx([expected[2]], abs=1e-4)


async def test_image_classification():
    name = "microsoft/resnet-50"
    images = [Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 50), Image.new("RGBA", (40, 90), "orange")]
    expected = pipeline("image-classification", name, device="cpu")(images, top_k=1)
    files = [encoded(lambda file, image=image: image.save(file, "PNG")) for image in images]
    huge = encoded(lambda file: Image.new("1", (8000, 8000)).save(file, "PNG"))
    async with served(uri=f"hf://{name}") as server:
        for answers in await server.together_and_apart(files, "image"):
            assert answers["label"] == [best["label"] for (best,) in expected]
            assert answers["score"] == pytest.approx([best["score"] for (best,) in expected], abs=1e-4)
        for content, complaint in ((huge, "pixels"), (files[0][:200], "not a whole image"), (__file__, "not a whole")):
            status, reply = await server.post({"instances": [content]}, "/v1/models/m:predict")
            assert (status, complaint in reply["error"]) == (400, True)


async def test_speech_recognition_through_the_generic_task():
    name = "openai/whisper-tiny"
    sound = (np.sin(np.arange(16_000) ** 1.2 / 40) / 2).astype(np.float32)
    expected = pipeline("automatic-speech-recognition", name, device="cpu")(sound, max_new_tokens=8)
    file = encoded(lambda file: soundfile.write(file, sound, 16_000, "FLOAT", format="WAV"))
    async with served(uri=f"hf://{name}") as server:
        body = {"instances": [{"b64": file}], "parameters": {"max_new_tokens": 8}}
        assert await server.post(body, "/v1/models/m:predict") == (200, {"predictions": [expected]})
        assert (await server.post({"instances": [__file__]}, "/v1/models/m:predict"))[0] == 400


async def test_a_text_pipeline_takes_parameters_and_refuses_a_bad_row(tmp_path):
    expected = pipeline("fill-mask", tiny_model(tmp_path, "BertForMaskedLM"), device="cpu")("a [MASK]", top_k=2)
    async with served(uri=str(tmp_path)) as server:
        together, _ = await server.together_and_apart(["a [MASK]"], parameters={"top_k": 2})
        assert [each["token"] for each in json.loads(together["output"][0])] == [each["token"] for each in expected]
        assert (await server.post(texts("no mask")))[0] == 400
        assert (await server.post(texts("a [MASK]") | {"parameters": {"images": "elsewhere"}}))[0] == 400
