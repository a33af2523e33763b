import math

import onnx
import pytest
import torch

from slicewise_server.core.settings import DeviceKind, ModelSettings
from slicewise_server.engines import cpu
from slicewise_server.engines.engine import Engine
from slicewise_server.engines.runtimes.onnx_runtime import OnnxRuntime
from slicewise_server.tasks.graphs import loading, ready_graphs

CORES = 16


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Returns the threads of each session that a load has opened."""
    opened = []
    plain_open = OnnxRuntime.open

    def noting_open(runtime, *arguments):
        opened.append(runtime.threads)
        return plain_open(runtime, *arguments)

    monkeypatch.setattr(OnnxRuntime, "open", noting_open)

    def run(shape="N, 4", **fields):
        text = f'<ir_version: 10, opset_import: ["": 18]> g (float[{shape}] x) => (float[{shape}] y) {{y = Neg(x)}}'
        file = tmp_path / "m.onnx"
        onnx.save(onnx.parser.parse_model(text), file)
        settings = ModelSettings(name="m", uri=str(file), engine=OnnxRuntime.name, device=DeviceKind.CPU, **fields)
        engine = Engine.create(settings)
        engine.runtime.threads = CORES
        opened.clear()
        graph = loading.load(file, settings, engine)
        assert graph.forward({"x": torch.ones(2, 4)})["y"].tolist() == [[-1] * 4] * 2
        assert graph.max_rows == settings.max_batch_rows
        return list(opened)

    return run


@pytest.mark.parametrize(
    ("brief_seconds", "shape", "first", "later"),
    [(math.inf, "N, 4", [1], [1]), (0, "N, 4", [1, CORES], [CORES]), (math.inf, "N, M", [1, CORES], [CORES])],
    ids=["brief", "slow", "of any size"],
)
def test_only_a_brief_member_runs_on_one_thread_and_a_reload_tries_nothing_out(
    load, monkeypatch, brief_seconds, shape, first, later
):
    monkeypatch.setattr(cpu, "BRIEF_BATCH_SECONDS", brief_seconds)
    findings = {}
    assert load(shape, is_pooled=True, findings=findings) == first
    monkeypatch.setattr(ready_graphs, "_is_brief", None)
    monkeypatch.setattr(ready_graphs, "_answers_row_for_row", None)
    assert load(shape, is_pooled=True, findings=findings) == later


def test_a_graph_with_a_server_of_its_own_has_all_threads(load):
    assert load() == [CORES]
