import asyncio
import json

import pytest
from aiohttp import web
from typer.testing import CliRunner

from slicewise.cli.main import app
from tests.support.http import free_port, serving


async def bench(*arguments):
    return await asyncio.to_thread(
        CliRunner(env={"COLUMNS": "200"}).invoke, app, ["bench", "--slo=30s", "--duration=100ms", *arguments]
    )


async def test_requests_go_on_while_none_is_answered_and_are_made_from_the_models_inputs(tmp_path):
    bodies, all_are_in = [], asyncio.Event()

    async def handle(request):
        if request.path == "/v1/models":
            return web.json_response({"models": ["m"]})
        if request.method == "GET":
            return web.json_response({"inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}]})
        bodies.append(await request.json())
        if len(bodies) == 3 + 20:
            all_are_in.set()
        if len(bodies) > 3:
            await all_are_in.wait()
        return web.json_response({})

    async with serving(handle) as url:
        result = await bench(url, "--rate=40", "--peak=64", "--price=2", "-ojson", f"--plot={tmp_path}/plot.svg")
    found = json.loads(result.stdout)
    assert bodies[0] == {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 1]}]}
    assert (found["trials"][0]["errors"], found["trials"][0]["latencyMs"]["p99"] > 300) == ({}, True)
    assert (found["plan"]["replicas"], found["plan"]["costPerMonth"]) == (2, 2920)
    assert "<svg" in (tmp_path / "plot.svg").read_text()


async def test_streams_are_timed_by_token_and_one_that_breaks_is_an_error(tmp_path):
    async def handle(request):
        is_broken = (await request.json())["breaks"]
        events = 'data: {"a": 1}\n\n' * 3 + ('data: {"error": 1}\n\n' if is_broken else "data: [DONE]\n\n")
        return web.Response(text=events, content_type="text/event-stream")

    (tmp_path / "bodies").write_text('{"breaks": false}\r\n\r\n{"breaks": true}\r\n', "utf-16")
    (tmp_path / "trace").write_text("second,requests\n0,4\n1,2\n")
    async with serving(handle) as url:
        result = await bench(f"{url}/v1/completions", f"--body={tmp_path}/bodies", f"--trace={tmp_path}/trace")
    assert all(part in " ".join(result.stdout.split()) for part in ("Token p50", "50.0% 3 (error")), result.output


@pytest.mark.parametrize(
    ("path", "words"), [("/v2/models/m", "answered 404: no; give a request"), ("/other", "give one with --body")]
)
async def test_what_cannot_be_asked_is_explained(path, words):
    async def handle(_):
        return web.Response(status=404, text="no")

    async with serving(handle) as url:
        result = await bench(url + path)
    assert (result.exit_code, words in result.output) == (1, True)
    assert "cannot reach" in (await bench(f"127.0.0.1:{free_port()}")).output
