"""A `slicewise-server` process on loopback, seen only through its flags, its log and HTTP."""

import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from tests.support.http import free_port

INFER = "/v2/models/model/infer"
COMPLETIONS = "/v1/completions"
# This is what the installed script does. The bundle installs no scripts.
_PROGRAM = "from slicewise_server.cli import app; app()"


class ServerExitedError(Exception):
    """The server ended before it was ready. The message is the last line of its log."""


def launch(arguments: list[str], log: Path) -> subprocess.Popen:
    with log.open("ab") as file:
        return subprocess.Popen([sys.executable, "-c", _PROGRAM, *arguments], stdout=file, stderr=file)


class Server:
    def __init__(self, process: subprocess.Popen, port: int, log: Path) -> None:
        self.process = process
        self.url = f"http://127.0.0.1:{port}"
        self._log = log

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def post(self, path: str, body: dict[str, Any]) -> urllib3.BaseHTTPResponse:
        return urllib3.request("POST", self.url + path, json=body, retries=False, timeout=120)

    def state(self) -> dict[str, Any]:
        return self._get("/slicewise/state").json()

    def metrics(self) -> Counter[str]:
        """Names lack the server's prefix and end in the labels' values, as in `kv_cache_blocks:total`."""
        found: Counter[str] = Counter()
        for family in text_string_to_metric_families(self._get("/metrics").data.decode()):
            for sample in family.samples:
                labels = [value for label, value in sample.labels.items() if label not in ("model", "model_pool")]
                found[":".join([sample.name.removeprefix("slicewise_server_"), *labels])] = sample.value
        return found

    def wait_until_ready(self) -> None:
        while self.process.poll() is None:
            with suppress(urllib3.exceptions.HTTPError):
                if self._get("/v2/health/ready").status == 200:
                    return
            time.sleep(0.1)
        raise ServerExitedError(self.log().strip().rpartition("\n")[2])

    def _get(self, path: str) -> urllib3.BaseHTTPResponse:
        return urllib3.request("GET", self.url + path, retries=False, timeout=30)


@contextmanager
def serving(
    model: Path | str,
    *flags: str,
    log: Path,
    launcher: Callable[[list[str], Path], Any] = launch,
    command: str = "serve",
) -> Iterator[Server]:
    """Yields the server once it is ready."""
    port = free_port()
    log.write_text("")
    server = Server(launcher([command, str(model), f"--port={port}", *flags], log), port, log)
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.process.kill()
        server.process.wait()
