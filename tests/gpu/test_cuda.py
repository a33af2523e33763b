import pytest
import torch
from transformers import pipeline

from slicewise_server.settings import Device
from tests.support.http import outputs, tensor, texts
from tests.support.servers import SENTENCES, SST2, served, write_handler

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA sees no GPU")


async def test_a_real_model_answers_on_the_gpu_as_on_the_cpu():
    expected = pipeline("text-classification", SST2, device="cpu")(SENTENCES, truncation=True)
    async with served(uri=f"hf://{SST2}", device=Device.CUDA) as server:
        answers = outputs((await server.post(texts(*SENTENCES)))[1])
        assert torch.cuda.memory_allocated() > 200 * 2**20
    assert answers["label"] == [each["label"] for each in expected]
    assert answers["score"] == pytest.approx([each["score"] for each in expected], abs=1e-3)


async def test_a_handler_gets_its_batch_on_the_gpu_without_being_asked(tmp_path):
    body = 'def predict(self, inputs):\n    return {"y": inputs["x"] * inputs["x"].is_cuda}'
    async with served(**write_handler(tmp_path, body)) as server:
        _, reply = await server.post({"inputs": [tensor("x", "FP32", [2], [1, 2])]})
    assert outputs(reply) == {"y": [1, 2]}
