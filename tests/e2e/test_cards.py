"""Places one manifest on whatever kind of GPU the cluster has, by the real scheduler."""

from contextlib import contextmanager

import pytest

from slicewise.local.agent.nodes import FLEET
from tests.support.operator.namespace import is_settled

pytestmark = pytest.mark.local_cluster


@contextmanager
def only(system, kept):
    """A taint that no pod tolerates takes the other GPU nodes out of the cluster."""
    others = [node.name for node in FLEET if node.gpus and node.name != kept]
    system.run("taint", "nodes", *others, "absent:NoSchedule")
    try:
        yield
    finally:
        system.run("taint", "nodes", *others, "absent-")


def test_cards_are_taken_in_order_and_a_share_only_if_it_will_do(namespace):
    namespace.apply("ordered", gpu={"products": ["L4", "H100"]}, replicas=2)
    namespace.apply("shares", gpu={"shared": True, "memory": "2Gi"}, replicas=2)
    for name, cards in (("ordered", ["H100-80GB-HBM3", "L4"]), ("shares", ["T4"])):
        assert namespace.wait(is_settled, name)["status"]["revisions"][0]["cards"] == cards
    assert "shared T4" in namespace.slicewise("status", "shares").stdout


@pytest.mark.parametrize(
    ("node", "kind", "card"),
    [("h100-1", "2g.20gb", "H100-80GB-HBM3"), ("l4-1", "whole", "L4"), ("dra-1", "2g.20gb", "H100-80GB-HBM3")],
)
def test_one_manifest_gets_the_smallest_fit_on_mig_on_an_l4_and_under_dra(namespace, system, node, kind, card):
    with only(system, node):
        namespace.serve("first")  # By the time this is ready, the operator has seen the taints.
        namespace.apply(gpu={"memory": "12Gi"})
        (revision,) = namespace.wait(lambda each: is_settled(each) and each["status"]["revisions"][0].get("cards"))[
            "status"
        ]["revisions"]
    assert (revision["device"]["kind"], revision["cards"]) == (kind, [card])
    assert [pod["spec"]["nodeName"] for pod in namespace.pods()] == [node]
    claims = namespace.kubectl.get("resourceclaims")["items"]
    allocated = [each["device"] for claim in claims for each in claim["status"]["allocation"]["devices"]["results"]]
    assert allocated == ["gpu-0-mig-2g20gb-1"] * (node == "dra-1")
