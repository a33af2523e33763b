import json
import subprocess
import sys

import pytest
import urllib3
from sentence_transformers import SentenceTransformer

from tests.support.http import outputs, texts
from tests.support.servers.model_server import server_process, tiny_model, write_handler

LOAD_AND_LIST = """
import json, sys
from slicewise_server.core.settings import ModelSettings
from slicewise_server.serving.model import ServedModel
from slicewise_server.serving.process import ServerProcess

ServedModel(ModelSettings(sys.argv[1], "m"), ServerProcess(is_standalone=True))._load()
imported = list(sys.modules)

# What was deferred must still work.
import torch
from sentence_transformers.util.similarity import pairwise_distances
assert pairwise_distances([[0.0]], [[2.0]]) == 2
assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)) == 2
print(json.dumps(imported))
"""


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    model = SentenceTransformer(tiny_model(folder / "bert", "BertModel"))
    model.save(str(folder / "model"))
    return str(folder / "model"), model


def test_a_start_imports_nothing_that_only_training_or_compiling_needs(embedder):
    """After an upgrade of the libraries, this shows that the list of deferred imports needs a new entry."""
    output = subprocess.check_output([sys.executable, "-c", LOAD_AND_LIST, embedder[0]])
    assert not {"sklearn", "scipy.optimize", "sympy", "peft", "torch._dynamo"} & set(json.loads(output))


def test_such_a_server_answers_as_the_library_does_and_reports_its_phases(embedder):
    folder, model = embedder
    with server_process("serve", folder) as (_, url):
        answer = urllib3.request("POST", f"{url}/v2/models/model/infer", json=texts("Superb.")).json()
        startup = urllib3.request("GET", f"{url}/slicewise/state").json()["startup"]
    assert outputs(answer)["embedding"] == pytest.approx(model.encode("Superb.").tolist(), abs=1e-5)
    assert (list(startup), startup["imports"] > 0, startup["load"] > 0) == (
        ["imports", "download", "load", "warm_up"],
        True,
        True,
    )


def test_a_model_that_is_compiled_keeps_its_kernels_in_the_cache(tmp_path, monkeypatch):
    body = """
    def predict(self, batch):
        return {"y": batch["x"]}

    def inputs(self):
        import os
        (self.folder / "folder").write_text(os.environ["TORCHINDUCTOR_CACHE_DIR"])
        return {}
    """
    (tmp_path / "model").mkdir()
    handler = write_handler(tmp_path / "model", body)
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    flags = (f"--handler={handler['handler']}", "--compile", f"--cache={tmp_path / 'cache'}")
    with server_process("serve", handler["uri"], *flags):
        assert (tmp_path / "model/folder").read_text().startswith(str(tmp_path / "cache/converted"))
