import numpy as np
import pytest

from slicewise.policy.observed import Evidence, Problem, Severity, Unknown
from tests.support.world import World, live_canary, pass_step, traffic


def test_a_good_canary_walks_its_steps_and_is_promoted():
    world = World()
    world.push("b")
    assert world.shares == [("name", 100), ("b", 0)]
    assert world.condition("Ready") == ("True", "RollingOut")
    world.start_pods()
    assert world.shares == [("name", 90), ("b", 10)]
    pass_step(world)
    assert world.shares == [("name", 50), ("b", 50)]
    pass_step(world)
    assert world.shares == [("b", 100)]
    assert world.reasons[1:] == ["RolloutStarted", "RolloutStep", "RolloutStep", "Promoted"]


def test_a_step_lasts_its_hold_however_good_the_evidence():
    world = live_canary()
    world.measure(traffic(5000), traffic(1000))
    world.tick(59)
    assert world.canary.percent == 10


def test_traffic_moves_only_once_the_canary_has_pods_for_it():
    world = live_canary(replicas=10)
    assert (world.canary.replicas, world.stable.replicas) == (1, 10)
    world.measure(traffic(9000), traffic(1000))
    world.tick(60)
    assert (world.canary.replicas, world.canary.percent) == (5, 10)
    world.start_pods()
    world.measure(traffic(1000), traffic(1000))
    world.tick(60)
    assert (world.canary.replicas, world.canary.percent) == (10, 50)


def test_clear_harm_rolls_back_at_once_and_stalls():
    world = live_canary()
    world.measure(traffic(200), traffic(failed=20))
    assert world.shares == [("name", 100)]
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
    assert world.shares == [("name", 100), ("c", 0)]
    assert [entry.name for entry in world.status.draining] == [abandoned]


@pytest.mark.parametrize("requests", [0, 3])
def test_too_few_requests_wait_and_say_so(requests):
    world = live_canary()
    world.measure(traffic(500), traffic(requests))
    world.tick(600)
    assert world.canary.percent == 10
    assert (world.rollout.awaiting, {gate.verdict for gate in world.rollout.gates}) == ("Evidence", {"Unknown"})
    assert ("more requests should tell" if requests else "the canary has had 0 requests") in world.rollout.message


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
    assert world.rollout.phase == phase


def test_nothing_is_promoted_without_prometheus():
    world = live_canary(rollout={"onInconclusive": "Promote"})
    world.see(evidence=Unknown("down"))
    world.tick(1921)
    assert world.condition("Stalled") == ("True", "RolloutPaused")


def test_a_paused_rollout_goes_on_when_evidence_comes():
    world = live_canary()
    world.tick(1921)
    world.measure(traffic(9000), traffic(1000))
    assert (world.rollout.phase, world.canary.percent) == ("Progressing", 50)


def test_a_canary_that_keeps_crashing_is_rolled_back():
    world = World()
    world.push("b")
    world.set_pods(world.canary, 0, Problem("ServerFailed", "no such model", Severity.FATAL))
    assert (world.rollout.phase, world.rollout.message) == ("RolledBack", "no such model")


def test_a_canary_with_no_gpu_says_so():
    world = World()
    world.push("b")
    world.set_pods(world.canary, 0, Problem("WaitingForGPU", "waiting for a free GPU", Severity.PASSING))
    assert world.condition("Reconciling") == ("True", "WaitingForGPU")


def test_a_revision_with_no_working_predecessor_goes_straight_in():
    world = World()
    world.set_pods(world.stable, 0, Problem("ImagePullFailed", ""))
    world.push("b")
    assert world.shares == [("b", 100)]
    world.push("c")
    assert world.shares == [("c", 100)]


def test_a_stable_that_is_only_between_pods_is_kept():
    world = World()
    world.set_pods(world.stable, 0)
    world.push("b")
    assert world.shares == [("name", 100), ("b", 0)]


def test_a_ready_canary_takes_over_from_a_stable_that_has_died():
    world = live_canary()
    world.set_pods(world.stable, 0, Problem("OutOfMemory", "", Severity.FATAL))
    assert world.shares == [("b", 100)]


@pytest.mark.parametrize("later", [traffic(985, failed=15), None])
def test_doubt_that_arises_while_the_canary_grows_holds_its_promotion(later):
    world = live_canary(replicas=4, rollout={"steps": [{"percent": 10}]})
    world.measure(traffic(9000), traffic(1000))
    world.tick(60)
    world.see(evidence=Evidence(traffic(1000), later) if later else Unknown("down"))
    world.start_pods()
    assert world.rollout.phase == "Progressing"


def test_long_holds_do_not_use_up_the_deadline():
    steps = [{"percent": 10, "hold": "1h"}, {"percent": 50}]
    world = live_canary(replicas=4, rollout={"steps": steps, "onInconclusive": "Rollback"})
    world.measure(traffic(9000), traffic(1000))
    world.tick(3600)
    assert (world.rollout.phase, world.canary.replicas) == ("Progressing", 2)


def test_immediate_switches_once_all_new_pods_are_ready():
    world = World(replicas=2, rollout={"strategy": "Immediate"})
    world.push("b")
    world.set_pods(world.canary, 1)
    assert world.shares == [("name", 100), ("b", 0)]
    world.start_pods()
    assert world.shares == [("b", 100)]


