import pytest

from tests.gpu.devices import DEVICE, needs_cuda
from tests.gpu.models import reference_scores, scores, write_classifier


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        pytest.param([], 0.005, id="fp32"),
        pytest.param(["--precision=bf16"], 0.03, id="bf16"),
        pytest.param(["--precision=fp16"], 0.005, id="fp16", marks=needs_cuda),
        pytest.param(["--precision=fp16", "--compile", "--max-batch-size=4"], 0.005, id="compiled", marks=needs_cuda),
    ],
)
def test_an_encoder_answers_as_transformers_does_on_the_cpu(serve, tmp_path, flags, tolerance):
    model = write_classifier(tmp_path)
    with serve(model, *flags) as server:
        assert scores(server) == pytest.approx(reference_scores(model) * 2, abs=tolerance)
        assert (server.metrics()["gpu_memory_bytes:allocated"] > 0) == (DEVICE == "cuda")
        assert server.state()["fallbacks"] == {}
