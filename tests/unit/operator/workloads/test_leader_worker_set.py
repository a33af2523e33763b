"""Renders revisions whose replicas span nodes."""

import re

import pytest

from slicewise.api import names
from slicewise.policy.gpu.devices import provider
from slicewise.policy.gpu.devices.inventory import GpuSupply
from slicewise.policy.observed import WorkloadState
from slicewise.policy.pods import spec_checks
from slicewise.policy.pods.quotas import NamespaceRules
from slicewise.workloads import kinds, network, router
from tests.support.operator import gpu_nodes
from tests.support.operator.network_policies import Pod, can_reach
from tests.support.operator.scenario import Scenario
from tests.support.operator.vllm_pods import OFFERS, flags_of, group_pods, variables_of, workload_of

GPU = {"count": 4, "nodes": 2}
FABRIC = GPU | {"fabric": {"resources": {"vpc.amazonaws.com/efa": 32}, "networks": ["ib0", "net/ib1"]}}


def revision_in(rules, **spec):
    scenario = Scenario(OFFERS, rollout={"strategy": "Immediate"})
    scenario.change(namespace=rules)
    scenario.edit(**spec)
    return next(each for each in scenario.status.revisions if each.nodes)


def test_a_replica_is_a_group_whose_workers_call_their_leader_and_are_neither_probed_nor_scraped():
    revision = Scenario(OFFERS, gpu=GPU, replicas=3).stable
    workload = workload_of(revision)
    leader, worker = group_pods(revision)
    own, other = (pod["spec"]["containers"][0] for pod in (leader, worker))
    assert (workload["spec"]["replicas"], workload["spec"]["leaderWorkerTemplate"]["size"]) == (3, 2)
    assert flags_of(other).items() - flags_of(own).items() == {
        ("node-rank", "$(LWS_WORKER_INDEX)"),
        ("leader", "$(LWS_LEADER_ADDRESS)"),
    }
    assert own["resources"]["limits"] == other["resources"]["limits"] == {"nvidia.com/gpu": "4"}
    assert [pod["metadata"]["labels"][names.COMPONENT_LABEL] for pod in (leader, worker)] == ["model", "worker"]
    assert not other.keys() & {"ports", "readinessProbe", "livenessProbe", "startupProbe"}
    assert kinds.disruption_budget(workload, {})["spec"]["minAvailable"] == 5


@pytest.mark.parametrize(("parallelism", "sizes"), [("tensor", ("4", "2")), ("pipeline", ("1", "8"))])
def test_vllm_runs_in_its_own_multi_node_mode(parallelism, sizes):
    pods = group_pods(Scenario(OFFERS, gpu=GPU, server={"engine": "vllm", "parallelism": parallelism}).stable)
    leader, worker = (flags_of(pod["spec"]["containers"][0]) for pod in pods)
    assert (leader["tensor-parallel-size"], leader["pipeline-parallel-size"]) == sizes
    assert (leader["nnodes"], leader["distributed-executor-backend"]) == ("2", "mp")
    assert worker == leader | {"headless": ""}
    assert variables_of(pods[1]["spec"]["containers"][0])["VLLM_HOST_IP"] == "$(SLICEWISE_POD_IP)"


@pytest.mark.parametrize("service", ["7b.chat", "m" * 63])
def test_the_set_has_a_name_that_its_service_and_its_pods_can_have(service):
    name = Scenario(OFFERS, gpu=GPU).service.spec.template().revision_name(service)
    assert re.fullmatch("[a-z][-a-z0-9]{0,47}", name)


@pytest.mark.parametrize("is_privileged", [False, True])
def test_a_fabric_gives_its_devices_and_networks_and_a_capability_only_where_that_is_allowed(is_privileged):
    for pod in group_pods(revision_in(NamespaceRules(is_privileged=is_privileged), gpu=FABRIC)):
        (container,) = pod["spec"]["containers"]
        assert container["resources"]["limits"]["vpc.amazonaws.com/efa"] == "32"
        assert pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"] == "ib0,net/ib1"
        assert variables_of(container)["FI_PROVIDER"] == "efa"
        assert container["securityContext"]["capabilities"].get("add") == (["IPC_LOCK"] if is_privileged else None)


@pytest.mark.parametrize(
    ("gpu", "transport", "warns"), [(FABRIC, "TCP", True), (FABRIC, "IB", False), (GPU, "TCP", False)]
)
def test_status_has_the_transport_and_warns_of_a_fabric_that_is_not_used(gpu, transport, warns):
    scenario = Scenario(OFFERS, gpu=gpu)
    scenario.see(workloads={scenario.stable.name: WorkloadState(1, 1, fallbacks=((),), transport=transport)})
    warning = scenario.status.condition("FastPathFallback")
    assert (scenario.stable.transport, bool(warning and "by TCP" in warning.message)) == (transport, warns)


@pytest.mark.parametrize(
    ("queues", "labels", "expected"),
    [
        ([], {}, None),
        (["team"], {}, "team"),
        (["a", "default"], {}, "default"),
        (["a", "b"], {}, None),
        (["a", "b"], {"kueue.x-k8s.io/queue-name": "b"}, "b"),
    ],
)
def test_the_set_joins_the_namespaces_queue_where_kueue_is_installed(queues, labels, expected):
    workload = workload_of(revision_in(NamespaceRules(queues=queues), gpu=GPU, pod={"labels": labels}))
    assert workload["metadata"]["labels"].get("kueue.x-k8s.io/queue-name") == expected


def test_a_group_gets_the_cheapest_card_that_enough_nodes_have():
    second = gpu_nodes.WHOLE_H100 | {"metadata": gpu_nodes.WHOLE_H100["metadata"] | {"name": "second"}}
    offers = provider.discover({}, GpuSupply([gpu_nodes.L4, gpu_nodes.WHOLE_H100, second]))
    device = Scenario(offers, gpu={"count": 1, "nodes": 2}).stable.device
    assert [each.product for each in provider.matching(device, offers)] == [gpu_nodes.H100]


@pytest.mark.parametrize(
    "spec",
    [
        {"gpu": GPU, "model": {"uri": "hf://org/name", "handler": "a.py:B"}},
        {"gpu": GPU, "server": {"image": "docker.io/mine", "port": 1}},
        {"gpu": GPU | {"fabric": {"resources": {"nvidia.com/gpu": 1}}}},
    ],
)
def test_what_cannot_span_nodes_is_refused(spec):
    assert spec_checks.refusal(Scenario(OFFERS, **spec).service.spec.template()).reason == "InvalidGPURequest"


@pytest.mark.parametrize("public_metrics", [False, True])
def test_only_the_pods_of_groups_in_its_namespace_reach_a_ranks_ports(public_metrics):
    settings = network.NetworkSettings(public_metrics=public_metrics)
    policies = network.policies({"namespace": "team"}, settings, ["m"], admit_callers=True)
    leader, worker = (Pod("team", each["metadata"]["labels"]) for each in group_pods(Scenario(OFFERS, gpu=GPU).stable))
    routers = Pod("team", router.LABELS)
    strangers = [routers, Pod("team", {names.COMPONENT_LABEL: "model"}), worker._replace(namespace="other")]
    assert can_reach(policies, worker, leader, 8412)
    assert can_reach(policies, leader, worker, 40000)
    assert can_reach(policies, routers, leader, names.MODEL_PORT)
    assert not any(can_reach(policies, source, target, 40000) for source in strangers for target in (leader, worker))
