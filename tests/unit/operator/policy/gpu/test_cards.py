import pytest

from slicewise.api.status import PodDefaults, Revision, Role
from slicewise.api.template import Gpu
from slicewise.local.agent.nodes import FLEET as LOCAL_FLEET
from slicewise.local.agent.nvidia.dra_driver import resource_slice
from slicewise.policy import scheduling
from slicewise.policy.gpu.devices import cards, holdings, provider
from slicewise.policy.gpu.devices.inventory import GpuSupply
from slicewise.policy.gpu.devices.placement import placement
from slicewise.policy.gpu.devices.selection import GpuRequest
from slicewise.policy.observed import Problem, WorkloadState
from slicewise.policy.pods import devices
from slicewise.policy.pods.environment import PodEnvironment
from slicewise.shared import nvidia
from slicewise.workloads.model_pod import pod_template
from tests.support.operator.gpu_nodes import (
    A100,
    GKE_A100,
    GKE_T4,
    L4,
    MIXED,
    SHARED,
    TIME_SLICED,
    WHOLE_H100,
    discovered,
    node,
)

T4 = node("t4", discovered("Tesla-T4", "none", 15360), gpu=1)
L40S = node("l40s", discovered("NVIDIA-L40S", "none", 46068), gpu=1)
FLEET = [MIXED, WHOLE_H100, L40S, L4, T4, TIME_SLICED]
(DRA_NODE,) = (each for each in LOCAL_FLEET if each.uses_dra)
DRA = GpuSupply([DRA_NODE.manifest()], resource_slices=[resource_slice(DRA_NODE)])


def chosen(gpu, supply, **facts):
    return provider.device_for(GpuRequest(Gpu(**gpu), **facts), provider.discover({}, supply))


def nodes_in_order(device, fleet):
    """The nodes on which the scheduler could grant the device, those that it prefers first."""

    def weight(each):
        labels = each["metadata"]["labels"]
        terms = device.node_preferences or ()
        return sum(
            term["weight"] for term in terms if scheduling.meets(term["preference"]["matchExpressions"][0], labels)
        )

    having = [each for each in fleet if device.resource in each["status"]["allocatable"]]
    eligible = [each for each in having if scheduling.selects(placement({}, device), each)]
    return [each["metadata"]["name"] for each in sorted(eligible, key=weight, reverse=True)]


@pytest.mark.parametrize(
    ("gpu", "fleet", "expected"),
    [
        ({"count": 1}, FLEET, ["t4", "l4", "l40s", "whole"]),
        ({"memory": "16Gi"}, FLEET, ["l4", "l40s", "whole"]),
        ({"memory": "8Gi"}, [MIXED, L40S], ["mixed"]),
        ({"products": ["L4", "T4"]}, FLEET, ["l4", "t4"]),
        ({"products": ["nvidia-tesla-t4", "NVIDIA L4"], "memory": "16Gi"}, FLEET, ["l4"]),
        ({"products": ["H100", "L4"], "memory": "8Gi"}, FLEET, ["mixed"]),
        ({"products": ["A100"], "profile": "1g.10gb"}, [MIXED, A100], ["a100"]),
        ({"products": ["A100-80GB"]}, [GKE_T4, GKE_A100], ["gke-a100"]),
        ({"products": ["V100"]}, FLEET, []),
        ({"shared": True}, FLEET, ["time-sliced"]),
        ({"shared": True, "memory": "3840Mi"}, FLEET, ["time-sliced"]),
        ({"shared": True, "memory": "3841Mi"}, FLEET, ["t4", "l4", "l40s", "whole"]),
        ({"shared": True, "products": ["L4", "T4"]}, FLEET, ["l4", "t4"]),
    ],
)
def test_a_pod_gets_the_first_card_that_is_named_or_else_the_cheapest_that_fits(gpu, fleet, expected):
    assert nodes_in_order(chosen(gpu, GpuSupply(fleet)), fleet) == expected


def test_a_card_that_an_autoscaler_has_yet_to_bring_can_be_named():
    assert nodes_in_order(chosen({"products": ["L4"]}, GpuSupply([T4])), FLEET) == ["l4"]


