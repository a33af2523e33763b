import pytest

from slicewise.policy.observed import Load, Unknown
from tests.support.world import World


def targeted(**scaling):
    return World(scaling={"metrics": [{"type": "Concurrency", "target": 8}]} | scaling)


def busy(replicas, **scaling):
    world = targeted(**scaling)
    world.see(load=Load(8 * replicas, 100))
    while world.status.ready_replicas < replicas:
        world.start_pods()
    return world


def test_load_adds_replicas_and_says_why():
    world = targeted()
    world.see(load=Load(20, 100))
    assert world.replicas == 3
    assert world.events[-1].message == "from 1 to 3 replicas: 20.0 requests in flight, at 8 per replica"


def test_the_highest_count_of_several_metrics_wins():
    metrics = [{"type": "Concurrency", "target": 10}, {"type": "RequestRate", "target": 25}]
    world = World(scaling={"metrics": metrics})
    world.see(load=Load(15, 100))
    assert world.replicas == 4


def test_the_count_stays_within_its_bounds():
    world = targeted(minReplicas=2, maxReplicas=3)
    assert world.replicas == 2
    world.see(load=Load(1e300, 0))
    assert (world.replicas, world.condition("ScalingLimited")) == (3, ("True", "MaxReplicas"))
    world.edit(scaling={"maxReplicas": 1})
    assert world.replicas == 1


def test_a_little_over_the_target_changes_nothing():
    world = busy(4)
    world.see(load=Load(34, 100))
    assert world.replicas == 4


def test_pods_that_never_start_do_not_run_the_count_to_its_maximum():
    world = targeted(maxReplicas=100)
    world.see(load=Load(10_000, 0))
    world.tick(600)
    assert world.replicas == 5


def test_replicas_go_only_after_a_whole_quiet_window_and_only_to_its_peak():
    world = busy(6)
    world.see(load=Load(0, 0))
    world.tick(100)
    world.see(load=Load(20, 0))
    world.see(load=Load(0, 0))
    world.tick(199)
    assert world.replicas == 6
    world.tick(1)
    assert world.replicas == 3


def test_load_that_returns_restarts_the_window():
    world = busy(4)
    world.see(load=Load(0, 0))
    world.tick(299)
    world.see(load=Load(32, 0))
    world.see(load=Load(0, 0))
    world.tick(299)
    assert world.replicas == 4


def test_time_without_an_operator_does_not_count_as_quiet():
    world = busy(6)
    world.see(load=Load(0, 0))
    world.tick(10)
    world.see(watching_since=world.now.replace(hour=1))
    world.tick(3600 + 200)
    assert world.replicas == 6
    world.tick(100)
    assert world.replicas == 1


def test_unknown_load_holds_the_count_and_says_so():
    world = busy(4)
    world.see(load=Unknown("Prometheus is down"))
    world.tick(3600)
    assert world.replicas == 4
    assert world.condition("ScalingActive") == ("False", "MetricsUnknown")
    assert world.reasons.count("MetricsUnknown") == 1


def test_fixed_replicas_ignore_load_and_bounds():
    world = World(replicas=7, scaling={"maxReplicas": 2})
    world.see(load=Load(1000, 0))
    assert world.replicas == 7


def test_steady_load_causes_no_writes():
    world = busy(3)
    for concurrency in (17, 23.5, 25):
        world.see(load=Load(concurrency, 1))
        world.tick(60)
        assert not world.wrote


@pytest.mark.parametrize("kind", ["GPUUtilization", "GPUMemory", "Query"])
def test_a_reading_sets_the_count_and_holds_it_while_it_is_unknown(kind):
    metric = {"type": kind, "target": 70} | ({"query": "jobs"} if kind == "Query" else {})
    world = targeted(metrics=[metric, {"type": "QueueLength", "target": 5}])
    world.see(readings={kind: 200})
    assert world.replicas == 3
    world.see(readings={kind: Unknown("no samples")})
    world.tick(3600)
    assert (world.replicas, world.condition("ScalingActive")) == (3, ("False", "MetricsUnknown"))
    world.see(load=Load(0, 0, waiting=20))
    assert world.replicas == 4


def test_with_an_objective_too_the_higher_count_wins():
    world = World(slo={"latency": "1s"}, scaling={"metrics": [{"type": "RequestRate", "target": 1000}]})
    world.carry(45, 60)
    assert world.replicas >= 5
