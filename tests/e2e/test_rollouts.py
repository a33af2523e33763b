"""Promotes good versions and rolls back bad ones, under load."""

from itertools import cycle, product

import pytest

from tests.support.http import tensor
from tests.support.models.encoders import tiny_encoder
from tests.support.operator.namespace import condition, is_settled
from tests.support.waiting import until

GATES = {"maxErrorIncrease": 0.05, "maxSlowdown": 3}
ROLLOUT = {"steps": [{"percent": 50, "hold": "1s"}], "gates": GATES}
SENTIMENT = {"uri": "hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english"}
WORK = 'sum(rate(slicewise_server_requests_total{pod=~"$revision-.*"}[$window]))'


def stable(service):
    return service["status"]["revisions"][0]["name"]


def ended(service):
    return service["status"].get("rollout", {}).get("phase") in ("Promoted", "RolledBack") and is_settled(service)


def test_a_good_version_passes_shadow_and_gates_across_an_operator_restart_and_is_approved(namespace):
    gates = GATES | {"queries": [{"name": "work", "query": WORK, "maxIncrease": 10_000}]}
    rules = {"shadow": {"percent": 100}, "steps": [{"percent": 50, "hold": "1s", "approval": True}], "gates": gates}
    rules["watch"] = "0s"
    old = stable(namespace.serve(rollout=rules, replicas=1))
    with namespace.load(ask=namespace.infer_by_grpc) as replies:
        namespace.apply(model="Better", rollout=rules, replicas=1)
        namespace.wait(lambda service: service["status"]["rollout"]["step"] == 1)
        namespace.restart_operator()
        paused = namespace.wait(lambda service: service["status"]["rollout"]["phase"] == "Paused")
        shown = namespace.slicewise("status", "m").stdout
        assert all(part in shown for part in ("awaiting approval", "query/work", "ShadowPassed", "answers agree")), (
            shown
        )
        assert namespace.slicewise("promote", "m").stdout == "step 1 is approved\n"
        assert namespace.slicewise("status", "m", "--watch").returncode == 0
        service = namespace.wait(ended)
        until(lambda: not namespace.names("pods", f"--selector=slicewise.dev/revision={old}"))
    assert (service["status"]["rollout"]["phase"], service["spec"]) == ("Promoted", paused["spec"])
    assert set(replies) == {(old, 200), (stable(service), 200)}
    assert set(namespace.names("deployments")) == {stable(service), "slicewise-router"}


@pytest.mark.local_cluster
def test_on_a_full_cluster_a_rollout_borrows_and_is_aborted_retried_and_promoted_by_command(namespace):
    spec = {
        "gpu": {"count": 1, "products": ["H100"]},
        "replicas": 2,
        "rollout": {"steps": [{"percent": 50, "hold": "1h"}]},
    }
    old = stable(namespace.serve(**spec))
    with namespace.load(clients=1) as replies:
        namespace.apply(model="Better", **spec)
        service = namespace.wait(lambda service: service["status"]["rollout"]["step"] == 1)
        assert "stable is down to 1 of 2 replicas" in service["status"]["rollout"]["message"]
        refused = namespace.slicewise("promote", "m")
        assert (refused.returncode, "is not waiting for you" in refused.stderr) == (1, True)
        assert namespace.slicewise("abort", "m").returncode == 0
        assert namespace.slicewise("status", "m", "--watch").returncode == 1
        assert namespace.slicewise("retry", "m").returncode == 0
        assert namespace.slicewise("promote", "m", "--full").returncode == 0
        service = namespace.wait(ended)
    assert (stable(service) != old, service["status"]["readyReplicas"]) == (True, 2)
    assert {status for _, status in replies} == {200}


def test_replay_stops_swapped_labels_before_any_user_and_promotes_an_equal_model(namespace, tmp_path):
    texts = cycle(map(" ".join, product("abcdefgh", repeat=2)))

    def classify(_):
        reply = namespace.post("/v2/models/m/infer", {"inputs": [tensor("text", "BYTES", [1], [next(texts)])]})
        return reply.headers["Slicewise-Revision"], reply.status

    def spec(name, *labels):
        folder = tiny_encoder(tmp_path / name, id2label=dict(enumerate(labels)))
        namespace.kubectl.run("create", "configmap", name, f"--from-file={folder}")
        pod = {"volumes": [{"name": "model", "configMap": {"name": name}}]}
        return {"model": {"uri": "file:///model"}, "pod": pod, "rollout": ROLLOUT, "replicas": 1}

    old = stable(namespace.serve(**spec("first", "bad", "good")))
    with namespace.load(clients=1, ask=classify) as replies:
        namespace.apply(**spec("swapped", "good", "bad"))
        paused = namespace.wait(lambda service: service["status"]["rollout"]["phase"] == "Paused")
    assert "its answers differ: agreement: 0.0%" in paused["status"]["rollout"]["message"]
    assert set(replies) == {(old, 200)}

    namespace.apply(**spec("equal", "bad", "good"))
    service = namespace.wait(ended)
    verdicts = [entry["verdict"] for entry in service["status"]["history"]]
    assert verdicts == ["Cancelled", "ReplayPassed", "StepPassed", "Promoted"]
    assert service["status"]["rollout"]["replay"]["requests"] == 64
    assert "watchUntil" in service["status"]["rollout"]


def test_the_same_model_in_bf16_passes_shadow(namespace):
    words = product(("The film", "Her acting", "This sequel"), ("is", "felt"), ("a delight", "dull", "superb", "awful"))
    sentences = cycle([" ".join(each) for each in words])

    def classify(_):
        reply = namespace.post("/v2/models/m/infer", {"inputs": [tensor("text", "BYTES", [1], [next(sentences)])]})
        return reply.headers["Slicewise-Revision"], reply.status

    rules = {"strategy": "Immediate", "shadow": {"percent": 100, "minAgreement": 0.9}}
    namespace.serve(model=SENTIMENT, rollout=rules, replicas=1)
    namespace.apply(model=SENTIMENT, server={"precision": "bf16"}, rollout=rules, replicas=1)
    namespace.wait(lambda service: "stepStartedAt" in service["status"]["rollout"])
    with namespace.load(clients=1, ask=classify):
        service = namespace.wait(lambda service: service["status"]["rollout"]["phase"] != "Shadowing")
    assert [entry["verdict"] for entry in service["status"]["history"]] == ["ShadowPassed", "Promoted"]


@pytest.mark.parametrize(
    ("model", "evidence"), [("Failing", "requests failed"), ("Slow", "p50 latency"), ("Absent", "has no class Absent")]
)
def test_a_bad_version_is_rolled_back_and_stable_serves_on(namespace, model, evidence):
    # Beside the other suites the tail of the latencies is so rough that its gate can take minutes to be sure.
    spec = {"rollout": ROLLOUT, "replicas": 1, "slo": {"latency": "100ms", "percentile": 50}}
    old = stable(namespace.serve(**spec))
    pods = namespace.pod_uids()
    with namespace.load(clients=8 if model == "Slow" else 1) as replies:
        namespace.apply(model=model, **spec)
        service = namespace.wait(ended)
    assert (service["status"]["rollout"]["phase"], stable(service)) == ("RolledBack", old)
    assert evidence in condition(service, "Stalled")["message"]
    assert evidence in namespace.event("RolledBack")["message"]
    assert {status for revision, status in replies if revision in (old, None)} == {200}
    until(lambda: namespace.pod_uids() == pods)

    reverted = namespace.serve(**spec)
    assert (condition(reverted, "Stalled")["status"], namespace.pod_uids()) == ("False", pods)
