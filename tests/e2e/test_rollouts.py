import pytest

from tests.support.cluster import condition, is_settled
from tests.support.waiting import until

ROLLOUT = {"steps": [{"percent": 30, "hold": "3s"}, {"percent": 60, "hold": "3s"}], "gates": {"maxSlowdown": 3}}


def stable(service):
    return service["status"]["revisions"][0]["name"]


def ended(service):
    return service["status"].get("rollout", {}).get("phase") in ("Promoted", "RolledBack") and is_settled(service)


def test_a_good_version_is_promoted_across_an_operator_restart_with_no_failed_request(namespace, system):
    old = stable(namespace.serve(rollout=ROLLOUT, replicas=1))
    with namespace.load() as replies:
        namespace.apply(model="Better", rollout=ROLLOUT, replicas=1)
        namespace.wait(lambda service: service["status"]["rollout"]["step"] >= 1)
        system.run("delete", "pods", "--selector=slicewise.dev/component=operator", "--wait=false")
        service = namespace.wait(ended)
        until(lambda: not namespace.names("pods", f"--selector=slicewise.dev/revision={old}"))
    assert service["status"]["rollout"]["phase"] == "Promoted"
    assert set(replies) == {(old, 200), (stable(service), 200)}
    assert set(namespace.names("deployments")) == {stable(service), "slicewise-router"}


@pytest.mark.parametrize(
    ("model", "evidence"), [("Failing", "requests failed"), ("Slow", "p95 latency"), ("Absent", "has no class Absent")]
)
def test_a_bad_version_is_rolled_back_and_stable_serves_on(namespace, model, evidence):
    old = stable(namespace.serve(rollout=ROLLOUT, replicas=1))
    pods = namespace.pod_uids()
    with namespace.load(clients=8 if model == "Slow" else 1) as replies:
        namespace.apply(model=model, rollout=ROLLOUT, replicas=1)
        service = namespace.wait(ended)
    assert (service["status"]["rollout"]["phase"], stable(service)) == ("RolledBack", old)
    assert evidence in condition(service, "Stalled")["message"]
    assert evidence in namespace.event("RolledBack")["message"]
    assert {status for revision, status in replies if revision in (old, None)} == {200}
    until(lambda: namespace.pod_uids() == pods)

    reverted = namespace.serve(rollout=ROLLOUT, replicas=1)
    assert (condition(reverted, "Stalled")["status"], namespace.pod_uids()) == ("False", pods)
