"""Checks which pods can reach which, under the NetworkPolicies of the chart and of the operator."""

import asyncio
import shutil
from contextlib import suppress
from itertools import count
from unittest.mock import MagicMock, patch

import pytest
import typer
import yaml

from slicewise.api import names
from slicewise.api.service import Metadata
from slicewise.api.status import Revision
from slicewise.cli.commands import programs
from slicewise.controller.router.member_lists import MemberListPublisher
from slicewise.controller.router.reconcile import RouterReconciler
from slicewise.controller.runtime.cache import ClusterCache
from slicewise.controller.runtime.writer import Writer
from slicewise.kube.client import DEPLOYMENTS, INFERENCE_SERVICES, NETWORK_POLICIES, ApiError
from slicewise.local import chart
from slicewise.shared.pods import internal_port
from slicewise.workloads import network, router
from slicewise.workloads.deployment import DeploymentWorkload
from tests.support.operator.chart import NAMESPACE, operator_arguments, rendered
from tests.support.operator.network_policies import Pod, can_reach

VERSIONS = count(1)
NAME = "kubernetes.io/metadata.name"
SERVICES = {"keyed": {"traffic": {"apiKeySecretName": "keys"}}, "keyless": {}}
PRIVATE = {"router's state", "router's metrics", "keyed", "keyless", "operator", "prometheus"}
METRICS = {"router's metrics", "keyed", "keyless", "operator"}
PUBLIC = {"router"}


def stored(body):
    return body | {"metadata": {"uid": str(next(VERSIONS))} | body["metadata"] | {"resourceVersion": next(VERSIONS)}}


class ApiServer:
    def __init__(self, refused):
        self.refused = refused
        self.deleted = []

    async def apply(self, body):
        if body["kind"] == self.refused:
            raise ApiError(403, "exceeded quota")
        return stored(body)

    async def get(self, *_):
        return None

    async def delete(self, _, body, **__):
        self.deleted.append(body["metadata"]["name"])


def settings_of(objects):
    command = typer.Typer()
    command.command()(programs.operator)
    with patch("slicewise.controller.main.run", MagicMock()) as run, patch.object(programs, "_run"):
        command(operator_arguments(objects)[1:], standalone_mode=False)
    return run.call_args.args[0]


def model_pod(namespace, service, labels=None):
    template = {"model": {"uri": "hf://org/name"}, "pod": {"labels": labels or {}}}
    revision = Revision(name=f"{service}-1", role="Stable", image="server:1", template=template)
    deployment = DeploymentWorkload().build(Metadata(name=service, namespace=namespace, uid="1"), revision)
    return Pod(namespace, deployment["spec"]["template"]["metadata"]["labels"])


class Installation:
    """The chart, and what its operator makes for two services in the namespace `team`."""

    def __init__(self, objects, existing=(), refused=None):
        self.cache = ClusterCache(lambda *_: None)
        self.api = ApiServer(refused)
        for name, spec in SERVICES.items():
            self.cache.put(INFERENCE_SERVICES, stored({"metadata": {"name": name, "namespace": "team"}, "spec": spec}))
        for policy in existing:
            self.cache.put(NETWORK_POLICIES, stored(policy))
        measurements = MagicMock(router_cores=lambda _: 0)
        writer = Writer(self.api, self.cache)
        self.front = RouterReconciler(
            self.cache, writer, measurements, settings_of(objects).router, MemberListPublisher(self.cache, writer)
        )
        with suppress(ApiError):
            asyncio.run(self.front.reconcile("team"))
        self.policies = self.cache.all(NETWORK_POLICIES)
        self.policies += [each for each in objects.values() if each["kind"] == "NetworkPolicy"]
        self.ours = {
            name.removeprefix("slicewise-"): Pod(NAMESPACE, each["spec"]["template"]["metadata"]["labels"])
            for (kind, name), each in objects.items()
            if kind == "Deployment"
        }
        (deployment,) = self.cache.all(DEPLOYMENTS)
        self.router_template = deployment["spec"]["template"]
        self.router = Pod("team", self.router_template["metadata"]["labels"])

    def reached_by(self, source):
        metrics_port = int(self.router_template["metadata"]["annotations"]["prometheus.io/port"])
        targets = {
            "router": (self.router, names.ROUTER_PORT),
            "router's state": (self.router, internal_port(self.router_template)),
            "router's metrics": (self.router, metrics_port),
            **{name: (model_pod("team", name), names.MODEL_PORT) for name in SERVICES},
            **{name: (pod, {"operator": 8402, "prometheus": 9490}[name]) for name, pod in self.ours.items()},
        }
        return {name for name, (pod, port) in targets.items() if can_reach(self.policies, source, pod, port)}


def policy(name, labels=None, **spec):
    metadata = {"name": name, "namespace": "team", "labels": labels or {}}
    return {"metadata": metadata, "spec": {"podSelector": {}, "policyTypes": ["Ingress"]} | spec}


