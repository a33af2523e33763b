"""Checks the installed chart's RBAC, and that upgrading or uninstalling it restarts no model."""

import json

import pytest
import yaml

from slicewise.local import chart
from slicewise.local.agent.pod import HOLLOW
from slicewise.local.errors import ClusterError
from slicewise.local.kubectl import Kubectl
from tests.support.operator.manifests import manifest
from tests.support.operator.namespace import OPERATOR, is_settled
from tests.support.waiting import until

CHART = str(chart.folder())
# With the names of KServe's kind.
KSERVE = yaml.safe_load("""
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: inferenceservices.serving.kserve.io}
spec:
  group: serving.kserve.io
  scope: Namespaced
  names: {kind: InferenceService, plural: inferenceservices, shortNames: [isvc]}
  versions: [{name: v1beta1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]
""")


def test_an_upgrade_admits_a_scraper_that_the_cluster_already_has(system):
    def admitted():
        text = system.helm("upgrade", "slicewise", CHART, "--reuse-values", "--dry-run=server")
        return "far-away" in text

    assert not admitted()
    system.run("create", "clusterrolebinding", "scraper", "--clusterrole=view", "--serviceaccount=far-away:vmagent")
    try:
        assert admitted()
    finally:
        system.run("delete", "clusterrolebinding", "scraper")


@pytest.mark.parametrize(
    ("verb", "resource", "allowed"),
    [
        ("list", "pods", True),
        ("get", "secrets", False),
        ("list", "secrets", False),
        ("create", "inferenceservices.slicewise.dev", False),
        ("delete", "inferenceservices.slicewise.dev", False),
        ("delete", "nodes", False),
        ("delete", "pods", False),
        ("patch", "rolebindings/admin", False),
    ],
)
def test_the_operator_has_only_the_rights_it_needs(system, verb, resource, allowed):
    account = f"--as=system:serviceaccount:{chart.NAMESPACE}:slicewise-operator"
    try:
        answer = system.run("auth", "can-i", verb, resource, "--all-namespaces", account)
    except ClusterError:  # kubectl exits with 1 for "no".
        answer = "no"
    assert answer.strip() == ("yes" if allowed else "no")


@pytest.mark.local_cluster
def test_upgrades_and_uninstalling_restart_no_model_and_nothing_then_blocks_a_namespaces_deletion(namespace, system):
    def pods():
        return {
            each["metadata"]["uid"] for each in kubectl.get("pods", "--selector=slicewise.dev/component=model")["items"]
        }

    def upgrade(**values):
        system.helm("upgrade", "slicewise", CHART, "--reuse-values", f"--set-json={json.dumps(values)}", "--wait")

    kubectl = namespace.kubectl
    other = Kubectl(system.kubeconfig, f"{namespace.kubectl.namespace}-beside")
    hollow = [manifest(f"hollow-{number}", pod={"annotations": {HOLLOW: "true"}}) for number in range(39)]
    kubectl.apply({"apiVersion": "v1", "kind": "List", "items": hollow})
    other.run("create", "namespace", other.namespace)
    other.apply(manifest(replicas=0))
    system.apply(KSERVE)
    namespace.serve()
    before = until(lambda: len(found := pods()) == 40 and found)
    try:
        upgrade(server={"image": "slicewise-server:next", "env": {"NEW": "1"}})
        until(lambda: len(system.get("pods", OPERATOR)["items"]) == 1)
        namespace.apply(scaling={"maxReplicas": 2})
        assert namespace.wait(is_settled)["status"]["revisions"][0]["image"] != "slicewise-server:next"
        upgrade()
        upgrade()
        kubectl.apply(manifest("pair", replicas=2, pod={"annotations": {HOLLOW: "true"}}))
        until(lambda: namespace.names("pdb"))
        system.helm("uninstall", "slicewise", "--wait")
        until(lambda: not namespace.names("pdb"))
        assert len(namespace.names("networkpolicies")) == 4
        kubectl.run("delete", "infsvc", "pair")
        assert (namespace.infer()[1], len(namespace.names("infsvc"))) == (200, 40)
        kubectl.apply(
            {"apiVersion": "serving.kserve.io/v1beta1", "kind": "InferenceService", "metadata": {"name": "theirs"}}
        )
        assert namespace.names("isvc") == ["theirs"]
        other.run("delete", "namespace", other.namespace, "--timeout=2m")
    finally:
        system.run("delete", "crd", KSERVE["metadata"]["name"])
        chart.install(system.kubeconfig)
    namespace.serve(scaling={"maxReplicas": 3})
    until(lambda: pods() == before)
