"""The server as a process."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3
from aiohttp import web

from tests.support.http import free_port, serving, tensor
from tests.support.servers.model_server import is_ready, server_process, write_handler
from tests.support.waiting import until

REQUEST = {"inputs": [tensor("x", "FP32", [1], [1])]}
ECHO = "def predict(self, inputs):\n    return inputs"


def last_words(*arguments, **environment):
    with server_process("serve", *arguments, **environment) as (process, _):
        assert process.poll() == 1
        return process.stderr.read().splitlines()[-1]


def test_sigterm_lets_accepted_requests_finish(tmp_path):
    body = """
        def predict(self, inputs):
            (self.folder / "begun").touch()
            while not (self.folder / "go").exists():
                __import__("time").sleep(0.01)
            return inputs
    """
    write_handler(tmp_path, body)
    with (
        server_process("serve", tmp_path, "--handler=handler.py:Model") as (process, url),
        ThreadPoolExecutor() as pool,
    ):
        reply = pool.submit(urllib3.request, "POST", f"{url}/v2/models/model/infer", json=REQUEST, retries=False)
        until((tmp_path / "begun").exists)
        process.terminate()
        until(lambda: not is_ready(url))
        (tmp_path / "go").touch()
        assert reply.result().status == 200
        assert process.wait() == 0


def test_it_counts_requests_and_batches(tmp_path):
    write_handler(tmp_path, ECHO)
    with server_process("serve", tmp_path, "--handler=handler.py:Model", "--name=m") as (_, url):
        assert urllib3.request("POST", f"{url}/v2/models/m/infer", json=REQUEST).status == 200
        assert urllib3.request("POST", f"{url}/v2/models/m/infer", body=b"{").status == 400
        assert urllib3.request("POST", f"{url}/v2/models/m/infer", body=bytes(33 * 2**20)).status == 413
        assert urllib3.request("GET", f"{url}/v2/models/other/ready").status == 404
        metrics = urllib3.request("GET", f"{url}/metrics").data.decode().splitlines()
    assert 'slicewise_server_requests_total{code="200",model="m"} 1.0' in metrics
    assert 'slicewise_server_requests_total{code="400",model="m"} 1.0' in metrics
    assert 'slicewise_server_batch_rows_sum{model="m"} 1.0' in metrics


def test_a_wrong_folder_ends_the_log():
    assert last_words("file:///no/such/model") == "the model's folder /no/such/model does not exist"


@pytest.mark.parametrize(
    ("status", "code", "complaint"),
    [
        (401, "RepoNotFound", "hf://org/name was not found; if it is private, set HF_TOKEN"),
        (403, "GatedRepo", "hf://org/name is gated"),
        (404, "RevisionNotFound", "hf://org/name has no revision 'v2'"),
    ],
)
async def test_a_refusal_from_the_hub_ends_the_log(tmp_path, status, code, complaint):
    async def hub(_):
        return web.Response(status=status, headers={"X-Error-Code": code})

    async with serving(hub) as url:
        words = await asyncio.to_thread(last_words, "hf://org/name@v2", HF_ENDPOINT=url, HF_HOME=str(tmp_path))
    assert words.startswith(complaint)


@pytest.mark.slow
def test_a_warm_start_from_the_hub_needs_no_network(tmp_path):
    uri = "hf://cross-encoder/ms-marco-MiniLM-L6-v2"
    versions = []
    for environment in ({}, {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}):
        with server_process("serve", uri, f"--cache={tmp_path}", **environment) as (_, url):
            versions.append(urllib3.request("GET", f"{url}/slicewise/state").json()["weights"])
    assert versions[0] == versions[1]
    assert versions[0].startswith("hf:")


@pytest.mark.parametrize("command", ["serve", "pool"])
def test_a_missing_library_is_named_with_the_extra_that_has_it(command, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['torch'] = None")
    with server_process(command, tmp_path, PYTHONPATH=str(tmp_path)) as (process, _):
        assert process.poll() == 1
        assert process.stderr.read() == "torch is not installed; install Slicewise with its server extra\n"
