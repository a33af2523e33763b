from slicewise.policy.observed import Load, Unknown, Workload
from tests.support.world import World, traffic

SLEEPY = {"minReplicas": 0, "idleAfter": "10s"}


def asleep(**spec):
    world = World(**{"scaling": SLEEPY} | spec)
    world.carry(0, 15)
    assert (world.replicas, world.condition("Ready")) == (0, ("True", "ScaledToZero"))
    return world


def test_the_idle_clock_starts_at_first_readiness():
    world = World(scaling=SLEEPY)
    world.set_pods(world.stable, 0)
    for _ in range(6):
        world.tick(5)
    world.set_pods(world.stable, 1)
    world.tick(9)
    assert world.replicas == 1
    world.tick(1)
    assert (world.replicas, world.events[-1].message) == (0, "from 1 to 0 replicas: no request for 10s")


def test_the_idle_clock_stops_while_a_request_is_in_flight():
    world = World(scaling=SLEEPY)
    world.see(load=Load(1, 0))
    for _ in range(10):
        world.tick(5)
    assert world.replicas == 1


def test_a_held_request_wakes_it_at_once_and_it_stays_ready_meanwhile():
    world = asleep()
    world.see(backlog=1, load=Unknown("away"))
    assert (world.replicas, world.condition("Ready")[0], "NotReady" in world.reasons) == (1, "True", False)
    world.see(backlog=0, load=Load(0, 0), workloads={world.stable.name: Workload(1, 1)})
    world.tick(5)
    assert world.replicas == 1


def test_it_reaches_zero_after_a_restart_but_not_while_prometheus_is_away():
    world = World(scaling=SLEEPY)
    world.restart_operator()
    world.see(load=Unknown("away"))
    for _ in range(100):
        world.tick(5)
    assert world.replicas == 1
    world.carry(0, 15)
    assert world.replicas == 0


def test_a_new_version_of_a_sleeping_service_still_has_to_pass_as_a_canary():
    world = asleep()
    old = world.stable.name
    world.push("broken")
    assert (world.stable.name, world.canary.replicas, world.status.rollout.step) == (old, 0, 0)
    world.see(backlog=1)
    world.start_pods()
    world.measure(traffic(ok=900), traffic(failed=100))
    assert (world.stable.name, world.status.rollout.phase) == (old, "RolledBack")


def test_a_query_wakes_it_and_keeps_it_awake():
    world = World(scaling=SLEEPY | {"metrics": [{"type": "Query", "query": "jobs", "target": 10}]})
    world.see(readings={"Query": 0})
    world.carry(0, 15)
    assert world.replicas == 0
    world.see(readings={"Query": 3})
    world.carry(0, 60)
    assert world.replicas == 1


def test_a_busy_service_is_not_idle_however_short_the_wait():
    world = World(scaling=SLEEPY)
    world.carry(5, 5)
    world.edit(scaling=SLEEPY | {"idleAfter": "0s"})
    world.carry(5, 60)
    assert "ScaledDown" not in world.reasons


def test_prometheus_wakes_it_if_no_router_does():
    world = asleep()
    world.carry(5, 5)
    assert world.replicas == 1


def test_a_rollouts_deadline_does_not_run_while_it_sleeps():
    world = asleep(rollout={"onInconclusive": "Rollback"})
    world.push("next")
    world.tick(86400)
    world.see(backlog=1)
    world.tick(60)
    assert (world.status.rollout.phase, world.canary.replicas) == ("Progressing", 1)
