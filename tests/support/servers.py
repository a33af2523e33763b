"""The model server, in this process or in its own."""

import asyncio
import os
import subprocess
import textwrap
from contextlib import asynccontextmanager, contextmanager, suppress

import aiohttp
import urllib3

from slicewise_server.model import Model
from slicewise_server.protocols.rest import Routes
from slicewise_server.settings import Settings
from tests.support.http import free_port, serving
from tests.support.paths import SCRIPTS
from tests.support.waiting import eventually, until

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = [
    "Superb.",
    "",
    "A dull script, and actors who seem to know it.",
    "Not bad at all, although the middle drags and the music never lets up for a single moment.",
    "Émouvant, drôle, 素晴らしい 🎬",
    "I wanted to like it. " * 200,
    "It is fine, I suppose.",
]


def write_handler(folder, body):
    source = "import torch\n\nclass Model:\n    def __init__(self, folder, device):\n        self.folder = folder\n"
    (folder / "handler.py").write_text(source + textwrap.indent(textwrap.dedent(body), "    "))
    return {"uri": f"file://{folder}", "handler": "handler.py:Model"}


class Served:
    def __init__(self, model, session):
        self.model, self.session = model, session

    async def post(self, body):
        async with self.session.post("/v2/models/m/infer", json=body) as response:
            return response.status, await response.json()

    async def get(self, path):
        async with self.session.get(path) as response:
            return response.status, await response.json()


@asynccontextmanager
async def served(**settings):
    model = Model(Settings(name="m", **settings))
    running = asyncio.create_task(model.serve())
    try:
        await eventually(lambda: model.ready or running.done(), seconds=300)
        if running.done():
            running.result()
        async with serving(Routes(model).application()) as url, aiohttp.ClientSession(url) as session:
            yield Served(model, session)
    finally:
        running.cancel()


def is_ready(url):
    with suppress(urllib3.exceptions.HTTPError):
        return urllib3.request("GET", f"{url}/v2/health/ready", retries=False).status == 200
    return False


@contextmanager
def server_process(*arguments, **environment):
    """Yields the process and its URL, once it is ready or has ended."""
    port = free_port()
    command = [SCRIPTS / "slicewise-server", *arguments, "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = f"http://127.0.0.1:{port}"
            until(lambda: process.poll() is not None or is_ready(url))
            yield process, url
        finally:
            process.kill()
