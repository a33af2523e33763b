from slicewise.policy.autoscaling.signals import ServiceLoad
from slicewise.policy.observed import Unknown, WorkloadState
from tests.support.operator.scenario import Scenario, traffic

SLEEPY = {"minReplicas": 0, "idleAfter": "10s"}


def woken(**spec):
    scenario = Scenario(**{"scaling": SLEEPY} | spec)
    scenario.see(backlog=1)
    scenario.see(backlog=0)
    scenario.start_pods()
    return scenario


def asleep(**spec):
    scenario = woken(**spec)
    scenario.carry(0, 15)
    assert (scenario.replicas, scenario.condition("Ready")) == (0, ("True", "ScaledToZero"))
    return scenario


def test_the_idle_clock_starts_at_first_readiness():
    scenario = woken()
    scenario.set_pods(scenario.stable, 0)
    for _ in range(6):
        scenario.tick(5)
    scenario.set_pods(scenario.stable, 1)
    scenario.tick(9)
    assert scenario.replicas == 1
    scenario.tick(1)
    assert (scenario.replicas, scenario.events[-1].message) == (0, "from 1 to 0 replicas: no request for 10s")


def test_the_idle_clock_stops_while_a_request_is_in_flight():
    scenario = woken()
    scenario.see(load=ServiceLoad(1, 0))
    for _ in range(10):
        scenario.tick(5)
    assert scenario.replicas == 1


def test_a_held_request_wakes_it_at_once_and_it_stays_ready_meanwhile():
    scenario = asleep()
    scenario.see(backlog=1, load=Unknown("away"))
    assert scenario.replicas == 1
    assert scenario.condition("Ready")[0] == "True"
    assert "NotReady" not in scenario.reasons
    scenario.see(backlog=0, load=ServiceLoad(0, 0), workloads={scenario.stable.name: WorkloadState(1, 1)})
    scenario.tick(5)
    assert scenario.replicas == 1


def test_it_reaches_zero_after_a_restart_but_not_while_prometheus_is_away():
    scenario = woken()
    scenario.restart_operator()
    scenario.see(load=Unknown("away"))
    for _ in range(100):
        scenario.tick(5)
    assert scenario.replicas == 1
    scenario.carry(0, 15)
    assert scenario.replicas == 0


def test_a_new_version_of_a_sleeping_service_still_has_to_pass_as_a_canary():
    scenario = asleep()
    old = scenario.stable.name
    scenario.push("broken")
    assert scenario.stable.name == old
    assert scenario.canary.replicas == 0
    assert scenario.status.rollout.step == 0
    scenario.see(backlog=1)
    scenario.start_pods()
    scenario.measure(traffic(ok=900), traffic(failed=100))
    assert (scenario.stable.name, scenario.status.rollout.phase) == (old, "RolledBack")


def test_a_query_wakes_it_and_keeps_it_awake():
    scenario = Scenario(scaling=SLEEPY | {"metrics": [{"type": "Query", "query": "jobs", "target": 10}]})
    scenario.see(readings={"Query": 0})
    scenario.carry(0, 15)
    assert scenario.replicas == 0
    scenario.see(readings={"Query": 3})
    scenario.carry(0, 60)
    assert scenario.replicas == 1


def test_a_busy_service_is_not_idle_however_short_the_wait():
    scenario = woken()
    scenario.carry(5, 5)
    scenario.edit(scaling=SLEEPY | {"idleAfter": "0s"})
    scenario.carry(5, 60)
    assert "ScaledDown" not in scenario.reasons


def test_prometheus_wakes_it_if_no_router_does():
    scenario = asleep()
    scenario.carry(5, 5)
    assert scenario.replicas == 1


def test_a_rollouts_deadline_does_not_run_while_it_sleeps():
    scenario = asleep(rollout={"onInconclusive": "Rollback"})
    scenario.push("next")
    scenario.tick(86400)
    scenario.see(backlog=1)
    scenario.tick(60)
    assert (scenario.status.rollout.phase, scenario.canary.replicas) == ("Progressing", 1)


def test_a_new_service_that_may_sleep_starts_no_pod():
    scenario = Scenario(scaling=SLEEPY)
    assert (scenario.replicas, scenario.condition("Ready")) == (0, ("True", "ScaledToZero"))


def asleep_with_known_capacity():
    scenario = woken(slo={"latency": "1s"}, scaling=SLEEPY | {"scaleDownAfter": "10s"})
    scenario.carry(5, 30, capacity=10)
    scenario.carry(0, 60)
    assert scenario.replicas == 0
    return scenario


def test_a_burst_at_zero_gets_all_its_replicas_at_once():
    scenario = asleep_with_known_capacity()
    scenario.see(backlog=300)
    assert scenario.replicas == 5  # At 10 requests/s each, within a tenth of the cold start of 60 s.


def test_requests_that_trickle_in_during_a_long_wake_up_get_what_their_rate_needs():
    scenario = asleep_with_known_capacity()
    for second in range(1, 120):
        scenario.see(backlog=15 * second)
        scenario.tick(1)
    assert scenario.replicas == 2
