"""Sends steady load over HTTP and gRPC while pods, routers and the control plane are lost."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
import urllib3

from slicewise.api import names
from slicewise.local.host.home import Home
from slicewise.shared.pods import is_serving, pod_url
from tests.support.operator.namespace import ROUTERS, is_settled
from tests.support.waiting import until


@contextmanager
def no_request_fails(namespace):
    with namespace.load(seconds=0.05) as http, namespace.load(seconds=0.05, ask=namespace.infer_by_grpc) as grpc:
        yield
    assert {status for _, status in http} == {status for _, status in grpc} == {200}, (http, grpc)


def restarts(namespace):
    return sum(pod["status"]["containerStatuses"][0]["restartCount"] for pod in namespace.pods())


def test_pods_that_die_or_lose_their_gpu_and_routers_that_restart_cost_no_request(namespace):
    namespace.serve(model="Fragile", replicas=3)
    killed, sick, _ = (pod_url(pod, names.MODEL_PORT) for pod in namespace.pods())
    old_routers = set(namespace.names("pods", ROUTERS))
    with no_request_fails(namespace):
        for fault, url in ((-1, killed), (-2, sick)):
            with suppress(urllib3.exceptions.HTTPError):
                namespace.infer(fault, url=url)
        until(lambda: restarts(namespace) == 2 and all(map(is_serving, namespace.pods())))
        namespace.kubectl.run("rollout", "restart", "deployment/slicewise-router")
        until(lambda: not old_routers & set(namespace.names("pods", ROUTERS)))


@pytest.mark.local_cluster
def test_a_minute_without_the_control_plane_costs_no_request_not_even_a_long_one_on_a_leaving_pod(namespace, system):
    namespace.apply("long", replicas=1)
    namespace.serve(gpu={"count": 1, "products": ["H100"]})
    namespace.serve("long", replicas=1)
    assert namespace.pods()[0]["metadata"]["labels"][names.ZONE_LABEL] == "local-b"
    supervisor = psutil.Process(int(Home(system.kubeconfig.parent).supervisor.read_text()))
    (api_server,) = (each for each in supervisor.children() if each.name() == "kube-apiserver")

    with ThreadPoolExecutor() as pool:
        long = pool.submit(namespace.infer, 45, "long")
        until(lambda: namespace.busy_seconds() > 0)
        with no_request_fails(namespace):
            namespace.kubectl.run("scale", "infsvc/long", "--replicas=0")
            until(lambda: not namespace.pods("long"))
            system.run("scale", "deployment/slicewise-operator", "--replicas=0")
            system.run("wait", "--for=delete", "pods", "--selector=slicewise.dev/component=operator", "--timeout=2m")
            api_server.suspend()
            try:
                time.sleep(60)  # The outage itself, which outlasts every watch's timeout.
            finally:
                api_server.resume()
                system.run("scale", "deployment/slicewise-operator", "--replicas=1")
            namespace.apply(gpu={"count": 1, "products": ["H100"]}, replicas=1)
            namespace.wait(is_settled)
    assert long.result()[1] == 200
