"""Times a model's first answer: from the launch of a server of its own, and from the disk of a pool."""

import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress

import urllib3

from benchmarks.model_pool.servers import MINILM
from tests.support.http import free_port, texts
from tests.support.servers.model_server import SST2
from tests.support.servers.pool import pool_server
from tests.support.waiting import until

_ROUNDS = 5
_BODY = texts("A warm and witty film.")


def start_seconds(uri, cache, checkout=None):
    """Both releases run in this environment, and find the model in the cache."""
    port = free_port()
    path = {"PYTHONPATH": f"{checkout}/model_server:{checkout}/common"} if checkout else {}
    program = "from slicewise_server.cli import app; app()"
    command = [sys.executable, "-c", program, "serve", uri, f"--port={port}", f"--cache={cache}"]
    started = time.perf_counter()
    with subprocess.Popen(command, env=os.environ | path, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(urllib3.exceptions.HTTPError):
                url = f"http://127.0.0.1:{port}/v2/models/model/infer"
                if urllib3.request("POST", url, json=_BODY, retries=False).status == 200:
                    process.kill()
                    return time.perf_counter() - started
            time.sleep(0.02)
    raise RuntimeError(f"the server of {checkout or 'this checkout'} did not start")


def reload_seconds(folder):
    """Two copies of MiniLM evict each other."""
    with pool_server(folder, "--memory=200Mi") as pool:
        pool.list(*({"service": name, "uri": MINILM, "needs_check": True} for name in "ab"))
        until(lambda: all(each.get("weights") for each in pool.members().values()))
        seconds = []
        for name in "ab" * _ROUNDS:
            started = time.perf_counter()
            if "cold" in pool.post(name, _BODY).headers["Server-Timing"]:
                seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def compare(folder, before):
    print("| Model | Earlier release, s | Dedicated, s | Ratio | In a pool, s | Of dedicated |")
    print("|---" * 6 + "|")
    for title, uri in (("MiniLM", MINILM), ("DistilBERT", f"hf://{SST2}")):
        checkouts = [before, None] if before else [None]
        rounds = [[start_seconds(uri, folder / "cache", each) for each in checkouts] for _ in range(_ROUNDS + 1)]
        *earlier, now = map(statistics.median, zip(*rounds[1:], strict=True))
        row = f"{earlier[0]:.2f} | {now:.2f} | {now / earlier[0]:.2f}" if before else f"| {now:.2f} |"
        pooled = reload_seconds(folder) if uri == MINILM else None
        print(f"| {title} | {row} | " + (f"{pooled:.2f} | {pooled / now:.3f} |" if pooled else "| |"), flush=True)
