import pytest

from slicewise.policy.observed import Unknown
from tests.support.world import live_canary, pass_step, traffic

APPROVAL = {"steps": [{"percent": 10, "approval": True}, {"percent": 50}], "onInconclusive": "Rollback"}


def test_an_approval_is_awaited_for_any_time_without_growing_or_stalling():
    world = live_canary(replicas=10, rollout=APPROVAL)
    pass_step(world)
    world.tick(86400)
    assert (world.rollout.phase, world.canary.percent, world.canary.replicas) == ("Paused", 10, 1)
    assert world.condition("Reconciling") == ("True", "AwaitingApproval")
    assert world.command("promote").message == "step 1 is approved"
    world.start_pods()
    assert (world.rollout.phase, world.canary.percent) == ("Progressing", 50)
    assert world.reasons.count("AwaitingApproval") == world.reasons.count("Commanded") == 1


def test_gates_still_watch_while_an_approval_is_awaited():
    world = live_canary(rollout=APPROVAL)
    pass_step(world)
    world.measure(traffic(9000), traffic(1000, failed=100))
    assert world.rollout.phase == "RolledBack"


def test_an_early_approval_skips_no_gate():
    world = live_canary(rollout=APPROVAL)
    assert world.command("promote").is_accepted
    world.tick(120)
    assert world.canary.percent == 10
    pass_step(world)
    assert world.canary.percent == 50


def test_promote_passes_a_step_without_evidence_only_once_it_is_paused():
    world = live_canary()
    assert "is not waiting for you" in world.command("promote").message
    world.tick(1921)
    assert world.command("promote").message == "step 1 is passed without evidence"
    assert (world.rollout.phase, world.canary.percent) == ("Progressing", 50)


@pytest.mark.parametrize("rollout", [{}, {"shadow": {}}])
def test_promoting_fully_still_waits_for_pods(rollout):
    world = live_canary(replicas=4, rollout=rollout)
    before = world.shares
    world.see(evidence=Unknown("down"))
    world.command("promote-fully")
    assert (world.shares, world.canary.replicas) == (before, 4)
    world.start_pods()
    assert (world.shares, world.status.history[-1].evidence) == ([("b", 100)], "promoted by command")


def test_an_aborted_revision_is_retried_only_by_command_and_with_new_pods():
    world = live_canary()
    name = world.canary.name
    world.see(routed=frozenset([name]))
    world.command("abort")
    world.push("b")
    assert (world.shares, world.condition("Stalled")) == ([("name", 100)], ("True", "RolledBack"))
    assert world.command("retry").text.startswith("abort")
    world.see(routed=frozenset())
    world.tick(1)
    assert (world.canary.name, world.rollout.step, world.reasons[-1]) == (name, 0, "RolloutStarted")


def test_a_command_is_carried_out_once():
    world = live_canary()
    world.command("abort")
    world.push("name")
    world.push("b")
    world.tick()
    assert world.rollout.phase == "Progressing"


@pytest.mark.parametrize(
    ("action", "revision", "why"),
    [("abort", "m-old", "is not the revision"), ("retry", None, "only a revision that"), ("stop", None, "is one of")],
)
def test_a_command_that_does_not_fit_is_refused_with_the_reason(action, revision, why):
    world = live_canary()
    command = world.command(action, revision)
    assert (command.is_accepted, world.reasons[-1], world.canary.percent) == (False, "CommandRefused", 10)
    assert why in command.message


def test_an_approval_does_not_cover_doubt_that_has_arisen_since_the_step_passed():
    world = live_canary(rollout=APPROVAL)
    pass_step(world)
    world.measure(traffic(9000), traffic(985, failed=15))
    world.command("promote")
    assert (world.rollout.awaiting, world.canary.percent) == ("Evidence", 10)


def test_the_deadline_does_not_run_while_an_approval_is_awaited():
    world = live_canary(replicas=4, rollout=APPROVAL)
    pass_step(world)
    world.tick(7200)
    world.edit(rollout=APPROVAL | {"steps": [{"percent": 10}, {"percent": 50}]})
    world.tick(60)
    assert (world.rollout.phase, world.rollout.awaiting) == ("Progressing", "Pods")
