"""Checks what a real Prometheus keeps of tenants' pods and of exporters. Only its discovery of pods is faked."""

import asyncio
from contextlib import AsyncExitStack, closing
from datetime import UTC, datetime, timedelta

import pytest
from aiohttp import web

from slicewise.clients.prometheus import Prometheus
from slicewise.controller.metrics.dcgm_exporters import DcgmExporters
from slicewise.router.telemetry import exposition
from slicewise.router.telemetry.meter import Meter
from tests.support.http import serving
from tests.support.operator.chart import operator_arguments, rendered, scrape_jobs
from tests.support.servers.prometheus import scraping, until_found

FORGED = """
slicewise_server_out_of_memory_total{namespace="victim",pod="theirs",exported_namespace="victim"} 1
slicewise_router_arrivals_total{model_namespace="victim",namespace="victim",model="m"} 1
slicewise_router_missed_requests_total{model="m"} 1
slicewise_service_condition{model_namespace="victim"} 1
slicewise_operator_leader 1
DCGM_FI_DEV_XID_ERRORS{node="a"} 79
jobs{model_namespace="victim"} 1
up{forged="yes"} 0
"""
ENGINE = {"label_slicewise_dev_foreign_engine": "true"}
ANNOTATED = ENGINE | {"annotation_prometheus_io_scrape": "true"}


def page(text, path="/metrics"):
    async def answer(request):
        return web.Response(text=text) if request.path == path else web.Response(status=404)

    return answer


def port_of(url):
    return url.rpartition(":")[2]


def target(url, name, namespace="team", **facts):
    facts = {"name": name, "container_port_name": "http", "phase": "Running", "ready": "true"} | facts
    labels = {f"__meta_kubernetes_pod_{key}": value for key, value in facts.items()}
    return {"targets": [url.removeprefix("http://")], "labels": labels | {"__meta_kubernetes_namespace": namespace}}


def job(name, *targets):
    config = {key: value for key, value in scrape_jobs()[name].items() if key != "kubernetes_sd_configs"}
    return config | {"static_configs": targets}


async def test_a_tenants_pod_is_scraped_as_it_asks_within_limits_and_speaks_only_for_itself(tmp_path):
    async def redirect(_):
        raise web.HTTPTemporaryRedirect(f"{honest}/metrics")

    async with AsyncExitStack() as stack:

        async def serve(handler):
            return await stack.enter_async_context(serving(handler))

        honest = await serve(page("jobs 1\nslicewise_router_arrivals_total 1\n"))
        forger = await serve(page(FORGED))
        elsewhere = await serve(page("jobs 1\n", "/stats"))
        many_labels = ",".join(f'l{number}="x"' for number in range(101))
        past_limits = {
            "many-series": page("".join(f'jobs{{n="{number}"}} 1\n' for number in range(10_001))),
            "many-labels": page(f"jobs{{{many_labels}}} 1\n"),
            "long-label": page(f'jobs{{l="{"x" * 3000}"}} 1\n'),
            "large-body": page(f"# {'x' * 1000}\n" * 7000 + "jobs 1\n"),
            "redirects": redirect,
        }
        moved = {"annotation_prometheus_io_port": port_of(elsewhere), "annotation_prometheus_io_path": "/stats"}
        models = [
            target(honest, "bundled", **moved),
            target(honest, "silent-engine", **ENGINE),
            target(honest, "declining-engine", **ENGINE, annotation_prometheus_io_scrape="false"),
            target(honest, "loading-engine", **ANNOTATED, ready="false"),
            target(honest, "engine", **ANNOTATED),
            target(forger, "engine-with-a-port", **ANNOTATED, **moved),
            target(forger, "forger"),
            *[target(await serve(handler), name) for name, handler in past_limits.items()],
        ]
        routers = [
            target(honest, "router-with-one-port"),
            target(elsewhere, "router", annotation_slicewise_dev_internal_port=port_of(honest)),
            target(forger, "false-router"),
        ]
        jobs = [job("slicewise-model", *models), job("slicewise-router", *routers)]
        url = await stack.enter_async_context(scraping(tmp_path, jobs))
        prometheus = stack.enter_context(closing(Prometheus(url, timeout=60)))
        scraped = [
            "bundled",
            "engine",
            "engine-with-a-port",
            "forger",
            "router-with-one-port",
            "router",
            "false-router",
        ]
        wanted = dict.fromkeys(scraped, 1) | dict.fromkeys(past_limits, 0)
        await until_found(prometheus, f"count(up) >= {len(wanted)} and count(up == 1) >= {len(scraped)}")
        up = await prometheus.query('up{job="slicewise"}')
        kept = [labels for labels, _ in await prometheus.query('{__name__!~"up|scrape_.*",job=~".+"}')]

    assert sorted((labels["pod"], value) for labels, value in up) == sorted(wanted.items())
    assert {labels["pod"] for labels in kept} == set(scraped)
    assert [labels for labels in kept if {"victim", "theirs"} & set(labels.values())] == []
    names = {pod: {labels["__name__"] for labels in kept if labels["pod"] == pod} for pod in scraped}
    assert names["forger"] == {"slicewise_server_out_of_memory_total", "jobs"}
    assert names["false-router"] == {"slicewise_router_arrivals_total", "slicewise_router_missed_requests_total"}
    assert {labels.get("model_namespace") for labels in kept if "router" in labels["pod"]} == {"team"}