def test_the_prices_of_gpu_pools_outrank_the_table():
    fleet = [L4, T4]
    assert nodes_in_order(chosen({"count": 1}, GpuSupply(fleet, prices={"l4": 1, "t4": 2})), fleet) == ["l4", "t4"]


def test_the_next_revision_stays_on_the_card_of_the_last():
    assert chosen({"memory": "8Gi"}, GpuSupply(FLEET), former_cards=["H100-80GB-HBM3"]).kind == "1g.10gb"


def revision(gpu, device=None):
    template = {"model": {"uri": "hf://a/b"}, "gpu": gpu}
    return Revision(
        name="m-1", role=Role.STABLE, image="i", template=template, device=device, pod_defaults=PodDefaults()
    )


def test_a_revision_that_has_long_waited_for_a_cheap_card_takes_a_slice():
    gpu = {"memory": "8Gi"}
    supply = GpuSupply([T4, MIXED])
    waiting = WorkloadState(pods=1, problem=Problem("WaitingForGPU", ""))
    environment = PodEnvironment("i", offers=provider.discover({}, supply))
    first = revision(gpu, chosen(gpu, supply))
    second = devices.with_device(first, GpuRequest(Gpu(**gpu)), waiting, environment)
    assert (first.device.kind, second.device.kind) == ("whole", "1g.10gb")


RENAMED = node("renamed", TIME_SLICED["metadata"]["labels"] | {nvidia.PRODUCT: "Tesla-T4"}, **{"gpu.shared": 8})


@pytest.mark.parametrize("shared", [*SHARED, RENAMED], ids=lambda each: each["metadata"]["name"])
def test_a_share_is_held_to_its_part_of_the_memory_billed_as_such_and_never_smaller(shared):
    gpu = {"shared": True, "memory": "3Gi"}
    device = chosen(gpu, GpuSupply([shared]))
    labels = shared["metadata"]["labels"]
    more_sharers = labels | {key: "8" for key in (nvidia.REPLICAS, nvidia.GKE_CLIENTS) if key in labels}
    crowded = shared | {"metadata": {"name": "crowded", "labels": more_sharers}}
    assert nodes_in_order(device, [shared, crowded, T4]) == [shared["metadata"]["name"]]

    pod = pod_template("m", revision(gpu, device))
    assert {"name": "SLICEWISE_GPU_MEMORY_MIB", "value": "3840"} in pod["spec"]["containers"][0]["env"]
    assert "hostIPC" not in pod["spec"]
    assert holdings.from_device_plugin(pod, shared) == ("T4", 0.25)


@pytest.mark.parametrize(
    ("gpu", "kinds"),
    [
        ({"memory": "12Gi"}, ["2g.20gb", "3g.40gb", "whole", "whole"]),
        ({"profile": "1g.10gb"}, ["1g.10gb"]),
        ({"count": 1}, ["whole"]),
        ({"memory": "12Gi", "products": ["H100"]}, ["2g.20gb", "3g.40gb", "whole"]),
    ],
)
def test_a_claim_lists_the_smallest_fit_first(gpu, kinds):
    device = chosen(gpu, DRA)
    assert [each.kind for each in device.alternatives] == kinds
    assert {each.least_mib for each in device.alternatives} == {12288 if "memory" in gpu else None}
    assert {each.kind for each in provider.matching(device, provider.discover({}, DRA))} == set(kinds)


def test_the_device_plugin_is_used_for_what_it_has_and_claims_for_the_rest():
    both = DRA._replace(nodes=[*DRA.nodes, A100, WHOLE_H100])
    assert [bool(chosen(gpu, both).alternatives) for gpu in ({"count": 1}, {"profile": "3g.40gb"})] == [False, True]


@pytest.mark.parametrize(
    ("product", "name", "expected"),
    [("NVIDIA-L40S", "L4", False), ("NVIDIA-A100-SXM4-40GB", "A10", False), ("NVIDIA H100 PCIe", "h100-80gb", True)],
)
def test_a_name_matches_by_whole_words(product, name, expected):
    assert cards.is_named(product, name) == expected
