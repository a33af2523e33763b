"""Checks what a tenant can and cannot get through Slicewise."""

import pytest

from slicewise.local import chart
from slicewise.local.errors import ClusterError
from slicewise.local.kubectl import Kubectl
from tests.support.operator.manifests import manifest, variant
from tests.support.operator.namespace import condition
from tests.support.waiting import until

HOST = {"volumes": [{"name": "root", "hostPath": {"path": "/"}}]}
UNCONFINED = {"annotations": {"container.apparmor.security.beta.kubernetes.io/server": "unconfined"}}
GATEWAY = {"gateway": {"name": "public"}}
FAILOVER = {"url": "https://models.example", "secretName": "keys"}


def may(kubectl, user, *action):
    try:
        return kubectl.run("auth", "can-i", *action, f"--as={user}").strip() == "yes"
    except ClusterError:  # kubectl exits with 1 for "no".
        return False


@pytest.fixture
def kubectl(namespace):
    for user, role in (("author", "slicewise-edit"), ("editor", "edit"), ("viewer", "view")):
        namespace.kubectl.run("create", "rolebinding", user, f"--clusterrole={role}", f"--user={user}")
    until(lambda: may(namespace.kubectl, "viewer", "list", "infsvc"))
    return namespace.kubectl


@pytest.mark.smoke
def test_the_usual_roles_cover_services_and_none_may_write_a_status(kubectl):
    assert may(kubectl, "editor", "create", "infsvc")
    assert may(kubectl, "editor", "patch", "infsvc", "--subresource=scale")
    assert not may(kubectl, "viewer", "create", "infsvc")
    assert not may(kubectl, "editor", "update", "infsvc", "--subresource=status")


@pytest.mark.smoke
def test_a_service_gets_no_more_than_a_restricted_pod_unless_its_author_could_have_had_it_anyway(kubectl):
    def apply(user, **spec):
        return kubectl.apply(manifest(**spec), "--dry-run=server", f"--as={user}")

    claim = {"volumes": [{"name": "a", "persistentVolumeClaim": {"claimName": "a"}}], "annotations": {"a": "b"}}
    assert "created" in apply("author", pod=claim)
    assert "created" in apply("editor", pod=HOST)
    for spec, message in (
        ({"pod": HOST}, "create pods"),
        ({"pod": UNCONFINED}, "create pods"),
        ({"traffic": GATEWAY}, "HTTPRoutes"),
        ({"traffic": {"failover": FAILOVER}}, "create pods"),
    ):
        with pytest.raises(ClusterError, match=message):
            apply("author", **spec)

    kubectl.run("create", "role", "pods", "--verb=create", "--resource=pods")
    kubectl.run("create", "rolebinding", "pods", "--role=pods", "--user=runner")
    kubectl.run("create", "rolebinding", "runner", "--clusterrole=slicewise-edit", "--user=runner")
    until(lambda: may(kubectl, "runner", "create", "infsvc"))
    assert "created" in apply("editor", traffic={"failover": FAILOVER})
    with pytest.raises(ClusterError, match="read its Secret"):
        apply("runner", traffic={"failover": FAILOVER})

    forged = manifest()
    forged["metadata"]["annotations"] = {"slicewise.dev/checkpoint": "{}"}
    with pytest.raises(ClusterError, match="remove it from the manifest"):
        kubectl.apply(forged, "--dry-run=server", "--as=author")

    # Nor may the author put another program behind what an administrator has mounted.
    kubectl.apply(manifest(pod=HOST, replicas=0))
    kubectl.run("label", "infsvc", "m", "a=b", "--as=author")
    kubectl.run("scale", "infsvc", "m", "--replicas=0", "--as=author")
    with pytest.raises(ClusterError, match="create pods"):
        apply("author", pod=HOST, replicas=0, server={"image": "mine"})
    until(lambda: kubectl.get("infsvc", "m")["status"].get("revisions"))
    with pytest.raises(ClusterError, match="create pods"):
        apply("author", replicas=0, experiment={"variants": [variant("mine", 50)]})


@pytest.mark.local_cluster
def test_a_chart_that_is_limited_to_a_namespace_serves_it_and_has_no_rights_in_another(namespace, system):
    own = namespace.kubectl.namespace
    account = f"system:serviceaccount:{chart.NAMESPACE}:slicewise-operator"
    other = Kubectl(system.kubeconfig)
    server = {"env": {"HF_ENDPOINT": "http://127.0.0.1:1"}, "imagePullSecrets": ["pull"]}
    try:
        chart.install(system.kubeconfig, {"watchNamespaces": [own], "server": server, "reslicing": {"enabled": False}})
        namespace.serve()
        namespace.wait(lambda service: condition(service, "ScalingActive")["status"] == "True")
        (pod,) = namespace.pods()
        assert {"name": "HF_ENDPOINT", "value": "http://127.0.0.1:1"} in pod["spec"]["containers"][0]["env"]
        assert pod["spec"]["imagePullSecrets"] == [{"name": "pull"}]
        assert not any(may(other, account, *action) for action in (("list", "pods"), ("create", "deployments")))
        with pytest.raises(ClusterError, match="does not serve this namespace"):
            other.apply(manifest())
    finally:
        chart.install(system.kubeconfig)
