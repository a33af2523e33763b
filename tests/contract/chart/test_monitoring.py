"""Checks the alerts, the dashboard and the PodMonitors without a cluster."""

import json
import re
import runpy
import subprocess
from pathlib import Path

import pytest
import yaml

from slicewise.controller.metrics.gpu_usage_collector import GpuUsageCollector
from slicewise.controller.metrics.state_collector import StateCollector
from slicewise.controller.runtime.cache import ClusterCache
from slicewise.policy.gpu.devices.health import FATAL_XIDS
from tests.support.operator.chart import rendered, scrape_jobs
from tests.support.operator.monitoring import ALERTS, DASHBOARD, GROUPS, RULES
from tests.support.paths import ROOT
from tests.support.servers.promtool import promtool

CASES = yaml.safe_load(Path(__file__).with_name("alert_cases.yaml").read_text())
HEALTHY = {"slicewise_operator_leader": "1x120", "slicewise_operator_last_tick_timestamp_seconds": "0+60x120"}
LABELS = {"SERVICE": 'model_namespace="n",model="m"', "CARD": 'UUID="GPU-1",gpu="0",Hostname="a"'}


def promtool_case(case):
    def written(series):
        return re.sub("|".join(LABELS), lambda match: LABELS[match[0]], series)

    series = case["series"] if "slicewise_operator_" in str(case["series"]) else HEALTHY | case["series"]
    return {
        "interval": "1m",
        "input_series": [{"series": written(name), "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {
                "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                "eval_time": time,
                "exp_samples": [{"labels": f'{{alertname="Slicewise{name}"}}', "value": 1} for name in firing],
            }
            for time, firing in case["firing"].items()
        ],
    }


@pytest.mark.parametrize("name", CASES)
def test_alerts_fire_when_they_should_and_only_then(name, tmp_path):
    plan = {"rule_files": [str(RULES)], "evaluation_interval": "30s", "tests": [promtool_case(CASES[name])]}
    (tmp_path / "test.yaml").write_text(json.dumps(plan))
    command = [promtool(), "test", "rules", tmp_path / "test.yaml"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_has_a_case_and_a_runbook_entry():
    fired = {f"Slicewise{name}" for case in CASES.values() for firing in case["firing"].values() for name in firing}
    described = re.findall(r"^### (Slicewise\w+)$", (ROOT / "docs/guides/cluster/runbook.md").read_text(), re.MULTILINE)
    assert fired == set(described) == set(ALERTS)


def test_the_alert_and_the_quarantine_agree_on_which_xids_are_fatal():
    assert f'"{"|".join(map(str, FATAL_XIDS))}"' in ALERTS["SlicewiseGpuFatalXid"]["expr"]


def test_the_dashboard_matches_its_source():
    assert DASHBOARD.read_text() == runpy.run_path(str(ROOT / "helm/dashboard.py"))["render"]()


def test_the_chart_ships_the_rules_and_the_dashboard_only_when_asked():
    wanted = {"podMonitors": True, "prometheusRule": True, "dashboard": True, "labels": {"release": "mine"}}
    objects = rendered(monitoring=wanted)
    plain = rendered()
    added = [each for key, each in objects.items() if key not in plain]
    assert [each["metadata"]["labels"]["release"] for each in added] == ["mine"] * 5
    assert objects["PrometheusRule", "slicewise"]["spec"] == {"groups": GROUPS}
    dashboard = objects["ConfigMap", "slicewise-dashboard"]
    assert json.loads(dashboard["data"]["slicewise.json"]) == json.loads(DASHBOARD.read_text())
    assert [each for each in added if each["metadata"]["labels"].get("grafana_dashboard") == "1"] == [dashboard]


@pytest.mark.parametrize(("namespaces", "selector"), [([], {"any": True}), (["a", "b"], {"matchNames": ["a", "b"]})])
def test_pod_monitors_relabel_as_the_charts_prometheus_does(namespaces, selector):
    def in_camel_case(rules):
        return [{key.replace("_l", "L"): value for key, value in rule.items()} for rule in rules]

    objects = rendered(monitoring={"podMonitors": True}, watchNamespaces=namespaces)
    for component in ("router", "model"):
        spec = objects["PodMonitor", f"slicewise-{component}"]["spec"]
        job = scrape_jobs(monitoring={"podMonitors": True})[f"slicewise-{component}"]
        (endpoint,) = spec["podMetricsEndpoints"]
        assert (spec["namespaceSelector"], endpoint["honorLabels"]) == (selector, False)
        assert endpoint["relabelings"][1:-1] == in_camel_case(job["relabel_configs"])
        assert (spec["sampleLimit"], spec["bodySizeLimit"]) == (job["sample_limit"], job["body_size_limit"])
        assert (spec["labelLimit"], endpoint["followRedirects"]) == (job["label_limit"], False)
        assert endpoint["metricRelabelings"] == in_camel_case(job["metric_relabel_configs"])
    assert objects["PodMonitor", "slicewise-operator"]["spec"]["namespaceSelector"] == {"matchNames": ["ours"]}


def test_a_tenants_pod_cannot_raise_or_silence_the_alerts_of_others():
    cache = ClusterCache(lambda *_: None)
    rules = scrape_jobs()["slicewise-model"]["metric_relabel_configs"]
    ours = [
        family.name
        for each in (StateCollector(cache), GpuUsageCollector(cache, None, None))
        for family in each.collect()
    ]
    ours += [rule["record"] for group in GROUPS for rule in group["rules"] if "record" in rule]
    ours += ["slicewise_operator_leader", "DCGM_FI_DEV_XID_ERRORS"]
    dropped = [rule["regex"] for rule in rules if rule.get("action") == "drop"]
    assert [name for name in ours if not any(re.fullmatch(regex, name) for regex in dropped)] == []
