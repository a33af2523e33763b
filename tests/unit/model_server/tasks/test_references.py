"""Each task on a real model, against its reference library: all rows in one request, and as separate ones."""

import base64
import io
import json

import numpy as np
import pytest
import soundfile
from PIL import Image
from transformers import pipeline

from tests.support.http import texts
from tests.support.servers import served, tiny_model


def encoded(save):
    save(file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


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
