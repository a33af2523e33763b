from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import condition, is_settled
from tests.support.waiting import until


def ready(count):
    return lambda service: is_settled(service) and service["status"]["readyReplicas"] == count


SCALING = {"maxReplicas": 2, "scaleDownAfter": "3s", "metrics": [{"type": "Concurrency", "target": 2}]}


def test_load_adds_replicas_and_quiet_removes_them(namespace):
    namespace.serve(scaling=SCALING)
    with namespace.load(clients=8, seconds=0.1) as replies:
        namespace.wait(ready(2))
    assert "requests in flight" in namespace.event("ScaledUp")["message"]
    namespace.wait(ready(1))
    assert {status for _, status in replies} == {200}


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


def test_kubectl_scale_works_and_a_leaving_pod_finishes_its_request(namespace):
    namespace.serve()
    namespace.kubectl.run("scale", "infsvc/m", "--replicas=2")
    namespace.wait(ready(2))
    scale = namespace.kubectl.get("infsvc", "m", "--subresource=scale")
    assert scale["status"] == {"replicas": 2, "selector": "slicewise.dev/service=m"}

    with ThreadPoolExecutor() as pool:
        reply = pool.submit(namespace.infer, seconds=10)
        until(lambda: namespace.busy_seconds() > 0)
        namespace.kubectl.run("scale", "infsvc/m", "--replicas=0")
        until(lambda: not namespace.pods())
        assert reply.result()[1] == 200
