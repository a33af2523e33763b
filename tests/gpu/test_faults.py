"""What a request can do to a GPU, and what the server makes of it."""

from contextlib import suppress

import urllib3

from benchmarks.gpu.server import COMPLETIONS, INFER
from tests.gpu.devices import DEVICE, needs_cuda
from tests.gpu.models import SMALL_CACHE, complete, scores, write_classifier
from tests.support.http import outputs, tensor
from tests.support.models.language import tiny_language_model
from tests.support.waiting import until

LOOKS_UP = """
import torch

class Model:
    def __init__(self, folder, device):
        self.table = torch.arange(10, 14, device=device)

    def predict(self, inputs):
        return {"y": self.table[inputs["x"]], "device": [inputs["x"].device.type] * len(inputs["x"])}
"""
# Eight rows take all that the process may have. The limit leaves the card to the tests that run beside this one.
OVERFLOWS = """
import torch

class Model:
    def __init__(self, folder, device):
        torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.get_device_properties(0).total_memory)

    def predict(self, inputs):
        torch.empty(len(inputs["x"]) * 2**27, dtype=torch.uint8, device="cuda")
        return inputs
"""
# The index guard sees torch's kernels, but not a handler's own.
ASSERTS_ON_THE_DEVICE = """
import triton
import triton.language as tl

@triton.jit
def require_zero(values):
    tl.device_assert(tl.load(values) == 0, "the test breaks the GPU")

class Model:
    def __init__(self, folder, device):
        pass

    def predict(self, inputs):
        require_zero[(1,)](inputs["x"], debug=True)
        return inputs
"""


def handler(folder, source):
    (folder / "handler.py").write_text(source)
    return folder, "--handler=handler.py:Model"


def numbers(*values):
    return {"inputs": [tensor("x", "INT64", [len(values)], values)]}


def test_a_handlers_index_out_of_range_is_refused_and_the_server_lives(serve, tmp_path):
    with serve(*handler(tmp_path, LOOKS_UP)) as server:
        assert server.post(INFER, numbers(1, 4)).status == 400
        assert outputs(server.post(INFER, numbers(1, 3)).json()) == {"y": [11, 13], "device": [DEVICE] * 2}


def test_an_encoders_token_or_position_out_of_range_is_refused_and_the_server_lives(serve, tmp_path):
    with serve(write_classifier(tmp_path)) as server:
        for ids in ([2, 512], [2, -1], [7] * 129):
            assert server.post(INFER, {"inputs": [tensor("input_ids", "INT64", [1, len(ids)], ids)]}).status == 400
        assert scores(server)


def test_a_language_models_token_or_position_out_of_range_is_refused_and_the_server_lives(serve, tmp_path):
    with serve(tiny_language_model(tmp_path, "gpt2", max_position_embeddings=64), SMALL_CACHE) as server:
        for fields in ({"prompt": [256]}, {"prompt": [7] * 65}, {"prompt": [7], "logit_bias": {"256": 1}}):
            assert server.post(COMPLETIONS, {"model": "model", **fields}).status == 400
        assert all(complete(server, [7] * 48, max_tokens=16, seed=1))


@needs_cuda
def test_a_batch_that_overflows_the_gpu_is_split(serve, tmp_path):
    with serve(*handler(tmp_path, OVERFLOWS)) as server:
        assert outputs(server.post(INFER, numbers(*range(32))).json()) == {"x": list(range(32))}
        assert server.metrics()["out_of_memory_total"] > 0


@needs_cuda
def test_a_server_whose_gpu_is_broken_exits(serve, tmp_path):
    with serve(*handler(tmp_path, ASSERTS_ON_THE_DEVICE)) as server:
        assert server.post(INFER, numbers(0)).status == 200
        with suppress(urllib3.exceptions.HTTPError):
            server.post(INFER, numbers(1))
        assert until(server.process.poll, seconds=30) == 1
        assert "can no longer be used" in server.log()


@needs_cuda
def test_a_server_on_a_shared_card_keeps_within_its_share(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("SLICEWISE_GPU_MEMORY_MIB", "1536")
    source = OVERFLOWS.replace("torch.cuda.set_per_process_memory_fraction", "print")
    with serve(*handler(tmp_path, source)) as server:
        assert outputs(server.post(INFER, numbers(*range(32))).json()) == {"x": list(range(32))}
        metrics = server.metrics()
    assert metrics["out_of_memory_total"] > 0
    assert metrics["gpu_memory_bytes:reserved"] <= metrics["gpu_memory_bytes:total"] == 2**30
