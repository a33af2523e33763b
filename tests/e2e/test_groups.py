"""Splits language models over two pods on two nodes."""

import re

import psutil
import pytest

from tests.support.models.language import PROMPTS, reference, tiny_language_model
from tests.support.operator.namespace import condition, is_settled
from tests.support.waiting import until

pytestmark = pytest.mark.local_cluster

GPU = {"count": 1, "nodes": 2}
TOKENS = 8


def complete(namespace):
    body = {"model": "m", "temperature": 0, "max_tokens": TOKENS, "prompt": PROMPTS[:2]}
    reply = namespace.post("/v1/completions", body)
    texts = tuple(each["text"] for each in reply.json()["choices"]) if reply.status == 200 else reply.status
    return reply.headers.get("Slicewise-Revision"), texts


def largest_share(namespace, folder):
    logs = [namespace.kubectl.run("logs", pod["metadata"]["name"]) for pod in namespace.pods()]
    held = [int(re.search(r"holds (\d+) bytes", log)[1]) for log in logs]
    return max(held) / (folder / "model.safetensors").stat().st_size


def process_of(pod):
    """No other program has this pod's address in its command."""
    flag = f"--host={pod['status']['podIP']}"
    return next(each for each in psutil.Process().children(recursive=True) if flag in each.cmdline())


def test_a_group_wakes_from_zero_outlives_a_killed_worker_and_is_rolled_out(namespace, tmp_path):
    uris = [tiny_language_model(tmp_path / family, family) for family in ("llama", "mixtral")]
    llama, mixtral = (tuple(reference(uri, PROMPTS[:2], TOKENS)) for uri in uris)
    spec = {
        "gpu": GPU,
        "scaling": {"minReplicas": 0, "maxReplicas": 1},
        "rollout": {"strategy": "Immediate", "watch": "0s"},
    }
    old = namespace.serve(model={"uri": f"file://{tmp_path}/llama"}, **spec)["status"]["revisions"][0]["name"]
    assert not namespace.pods()
    assert complete(namespace) == (old, llama)
    status = namespace.wait(lambda each: each["status"]["revisions"][0].get("transport"))["status"]
    assert (status["replicas"], status["readyReplicas"], status["revisions"][0]["nodes"]) == (1, 1, 2)
    assert {pod["spec"]["nodeName"] for pod in namespace.pods()} == {"l40s-1", "l40s-2"}
    assert largest_share(namespace, tmp_path / "llama") <= 0.6
    assert "whole L40S on each of 2 nodes over TCP" in namespace.slicewise("status", "m").stdout

    before = namespace.pod_uids()
    with namespace.load(clients=1, ask=lambda _: complete(namespace)) as replies:
        process_of(max(namespace.pods(), key=lambda pod: pod["metadata"]["name"])).kill()
        until(lambda: len(namespace.pod_uids() - before) == 2)
        namespace.wait(is_settled)
        assert complete(namespace) == (old, llama)
    # Those that were in flight, or that came before the router had heard, may have failed.
    assert {texts for _, texts in replies} <= {llama, 500, 502, 503}

    with namespace.load(clients=1, ask=lambda _: complete(namespace)) as replies:
        namespace.apply(model={"uri": f"file://{tmp_path}/mixtral"}, **spec)
        (revision,) = namespace.wait(is_settled)["status"]["revisions"]
    assert set(replies) | {complete(namespace)} == {(old, llama), (revision["name"], mixtral)}
    until(lambda: len(namespace.pods()) == 2)
    assert largest_share(namespace, tmp_path / "mixtral") <= 0.6
    assert namespace.names("leaderworkersets") == [revision["name"]]


def test_a_group_that_cannot_start_says_why_although_its_pods_are_gone(namespace):
    namespace.apply(model={"uri": "file:///nowhere"}, gpu=GPU)
    service = namespace.wait(lambda each: each["status"]["revisions"][0].get("groupFailure", {}).get("count", 0) > 1)
    assert "/nowhere" in condition(service, "Ready")["message"]
