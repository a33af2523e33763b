from contextlib import suppress

import pytest
import torch
import urllib3
from transformers import pipeline

from slicewise_server.settings import Device, Precision
from tests.support.http import outputs, tensor
from tests.support.language import PROMPTS, reference, tiny_language_model
from tests.support.servers import SENTENCES, SST2, served, server_process, write_handler

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA sees no GPU")


@pytest.mark.parametrize(
    ("precision", "compiles", "tolerance"),
    [(None, False, 1e-3), (Precision.FP16, False, 0.02), (Precision.BF16, False, 0.1), (Precision.FP16, True, 0.02)],
)
async def test_a_real_model_answers_on_the_gpu_as_on_the_cpu(precision, compiles, tolerance):
    expected = pipeline("text-classification", SST2, device="cpu")(SENTENCES, truncation=True)
    async with served(uri=f"hf://{SST2}", device=Device.CUDA, precision=precision, compile=compiles) as server:
        for answers in await server.together_and_apart(SENTENCES):
            assert answers["score"] == pytest.approx([each["score"] for each in expected], abs=tolerance)
        assert server.model.metrics.gpu_memory()["allocated"] > 100 * 2**20


async def test_a_batch_that_overflows_the_gpu_is_split(tmp_path):
    body = """
        def predict(self, inputs):
            per_row = torch.cuda.get_device_properties(0).total_memory // 8
            torch.empty(len(inputs["x"]) * per_row, dtype=torch.uint8, device="cuda")
            return inputs
    """
    async with served(**write_handler(tmp_path, body)) as server:
        _, reply = await server.post({"inputs": [tensor("x", "INT64", [32], list(range(32)))]})
        assert server.model.metrics.out_of_memory > 0
    assert outputs(reply) == {"x": list(range(32))}


def test_a_server_whose_gpu_is_broken_exits(tmp_path):
    write_handler(tmp_path, 'def predict(self, inputs):\n    return {"y": torch.ones(1).cuda()[inputs["x"]]}')
    with server_process("serve", tmp_path, "--handler=handler.py:Model") as (process, url):
        with suppress(urllib3.exceptions.HTTPError):
            body = {"inputs": [tensor("x", "INT64", [1], [5])]}
            urllib3.request("POST", f"{url}/v2/models/model/infer", json=body, retries=False)
        assert "can no longer be used" in process.stderr.read()
        assert process.wait() == 1


async def test_a_handler_gets_its_batch_on_the_gpu_without_being_asked(tmp_path):
    body = 'def predict(self, inputs):\n    return {"y": inputs["x"] * inputs["x"].is_cuda}'
    async with served(**write_handler(tmp_path, body)) as server:
        _, reply = await server.post({"inputs": [tensor("x", "FP32", [2], [1, 2])]})
    assert outputs(reply) == {"y": [1, 2]}


@pytest.mark.parametrize(("gpus", "parallelism"), [(1, "tensor"), (2, "tensor"), (2, "pipeline")])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_greedy_text_on_gpus_is_that_of_transformers_on_the_cpu(tmp_path, family, gpus, parallelism):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    uri, body = tiny_language_model(tmp_path, family), {"model": "model", "prompt": PROMPTS, "temperature": 0}
    with server_process("serve", uri, "--device=cuda", f"--gpus={gpus}", f"--parallelism={parallelism}") as (_, url):
        reply = urllib3.request("POST", f"{url}/v1/completions", json=body, timeout=120).json()
    assert [each["text"] for each in reply["choices"]] == reference(uri, PROMPTS, 16)