def test_a_router_with_five_hundred_services_and_fifty_rollouts_is_within_its_limits():
    def size(*revisions):
        meter = Meter("m" * 53)
        routed = [name * 63 for name in revisions]
        meter.track_revisions(routed, routed if len(routed) > 1 else [])
        meter.ejected_pods = dict.fromkeys(routed, 0)
        text = b"".join(family.text() for family in exposition.families("n" * 63, [meter]))
        return [line for line in text.splitlines(keepends=True) if not line.startswith(b"#")]

    lines = 450 * size("a") + 50 * size("a", "b")
    limits = scrape_jobs()["slicewise-router"]
    assert len(lines) < limits["sample_limit"]
    assert sum(map(len, lines)) < 1024 * int(limits["body_size_limit"].removesuffix("KB"))


async def test_your_prometheus_may_scrape_any_exporter_but_only_the_usual_ones_are_believed(tmp_path):
    # By the card that it reports: the labels of its target, and whether its own labels are honoured.
    exporters = {
        "nvidia": ({"namespace": "gpu-operator"}, False),
        "honoured": ({"namespace": "gke-managed-system"}, True),
        "static": ({}, False),
        "tenant": ({"namespace": "team"}, False),
        "honoured-tenant": ({"namespace": "team"}, True),
        "older-config": ({"kubernetes_namespace": "team"}, False),
    }
    flag = "--dcgm-namespace="
    arguments = operator_arguments(rendered(prometheus={"url": "http://prometheus.monitoring"}))
    usual = [each.removeprefix(flag) for each in arguments if each.startswith(flag)]
    async with AsyncExitStack() as stack:
        jobs = []
        for card, (labels, is_honoured) in exporters.items():
            written = "gpu-operator" if "tenant" in card else "team"
            text = f'DCGM_FI_DEV_GPU_TEMP{{UUID="{card}",namespace="{written}"}} 50\n'
            address = (await stack.enter_async_context(serving(page(text)))).removeprefix("http://")
            static = {"targets": [address], "labels": labels}
            jobs.append({"job_name": card, "honor_labels": is_honoured, "static_configs": [static]})
        url = await stack.enter_async_context(scraping(tmp_path, jobs))
        prometheus = stack.enter_context(closing(Prometheus(url, timeout=60)))
        await until_found(prometheus, f"count(DCGM_FI_DEV_GPU_TEMP) == {len(exporters)}")
        believed = DcgmExporters(prometheus, usual)
        assert await believed.query("DCGM_FI_DEV_GPU_TEMP") == []
        await believed.refresh()
        end = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=1)
        answers = await asyncio.gather(
            believed.query('avg_over_time(DCGM_FI_DEV_GPU_TEMP{GPU_I_ID=""}[1m])'),
            believed.query_range("max by (UUID) (DCGM_FI_DEV_GPU_TEMP)", end - timedelta(seconds=5), end, 1),
        )
    for answer in answers:
        assert {labels["UUID"] for labels, _ in answer} == {"nvidia", "honoured", "static"}


@pytest.mark.parametrize(
    ("namespace", "label", "is_found"),
    [
        ("gpu-operator", "app=nvidia-dcgm-exporter", True),
        ("nvidia-gpu-operator", "app=nvidia-dcgm-exporter", True),
        ("kube-system", "app.kubernetes.io/name=dcgm-exporter", True),
        ("gke-managed-system", "app.kubernetes.io/name=gke-managed-dcgm-exporter", True),
        ("default", "app=nvidia-dcgm-exporter", False),
        ("team", "app.kubernetes.io/name=gke-managed-dcgm-exporter", False),
    ],
)
def test_the_charts_prometheus_looks_for_exporters_only_in_the_usual_namespaces(namespace, label, is_found):
    searches = scrape_jobs()["dcgm-exporter"]["kubernetes_sd_configs"]
    assert all(each["namespaces"]["names"] for each in searches), "an empty list means every namespace"
    labels = [
        each["selectors"][0]["label"].split(",")[0] for each in searches if namespace in each["namespaces"]["names"]
    ]
    assert (label in labels) == is_found
