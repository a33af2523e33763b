"""Decides when the groups of a revision with `gpu.nodes` may be scheduled, and when one is given up.

The scheduler places pods one by one, so two groups could each get half of the GPUs, and keep them. LeaderWorkerSet also
replaces a group that crashes at once, with no back-off and no trace of the cause. So every pod is born behind a
scheduling gate. Groups are let through one at a time, and none during the pause after a failure.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.status import GroupFailure, Restart, Revision
from slicewise.policy.observed import Problem, Severity, WorkloadState
from slicewise.policy.status import restarts
from slicewise.shared.groups import PodGroup
from slicewise.shared.pods import condition, container_statuses, is_serving

GROUP_INCOMPLETE = "GroupIncomplete"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
# A node autoscaler usually brings the missing nodes within this time.
_PLACEMENT_TIMEOUT = timedelta(minutes=5)
# With this pause, a group that can never be whole holds GPUs for a quarter of the time.
_PAUSE_AFTER_INCOMPLETE = timedelta(minutes=15)
# As in the kubelet, the first restart is at once, and then the pause doubles.
_FIRST_CRASH_PAUSE = timedelta(seconds=10)
_MAX_CRASH_PAUSE = timedelta(minutes=5)
_CRASHES_OF_A_BROKEN_REVISION = 3


class GroupActions(NamedTuple):
    admit: list[Json]
    """The pods whose gate is to be lifted."""
    give_up: list[Json]
    """The leaders to evict, which frees their groups' GPUs."""


def is_gated(pod: Json) -> bool:
    return {"name": names.GROUP_GATE} in (pod["spec"].get("schedulingGates") or ())


def summarise(
    leaders: WorkloadState,
    workers: WorkloadState,
    groups: Sequence[PodGroup],
    kills: Mapping[str, Sequence[Json]],
    last: GroupFailure | None,
    now: datetime,
) -> WorkloadState:
    """Counts groups in place of pods. `leaders` and `workers` sum up the pods that are not gated.

    `kills` maps a pod's uid to its Killing Events.
    """
    present = [group for group in groups if group.is_present]
    ready = sum(is_serving(group.leader) and group.has_its_workers for group in present)
    # Some of these groups are being deleted for that very crash.
    crashes = [(group, restart) for group in groups if (restart := _crash(group, kills))]
    problem = _worst(leaders.problem, workers.problem)
    failure = _latest_failure(last, present, crashes, problem, now)
    if failure and 0 < ready == len(groups) and failure.group not in map(_uid, groups):
        failure = None
    return replace(
        leaders,
        pods=len(present),
        ready=ready,
        placed=sum(len(group.placed) == group.size for group in present),
        problem=_worst(_problem_of(failure, now) if failure else None, problem),
        restart=restarts.latest(*(restart for _, restart in crashes)),
        needs_user_id=leaders.needs_user_id or workers.needs_user_id,
        cards=tuple(sorted({*leaders.cards, *workers.cards})),
        groups=tuple(present),
        group_failure=failure,
    )


def actions(revision: Revision, groups: Sequence[PodGroup], now: datetime) -> GroupActions:
    give_up = [group.leader for group in groups if _is_stuck(group, now)]
    admitted = [group for group in groups if not is_gated(group.leader)]
    waiting = [group for group in groups if is_gated(group.leader)]
    if revision.group_failure is None or now >= revision.group_failure.retry_at:
        if revision.pod_defaults and revision.pod_defaults.queue:  # Kueue admits only as many as its quota holds.
            admitted += waiting
        elif all(len(group.placed) == group.size for group in admitted):
            admitted += waiting[:1]
    return GroupActions([pod for group in admitted for pod in group.members if is_gated(pod)], give_up)


def _latest_failure(
    last: GroupFailure | None,
    present: Sequence[PodGroup],
    crashes: Sequence[tuple[PodGroup, Restart]],
    problem: Problem | None,
    now: datetime,
) -> GroupFailure | None:
    """A group is seen in many reconciles, and its members may end one after another. It counts only once."""
    count = last.count + 1 if last else 1
    for group, restart in crashes:
        if last is None or (_uid(group) != last.group and restart.at > last.at):
            pause = min(_FIRST_CRASH_PAUSE * 2 ** min(count - 2, 10), _MAX_CRASH_PAUSE) if last else timedelta()
            cause = {"reason": restart.reason, "message": f"{restart.pod}: {restart.message}"}
            return GroupFailure(group=_uid(group), at=restart.at, count=count, retry_at=now + pause, **cause)
    stuck = next((group for group in present if _is_stuck(group, now)), None)
    if stuck is None or (last and now < last.retry_at):
        return last
    message = (
        f"only {len(stuck.placed)} of a group's {stuck.size} pods found a node, so it has given its GPUs back, "
        "and will be tried again" + (f"; {problem.message}" if problem else "")
    )
    retry_at = now + _PAUSE_AFTER_INCOMPLETE
    return GroupFailure(
        group=_uid(stuck), at=now, count=count, retry_at=retry_at, reason=GROUP_INCOMPLETE, message=message
    )


def _problem_of(failure: GroupFailure, now: datetime) -> Problem | None:
    if failure.reason == GROUP_INCOMPLETE:
        return Problem(failure.reason, failure.message) if now < failure.retry_at else None
    is_broken = failure.count >= _CRASHES_OF_A_BROKEN_REVISION
    return Problem(failure.reason, failure.message, Severity.FATAL if is_broken else Severity.PASSING)


def _worst(*problems: Problem | None) -> Problem | None:
    return max(filter(None, problems), key=lambda problem: problem.severity, default=None)


def _crash(group: PodGroup, kills: Mapping[str, Sequence[Json]]) -> Restart | None:
    """One member's end takes the others with it. Unless one ran out of memory, the leader knows most."""
    found = [
        restarts.of_container(pod, container, kills.get(pod["metadata"]["uid"], ()))
        for pod in group.members
        for container in container_statuses(pod)
        # A worker ends without an error whenever its leader has ended.
        if (ended := container.get("lastState", {}).get("terminated"))
        and (ended.get("exitCode") or pod is group.leader)
    ]
    return min(filter(None, found), key=lambda restart: restart.reason != "OutOfMemory", default=None)


def _is_stuck(group: PodGroup, now: datetime) -> bool:
    placed_at = [condition(pod, "PodScheduled").get("lastTransitionTime") for pod in group.placed]
    since = min(map(datetime.fromisoformat, filter(None, placed_at)), default=now)
    # A whole group that has lost a member is about to be replaced anyway, and may have been placed long ago.
    has_run = any(container.get("ready") for container in container_statuses(group.leader))
    return len(group.placed) < group.size and not has_run and now - since > _PLACEMENT_TIMEOUT


def _uid(group: PodGroup) -> str:
    return str(group.leader["metadata"]["uid"])
