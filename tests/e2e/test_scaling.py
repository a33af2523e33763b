"""Scales services by load, to zero, by an HPA and by hand."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.operator.namespace import ROUTERS, condition, is_settled
from tests.support.waiting import until


def ready(count):
    return lambda service: is_settled(service) and service["status"]["readyReplicas"] == count


SCALING = {"maxReplicas": 2, "scaleDownAfter": "3s", "metrics": [{"type": "Concurrency", "target": 2}]}


@pytest.mark.smoke
def test_the_objective_alone_adds_replicas_and_quiet_removes_them(namespace):
    namespace.serve(model="Serial", slo={"latency": "300ms"}, scaling={"maxReplicas": 2, "scaleDownAfter": "4s"})
    with namespace.load(clients=8, seconds=0.1) as replies:
        status = namespace.wait(lambda service: ready(2)(service) and condition(service, "ScalingLimited"))["status"]
    assert 2 < status["revisions"][0]["capacity"] < 13
    assert status["scaling"]["learned"]["coldStartSeconds"] >= 1
    assert " each" in namespace.event("ScaledUp")["message"]
    namespace.wait(ready(1))
    assert {status for _, status in replies} == {200}


def test_a_service_sleeps_across_restarts_and_every_request_that_wakes_it_is_answered(namespace):
    def asleep(service):
        return condition(service, "Ready")["reason"] == "ScaledToZero"

    namespace.serve(scaling={"minReplicas": 0, "idleAfter": "1h"})
    assert (namespace.pods(), namespace.infer()[1]) == ([], 200)
    old_routers = set(namespace.names("pods", ROUTERS))
    namespace.kubectl.run("rollout", "restart", "deployment/slicewise-router")
    namespace.restart_operator()
    until(lambda: not old_routers & set(namespace.names("pods", ROUTERS)))
    # Starting a pod takes longer than this.
    namespace.apply(scaling={"minReplicas": 0, "idleAfter": "1s"})
    for ask in (namespace.infer, namespace.infer_by_grpc):
        assert condition(namespace.wait(asleep), "Ready")["status"] == "True"
        until(lambda: not namespace.pods())  # The last pod is still terminating.
        with ThreadPoolExecutor() as pool:
            assert {status for _, status in pool.map(ask, [0] * 5)} == {200}
        namespace.wait(lambda service: not asleep(service))
    assert "a request is waiting" in namespace.event("ScaledUp")["message"]


@pytest.mark.local_cluster
def test_the_count_is_held_while_prometheus_is_away(namespace, system):
    namespace.serve(scaling=SCALING | {"minReplicas": 2})
    namespace.wait(lambda service: condition(service, "ScalingActive")["status"] == "True")
    system.run("scale", "deployment/slicewise-prometheus", "--replicas=0")
    try:
        namespace.event("MetricsUnknown")
        namespace.apply(scaling=SCALING | {"scaleDownAfter": "0s"})
        assert namespace.wait(is_settled)["status"]["scaling"]["replicas"] == 2
    finally:
        system.run("scale", "deployment/slicewise-prometheus", "--replicas=1")
    namespace.wait(ready(1))


def test_an_hpa_and_kubectl_scale_are_obeyed_and_the_busy_pod_is_the_one_that_stays(namespace):
    namespace.serve(replicas=1)
    target = {"apiVersion": "slicewise.dev/v1alpha1", "kind": "InferenceService", "name": "m"}
    head = {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": {"name": "m"}}
    namespace.kubectl.apply(head | {"spec": {"scaleTargetRef": target, "minReplicas": 2, "maxReplicas": 3}})
    namespace.wait(ready(2))
    scale = namespace.kubectl.get("infsvc", "m", "--subresource=scale")
    assert scale["status"] == {"replicas": 2, "selector": "slicewise.dev/service=m,slicewise.dev/component=model"}
    namespace.kubectl.run("delete", "hpa", "m")

    with ThreadPoolExecutor() as pool:
        reply = pool.submit(namespace.infer, seconds=15)
        until(lambda: namespace.busy_seconds() > 0)
        namespace.kubectl.run("scale", "infsvc/m", "--replicas=1")
        (kept,) = until(lambda: len(pods := namespace.pods()) == 1 and pods)
        assert kept["metadata"]["annotations"]["controller.kubernetes.io/pod-deletion-cost"] == "1"
        namespace.kubectl.run("scale", "infsvc/m", "--replicas=0")
        until(lambda: not namespace.pods())
        assert reply.result()[1] == 200
