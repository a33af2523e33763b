"""Serves many models from a ModelPool, while its pods are killed and its members are rolled out."""

import random

import pytest

from slicewise.api import names
from tests.support.http import outputs
from tests.support.operator.manifests import manifest, model_pool
from tests.support.operator.namespace import MOUNT, condition, handler, is_settled
from tests.support.servers.pool import ONES, numbered_model
from tests.support.waiting import until

POOL_PODS = f"--selector={names.MODEL_POOL_LABEL}=small"
FRUGAL = {"resources": {"requests": {"cpu": "10m"}}}


def stable(service):
    return service["status"]["revisions"][0]


def wait_for_pods(namespace, count):
    def look():
        status = namespace.kubectl.get("modelpool", "small")["status"]
        return status.get("readyReplicas") == status.get("replicas") == count and status

    return until(look, describe=lambda: namespace.kubectl.run("describe", "modelpool,pods"))


@pytest.mark.local_cluster
def test_no_answer_comes_from_the_wrong_model_while_pods_are_killed_and_members_roll_out(namespace, tmp_path):
    def apply(name, number):
        model = {"uri": numbered_model(tmp_path / str(number), number, size=2**20)}
        rollout = {"strategy": "Immediate", "replay": {"enabled": False}}
        return manifest(name, model=model, modelPool="small", rollout=rollout)

    numbers = range(1, 21)
    pool = model_pool("small", memory="8Mi", scaling={"minReplicas": 2, "maxReplicas": 2}, pod=FRUGAL)
    members = [apply(f"m{number}", number) for number in numbers]
    namespace.kubectl.apply({"apiVersion": "v1", "kind": "List", "items": [*members, pool]}, "--server-side")
    expected = {stable(namespace.wait(is_settled, f"m{number}"))["name"]: number for number in numbers}
    assert wait_for_pods(namespace, 2)["members"] == len(numbers)
    until(lambda: namespace.is_routed("m1"))

    def ask(_):
        reply = namespace.post(f"/v2/models/m{random.choice(numbers)}/infer", ONES)
        return reply.headers.get("Slicewise-Revision"), outputs(reply.json())["y"][
            0
        ] if reply.status == 200 else reply.data

    with namespace.load(clients=4, ask=ask) as answers:
        namespace.kubectl.run("delete", "pod", namespace.names("pods", POOL_PODS)[0], "--force", "--grace-period=0")
        for number in (1, 2):
            namespace.kubectl.apply(apply(f"m{number}", 100 + number), "--server-side")
        for number in (1, 2):
            rolled_out = namespace.wait(
                lambda each: is_settled(each) and stable(each)["name"] not in expected, f"m{number}"
            )
            expected[stable(rolled_out)["name"]] = 100 + number
        wait_for_pods(namespace, 2)
    assert set(answers) <= set(expected.items())
    assert {101, 102} <= {number for _, number in answers}
    assert namespace.names("deployments") == ["slicewise-pool-small", "slicewise-router"]


def test_a_service_joins_a_pool_by_canary_goes_back_and_a_bad_member_is_set_aside(namespace):
    def apply(name, model, **spec):
        namespace.kubectl.apply(manifest(name, model=handler(model), modelPool="small", **spec), "--server-side")

    namespace.kubectl.apply(
        model_pool("small", allowCode=True, scaling={"maxReplicas": 1}, pod=MOUNT | FRUGAL), "--server-side"
    )
    own = stable(namespace.serve())["name"]
    apply("fragile", "Fragile")
    apply("absent", "Absent")

    with namespace.load(ask=namespace.infer_by_grpc) as answers:
        apply("m", "Good", rollout={"steps": [{"percent": 50, "hold": "1s"}], "gates": {"maxSlowdown": 10}})
        pooled = stable(namespace.wait(lambda each: is_settled(each) and stable(each).get("modelPool"), seconds=240))
    assert set(answers) == {(own, 200), (pooled["name"], 200)}
    assert pooled["pin"]["version"]

    stalled = condition(
        namespace.wait(lambda each: condition(each, "Stalled")["status"] == "True", "absent"), "Stalled"
    )
    assert (stalled["reason"], "has no class Absent" in stalled["message"]) == ("SetAside", True)

    namespace.wait(is_settled, "fragile")
    assert namespace.infer(-1, "fragile")[1] in (502, 503)
    crashed = namespace.wait(lambda each: condition(each, "Ready")["reason"] == "SetAside", "fragile")
    assert "exited with code 137" in condition(crashed, "Ready")["message"]
    assert namespace.infer() == (pooled["name"], 200)
    (pod,) = namespace.kubectl.get("pods", POOL_PODS)["items"]
    assert pod["status"]["containerStatuses"][0]["restartCount"] == 0

    assert namespace.slicewise("rollback", "m").returncode == 0
    until(lambda: namespace.infer() == (own, 200))
