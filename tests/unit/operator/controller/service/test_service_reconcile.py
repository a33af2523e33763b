"""What applying a plan finds out reaches the status, though each reconcile plans only once."""

import pytest

from slicewise.api import names
from slicewise.kube.client import DEPLOYMENTS, HTTP_ROUTES, ApiError
from tests.support.operator import gpu_nodes
from tests.support.operator.service_controller import ServiceCluster

SPEC = {"model": {"uri": "hf://org/a"}, "replicas": 1}
MARKED = [{"labels": {names.CUSTOM_ENGINE_LABEL: "true"}}, {"annotations": {names.MOVE_ANNOTATION: "why not"}}]
GATEWAY = {"gateway": {"name": "public"}}


def refuse(kind, status, message="no", when=lambda body: True):
    def admit(body):
        if body["kind"] == kind and when(body):
            raise ApiError(status, message)

    return admit


async def serving(**spec):
    cluster = await ServiceCluster(SPEC | spec).settle()
    cluster.status["revisions"][0]["hasServed"] = True
    return await cluster.edit()


async def test_a_refused_deployment_is_in_the_first_status_and_clears_once_it_is_admitted():
    cluster = ServiceCluster(SPEC)
    cluster.admit = refuse("Deployment", 403)
    await cluster.settle()
    assert cluster.condition("Stalled") == ("True", "Forbidden")
    assert [each["kind"] for each in cluster.writes] == ["ControllerRevision", names.KIND, names.KIND]
    cluster.admit = lambda body: None
    await cluster.settle()
    assert cluster.condition("Stalled") == ("False", "Starting")


async def test_a_new_revision_chooses_its_device_from_a_node_that_came_since_the_last_tick():
    cluster = await serving()
    cluster.put({"apiVersion": "v1", "kind": "Node"} | gpu_nodes.MIXED)
    await cluster.edit(gpu={"memory": "15Gi"})
    assert cluster.status["revisions"][-1]["device"]["kind"] == "1g.20gb"


async def test_a_canary_whose_deployment_is_invalid_is_rolled_back_without_being_announced():
    cluster = await serving()
    stable = set(cluster.all(DEPLOYMENTS))
    cluster.admit = refuse("Deployment", 422, when=lambda body: body["metadata"]["name"] not in stable)
    await cluster.edit(model={"uri": "hf://org/b"})
    assert cluster.events == ["RolledBack"]
    assert set(cluster.all(DEPLOYMENTS)) == stable
    assert cluster.status["draining"] == []


@pytest.mark.parametrize("pod", MARKED)
async def test_no_pod_is_made_with_a_mark_that_would_pass_for_ours(pod):
    cluster = await ServiceCluster(SPEC | {"pod": pod}).settle()
    assert cluster.all(DEPLOYMENTS) == {}
    assert cluster.condition("Stalled") == ("True", "InvalidPodSpec")
    assert f"spec.pod.{next(iter(pod))} has slicewise.dev/" in cluster.status["conditions"][0]["message"]


@pytest.mark.parametrize("pod", MARKED)
async def test_a_revision_that_has_served_with_one_keeps_its_pods(pod):
    (deployment,) = (await serving(pod=pod)).all(DEPLOYMENTS).values()
    made = deployment["spec"]["template"]["metadata"]
    assert all(written.items() <= made[field].items() for field, written in pod.items())


async def test_a_route_whose_timeouts_are_refused_is_applied_without_them():
    cluster = ServiceCluster(SPEC | {"traffic": GATEWAY})
    cluster.admit = refuse("HTTPRoute", 422, "unknown field timeouts", when=lambda body: "'timeouts'" in str(body))
    await cluster.settle()
    assert len(cluster.all(HTTP_ROUTES)) == 1
    assert cluster.condition("Published") == ("False", "Pending")
    assert cluster.events == []


async def test_a_changed_route_is_never_reported_with_the_verdict_on_the_old_one():
    cluster = await ServiceCluster(SPEC | {"traffic": GATEWAY}).settle()
    (route,) = cluster.all(HTTP_ROUTES).values()
    cluster.put(route | {"status": {"parents": [{"conditions": [{"type": "Accepted", "status": "True"}]}]}})
    assert (await cluster.settle()).condition("Published") == ("True", "Accepted")
    cluster.writes.clear()
    await cluster.edit(traffic={"gateway": {"name": "other"}})
    assert [each["kind"] for each in cluster.writes] == ["HTTPRoute", names.KIND]
    assert cluster.condition("Published") == ("False", "Pending")