@pytest.fixture(scope="module")
def default():
    return Installation(rendered())


@pytest.mark.parametrize("part", ["operator", "prometheus"])
def test_the_charts_pods_reach_everything(default, part):
    assert default.reached_by(default.ours[part]) == PUBLIC | PRIVATE


def test_a_router_reaches_its_peers_and_its_models_on_any_port(default):
    assert default.reached_by(default.router) == (PUBLIC | PRIVATE) - {"operator", "prometheus"}
    assert can_reach(default.policies, default.router, model_pod("team", "keyed"), 8000)


@pytest.mark.parametrize(
    "namespace", ["team", "other", "default", "istio-system", "envoy-gateway-system", NAMESPACE, None]
)
def test_a_caller_reaches_only_the_routers_public_port(default, namespace):
    assert default.reached_by(Pod(namespace, {"app": "client"})) == PUBLIC


@pytest.mark.parametrize("namespace", ["team", "other", "monitoring", NAMESPACE])
def test_a_model_is_only_a_caller_wherever_it_runs_and_whatever_labels_its_spec_asks_for(default, namespace):
    for copied in (default.router, *default.ours.values()):
        assert default.reached_by(model_pod(namespace, "sly", copied.labels)) == PUBLIC


@pytest.mark.parametrize("component", names.STORAGE_COMPONENTS)
def test_a_storage_pod_is_closed_and_distrusted_like_a_model_pod(default, component):
    labels = {names.COMPONENT_LABEL: component, names.SERVICE_LABEL: "keyed"}
    assert can_reach(default.policies, default.router, Pod("team", labels), names.MODEL_PORT)
    for caller in (Pod("team", {}), Pod("other", default.router.labels), model_pod("team", "keyed")):
        assert not can_reach(default.policies, caller, Pod("team", labels), names.MODEL_PORT)
    assert default.reached_by(Pod("monitoring", labels)) == PUBLIC


@pytest.mark.parametrize("values", [{}, {"prometheus": {"url": "https://prometheus.example.com"}}])
def test_only_routers_reach_the_pod_of_a_payload_log_even_if_the_models_pods_are_open(values):
    installation = Installation(rendered(**values))
    for service in SERVICES:
        pod = Pod("team", {names.COMPONENT_LABEL: names.PAYLOAD_LOG_COMPONENT, names.SERVICE_LABEL: service})
        assert can_reach(installation.policies, installation.router, pod, names.MODEL_PORT)
        for caller in (Pod("team", {}), Pod("monitoring", {}), model_pod("team", service), *installation.ours.values()):
            assert not can_reach(installation.policies, caller, pod, names.MODEL_PORT)


def test_copying_our_labels_gains_nothing_beyond_ones_own_namespace(default):
    for copied in (*default.ours.values(), Pod(None, {"app.kubernetes.io/name": "prometheus"})):
        assert default.reached_by(Pod("team", copied.labels)) == PUBLIC
        assert default.reached_by(Pod("other", copied.labels)) == PUBLIC
    assert default.reached_by(Pod("other", default.router.labels)) == PUBLIC
    # Whoever may create this pod may also mount the namespace's keys.
    assert default.reached_by(Pod("team", default.router.labels)).isdisjoint({"operator", "prometheus"})


@pytest.mark.parametrize("port", [15008, 4143])
def test_a_mesh_carries_callers_to_routers_and_only_routers_to_models(default, port):
    caller = Pod("other", {})
    assert can_reach(default.policies, caller, default.router, port)
    assert can_reach(default.policies, default.router, model_pod("team", "keyed"), port)
    assert not can_reach(default.policies, caller, model_pod("team", "keyed"), port)


def test_istios_copy_of_a_routers_metrics_is_closed_and_its_probes_pass(default):
    assert not can_reach(default.policies, Pod("other", {}), default.router, 15020)
    assert default.reached_by(Pod(None, {}, "169.254.7.127")) == PUBLIC | PRIVATE


@pytest.mark.parametrize("namespace", ["monitoring", "gmp-system", "kube-system", "openshift-user-workload-monitoring"])
def test_a_scraper_or_grafana_in_a_usual_namespace_needs_no_setting(default, namespace):
    assert default.reached_by(Pod(namespace, {})) == PUBLIC | PRIVATE


