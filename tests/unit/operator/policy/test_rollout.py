import pytest

from slicewise.policy.observed import Problem, Severity, Unknown
from tests.support.world import World, traffic


def live_canary(**spec):
    world = World(**spec)
    world.push("b")
    world.start_pods()
    return world


def pass_step(world):
    world.measure(traffic(500), traffic(100))
    world.tick(60)
    world.start_pods()


def shares(world):
    return [(revision.template["model"]["uri"][9:], revision.percent) for revision in world.status.revisions]


def test_a_good_canary_walks_its_steps_and_is_promoted():
    world = World()
    world.push("b")
    assert shares(world) == [("name", 100), ("b", 0)]
    assert world.condition("Ready") == ("True", "RollingOut")
    world.start_pods()
    assert shares(world) == [("name", 90), ("b", 10)]
    pass_step(world)
    assert shares(world) == [("name", 50), ("b", 50)]
    pass_step(world)
    assert shares(world) == [("b", 100)]
    assert world.reasons[1:] == ["RolloutStarted", "RolloutStep", "RolloutStep", "Promoted"]


def test_a_step_lasts_its_hold_however_good_the_evidence():
    world = live_canary()
    world.measure(traffic(5000), traffic(1000))
    world.tick(59)
    assert world.canary.percent == 10


def test_traffic_moves_only_once_the_canary_has_pods_for_it():
    world = live_canary(replicas=10)
    assert (world.canary.replicas, world.stable.replicas) == (1, 10)
    world.measure(traffic(500), traffic(100))
    world.tick(60)
    assert (world.canary.replicas, world.canary.percent) == (5, 10)
    world.start_pods()
    world.measure(traffic(500), traffic(500))
    world.tick(60)
    assert (world.canary.replicas, world.canary.percent) == (10, 50)


def test_clear_harm_rolls_back_at_once_and_stalls():
    world = live_canary()
    world.measure(traffic(200), traffic(failed=20))
    assert shares(world) == [("name", 100)]
    assert world.condition("Stalled") == ("True", "RolledBack")
    assert world.condition("Ready")[0] == "True"


def test_a_failed_revision_is_tried_again_only_after_a_revert():
    world = live_canary()
    world.measure(traffic(200), traffic(failed=20))
    world.push("b")
    assert world.canary is None
    world.push("name")
    assert world.condition("Stalled")[0] == "False"
    world.push("b")
    assert world.canary is not None


def test_a_newer_push_replaces_the_canary_and_stable_stays():
    world = live_canary()
    abandoned = world.canary.name
    world.push("c")
    assert shares(world) == [("name", 100), ("c", 0)]
    assert [entry.name for entry in world.status.draining] == [abandoned]


@pytest.mark.parametrize("requests", [0, 3])
def test_too_few_requests_wait_and_say_so(requests):
    world = live_canary()
    world.measure(traffic(500), traffic(requests))
    world.tick(600)
    assert world.canary.percent == 10
    assert f"each side needs 50 successful requests; the canary has {requests}" in world.status.rollout.message


@pytest.mark.parametrize(
    ("choice", "canary", "phase"),
    [
        ("Hold", traffic(3), "Paused"),
        ("Rollback", traffic(3), "RolledBack"),
        ("Promote", traffic(3), "Promoted"),
        ("Promote", traffic(failed=1), "Paused"),
    ],
)
def test_the_deadline_does_what_was_chosen(choice, canary, phase):
    world = live_canary(rollout={"onInconclusive": choice, "steps": [{"percent": 10}]})
    world.measure(traffic(3), canary)
    world.tick(1921)
    assert world.status.rollout.phase == phase


def test_nothing_is_promoted_without_prometheus():
    world = live_canary(rollout={"onInconclusive": "Promote"})
    world.see(traffic=Unknown("down"))
    world.tick(1921)
    assert world.condition("Stalled") == ("True", "RolloutPaused")


def test_a_paused_rollout_goes_on_when_evidence_comes():
    world = live_canary()
    world.tick(1921)
    world.measure(traffic(500), traffic(100))
    assert (world.status.rollout.phase, world.canary.percent) == ("Progressing", 50)


def test_a_canary_that_keeps_crashing_is_rolled_back():
    world = World()
    world.push("b")
    world.set_pods(world.canary, 0, Problem("ServerFailed", "no such model", Severity.FATAL))
    assert (world.status.rollout.phase, world.status.rollout.message) == ("RolledBack", "no such model")


def test_a_canary_with_no_gpu_says_so():
    world = World()
    world.push("b")
    world.set_pods(world.canary, 0, Problem("WaitingForGPU", "waiting for a free GPU", Severity.PASSING))
    assert world.condition("Reconciling") == ("True", "WaitingForGPU")


def test_a_revision_with_no_working_predecessor_goes_straight_in():
    world = World()
    world.set_pods(world.stable, 0, Problem("ImagePullFailed", ""))
    world.push("b")
    assert shares(world) == [("b", 100)]
    world.push("c")
    assert shares(world) == [("c", 100)]


def test_a_stable_that_is_only_between_pods_is_kept():
    world = World()
    world.set_pods(world.stable, 0)
    world.push("b")
    assert shares(world) == [("name", 100), ("b", 0)]


def test_a_ready_canary_takes_over_from_a_stable_that_has_died():
    world = live_canary()
    world.set_pods(world.stable, 0, Problem("OutOfMemory", "", Severity.FATAL))
    assert shares(world) == [("b", 100)]


@pytest.mark.parametrize("later", [traffic(980, failed=20), None])
def test_doubt_that_arises_while_the_canary_grows_holds_its_promotion(later):
    world = live_canary(replicas=4, rollout={"steps": [{"percent": 10}]})
    world.measure(traffic(500), traffic(100))
    world.tick(60)
    world.see(traffic={world.stable.name: traffic(1000), world.canary.name: later} if later else Unknown("down"))
    world.start_pods()
    assert world.status.rollout.phase == "Progressing"


def test_long_holds_do_not_use_up_the_deadline():
    steps = [{"percent": 10, "hold": "1h"}, {"percent": 50}]
    world = live_canary(replicas=4, rollout={"steps": steps, "onInconclusive": "Rollback"})
    world.measure(traffic(500), traffic(100))
    world.tick(3600)
    assert (world.status.rollout.phase, world.canary.replicas) == ("Progressing", 2)


def test_immediate_switches_once_all_new_pods_are_ready():
    world = World(replicas=2, rollout={"strategy": "Immediate"})
    world.push("b")
    world.set_pods(world.canary, 1)
    assert shares(world) == [("name", 100), ("b", 0)]
    world.start_pods()
    assert shares(world) == [("b", 100)]


def test_steps_may_be_shortened_in_the_middle_of_a_rollout():
    world = live_canary()
    pass_step(world)
    world.edit(rollout={"steps": [{"percent": 20}]})
    assert world.canary.percent == 20
    pass_step(world)
    assert shares(world) == [("b", 100)]


def test_a_new_default_image_is_only_for_new_revisions():
    world = World()
    world.see(default_image="server:2")
    assert not world.wrote
    world.push("b")
    assert (world.stable.image, world.canary.image) == ("server:1", "server:2")
