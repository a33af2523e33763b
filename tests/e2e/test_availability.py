"""Drains and loses nodes. The pods are hollow (they run no process), since no request is sent to them."""

import json

import pytest

from slicewise.local.agent.nodes import FLEET
from slicewise.local.agent.pod import HOLLOW
from slicewise.local.errors import ClusterError
from slicewise.shared.pods import is_serving
from tests.support.operator.namespace import is_settled
from tests.support.waiting import until

pytestmark = pytest.mark.local_cluster

ANYWHERE = {"annotations": {HOLLOW: "true"}, "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}]}
NOTICE = "cloud.google.com/impending-node-termination"


def hosts(namespace):
    return sorted(pod["spec"]["nodeName"] for pod in namespace.pods() if is_serving(pod))


def test_replicas_spread_and_one_on_a_node_that_is_about_to_go_gets_a_stand_in_first(namespace):
    namespace.apply(replicas=3, pod=ANYWHERE)
    until(lambda: len(hosts(namespace)) == 3)
    placed = hosts(namespace)
    assert {node.zone for node in FLEET if node.name in placed} == {node.zone for node in FLEET}
    leaving = placed[0]
    namespace.kubectl.run("taint", "node", leaving, f"{NOTICE}:NoSchedule")
    try:
        until(lambda: len(hosts(namespace)) == 3 + placed.count(leaving))
        assert hosts(namespace).count(leaving) == placed.count(leaving)
    finally:
        namespace.kubectl.run("taint", "node", leaving, f"{NOTICE}-")
    until(lambda: len(namespace.pods()) == 3)


def test_a_drain_takes_one_replica_at_a_time_and_a_budget_of_your_own_replaces_ours(namespace):
    kubectl = namespace.kubectl
    spec = {"replicas": 2, "gpu": {"count": 1, "products": ["H100"]}, "pod": ANYWHERE}
    namespace.apply(**spec)
    name = namespace.wait(is_settled)["status"]["revisions"][0]["name"]
    until(lambda: [each["status"]["disruptionsAllowed"] for each in kubectl.get("pdb")["items"]] == [1])

    def evict(pod):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod["metadata"]["name"]}}
        path = f"/api/v1/namespaces/{kubectl.namespace}/pods/{pod['metadata']['name']}/eviction"
        kubectl.run("create", f"--raw={path}", "--filename=-", stdin=json.dumps(body))

    first, second = namespace.pods()
    kubectl.run("cordon", "h100-2")
    try:
        evict(first)
        with pytest.raises(ClusterError, match="disruption budget"):
            evict(second)
    finally:
        kubectl.run("uncordon", "h100-2")
    assert namespace.names("pdb") == [name]
    kubectl.run("create", "pdb", "mine", "--selector=slicewise.dev/service=m", "--min-available=1")
    until(lambda: namespace.names("pdb") == ["mine"])
