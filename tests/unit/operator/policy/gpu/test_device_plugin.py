import pytest

from slicewise.api.template import Gpu
from slicewise.policy import scheduling
from slicewise.policy.gpu.devices import nodes, provider
from slicewise.policy.gpu.devices.discovery import asks_for_shares, available_devices
from slicewise.policy.gpu.devices.placement import placement
from slicewise.policy.gpu.devices.selection import GpuRequest
from slicewise.policy.observed import Problem
from slicewise.shared import nvidia
from tests.support.operator.gpu_nodes import (
    A100,
    GKE,
    GKE_A100,
    GKE_T4,
    GKE_WHOLE,
    H100,
    L4,
    MIXED,
    SHARED,
    SINGLE,
    TIME_SLICED,
    UNLABELLED,
    WHOLE_H100,
    discovered,
    node,
)
from tests.support.operator.scenario import Scenario

FLEET = [MIXED, SINGLE, GKE, L4, WHOLE_H100]


def outcome(gpu, fleet, cuttable=()):
    """The resource that is asked for, and the nodes on which the scheduler could grant it."""
    device = provider.device_for(GpuRequest(Gpu.model_validate(gpu)), available_devices(fleet, cuttable))
    having = [node for node in fleet if device.resource in node["status"]["allocatable"]]
    return device.resource, [
        node["metadata"]["name"] for node in having if scheduling.selects(placement({}, device), node)
    ]


@pytest.mark.parametrize(
    ("gpu", "fleet", "resource", "chosen"),
    [
        ({"profile": "1g.10gb"}, FLEET, "mig-1g.10gb", ["mixed"]),
        ({"profile": "2g.20gb"}, [SINGLE, L4, WHOLE_H100], "gpu", ["single"]),
        ({"profile": "1g.5gb"}, FLEET, "gpu", ["gke"]),
        ({"profile": "2g.10gb"}, [GKE_WHOLE], "gpu", []),
        ({"profile": "7g.80gb"}, [MIXED], "mig-7g.80gb", []),
        ({"count": 1}, FLEET, "gpu", ["l4", "whole"]),
        ({"memory": "4Gi"}, FLEET, "gpu", ["gke"]),
        ({"memory": "9984Mi"}, [MIXED], "mig-1g.10gb", ["mixed"]),
        ({"memory": "9984Mi"}, [MIXED, A100], "mig-1g.20gb", ["mixed"]),
        ({"memory": "10Gi"}, [MIXED], "mig-1g.20gb", ["mixed"]),
        ({"memory": "8Gi"}, [L4], "gpu", ["l4"]),
        ({"memory": "50Gi"}, FLEET, "gpu", ["whole"]),
        ({"memory": "500Gi"}, FLEET, "gpu", []),
        ({"count": 1}, [*SHARED, L4], "gpu", ["l4"]),
        ({"memory": "12Gi"}, SHARED, "gpu", []),
        ({"memory": "60Gi"}, [GKE_T4], "gpu", []),
        ({"memory": "60Gi"}, [GKE_T4, GKE_A100, GKE_WHOLE], "gpu", ["gke-a100"]),
        ({"memory": "12Gi"}, [GKE_T4, GKE_A100], "gpu", ["gke-t4", "gke-a100"]),
        ({"memory": "500Gi"}, [GKE_T4, GKE_A100], "gpu", []),
        ({"memory": "12Gi"}, [UNLABELLED, L4], "gpu", ["l4"]),
        ({"memory": "12Gi"}, [UNLABELLED], "gpu", []),
        ({"profile": "auto"}, [UNLABELLED], "gpu", ["unlabelled"]),
    ],
)
def test_a_request_reaches_the_right_nodes_under_every_strategy(gpu, fleet, resource, chosen):
    assert outcome(gpu, fleet) == (f"nvidia.com/{resource}", chosen)


def test_a_profile_may_be_spelt_as_in_its_resources_name():
    media = node("media", discovered(f"{H100}-MIG-1g.10gb.me", "single", 9984), gpu=2)
    assert outcome({"profile": "1g.10gb.me"}, [media]) == ("nvidia.com/gpu", ["media"])


def test_a_slice_that_a_pool_could_cut_is_preferred_to_a_whole_gpu():
    assert outcome({"memory": "30Gi"}, [WHOLE_H100], ["whole"])[0] == "nvidia.com/mig-3g.40gb"


