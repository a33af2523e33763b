"""Splits a language model over several servers, as the pods of a group do."""

import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
import urllib3

from slicewise_server.core import nccl_log
from slicewise_server.core.errors import LoadError, ModelTooLargeError
from slicewise_server.core.settings import ModelSettings, Parallelism
from slicewise_server.generation import group_links, ranks
from slicewise_server.storage.fit import GpuMemory
from tests.support.http import free_port
from tests.support.models.language import PROMPTS, reference, tiny_language_model
from tests.support.paths import SCRIPTS
from tests.support.servers.model_server import server_process
from tests.support.waiting import until

CONFIG = SimpleNamespace(
    base_model_pp_plan=True,
    base_model_tp_plan=True,
    base_model_ep_plan=None,
    num_hidden_layers=8,
    num_attention_heads=4,
)


@contextmanager
def group(uri, gpus):
    flags = ["serve", uri, "--name=m", "--nodes=2", f"--gpus={gpus}", f"--group-port={free_port()}"]
    command = [SCRIPTS / "slicewise-server", *flags, "--node-rank=1", "--leader=127.0.0.1"]
    with ExitStack() as stack:
        worker = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        stack.callback(worker.kill)
        leader, url = stack.enter_context(server_process(*flags))
        assert leader.poll() is None, leader.stderr.read()
        yield leader, worker, url


@pytest.mark.slow
def test_two_nodes_of_two_ranks_give_the_same_text_and_the_leader_ends_with_its_worker(tmp_path):
    uri = tiny_language_model(tmp_path)
    with group(uri, gpus=2) as (leader, worker, url):
        worker.terminate()  # It must outlast that, for as long as its leader has requests to finish.
        body = {"model": "m", "temperature": 0, "max_tokens": 24, "prompt": PROMPTS}
        reply = urllib3.request("POST", f"{url}/v1/completions", json=body, timeout=120).json()
        state = urllib3.request("GET", f"{url}/slicewise/state").json()
        worker.kill()
        until(lambda: leader.poll() is not None, seconds=30)
        log = leader.stderr.read()
        held = re.findall(r"holds (\d+) bytes", log + worker.stderr.read())
    assert [each["text"] for each in reply["choices"]] == reference(uri, PROMPTS, 24)
    assert len(held) == 4
    assert max(map(int, held)) < 0.35 * (tmp_path / "model.safetensors").stat().st_size
    assert state["transport"] == "TCP"
    assert "worker 1 of the group is gone" in log.splitlines()[-1]


@pytest.mark.parametrize(
    ("gpus", "nodes", "parallelism", "expected"),
    [
        (4, 1, Parallelism.TENSOR, {"pp_size": 1, "tp_size": 4}),
        (4, 2, Parallelism.TENSOR, {"pp_size": 2, "tp_size": 4}),
        (1, 3, Parallelism.TENSOR, {"pp_size": 3}),
        (4, 2, Parallelism.PIPELINE, {"pp_size": 8}),
    ],
)
def test_tensors_are_split_within_a_node_and_layers_across_nodes(gpus, nodes, parallelism, expected):
    assert ranks.layout(CONFIG, ModelSettings("uri", "m", gpus=gpus, nodes=nodes, parallelism=parallelism)) == expected


def test_a_mixture_of_experts_on_several_nodes_has_a_stage_for_each_gpu():
    config = SimpleNamespace(**vars(CONFIG) | {"base_model_ep_plan": True})
    assert ranks.layout(config, ModelSettings("uri", "m", gpus=4, nodes=2)) == {"pp_size": 8}


def test_the_leader_passes_over_a_stray_caller_and_refuses_a_worker_with_other_weights():
    leader = ModelSettings("uri", "m", nodes=3, group_port=free_port(), pinned_version="a")

    def call(node_rank, weights):
        return group_links.call_leader(
            ModelSettings("uri", "m", node_rank=node_rank, group_port=leader.group_port), weights
        )

    with ThreadPoolExecutor() as threads:
        accepting = threads.submit(group_links.accept_workers, leader)
        with call(1, "a"), call(7, "a") as unknown, socket.create_connection(("127.0.0.1", leader.group_port)) as stray:
            stray.sendall(b"GET / HTTP/1.1\r\n")
            assert (unknown.recv(1), stray.recv(1)) == (b"", b"")
            with (
                call(2, "b"),
                pytest.raises(LoadError, match="worker 2 of the group has the weights b, and the leader a"),
            ):
                accepting.result(30)


@pytest.mark.parametrize(
    ("channels", "expected"),
    [
        (["NET/IB/0/GDRDMA", "NET/IB/1(3)/GDRDMA"], "IB/GDRDMA"),
        (["NET/IB/0/GDRDMA", "NET/IB/1"], "IB"),
        (["NET/AWS Libfabric/2/GDRDMA"], "AWS Libfabric/GDRDMA"),
        (["NET/IB/0/GDRDMA", "NET/Socket/0"], "TCP"),
        (["P2P/CUMEM"], None),
    ],
)
def test_the_transport_is_the_slowest_that_any_rank_has_logged(tmp_path, monkeypatch, channels, expected):
    monkeypatch.setenv("NCCL_DEBUG_FILE", f"{tmp_path}/nccl-%p.log")
    for rank, channel in enumerate(channels):
        (tmp_path / f"nccl-{rank}.log").write_text(
            f"m-0:1:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via {channel}\n"
        )
    assert nccl_log.transport() == expected


def test_a_model_that_no_node_could_hold_is_told_to_span_nodes():
    with pytest.raises(ModelTooLargeError, match=r"Ask for gpu\.nodes: 3 with gpu\.count: 8 of this size"):
        GpuMemory(80 * 2**30, 8, None).check({}, 1300 * 2**30)