@pytest.mark.parametrize(
    ("values", "namespace"),
    [
        ({"prometheus": {"url": "http://prometheus-operated.eyes.svc:9090"}}, "eyes"),
        ({"prometheus": {"url": "https://prom-0.prom.eyes.svc.cluster.local./api"}}, "eyes"),
        ({"prometheus": {"url": "http://kube-prometheus.eyes:9090/"}}, "eyes"),
        ({"prometheus": {"url": "http://prometheus:9090"}}, NAMESPACE),
        ({"prometheus": {"url": "http://thanos.monitoring:9090"}}, "monitoring"),
        ({"prometheus": {"url": "https://a.example.com"}, "networkPolicy": {"monitoringNamespaces": ["eyes"]}}, "eyes"),
        ({"networkPolicy": {"allowFrom": [{"namespaceSelector": {"matchLabels": {NAME: "eyes"}}}]}}, "eyes"),
    ],
)
def test_your_prometheus_is_admitted_where_the_values_show_it_to_be(values, namespace):
    installation = Installation(rendered(**values))
    assert installation.reached_by(Pod(namespace, {})) >= METRICS
    assert installation.reached_by(Pod("other", {})) == PUBLIC


@pytest.mark.parametrize(
    "values",
    [
        {"prometheus": {"url": "https://prometheus.example.com"}},
        {"prometheus": {"url": "http://prometheus.internal:9090"}},
        {"prometheus": {"url": "http://10.0.0.7:9090"}},
        {"prometheus": {"url": "http://[fd00::7]:9090"}},
        {"prometheus": {"url": "http://query-frontend.mimir.svc:8080/prometheus"}},
        {"monitoring": {"podMonitors": True}},
    ],
)
def test_a_prometheus_that_could_be_anywhere_keeps_scraping_all_but_the_pods_behind_keys(values):
    installation = Installation(rendered(**values))
    assert installation.reached_by(Pod("anywhere", {})) == PUBLIC | METRICS - {"keyed"}
    assert "--public-metrics" in installation.router_template["spec"]["containers"][0]["args"]
    assert not can_reach(installation.policies, Pod("other", {}), model_pod("team", "new"), names.MODEL_PORT)


@pytest.mark.parametrize(
    ("url", "is_internal"), [("http://prometheus.monitoring", True), ("https://a.example.com", False)]
)
def test_the_pod_monitor_asks_on_a_port_that_your_prometheus_can_reach(url, is_internal):
    objects = rendered(prometheus={"url": url}, monitoring={"podMonitors": True})
    (endpoint,) = objects["PodMonitor", "slicewise-router"]["spec"]["podMetricsEndpoints"]
    assert (
        any(rule["targetLabel"] == "__address__" for rule in endpoint["relabelings"] if "targetLabel" in rule)
        == is_internal
    )


@pytest.mark.parametrize("is_enabled", [False, True])
def test_an_upgrade_that_reuses_the_first_releases_values_cuts_nobody_off(tmp_path, is_enabled):
    values = chart.default_values()
    values["networkPolicy"] = {"enabled": is_enabled, "allowFrom": []}
    del values["prometheus"]["seriesLimits"]
    shutil.copytree(chart.folder(), tmp_path / "chart")
    (tmp_path / "chart/values.yaml").write_text(yaml.safe_dump(values))
    objects = rendered(tmp_path / "chart")
    assert Installation(objects).reached_by(Pod("monitoring", {})) == PUBLIC | PRIVATE
    assert objects["ConfigMap", "slicewise-prometheus"] == rendered()["ConfigMap", "slicewise-prometheus"]


def test_a_policy_of_yours_that_limits_callers_is_not_undone():
    yours = policy("slicewise-router", ingress=[{"from": [{"podSelector": {}}], "ports": [{"port": 8400}]}])
    installation = Installation(rendered(), [yours])
    assert installation.reached_by(Pod("team", {})) == PUBLIC
    assert installation.reached_by(Pod("other", {})) == set()
    assert installation.reached_by(installation.ours["operator"]) == PUBLIC | PRIVATE
    assert installation.api.deleted == []


def test_your_policies_for_other_pods_or_for_egress_leave_the_routers_open():
    yours = [policy("database", podSelector={"matchLabels": {"app": "db"}}), policy("out", policyTypes=["Egress"])]
    assert Installation(rendered(), yours).reached_by(Pod("other", {})) == PUBLIC


def test_turning_policies_off_deletes_only_ours_and_leaves_the_router_one_port(default):
    existing = [*default.cache.all(NETWORK_POLICIES), policy("yours")]
    installation = Installation(rendered(networkPolicy={"enabled": False}), existing)
    assert sorted(installation.api.deleted) == sorted(network.POLICIES)
    assert internal_port(installation.router_template) == names.ROUTER_PORT


def test_the_first_releases_policy_is_replaced():
    installation = Installation(rendered(), [policy("slicewise-router", router.LABELS)])
    assert installation.api.deleted == ["slicewise-router"]


def test_a_namespace_that_refuses_policies_still_gets_its_router_and_is_told():
    installation = Installation(rendered(), refused="NetworkPolicy")
    assert len(installation.cache.all(DEPLOYMENTS)) == 1
    assert "exceeded quota" in installation.front.refusals["team"].message
