"""Scaling with nothing set but the objective."""

import re
from dataclasses import replace

import pytest

from slicewise.policy.observed import Load, Problem, Severity, Unknown, Work
from tests.support.world import World


def serving(rate=0, seconds=900, **spec):
    world = World(**{"slo": {"latency": "1s", "percentile": 99}, "scaling": {"maxReplicas": 50}} | spec)
    world.carry(rate, seconds)
    return world


@pytest.mark.parametrize("spec", [{}, {"slo": None}], ids=["objective", "none"])
def test_it_learns_the_capacity_and_explains_the_count(spec):
    world = serving(55, **spec)
    assert (world.replicas, world.stable.capacity) == (6, 10)
    assert re.fullmatch(
        r"from \d+ to 6 replicas: 55 requests/s expected in 60 s, 10 each, 9% headroom", world.events[-1].message
    )


def test_refused_requests_are_demand():
    assert serving(200, seconds=60).replicas >= 20


def test_bursts_get_more_headroom_than_the_same_rate_spread_evenly():
    world = serving(seconds=0)
    world.carry(20, 900, burst_rate=100)
    assert (world.replicas, serving(20).replicas) == (5, 3)


def test_steady_traffic_settles_and_then_causes_no_writes():
    world = serving(55, seconds=1800)
    before = world.status
    for rate in (52, 58, 54):
        world.carry(rate, 120)
    assert world.status == before


def test_misses_that_no_overload_explains_lower_the_capacity_until_they_stop():
    world = serving(55)
    world.carry(55, 90, missed=5)
    assert world.replicas >= 9
    assert world.status.scaling.learned.efficiency < 0.75
    world.carry(55, 3600)
    assert world.replicas == 6


def test_a_model_that_is_too_slow_alone_is_said_to_be_and_gets_no_more_replicas():
    world = serving(5)
    world.carry(5, 1800, too_slow=5)
    assert (world.replicas, world.condition("ScalingLimited")) == (1, ("True", "ObjectiveUnreachable"))
    assert world.reasons.count("ObjectiveUnreachable") == 1
    world.carry(5, 600)
    assert "ScalingLimited" not in [each.type for each in world.status.conditions]


def test_with_no_free_gpu_it_says_so_and_asks_for_no_more():
    world = serving(25)
    world.set_pods(world.stable, 2, Problem("WaitingForGPU", "all taken", Severity.PASSING))
    for _ in range(100):
        world.observed = replace(world.observed, load=replace(world.observed.load, arrivals=400), backlog=1000)
        world.tick(5)
    assert (world.replicas, world.condition("ScalingLimited")) == (3, ("True", "NoFreeGPU"))


def test_a_lasting_backlog_doubles_the_count_even_while_prometheus_is_away():
    world = serving(25)
    world.see(load=Unknown("away"), backlog=500)
    world.tick(5)
    assert (world.replicas, "500 requests are overdue" in world.status.scaling.reason) == (6, True)


def test_what_was_learned_survives_a_restart_and_a_lull_just_then_removes_nothing():
    world = serving(55)
    world.see(workloads={world.stable.name: replace(world.observed.workload(world.stable.name), start_seconds=(42,))})
    learned = world.status.scaling.learned
    world.set_pods(world.stable, 6)
    world.restart_operator()
    world.carry(0, 295)
    assert (world.replicas, world.status.scaling.learned, world.stable.capacity) == (6, learned, 10)
    world.carry(0, 15)
    assert world.replicas == 1
    world.see(load=Load(0, 80, arrivals=800))
    world.tick(5)
    assert "expected in 42 s, 10 each" in world.status.scaling.reason


def test_a_new_revision_starts_from_the_capacity_of_the_old():
    world = serving(55, rollout={"strategy": "Immediate"})
    world.push("next")
    world.start_pods()
    world.tick(5)
    assert (world.status.rollout.phase, world.replicas) == ("Promoted", 6)


def test_scale_down_after_shortens_every_memory():
    world = serving(55, scaling={"maxReplicas": 50, "scaleDownAfter": "10s"})
    world.carry(0, 30)
    assert world.replicas == 1


def test_scale_down_after_holds_the_count_for_that_long():
    world = serving(55, scaling={"maxReplicas": 50, "scaleDownAfter": "10m"})
    world.carry(5, 590)
    assert world.replicas >= 6
    world.carry(5, 300)
    assert world.replicas < 6


def test_a_canary_with_no_place_does_not_hold_stable_back():
    world = serving(5)
    world.push("huge")
    world.set_pods(world.canary, 0, Problem("ProfileNotOffered", "no such slice"))
    world.observed = replace(world.observed, load=replace(world.observed.load, arrivals=60))
    world.tick(5)
    assert world.replicas > 1


@pytest.mark.parametrize(("work", "objective", "gap"), [(8, "10s", 60), (30, None, 120)])
def test_one_replica_does_for_a_slow_model_with_rare_requests(work, objective, gap):
    world, counts = serving(seconds=0, slo=objective and {"latency": objective}), []
    for second in range(0, 3600, 5):
        arrivals, served = (0.2 * (second % gap == at) for at in (0, work // 5 * 5))
        revisions = {world.stable.name: Work(served, served * work, served * work)}
        world.carry(arrivals, 5, burst_rate=1 if objective else 4, missed=0, revisions=revisions)
        counts.append(world.replicas)
    assert set(counts[300:]) == {1}