def test_the_users_own_affinity_still_holds_in_each_of_its_terms():
    terms = [
        {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [each]}]} for each in ("l4", "single")
    ]
    pod = {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    }
    spec = placement(pod, provider.device_for(GpuRequest(Gpu(count=1)), available_devices(FLEET)))
    assert [node["metadata"]["name"] for node in FLEET if scheduling.selects(spec, node)] == ["l4"]


def test_a_running_revision_keeps_its_request_and_a_stranded_one_follows_the_cluster():
    scenario = Scenario(available_devices([SINGLE]), gpu={"profile": "2g.20gb"})
    scenario.see(offers=available_devices([MIXED]))
    assert scenario.stable.device.resource == nvidia.WHOLE_RESOURCE
    name = scenario.stable.name
    scenario.set_pods(scenario.stable, 0)
    assert scenario.stable.device.resource == nvidia.WHOLE_RESOURCE
    scenario.set_pods(scenario.stable, 0, Problem("ProfileNotOffered", ""))
    assert (scenario.stable.name, scenario.stable.device.resource) == (name, "nvidia.com/mig-2g.20gb")


def test_a_whole_gpu_is_never_taken_for_a_slice_that_is_cut_later_under_the_single_strategy():
    device = provider.device_for(
        GpuRequest(Gpu(count=1)), available_devices([node("n", discovered(H100, "single", 81559), gpu=2)])
    )
    assert not scheduling.selects(placement({}, device), SINGLE)


def test_a_slice_that_is_never_cut_is_given_up_for_one_that_exists():
    scenario = Scenario(available_devices([WHOLE_H100], ["whole"]), gpu={"memory": "8Gi"})
    scenario.set_pods(scenario.stable, 0, Problem("WaitingForGPU", ""))
    assert scenario.stable.device.kind == "whole"


@pytest.mark.parametrize("newcomer", [TIME_SLICED, SHARED[-1], L4, GKE_T4, UNLABELLED])
def test_a_node_that_joins_later_must_have_the_memory_too_and_not_share_it(newcomer):
    device = provider.device_for(GpuRequest(Gpu(memory="60Gi")), available_devices([WHOLE_H100]))
    assert (
        scheduling.selects(placement({}, device), newcomer),
        provider.matching(device, available_devices([newcomer])),
    ) == (False, [])


def test_a_time_sliced_slice_is_not_taken_for_a_whole_one():
    sharing = {"nvidia.com/mig-1g.10gb.sharing-strategy": "time-slicing", "nvidia.com/mig-1g.10gb.replicas": "2"}
    shared = node("shared", discovered(H100, "mixed", 81559) | sharing, **{"mig-1g.10gb": 28})
    assert outcome({"profile": "1g.10gb"}, [shared, MIXED])[1] == ["mixed"]


@pytest.mark.parametrize(("memory", "fits"), [("3Gi", True), ("12Gi", False)])
def test_a_share_that_is_asked_for_by_name_has_its_part_of_the_memory(memory, fits):
    pod = {"nodeSelector": {nvidia.SHARING: "time-slicing"}}
    found = available_devices([TIME_SLICED], selects_shares=asks_for_shares(pod))
    device = provider.device_for(GpuRequest(Gpu(memory=memory)), found)
    assert scheduling.selects(placement(pod, device), TIME_SLICED) is fits
    assert [offer.share for offer in provider.matching(device, found)] == [0.25] * fits


def test_no_label_value_is_too_long_and_a_slice_that_has_no_product_label_is_no_whole_gpu():
    labels = discovered("NVIDIA-RTX-PRO-6000-Blackwell-Max-Q-Workstation-Edition", "single", 97887)
    device = provider.device_for(GpuRequest(Gpu(count=1)), available_devices([node("whole", labels, gpu=2)]))
    assert max(len(value) for each in device.node_requirements for value in each.get("values", ())) <= 63
    sliced = node("sliced", {nvidia.STRATEGY: "single", nvidia.SLICE_SIZE: "1"}, gpu=8)
    assert (
        scheduling.selects(placement({}, device), sliced),
        provider.matching(device, available_devices([sliced])),
    ) == (False, [])


def test_a_known_product_with_less_memory_is_an_unknown_card():
    found = [nodes.family(node("n", discovered("NVIDIA-GB300", "mixed", memory))) for memory in (284208, 256703)]
    assert [each and each.name for each in found] == ["GB300", None]