def test_steps_may_be_shortened_in_the_middle_of_a_rollout():
    world = live_canary()
    pass_step(world)
    world.edit(rollout={"steps": [{"percent": 20}]})
    assert world.canary.percent == 20
    pass_step(world)
    assert world.shares == [("b", 100)]


def test_a_new_default_image_is_only_for_new_revisions():
    world = World()
    world.see(default_image="server:2")
    assert not world.wrote
    world.push("b")
    assert (world.stable.image, world.canary.image) == ("server:1", "server:2")


def in_shadow(**rollout):
    return live_canary(rollout={"shadow": {"percent": 30}} | rollout)


def test_no_user_meets_a_canary_until_its_answers_are_shown_to_agree():
    world = in_shadow()
    world.measure(traffic(500), traffic(agreed=100))
    assert (world.rollout.phase, world.canary.percent, world.canary.mirror_percent) == ("Shadowing", 0, 30)
    assert world.rollout.shadow.low < 0.98 < world.rollout.shadow.high == 1
    world.measure(traffic(500), traffic(agreed=100 + world.rollout.shadow.more_needed))
    assert (world.rollout.phase, world.canary.percent, world.canary.mirror_percent) == ("Progressing", 10, None)


def test_wrong_answers_end_a_rollout_in_shadow():
    world = in_shadow()
    world.measure(traffic(500), traffic(disagreed=15))
    assert world.shares == [("name", 100)]
    assert "in shadow, 0.0% of 15 answers agree" in world.rollout.message


def test_shadow_also_guards_an_immediate_rollout():
    world = in_shadow(strategy="Immediate")
    assert world.shares == [("name", 100), ("b", 0)]
    world.measure(traffic(500), traffic(agreed=500))
    assert world.shares == [("b", 100)]


def test_a_shadow_that_is_past_its_deadline_goes_on_mirroring():
    world = in_shadow()
    world.tick(1921)
    assert (world.rollout.phase, world.canary.mirror_percent) == ("Paused", 30)


def test_a_misspelt_metric_is_never_promoted_whatever_the_deadline_says():
    gates = {"queries": [{"name": "drift", "query": 'drfit{pod=~"$revision.*"}', "maxIncrease": 1}]}
    world = live_canary(rollout={"gates": gates, "onInconclusive": "Promote"})
    world.measure(traffic(9000), traffic(1000), readings={"drift": Unknown("the query gives 0 series")})
    world.tick(1921)
    assert (world.rollout.phase, world.canary.percent) == ("Paused", 10)
    assert "query/drift: unknown, since the query gives 0 series" in world.rollout.message


def test_each_step_has_a_ledger_of_its_own_only_if_rewards_are_gated():
    assert live_canary().rollout.ledger is None
    world = live_canary(rollout={"gates": {"maxRewardDrop": 0.5}})
    first, rewards = world.rollout.ledger, np.arange(200.0) % 2
    world.measure(traffic(9000), traffic(1000), rewards=(rewards, rewards))
    world.tick(60)
    assert len({None, first, world.rollout.ledger}) == 3


def test_verdicts_are_kept_with_their_evidence_and_only_the_last_few():
    world = in_shadow()
    world.measure(traffic(500), traffic(agreed=500))
    pass_step(world)
    pass_step(world)
    world.push("c")
    world.push("d")
    world.start_pods()
    world.measure(traffic(500), traffic(disagreed=50))
    verdicts = ["ShadowPassed", "StepPassed", "StepPassed", "Promoted", "Cancelled", "RolledBack"]
    assert [entry.verdict for entry in world.status.history] == verdicts
    assert "step 1, at 10%: errors: 0.0% of 1,000 requests failed" in world.status.history[1].evidence
    for name in "efghijkl":
        world.push(name)
    assert len(world.status.history) == 10


def test_a_restart_in_any_phase_changes_nothing():
    world = World(rollout={"shadow": {}, "steps": [{"percent": 10, "approval": True}]})
    moves = [
        lambda: world.push("b"),
        world.start_pods,
        lambda: world.measure(traffic(500), traffic(agreed=500)),
        lambda: pass_step(world),
        lambda: (world.command("promote"), pass_step(world)),
    ]
    phases = []
    for move in moves:
        move()
        before = world.shares, world.rollout.phase, world.rollout.step_started_at, world.status.history
        world.restart_operator()
        world.see(evidence=Unknown("not measured yet"))
        assert (world.shares, world.rollout.phase, world.rollout.step_started_at, world.status.history) == before
        phases.append(world.rollout.phase)
    assert phases == ["Shadowing", "Shadowing", "Progressing", "Paused", "Promoted"]


def test_a_step_whose_percent_is_edited_begins_again_once_it_has_the_pods():
    world = live_canary(replicas=10)
    world.tick(30)
    world.edit(rollout={"steps": [{"percent": 90}]})
    assert (world.canary.percent, world.canary.replicas) == (10, 9)
    world.start_pods()
    assert (world.canary.percent, world.rollout.step_started_at) == (90, world.now)


def test_a_failing_canary_does_not_take_over_from_a_stable_that_has_died():
    world = live_canary()
    world.measure(traffic(0), traffic(failed=5000))
    world.set_pods(world.stable, 0, Problem("WaitingForGPU", ""))
    assert world.rollout.phase == "Progressing"
