import shutil
import sys
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic

from slicewise_server.core.errors import LoadError
from slicewise_server.core.settings import EngineName, Precision
from slicewise_server.engines import int8
from slicewise_server.engines.reference import Reference
from slicewise_server.engines.runtimes import calibration, onnx_files
from tests.support.http import outputs, tensor
from tests.support.models.language import PROMPTS, reference, tiny_language_model
from tests.support.servers.model_server import SENTENCES, served, tiny_model, write_handler

TORCH, ORT, OPENVINO, TENSORRT = EngineName


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    return {"uri": tiny_model(folder / "model"), "cache": folder / "cache"}


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graph")
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    program = torch.export.export(net, (torch.ones(2, 4),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    torch.export.save(program, folder / "net.pt2")
    onnx_files.export(program, folder / "net.onnx", ["input"], ["output"])
    return folder, net


async def scores(**settings):
    async with served(**settings) as server:
        together, apart = await server.together_and_apart(SENTENCES)
        return together["score"] + apart["score"], (await server.get("/v2/models/m"))[1]["platform"]


def exported(classifier):
    (folder,) = (
        each.parent for each in classifier["cache"].glob("*/*/model.onnx") if not onnx_files.is_quantized(each)
    )
    return folder


@pytest.mark.parametrize(
    ("engine", "precision", "tolerance"),
    [(ORT, None, 1e-4), (OPENVINO, None, 1e-4), *((each, Precision.INT8, 0.1) for each in (TORCH, ORT, OPENVINO))],
)
async def test_each_engine_answers_as_torch_does(classifier, engine, precision, tolerance):
    expected, _ = await scores(**classifier)
    given, platform = await scores(**classifier, engine=engine, precision=precision)
    assert given == pytest.approx(expected, abs=tolerance)
    assert platform == ("pytorch" if engine is TORCH else engine)
    assert precision is None or given != pytest.approx(expected, abs=1e-6)


async def test_a_second_start_converts_nothing_and_still_checks_the_answers(classifier, tmp_path, monkeypatch):
    first = await scores(**classifier, engine=ORT)
    monkeypatch.setattr(onnx_files, "export", None)
    copied = classifier | {"cache": shutil.copytree(classifier["cache"], tmp_path / "cache")}
    assert (await scores(**copied, engine=ORT))[0] == pytest.approx(first[0], abs=1e-5)
    known = Reference.load(exported(copied))
    Reference(known.inputs, [{"output": -each["output"]} for each in known.outputs]).save(exported(copied))
    with pytest.raises(LoadError, match=r"200\.00% off the original's, where 1% is allowed"):
        await scores(**copied, engine=ORT)


async def test_a_transformers_folder_with_only_onnx_is_served_unless_torch_is_asked_for(classifier, tmp_path):
    expected, _ = await scores(**classifier, engine=ORT)
    folder = shutil.copytree(classifier["uri"], tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "onnx").mkdir()
    shutil.copy(exported(classifier) / "model.onnx", folder / "onnx")
    assert await scores(uri=str(folder)) == (pytest.approx(expected, abs=1e-5), "onnxruntime")
    with pytest.raises(LoadError, match="which the engine torch does not run"):
        await scores(uri=str(folder), engine=TORCH)


async def test_a_text_model_that_came_quantized_by_the_batch_runs_one_text_at_a_time(classifier, tmp_path):
    await scores(**classifier, engine=ORT)
    folder = shutil.copytree(classifier["uri"], tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    model, _ = onnx_files.for_quantizing(exported(classifier) / "model.onnx")
    quantize_dynamic(model, folder / "model.onnx", op_types_to_quantize=["MatMul"])
    async with served(uri=str(folder)) as server:
        together, apart = await server.together_and_apart(SENTENCES)
        assert server.model.task.max_batch_rows == 1
    assert together == apart


@pytest.mark.parametrize(
    ("file", "engine", "precision"),
    [("net.pt2", ORT, None), ("net.onnx", None, None), ("net.onnx", OPENVINO, Precision.INT8)],
)
async def test_a_saved_graph_runs_on_another_engine(graph, tmp_path, file, engine, precision):
    (folder, net) = graph
    rows = torch.linspace(-1, 1, 12).reshape(3, 4)
    async with served(uri=str(folder / file), engine=engine, precision=precision, cache=tmp_path) as server:
        _, reply = await server.post({"inputs": [tensor("input", "FP32", [3, 4], rows.flatten().tolist())]})
        refused, _ = await server.post({"inputs": [tensor("input", "FP32", [1, 3], [1, 2, 3])]})
    assert outputs(reply)["output"] == pytest.approx(net(rows).flatten().tolist(), abs=0.02 if precision else 1e-5)
    assert refused == 400


def test_int8_for_tensorrt_is_symmetric_and_close(graph, tmp_path):
    (folder, net) = graph
    rows = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)
    calibration.quantize(folder / "net.onnx", tmp_path / "q.onnx", [{"input": rows}])
    weights = onnx.load(tmp_path / "q.onnx").graph.initializer
    zero_points = [onnx.numpy_helper.to_array(each) for each in weights if "zero_point" in each.name]
    assert {(each.dtype.name, bool(each.any())) for each in zero_points} == {("int8", False)}
    (given,) = onnxruntime.InferenceSession(tmp_path / "q.onnx").run(None, {"input": rows})
    assert given == pytest.approx(net(torch.from_numpy(rows)).detach().numpy(), abs=0.3)


async def test_a_language_model_in_int8_begins_as_in_fp32(tmp_path, monkeypatch):
    uri = tiny_language_model(tmp_path, "llama")
    quantize = mock.Mock(wraps=int8.quantize)
    monkeypatch.setattr(int8, "quantize", quantize)
    async with served(uri=uri, precision=Precision.INT8) as server:
        body = {"model": "m", "prompt": PROMPTS, "temperature": 0, "max_tokens": 1}
        _, reply = await server.post(body, "/v1/completions")
    assert [each["text"] for each in reply["choices"]] == reference(uri, PROMPTS, 1)
    assert quantize.call_args.args[0].base_model.layers[0].mlp.up_proj.integers.dtype == torch.int8


async def test_an_image_model_is_converted(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    transformers.ViTForImageClassification(transformers.ViTConfig(**sizes)).save_pretrained(tmp_path / "m")
    (tmp_path / "m/preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor"}')
    dot = "R0lGODlhAQABAIAAAP8AAAAAACwAAAAAAQABAAACAkQBADs="
    answers = []
    for engine in (TORCH, ORT):
        async with served(uri=str(tmp_path / "m"), engine=engine, cache=tmp_path) as server:
            answers.append((await server.together_and_apart([dot] * 5, "image"))[0]["score"])
    assert answers[1] == pytest.approx(answers[0], abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine": TENSORRT, "device": "cpu"}, "tensorrt needs a GPU"),
        ({"engine": ORT, "precision": Precision.BF16}, "computes in fp32 or int8, not in bf16"),
        ({"engine": ORT, "compile": True}, "compile is for the engine torch"),
        ({"engine": ORT, "task": "text-generation"}, "a language model runs only on torch"),
        ({"precision": Precision.INT8, "task": "fill-mask"}, "a pipeline runs only on torch"),
    ],
)
async def test_what_cannot_run_as_asked_is_refused(classifier, settings, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(LoadError, match=message):
        await scores(**classifier, **settings)


async def test_a_handler_a_missing_extra_and_a_broken_file_are_each_named(graph, tmp_path, monkeypatch):
    with pytest.raises(LoadError, match="a handler runs only on torch"):
        await scores(**write_handler(tmp_path, "pass"), engine=ORT)
    (tmp_path / "half.onnx").write_bytes((graph[0] / "net.onnx").read_bytes()[:700])
    with pytest.raises(LoadError, match="not a whole ONNX file"):
        await scores(uri=str(tmp_path / "half.onnx"))
    monkeypatch.setitem(sys.modules, "slicewise_server.engines.runtimes.open_vino", None)
    with pytest.raises(LoadError, match="needs Slicewise's extra openvino"):
        await scores(uri=str(graph[0] / "net.onnx"), engine=OPENVINO)


async def test_weights_that_change_beside_the_same_graph_are_quantized_anew(graph, tmp_path):
    answers = []
    for factor in (1, 2):
        model = onnx.load(graph[0] / "net.onnx")
        folder = tmp_path / str(factor)
        for each in model.graph.initializer:
            each.raw_data = (onnx.numpy_helper.to_array(each) * factor).tobytes()
        folder.mkdir()
        onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
        async with served(uri=str(folder), precision=Precision.INT8, cache=tmp_path) as server:
            answers.append(outputs((await server.post({"inputs": [tensor("input", "FP32", [1, 4], [1] * 4)]}))[1]))
    assert answers[0] != answers[1]


async def test_a_graph_whose_first_dimension_is_not_rows_is_served_one_request_at_a_time(tmp_path):
    text = '<ir_version: 10, opset_import: ["": 18]> g (float[N] x) => (float[M] y) {y = Concat<axis = 0>(x, x)}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    async with served(uri=str(tmp_path)) as server:
        assert outputs((await server.post({"inputs": [tensor("x", "FP32", [1], [3])]}))[1]) == {"y": [3, 3]}
