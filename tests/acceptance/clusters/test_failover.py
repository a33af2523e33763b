"""Two local clusters stand in for each other."""

from contextlib import ExitStack

import urllib3

from slicewise.api import names
from slicewise.local import cluster
from slicewise.local.host.home import Home
from tests.support.http import tensor
from tests.support.operator.namespace import Namespace, is_settled
from tests.support.waiting import until


def start(stack, folder):
    home = Home(folder.resolve())
    cluster.up(home, outlive_caller=False)
    stack.callback(cluster.down, home)
    return Namespace.create(home.kubeconfig)


def ask(namespace, **headers):
    """Returns which other cluster served the request, if any, and its status."""
    body = {"inputs": [tensor("x", "FP32", [1], [0.01])]}
    reply = urllib3.request(
        "POST", f"{namespace.url}/v2/models/m/infer", json=body, headers=headers, retries=False, timeout=70
    )
    return reply.headers.get(names.SERVED_BY_HEADER), reply.status


def test_killing_all_of_one_clusters_pods_fails_no_request_and_the_two_do_not_loop(tmp_path):
    with ExitStack() as stack:
        near, far = (start(stack, tmp_path / name) for name in ("near", "far"))
        for each in (near, far):
            each.kubectl.run("create", "secret", "generic", "far", "--from-literal=key=far-key")
        keys = {"apiKeySecretName": "far"}
        far.apply(replicas=1, traffic=keys)
        until(lambda: far.names("services"))
        to_far = {"failover": {"url": far.url, "secretName": "far"}}
        near.serve(replicas=2, traffic=to_far)
        to_near = keys | {"failover": {"url": near.url}}
        far.apply(replicas=1, traffic=to_near)
        far.wait(is_settled)
        elsewhere = far.url.removeprefix("http://")
        assert ask(near, **{names.REVISION_HEADER: "failover"}) == (elsewhere, 200)

        with near.load(4, ask=lambda _: ask(near)) as replies, near.load(1, ask=near.infer_by_grpc) as calls:
            before = near.pod_uids()
            near.kubectl.run("delete", "pods", f"--selector={names.SERVICE_LABEL}=m", "--force", "--grace-period=0")
            near.wait(lambda service: is_settled(service) and near.pod_uids().isdisjoint(before))
            until(lambda: ask(near) == (None, 200))
        assert set(replies) == {(None, 200), (elsewhere, 200)}
        assert {status for _, status in calls} == {200}
        assert ("failover", 200) in calls

        near.apply(replicas=0, traffic=to_far)
        far.apply(replicas=0, traffic=to_near)
        until(lambda: not near.pods() and not far.pods())
        assert ask(near) == (None, 503)
        assert b'result="failed"} 0' in metrics_of(far)


def metrics_of(namespace):
    (router,) = namespace.kubectl.get("pods", f"--selector={names.COMPONENT_LABEL}=router")["items"]
    return urllib3.request("GET", f"http://{router['status']['podIP']}:{names.ROUTER_INTERNAL_PORT}/metrics").data
