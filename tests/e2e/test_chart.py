import json

import pytest
import yaml

from slicewise.local import chart
from slicewise.local.errors import ClusterError
from tests.support.cluster import is_settled
from tests.support.waiting import until

CHART = str(chart.folder())


def test_a_misspelt_value_is_refused(system):
    with pytest.raises(ClusterError, match="prometheous"):
        system.helm("template", CHART, "--set=prometheous.url=http://prometheus")


def test_your_own_prometheus_replaces_the_charts(system):
    text = system.helm(
        "template",
        CHART,
        "--set=prometheus.url=http://thanos.monitoring:9090",
        "--set=prometheus.tokenSecret=mine,prometheus.tenant=7",
    )
    objects = [each for each in yaml.safe_load_all(text) if each]
    assert not [each for each in objects if "prometheus" in each["metadata"]["name"]]
    (operator,) = (each for each in objects if each["kind"] == "Deployment")
    pod = operator["spec"]["template"]["spec"]
    (container,), (volume,) = pod["containers"], pod["volumes"]
    token = f"--prometheus-token-file={container['volumeMounts'][0]['mountPath']}/token"
    wanted = {"--prometheus-url=http://thanos.monitoring:9090", "--scrape-interval=30s", "--prometheus-tenant=7", token}
    assert wanted <= set(container["args"])
    assert volume == {"name": container["volumeMounts"][0]["name"], "secret": {"secretName": "mine"}}


@pytest.mark.parametrize("is_enabled", [False, True])
def test_nodes_may_be_changed_only_if_that_is_asked_for(system, is_enabled):
    objects = filter(
        None, yaml.safe_load_all(system.helm("template", CHART, f"--set=reslicing.enabled={is_enabled}".lower()))
    )
    verbs = {
        verb
        for each in objects
        for rule in each.get("rules", ())
        if "nodes" in rule["resources"]
        for verb in rule["verbs"]
    }
    assert verbs == {"list", "watch"} | ({"patch"} if is_enabled else set())


def test_the_network_policy_admits_the_charts_pods_and_your_peers(system):
    values = {"networkPolicy": {"enabled": True, "allowFrom": [{"ipBlock": {"cidr": "192.0.2.0/24"}}]}}
    text = system.helm("template", CHART, f"--set-json={json.dumps(values)}")
    pods = [each["spec"]["template"] for each in yaml.safe_load_all(text) if each and each["kind"] == "Deployment"]
    arguments = dict(each.partition("=")[::2] for each in pods[0]["spec"]["containers"][0]["args"])
    ours, yours = json.loads(arguments["--network-policy"])
    assert all(ours["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items() for pod in pods)
    assert [yours] == values["networkPolicy"]["allowFrom"]


@pytest.mark.parametrize(
    ("verb", "resource", "allowed"),
    [
        ("list", "pods", True),
        ("get", "secrets", False),
        ("list", "secrets", False),
        ("patch", "inferenceservices.slicewise.dev", False),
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
def test_upgrading_and_uninstalling_leave_models_running(namespace, system):
    namespace.serve()
    pods = namespace.pod_uids()
    try:
        values = json.dumps({"server": {"image": "slicewise-server:next"}})
        system.helm("upgrade", "slicewise", CHART, "--reuse-values", f"--set-json={values}", "--wait")
        until(lambda: len(system.get("pods", "--selector=slicewise.dev/component=operator")["items"]) == 1)
        namespace.apply(scaling={"maxReplicas": 2})
        assert namespace.wait(is_settled)["status"]["revisions"][0]["image"] != "slicewise-server:next"
        system.helm("uninstall", "slicewise", "--wait")
        assert namespace.infer()[1] == 200
    finally:
        chart.install(system.kubeconfig)
    namespace.serve(scaling={"maxReplicas": 3})
    assert namespace.pod_uids() == pods
