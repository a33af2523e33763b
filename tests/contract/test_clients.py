"""Other projects' clients, unchanged and with their default settings, against the server and through the router."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import openai
import pytest
import urllib3
from openapi_spec_validator import validate

from slicewise.api import names
from tests.support.environments import environment
from tests.support.router_process import pod_address, router_process
from tests.support.servers import SST2, server_process


@contextmanager
def both_ways(uri):
    host = pod_address()
    with (
        server_process("serve", uri, "--name=m", address=(host, names.MODEL_PORT)) as (_, direct),
        router_process({"m": [host]}) as (_, routed),
    ):
        yield {"direct": direct, "routed": routed}


@pytest.fixture(scope="module")
def classifiers():
    with both_ways(f"hf://{SST2}") as urls:
        yield urls


@pytest.fixture(scope="module")
def embedders():
    with both_ways("hf://sentence-transformers/all-MiniLM-L6-v2") as urls:
        yield urls


@pytest.fixture(params=["direct", "routed"])
def way(request):
    return request.param


@pytest.fixture
def classifier(classifiers, way):
    return classifiers[way]


@pytest.mark.parametrize(
    ("client", "transport"),
    [("tritonclient", "http"), ("tritonclient", "grpc"), ("kserve", "v1"), ("kserve", "v2"), ("kserve", "grpc")],
)
def test_a_client_classifies_and_is_shown_why_a_request_is_refused(classifier, client, transport):
    """Each in a process of its own: their compiled gRPC stubs clash."""
    script = Path(__file__).with_name("clients") / f"with_{client}.py"
    command = [environment(client) / "python", script, transport, classifier.removeprefix("http://")]
    assert "input 'text'" in subprocess.check_output(command, text=True)


def test_the_openai_package_lists_and_embeds(embedders, way):
    client = openai.OpenAI(base_url=f"{embedders[way]}/v1", api_key="unused")
    assert [model.id for model in client.models.list()] == [client.models.retrieve("m").id] == ["m"]
    reply = client.embeddings.create(model="m", input=["a cat", "a kitten", "a tax form"])
    cat, kitten, form = (np.array(each.embedding) for each in reply.data)
    assert cat @ kitten > cat @ form
    assert reply.usage.prompt_tokens == 13

    def embed(given, **options):
        return np.array(client.embeddings.create(model="m", input=given, **options).data[0].embedding)

    assert embed([[101, 1037, 4937, 102], [101]], encoding_format="float") == pytest.approx(cat, abs=1e-5)
    assert embed("a cat", dimensions=8) == pytest.approx(cat[:8] / np.linalg.norm(cat[:8]), abs=1e-5)
    with pytest.raises(openai.NotFoundError, match="no model 'other'"):
        client.embeddings.create(model="other", input="a")
    with pytest.raises(openai.BadRequestError, match="'input'"):
        embed([])


def test_the_openapi_page_is_valid_and_its_examples_work(classifier):
    document = urllib3.request("GET", f"{classifier}/openapi.json").json()
    validate(document)
    for path in ("/v2/models/m/infer", "/v1/models/m:predict"):
        example = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["example"]
        assert urllib3.request("POST", classifier + path, json=example).status == 200
    gets = [path for path, methods in document["paths"].items() if "get" in methods]
    for path in (*gets, "/docs", "/docs/swagger-ui-bundle.js"):
        assert urllib3.request("GET", classifier + path).status == 200
