"""Re-slices and quarantines GPU nodes. A fixture restores the nodes after each test."""

import json

import pytest
import urllib3

from slicewise.api import names
from slicewise.local.agent.nodes import FLEET
from slicewise.policy.gpu.devices import nodes
from slicewise.policy.gpu.devices.hardware import counts_of
from slicewise.shared import nvidia
from tests.support.operator.manifests import pool
from tests.support.operator.namespace import OPERATOR, condition, is_settled
from tests.support.waiting import until

pytestmark = pytest.mark.local_cluster
SLICEABLE = [node for node in FLEET if node.name.startswith("h100-")]


@pytest.fixture
def kubectl(namespace):
    kubectl = namespace.kubectl
    yield kubectl
    kubectl.run("delete", "gpupools,infsvc", "--all")
    until(lambda: not namespace.names("pods", "--selector=slicewise.dev/component=model"))
    for node in SLICEABLE:
        before = node.manifest()["metadata"]
        marks = dict.fromkeys(nodes.annotations(kubectl.get("node", node.name))) | before.get("annotations", {})
        labels = {nvidia.CONFIG: node.config, names.QUARANTINE_LABEL: None}
        kubectl.run(
            "patch", "node", node.name, "-p", json.dumps({"metadata": {"annotations": marks, "labels": labels}})
        )
    until(lambda: all(nodes.allocatable(kubectl.get("node", each.name)) == counts_of(each.gpus) for each in SLICEABLE))


def states(kubectl):
    return {node["name"]: node for node in kubectl.get("gpupool", "p")["status"].get("nodes", [])}


def operator_metrics(system):
    address = system.get("pods", OPERATOR)["items"][0]["status"]["podIP"]
    return urllib3.request("GET", f"http://{address}:8402/metrics").data.decode()


def series(metric, namespace, model):
    return f'slicewise_{metric}{{model="{model}",model_namespace="{namespace.kubectl.namespace}"}}'


def test_a_slice_is_cut_across_operator_restarts_and_its_neighbour_is_moved_with_no_failed_request(
    namespace, kubectl, system
):
    kubectl.run("annotate", "node", "h100-2", "simulate.slicewise.dev/mode-reboot=3")
    namespace.serve(gpu={"count": 1, "products": ["H100"]}, replicas=1)
    kubectl.apply(pool(pricePerHour=3.6))
    # Only h100-2 will do for it, and MIG cannot be turned on there under a running pod.
    namespace.apply("wide", gpu={"profile": "1g.20gb"}, pod={"nodeSelector": {"kubernetes.io/hostname": "h100-2"}})
    until(lambda: states(kubectl).get("h100-2", {}).get("disturbedPods") == 1)
    drawn = namespace.slicewise("plan", scoped=False)
    assert (drawn.returncode, "after [" in drawn.stdout, " is moved" in drawn.stdout) == (0, True, True), drawn

    def change():
        return json.loads(nodes.annotations(kubectl.get("node", "h100-2")).get(names.CHANGE_ANNOTATION, "{}"))

    with namespace.load(clients=1) as replies:
        kubectl.apply(pool(mode="Apply", pricePerHour=3.6))
        for stage in ("Draining", "Reslicing"):
            until(
                lambda stage=stage: (
                    change().get("stage") == stage
                    or "slicewise-" in str(kubectl.get("node", "h100-2")["metadata"]["labels"])
                )
            )
            namespace.restart_operator()
        namespace.wait(is_settled, "wide")
    assert {status for _, status in replies} == {200}
    assert [pod["spec"]["nodeName"] for pod in namespace.pods()] == ["h100-1"]
    assert all(
        node["spec"].keys() == {"taints"} and len(node["spec"]["taints"]) == 1
        for node in kubectl.get("nodes", "h100-1", "h100-2")["items"]
    )

    values = {"gpu_share": "0.25", "cost_per_hour": "0.9", "gpu_power_watts": ""}
    for metric, value in values.items():
        line = f"{series(metric, namespace, 'wide')} {value}"
        until(lambda line=line: line in operator_metrics(system))


def test_a_fatal_xid_moves_a_replica_and_an_applications_own_does_not(namespace, kubectl, system):
    kubectl.apply(pool(mode="Apply"))
    namespace.serve(gpu={"profile": "1g.10gb"}, replicas=1)
    assert [pod["spec"]["nodeName"] for pod in namespace.pods()] == ["h100-1"]
    # An Xid counts only on a card that was being watched, and the exporter stops while a node is re-sliced.
    until(lambda: series("gpu_power_watts", namespace, "m") in operator_metrics(system))
    with namespace.load(clients=1) as replies:
        kubectl.run("annotate", "node", "h100-2", "simulate.slicewise.dev/xid=0=31")
        kubectl.run("annotate", "node", "h100-1", "simulate.slicewise.dev/xid=0=79")
        until(lambda: [pod["spec"].get("nodeName") for pod in namespace.pods()] == ["h100-2"])
    assert {status for _, status in replies} == {200}
    assert {name: node["faults"] for name, node in states(kubectl).items() if node.get("faults")} == {
        "h100-1": ["GPU 0: Xid 79, it has fallen off the bus"]
    }
    kubectl.run("label", "node", "h100-1", f"{names.QUARANTINE_LABEL}-")
    until(lambda: "cleared" in nodes.annotations(kubectl.get("node", "h100-1"))[names.HEALTH_ANNOTATION])
    until(lambda: states(kubectl)["h100-1"]["state"] == "Ready")


def test_auto_steps_up_from_a_slice_that_is_too_small_and_records_what_it_measured(namespace):
    namespace.apply(model="Large", gpu={"profile": "auto"})
    service = namespace.wait(
        lambda service: is_settled(service) and len(service["status"]["sizing"]["measurements"]) == 2
    )
    small, chosen = service["status"]["sizing"]["measurements"]
    assert (small, chosen["kind"]) == ({"kind": "1g.10gb", "unfit": "it ran out of memory"}, "2g.20gb")
    assert (chosen["seconds"] >= 0.01, chosen["rate"] > 0, condition(service, "Stalled")["status"]) == (
        True,
        True,
        "False",
    )
