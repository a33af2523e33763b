"""Measures one server of a pool, with no router."""

import json
import os
import statistics
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.model_pool import workload
from benchmarks.serving.load import closed_loop
from benchmarks.serving.servers import Running
from tests.support.environments import environment
from tests.support.http import free_port, texts
from tests.support.servers.model_server import is_ready, server_process
from tests.support.servers.pool import ONES, pool_server
from tests.support.waiting import until

MINILM = "hf://sentence-transformers/all-MiniLM-L6-v2"
_CONNECTIONS = 8
_SECONDS = 20
_ROUNDS = 7


def memory_mib(process):
    """Pages that a process shares with its parent count once."""
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    return sum(each.memory_full_info().pss for each in family) / 2**20


@contextmanager
def mlserver(folder, uris):
    port = free_port()
    ports = {"http_port": port, "grpc_port": free_port(), "metrics_port": free_port()}
    (folder / "settings.json").write_text(
        json.dumps({"host": "127.0.0.1", "parallel_workers": 0, "debug": False, **ports})
    )
    for name in uris:
        settings = {
            "name": name,
            "implementation": "with_mlserver.Model",
            "parameters": {"uri": f"{folder / name}/model.onnx"},
        }
        (folder / name / "model-settings.json").write_text(json.dumps(settings))
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen(
        [environment("mlserver") / "mlserver", "start", "."], cwd=folder, env=variables, **quiet
    ) as process:
        try:
            until(lambda: is_ready(f"http://127.0.0.1:{port}"), seconds=600)
            yield process, f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def zipf_row(name, process, url, count):
    workload.for_seconds(url, count, _CONNECTIONS, _SECONDS / 2)
    tally = workload.for_seconds(url, count, _CONNECTIONS, _SECONDS)
    answered = len(tally.seconds)
    wrong = sum(times for (asked, _, answer), times in tally.answers.items() if answer != asked)
    latencies = f"{tally.percentile_ms(50):.1f} | {tally.percentile_ms(99):.0f}"
    print(
        f"| {name} | {answered / _SECONDS:.0f} | {latencies} | {tally.outcomes['cold'] / answered:.0%} "
        f"| {wrong} | {tally.outcomes['failed']} | {memory_mib(process):.0f} |",
        flush=True,
    )


def load_all(pool, uris):
    pool.list(*({"service": name, "uri": uri, "needs_check": True} for name, uri in uris.items()))
    until(lambda: all(each.get("weights") for each in pool.members().values()), seconds=600)


def compare_zipf(folder, count):
    uris = workload.write_models(folder / "models", count)
    print("| Server | Requests/s | Median, ms | p99, ms | Cold | Wrong | Failed | Memory, MiB |")
    print("|---" * 8 + "|")
    for name, held in (("A pool that holds a tenth", count // 10), ("A pool that holds all", 2 * count)):
        (folder / "members.json").unlink(missing_ok=True)
        with pool_server(folder, f"--memory={held * workload.MEMBER_BYTES}") as pool:
            load_all(pool, dict(list(uris.items())[: count // 10]))
            with_a_tenth = memory_mib(pool.process)
            load_all(pool, uris)
            zipf_row(name, pool.process, pool.url, count)
            if held < count:
                idle_mib = (memory_mib(pool.process) - with_a_tenth) / (count - held)
    with mlserver(folder / "models", uris) as (process, url):
        zipf_row("MLServer, with all loaded", process, url, count)
    with server_process("serve", uris["m0"]) as (process, _):
        dedicated_mib = memory_mib(process)
    share = idle_mib / dedicated_mib
    print(f"\nEach idle model takes {idle_mib:.3f} MiB, {share:.3%} of a dedicated server's {dedicated_mib:.0f}.")


def compare_rates(folder):
    tiny = workload.write_models(folder / "models", 2)["m1"]
    print("| Model | Connections | Dedicated, requests/s | In a pool | Ratio |")
    print("|---" * 5 + "|")
    for title, uri, body in (("0.5 MB, ONNX", tiny, ONES), ("MiniLM", MINILM, texts("A warm and witty film."))):
        (folder / "members.json").unlink(missing_ok=True)
        with pool_server(folder) as pool, server_process("serve", uri, "--name=m") as (_, url):
            pool.list({"service": "m", "uri": uri})
            servers = [
                Running(f"{each}/v2/models/m/infer", [json.dumps(body).encode()], None) for each in (url, pool.url)
            ]
            assert all(each.ask() for each in servers)
            for connections in (1, 32):
                rounds = [[closed_loop(each, connections, 1)["rate"] for each in servers] for _ in range(_ROUNDS)]
                dedicated, pooled = map(statistics.median, zip(*rounds, strict=True))
                ratio = statistics.median(in_pool / alone for alone, in_pool in rounds)
                print(
                    f"| {title} | {connections} | {dedicated:.0f} | {pooled:.0f} | {ratio:.2f} |",
                    flush=True,
                )
