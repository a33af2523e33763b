"""Runs our health check for Argo CD on statuses that the operator's policy makes."""

import pytest
import yaml
from lupa.lua51 import LuaRuntime

from slicewise.api import names
from slicewise.kube.client import GPU_POOLS
from slicewise.policy.observed import Problem, Severity
from tests.support.operator.gpu_cluster import SEVEN, GpuCluster
from tests.support.operator.scenario import Scenario, live_canary, pass_step
from tests.support.paths import ROOT

SETTINGS = yaml.safe_load((ROOT / "examples/gitops/argocd/health.patch.yaml").read_text())["data"]


def assess(kind, resource):
    """Argo CD runs Lua 5.1, without these libraries."""
    lua = LuaRuntime()
    lua.execute("string, math, io, os, debug, coroutine = nil; getmetatable('').__index = nil")
    lua.globals().obj = lua.table_from(resource, recursive=True)
    return lua.execute(SETTINGS[f"resource.customizations.health.{names.GROUP}_{kind}"])


def of(scenario, edits=0):
    return assess(
        names.KIND, {"metadata": {"generation": scenario.generation + edits}, "status": scenario.status.wire()}
    )


@pytest.mark.parametrize("status", [{}, {"status": {"observedGeneration": -1}}])
@pytest.mark.parametrize("kind", [names.KIND, names.POOL_KIND])
def test_what_the_operator_has_not_seen_is_progressing(kind, status):
    assert assess(kind, {"metadata": {"generation": 1}} | status).status == "Progressing"


@pytest.mark.parametrize("spec", [{}, {"replicas": 3}, {"replicas": 0}])
def test_a_settled_service_is_healthy_until_it_is_edited(spec):
    scenario = Scenario(**spec)
    assert (of(scenario).status, of(scenario, edits=1).status) == ("Healthy", "Progressing")


def test_a_canary_is_progressing_then_suspended_for_approval_then_healthy():
    scenario = live_canary(rollout={"steps": [{"percent": 10, "approval": True}]})
    assert of(scenario).status == "Progressing"
    pass_step(scenario)
    assert (of(scenario).status, of(scenario).message.partition(":")[0]) == ("Suspended", "AwaitingApproval")
    scenario.command("promote")
    scenario.start_pods()
    scenario.see(routed=frozenset())
    scenario.tick(200)
    assert (scenario.rollout.phase, of(scenario).status) == ("Promoted", "Healthy")


def test_a_rollback_is_degraded_until_the_commit_is_reverted():
    scenario = live_canary()
    scenario.command("abort")
    scenario.tick(200)
    assert (of(scenario).status, of(scenario).message.partition(":")[0]) == ("Degraded", "RolledBack")
    scenario.push("name")
    assert of(scenario).status == "Healthy"


def test_a_rollout_past_its_deadline_is_degraded():
    scenario = live_canary()
    scenario.tick(3600)
    assert (scenario.rollout.phase, of(scenario).status) == ("Paused", "Degraded")


def test_a_model_that_cannot_start_is_degraded():
    scenario = Scenario()
    scenario.set_pods(scenario.stable, 0)
    assert of(scenario).status == "Progressing"
    scenario.set_pods(scenario.stable, 0, Problem("ServerFailed", "no such model", Severity.FATAL))
    assert (of(scenario).status, "no such model" in of(scenario).message) == ("Degraded", True)


def test_a_sleeping_service_is_healthy_and_its_next_version_is_suspended():
    scenario = Scenario(scaling={"minReplicas": 0})
    scenario.see(backlog=1)
    scenario.see(backlog=0)
    scenario.start_pods()
    scenario.carry(0, 900)
    assert (scenario.replicas, of(scenario).status) == (0, "Healthy")
    scenario.push("b")
    assert of(scenario).status == "Suspended"


async def test_a_pool_is_progressing_while_it_cuts_and_degraded_if_refused():
    cluster = await GpuCluster((SEVEN,)).want("small", "1g.10gb", 0).settle()

    def health(place=0):
        return assess(names.POOL_KIND, cluster.api.all(GPU_POOLS)[place]).status

    await cluster.run(5)
    assert health() == "Healthy"
    assert await cluster.want("large", "7g.80gb").run(300, lambda: health() == "Progressing")
    assert await cluster.run(600, lambda: health() == "Healthy")
    cluster.add_pool("newer")
    await cluster.run(10)
    assert health(1) == "Degraded"
