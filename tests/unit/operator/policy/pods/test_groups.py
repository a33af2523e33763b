"""Walks groups of pods through their admission, their crashes, and a cluster with too little room."""

from datetime import timedelta

import pytest

from slicewise.api import names
from slicewise.api.status import PodDefaults, Revision
from slicewise.policy.observed import Problem, Severity, WorkloadState
from slicewise.policy.pods import groups
from slicewise.router.discovery.pods import PodDirectory
from slicewise.shared.groups import GROUP_INDEX_LABEL, groups_of
from tests.support.operator.scenario import START

WAITING = Problem("WaitingForGPU", "a pod is waiting for a free GPU", Severity.PASSING)


def member(name, state, at=START, crash=None):
    """`name` is that of a leader, as in 0, or of a worker, as in 0-1."""
    index, _, worker = name.partition("-")
    labels = {GROUP_INDEX_LABEL: index, names.GROUP_SIZE_LABEL: "2", names.REVISION_LABEL: "r"}
    labels[names.COMPONENT_LABEL] = "worker" if worker else "model"
    since = at.isoformat()
    is_placed = state in ("placed", "ready")
    conditions = [{"type": "PodScheduled", "status": str(is_placed), "lastTransitionTime": since}]
    conditions.append({"type": "Ready", "status": str(state == "ready")})
    container = {"name": "server", "ready": state == "ready", "restartCount": int(bool(crash))}
    if crash:
        container["lastState"] = {"terminated": {"finishedAt": since, **crash}}
    return {
        "metadata": {"name": name, "uid": f"{name} {since}", "labels": labels, "creationTimestamp": since},
        "spec": {
            "nodeName": name if is_placed else None,
            "schedulingGates": [{"name": names.GROUP_GATE}] * (state == "gated"),
        },
        "status": {"conditions": conditions, "containerStatuses": [container], "podIP": "10.0.0.1"},
    }


def members(states, **more):
    return [member(name, state, **more) for name, state in states.items()]


def summary(pods, last=None, now=START, problem=None):
    return groups.summarise(WorkloadState(), WorkloadState(problem=problem), groups_of(pods), {}, last, now)


def actions(pods, failure=None, now=START, queue=None):
    revision = Revision(
        name="r", role="Stable", image="i", group_failure=failure, pod_defaults=PodDefaults(queue=queue)
    )
    return [[pod["metadata"]["name"] for pod in each] for each in groups.actions(revision, groups_of(pods), now)]


@pytest.mark.parametrize(
    ("first", "queue", "admitted"),
    [
        (("gated", "gated"), None, ["0", "0-1"]),
        (("placed", "gated"), None, ["0-1"]),
        (("placed", "pending"), None, []),
        (("placed", "placed"), None, ["1", "1-1"]),
        (("placed", "pending"), "default", ["1", "1-1"]),
    ],
)
def test_groups_are_scheduled_one_at_a_time_unless_kueue_admits_them(first, queue, admitted):
    pods = members({"0": first[0], "0-1": first[1], "1": "gated", "1-1": "gated"})
    assert actions(pods, queue=queue) == [admitted, []]


def test_only_a_whole_group_is_a_ready_replica_and_only_its_leader_gets_requests():
    pods = members({"0": "ready", "0-1": "ready", "1": "ready", "1-1": "placed", "2": "placed", "2-1": "pending"})
    state = summary(pods)
    directory = PodDirectory("router")
    directory.update(pods, 0)
    assert (state.pods, state.placed, state.ready) == (3, 2, 1)
    assert [each.name for each in directory.by_revision["r"]] == ["0"]
    assert not directory.starting


def test_the_worker_of_an_earlier_group_does_not_make_a_new_one_whole():
    assert summary([member("0", "ready", START + timedelta(seconds=5)), member("0-1", "ready")]).ready == 0


def test_half_a_group_gives_its_gpus_back_says_why_and_is_tried_again_later():
    half = members({"0": "placed", "0-1": "pending"})
    assert actions(half, now=START + timedelta(minutes=4)) == [[], []]
    now = START + timedelta(minutes=6)
    state = summary(half, now=now, problem=WAITING)
    assert (state.problem.reason, state.problem.severity) == ("GroupIncomplete", Severity.LASTING)
    assert "only 1 of a group's 2 pods found a node" in state.problem.message
    assert state.problem.message.endswith(WAITING.message)
    assert actions(half, state.group_failure, now) == [[], ["0"]]

    again = members({"0": "gated", "0-1": "gated"}, at=now)
    later = now + timedelta(minutes=14)
    assert summary(again, state.group_failure, later).problem == state.problem
    assert actions(again, state.group_failure, later) == [[], []]
    assert actions(again, state.group_failure, later + timedelta(minutes=1)) == [["0", "0-1"], []]


def test_a_group_that_has_no_node_holds_nothing_and_stays_pending_for_an_autoscaler():
    pods = members({"0": "pending", "0-1": "pending"})
    assert actions(pods, now=START + timedelta(hours=1)) == [[], []]


def test_crashes_outlive_their_pods_back_off_and_are_forgotten_once_a_group_serves():
    failure = None
    seen = []
    for minute in range(4):
        at = START + timedelta(minutes=minute)
        pods = [
            member("0", "placed", at, crash={"exitCode": 1, "message": "there is no such model"}),
            member("0-1", "placed", at, crash={"exitCode": 0}),
        ]
        for observed in (pods, pods, []):
            state = summary(observed, failure, at)
            failure = state.group_failure
        seen.append(((failure.retry_at - at).total_seconds(), state.problem.severity))
    assert seen == [(0, Severity.PASSING), (10, Severity.PASSING), (20, Severity.FATAL), (40, Severity.FATAL)]
    assert state.problem.message == "0: the server exited with code 1: there is no such model"
    healthy = summary(members({"0": "ready", "0-1": "ready"}, at=at + timedelta(minutes=1)), failure)
    assert (healthy.problem, healthy.group_failure) == (None, None)


def test_a_worker_that_ran_out_of_memory_is_the_cause_and_not_the_leader_that_missed_it():
    leader = member("0", "placed", crash={"exitCode": 1, "message": "worker 1 of the group is gone"})
    worker = member("0-1", "placed", crash={"exitCode": 137, "reason": "OOMKilled"})
    assert summary([leader, worker]).problem.reason == "OutOfMemory"
