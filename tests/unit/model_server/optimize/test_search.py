import json
import shutil
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from slicewise.api.service import InferenceService
from slicewise_server.cli import app
from slicewise_server.core.errors import LoadError
from slicewise_server.core.settings import EngineName
from slicewise_server.optimize import evaluation, report
from slicewise_server.storage import optimization_record
from slicewise_server.storage.fingerprint import fingerprint
from tests.support.servers.model_server import served, tiny_model

WORDS = ["good", "bad", "slow", "bright", "film", "story", "actor", "music", "never", "always", "truly", "dull"]
TEXTS = [" ".join(WORDS[number * step % 12] for step in (1, 5, 7)) + f" {number}" for number in range(60)]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    (folder / "rows.csv").write_text("\n".join(["text", *TEXTS]))
    return Path(tiny_model(folder / "model", intermediate_size=48, num_hidden_layers=2))


@pytest.fixture
def optimize(original, tmp_path, monkeypatch):
    """Each candidate is given as faster than the one before: a test cannot depend on real times."""
    speeds = iter(range(100, 10_000, 100))
    monkeypatch.setattr(evaluation, "rows_per_second", lambda *_: next(speeds))

    def run(*flags, data=None):
        data = data or original.with_name("rows.csv")
        common = ["optimize", str(original), f"--data={data}", f"--output={tmp_path / 'out'}", "--device=cpu"]
        return CliRunner().invoke(app, [*common, *flags])

    return run


async def labels(uri, **settings):
    async with served(uri=str(uri), **settings) as server:
        return (await server.together_and_apart(TEXTS))[0]["label"]


async def test_the_fastest_is_written_served_and_rolled_out_and_the_original_is_untouched(optimize, original, tmp_path):
    before = fingerprint(original)
    out = tmp_path / "out"
    result = optimize("--engine=onnxruntime", "--precision=int8", "--keep=80", "--max-loss=50", "--name=tiny")
    assert result.exit_code == 0, result.output
    found = optimization_record.read(out)
    service = InferenceService.model_validate(yaml.safe_load(result.stdout))
    assert (found.chosen.variant, found.fitted_rows, found.held_out_rows) == ("pruned to 80%", 30, 30)
    assert found.chosen.bytes < 0.3 * found.findings[0].bytes
    assert (service.metadata.name, service.spec.model.uri) == ("tiny", out.as_uri())
    assert service.spec.rollout.shadow.min_agreement < found.chosen.agreement / 100
    assert (fingerprint(original), [each.name for each in tmp_path.iterdir()]) == (before, ["out"])
    old = await labels(original)
    new = await labels(out, engine=EngineName(service.spec.server.engine))
    assert sum(map(str.__eq__, old, new)) > 50
    with pytest.raises(LoadError, match="was optimized for onnxruntime in int8"):
        await labels(out, engine=EngineName.OPENVINO)
    assert "exists; name another" in optimize().output


async def test_the_budget_is_of_accuracy_on_your_labels_and_can_rule_everything_out(optimize, original, tmp_path):
    rows = [
        json.dumps({"text": text, "label": label}) for text, label in zip(TEXTS, await labels(original), strict=True)
    ]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(rows))
    result = optimize("--engine=torch", "--precision=fp32", "--distil", "--steps=1", "--max-loss=0", data=data)
    assert (result.exit_code, result.stdout, (tmp_path / "out").exists()) == (0, "", False)
    assert "distilled to 1 layers" in result.output
    assert "Nothing was faster than the original within 0 points of accuracy" in result.output


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--engine=tensorrt", "needs a GPU"), ("--task=fill-mask", "optimize works on"), ("--data=none", "No such file")],
)
def test_a_refusal_leaves_nothing_behind(optimize, tmp_path, flag, message):
    result = optimize(flag)
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert message in result.output


def test_a_record_in_the_first_format_opens_and_a_later_format_is_refused(tmp_path):
    stored = Path(shutil.copy(Path(__file__).with_name("format-1.json"), tmp_path / optimization_record.FILE))
    assert (optimization_record.read(tmp_path).chosen.engine, optimization_record.read(tmp_path).task) == (
        "onnxruntime",
        "text-classification",
    )
    stored.write_text('{"format": 2}')
    with pytest.raises(LoadError, match="use a newer server"):
        optimization_record.read(tmp_path)


@pytest.mark.parametrize("uri", ["hf://org/Tiny_Bert@main", "https://user:secret@example.com/tiny-bert?key=secret"])
def test_the_service_is_named_after_the_model_and_never_after_a_password(uri):
    assert report.default_name(uri) == "tiny-bert"
