import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic

from slicewise_server.core.settings import EngineName, Precision
from slicewise_server.engines import runtimes
from slicewise_server.engines.runtimes import onnx_files
from tests.support.http import outputs, tensor
from tests.support.servers.model_server import SENTENCES, served, tiny_model

WEIGHTS = {"w": (16, 8), "other": (16, 8), "vector": (8,), "bias": (8,), "table": (5, 16)}
# Each takes x, whose shape is [rows, 3, 16].
GRAPHS = {
    "a linear layer": "p = MatMul(x, w) y = Add(p, bias)",
    "two layers with one input": "p = MatMul(x, w) q = MatMul(x, other) y = Add(p, q)",
    "a product with a vector": "p = MatMul(x, w) y = MatMul(p, vector)",
    "a Gemm": "flat = Gather<axis = 1>(x, first) y = Gemm(flat, w, bias)",
    "a product of an embedding": "e = Gather(table, first) p = MatMul(e, w) q = MatMul(x, w) y = Add(p, q)",
    "a product of weights": "p = MatMul(table, w) e = Gather(p, first) q = MatMul(x, w) y = Add(e, q)",
}


def saved(file, body, opset=18):
    text = f'<ir_version: 8, opset_import: ["": {opset}]> g (float[N, 3, 16] x) => (float[N] y) {{{body}}}'
    model = onnx.parser.parse_model(text)
    generator = np.random.default_rng(0)
    arrays = {name: generator.normal(size=shape).astype(np.float32) for name, shape in WEIGHTS.items()}
    for name, array in (arrays | {"first": np.array(0, np.int64)}).items():
        if any(name in node.input for node in model.graph.node):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    onnx.save(onnx.shape_inference.infer_shapes(model), file)
    return file


def quantized(file):
    folder = file.parent / "int8"
    folder.mkdir()
    runtimes.create(EngineName.ONNXRUNTIME, torch.device("cpu"), Precision.INT8).quantize(file, folder)
    return folder / "model.onnx"


def answer(file, rows):
    return onnxruntime.InferenceSession(file).run(None, {"x": rows})[0]


def uneven_rows():
    """A row of zeros, and rows whose sizes differ by a factor of a million."""
    sizes = np.array([0, 0.001, 1, 1000], np.float32).reshape(-1, 1, 1)
    return np.random.default_rng(1).normal(size=(4, 3, 16)).astype(np.float32) * sizes


@pytest.mark.parametrize("opset", [11, 17, 18])
@pytest.mark.parametrize("kind", GRAPHS)
def test_a_row_in_int8_is_close_to_fp32_and_is_the_same_in_any_batch(tmp_path, kind, opset):
    original = saved(tmp_path / "m.onnx", GRAPHS[kind], opset)
    file = quantized(original)
    rows = uneven_rows()
    assert onnx_files.is_quantized(file)
    assert not onnx_files.signature(file).scales_by_batch
    for row, given, expected in zip(rows, answer(file, rows), answer(original, rows), strict=True):
        assert np.abs(given - expected).max() <= 0.05 * np.abs(expected).max()
        np.testing.assert_allclose(answer(file, row[None])[0], given, rtol=1e-6)


def test_weights_in_a_file_beside_the_graph_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "_LARGEST_INLINE_BYTES", 0)
    monkeypatch.setitem(WEIGHTS, "w", (16, 128))
    original = saved(tmp_path / "m.onnx", "y = MatMul(x, w)")
    file = quantized(original)
    rows = uneven_rows()[2:3]
    assert len(onnx_files.parts(file)) == 2
    np.testing.assert_allclose(answer(file, rows), answer(original, rows), atol=0.3)


async def test_texts_in_int8_share_batches_and_get_the_answers_that_they_get_alone(tmp_path):
    settings = {"engine": EngineName.ONNXRUNTIME, "precision": Precision.INT8, "cache": tmp_path / "cache"}
    async with served(uri=tiny_model(tmp_path / "m"), **settings) as server:
        together, apart = await server.together_and_apart(SENTENCES)
        assert server.model.task.max_batch_rows is None
    assert together["score"] == pytest.approx(apart["score"], abs=1e-3)


async def test_a_graph_that_came_quantized_by_the_batch_gives_each_row_the_answer_that_it_gets_alone(tmp_path):
    file = tmp_path / "quantized.onnx"
    quantize_dynamic(saved(tmp_path / "m.onnx", "y = MatMul(x, w)"), file)
    rows = uneven_rows()
    alone = np.concatenate([answer(file, row[None]) for row in rows])
    assert not np.allclose(answer(file, rows), alone, atol=0.1)
    async with served(uri=str(file)) as server:
        _, reply = await server.post({"inputs": [tensor("x", "FP32", list(rows.shape), rows.flatten().tolist())]})
    assert outputs(reply)["y"] == pytest.approx(alone.flatten().tolist())
