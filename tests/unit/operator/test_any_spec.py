"""Whatever a user writes is refused with a reason, or is carried out without a crash and without escaping."""

import asyncio
import json
import re

import promql_parser
import yaml
from hypothesis import example, given
from hypothesis import strategies as st
from typer.testing import CliRunner

from slicewise.api import names
from slicewise.api.template import Template
from slicewise.cli.main import app
from slicewise.controller.metrics.measurements import MetricsRequest
from slicewise.controller.metrics.user_queries import UserQueries
from slicewise.controller.runtime.available_gpus import AvailableGpus
from slicewise.policy.gpu.devices import problems
from slicewise.policy.gpu.devices.inventory import GpuSupply
from slicewise.router.admission.table import RoutingTable
from slicewise.workloads import gateway, router
from slicewise.workloads.deployment import DeploymentWorkload
from tests.support.fuzzing import arbitrary, specs
from tests.support.operator import gpu_nodes
from tests.support.operator.manifests import VALID, manifest, pool
from tests.support.operator.scenario import Scenario, traffic
from tests.support.servers.router import pod

LABEL_VALUE = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
FLAG = re.compile(r"--([a-z][-a-z]*)(=[-\w./:]+)?")
SETTINGS = router.RouterSettings("router:1")

MANIFESTS = (
    st.sampled_from(list(VALID.values()))
    | specs.nearly_valid().map(lambda spec: manifest(**spec))
    | specs.nearly_valid(names.POOL_KIND).map(lambda spec: pool(**spec))
)
POD = yaml.safe_dump(manifest()).encode() + b"  pod: "
YAML_PIECES = [b"&a [*a]", b"&a {a: *a}", b"!!set {a}", b"!!binary aGk=", b".nan", b"? [a]\n", b"<<: ", b"---\n", b"\t"]
FILES = (
    (arbitrary.damaged(MANIFESTS) | arbitrary.JSON).map(lambda document: json.dumps(document).encode())
    | arbitrary.spliced(st.sampled_from([yaml.safe_dump(each).encode() for each in VALID.values()]), YAML_PIECES)
    | st.binary()
)
NAMES = st.sampled_from(["m", "0", "a.b", "a" * 63, "a" * 53 + ".b"])
FLEETS = st.sampled_from([[], [gpu_nodes.MIXED, gpu_nodes.WHOLE_H100], [gpu_nodes.SINGLE, gpu_nodes.GKE, gpu_nodes.L4]])


@arbitrary.effort(150)
@given(FILES)
@example(POD + b"{affinity: &a {a: *a}}")
@example(POD + b"{labels: {a: 0x%b}}" % (b"f" * 5000))
def test_validate_gives_a_verdict_on_any_file(content):
    result = CliRunner().invoke(app, ["validate", "-"], input=content, catch_exceptions=False)
    assert (result.exit_code, bool(result.stderr)) in ((0, False), (1, True))


@arbitrary.effort(60)
@given(NAMES, specs.valid(), specs.valid(), FLEETS, st.sampled_from([0, 5, 1e6]))
def test_any_valid_spec_is_planned_built_measured_and_routed(name, first, second, nodes, rate):
    async def carry_out():
        table = RoutingTable("team", "router")
        for scenario in life(name, first, second, nodes, rate):
            service = scenario.service.model_copy(update={"status": scenario.status})
            service = service.model_copy(update={"metadata": service.metadata.model_copy(update={"namespace": "team"})})
            # As the API server stores it, with the defaults filled in.
            body = service.model_dump(mode="json", by_alias=True, exclude_none=True)
            check_objects(service, scenario.observed.environment.offers)
            await check_queries(service)
            check_route(table, body)

    asyncio.run(carry_out())


def life(name, first, second, nodes, rate):
    offers = AvailableGpus(None, lambda: GpuSupply(nodes, ["whole"]))
    offers.refresh()
    scenario = Scenario(offers.to(Template.model_validate(first).pod), name=name, **first)
    scenario.carry(rate, seconds=15)
    yield scenario
    scenario.spec = {"name": name}
    scenario.change(offers=offers.to(Template.model_validate(second).pod))
    scenario.edit(**second)
    for _ in range(2):
        scenario.start_pods()
        scenario.see(readings=dict.fromkeys(("Query", "GPUUtilization", "GPUMemory"), rate))
        scenario.carry(rate, seconds=10)
        scenario.measure(traffic(9000), traffic(1000, agreed=1000))
        yield scenario
        scenario.tick(3600)
    scenario.restart_operator()
    scenario.see(backlog=3)
    yield scenario


def check_objects(service, offers):
    for revision in service.status.revisions:
        template = Template.model_validate(revision.template)
        problems.refusal(template, offers)
        deployment = DeploymentWorkload().build(service.metadata, revision)
        json.dumps(deployment, allow_nan=False)
        labels, made = deployment["metadata"]["labels"], deployment["spec"]["template"]
        assert all(map(LABEL_VALUE.fullmatch, labels.values()))
        assert made["metadata"]["labels"].items() >= labels.items()
        if template.runs_bundled_server:
            (container,) = made["spec"]["containers"]
            _, uri, *flags = container["args"]
            assert (container["command"], bool(re.match(r"\w+://", uri))) == (["slicewise-server"], True)
            known = [FLAG.fullmatch(flag)[1] for flag in flags]
            assert "evil" not in known
            assert len(known) == len(set(known))
    if published := service.spec.traffic.gateway:
        for rule in gateway.route(service.metadata, published, SETTINGS)["spec"]["rules"]:
            (header,) = rule["filters"][0]["requestHeaderModifier"]["set"]
            assert re.fullmatch(r"[-a-z0-9./]+", header["value"])


class Prometheus:
    """It checks that every selector of what it is asked keeps to the namespace."""

    async def query(self, promql, *_):
        def check(node):
            if isinstance(node, promql_parser.VectorSelector):
                found = [(each.name, each.op, each.value) for each in node.matchers.matchers]
                assert ("namespace", promql_parser.MatchOp.Equal, "team") in found, promql

        promql_parser.transform(promql_parser.parse(promql), post_visit=check)
        return []


async def check_queries(service):
    wanted = MetricsRequest.of([service])
    gates = [query for trial in wanted.canary_steps.values() for query in trial.queries.values()]
    for query in (*wanted.queries.values(), *(each.replace("$window", "1m") for each in gates)):
        await UserQueries(Prometheus()).read({service.key: query})


def check_route(table, body):
    listed = [each["name"] for each in body["status"]["revisions"]]
    table.rebuild([body], [pod(each, "127.1.0.1", {names.REVISION_LABEL: each}) for each in listed])
    (route,) = table.routes.values()
    assert route.is_readable
    assert float(route.objective_header) >= 0
    assert re.fullmatch(rb"[-\w]+", route.backend.split.sticky_header)
    route.meter.demand.record_arrival(1e9)
    for headers in ({}, {route.backend.split.sticky_header: b"user"}):
        assert route.backend.split.choose(headers)[0].pick().revision in listed
