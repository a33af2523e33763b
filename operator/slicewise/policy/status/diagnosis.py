"""Explains why a Deployment lacks ready pods, in words that stay the same for as long as the cause does."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from types import MappingProxyType

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.policy.observed import Problem, Severity, WorkloadState
from slicewise.policy.status import kubernetes_messages, restarts
from slicewise.shared.pods import (
    condition,
    container_statuses,
    has_ended,
    is_present,
    is_serving,
    is_terminating,
    is_unschedulable,
)
from slicewise_common.server_state import FailureReport

UNSCHEDULABLE = "Unschedulable"
WAITING_FOR_GPU = "WaitingForGPU"
PODS_REFUSED = "PodsRefused"

_PULL_REASONS = {
    "ErrImagePull",
    "ImagePullBackOff",
    "InvalidImageName",
    "ErrImageNeverPull",
    "ImageInspectError",
    "RegistryUnavailable",
    "SignatureValidationFailed",
}
_CREATING_REASONS = {"ContainerCreating", "PodInitializing"}
# A container that waits for any other reason cannot be made.
_USUAL_REASONS = {None, "CrashLoopBackOff", *_CREATING_REASONS}
# One crash may be bad luck. A third start means that the revision is broken.
_RESTARTS_OF_A_BROKEN_POD = 2
# A node autoscaler usually brings a node within this time.
_SCHEDULING_TIMEOUT = timedelta(minutes=5)
# Creating a container takes a few seconds. After that, the pod's Events are worth a request.
_STUCK_AFTER = timedelta(seconds=10)
# A pod that turned ready later than the default startup timeout must have been ready before, and relapsed.
_MAX_START_TIME = timedelta(minutes=30)
# Failed pods stay until they are garbage-collected, so only recent ones say anything about the present.
_FAILED_POD_RELEVANCE = timedelta(hours=1)


def examine(
    deployment: Json,
    pods: Sequence[Json],
    warnings: Mapping[str, str],
    now: datetime,
    kills: Mapping[str, Sequence[Json]] = MappingProxyType({}),
) -> WorkloadState:
    """Sums up a Deployment's pods.

    `warnings` maps a stuck pod's uid to the message of its latest Warning Event. `kills` maps a pod's uid to its
    Killing Events.
    """
    present = [pod for pod in pods if is_present(pod)]
    problems = [_pod_problem(pod, warnings, kills, now) for pod in present if not is_serving(pod)]
    if not any(map(is_serving, present)):
        problems.append(_eviction([pod for pod in pods if has_ended(pod) and not is_terminating(pod)], now))
    failure = condition(deployment, "ReplicaFailure")
    if failure.get("status") == "True":
        problems.append(Problem(PODS_REFUSED, failure.get("message", "")))
    progress = condition(deployment, "Progressing")
    if progress.get("reason") == "ReplicaSetCreateError":
        problems.append(Problem(PODS_REFUSED, progress.get("message", "")))
    worst = max(filter(None, problems), key=lambda problem: (problem.severity, problem.message), default=None)
    ready = list(filter(is_serving, present))
    retried = [pod for pod in ready if any(container.get("restartCount") for container in container_statuses(pod))]
    starts = tuple(filter(None, (_start_seconds(pod) for pod in ready if pod not in retried)))
    ended = (
        restarts.of_container(pod, container, kills.get(pod["metadata"]["uid"], ()))
        for pod in present
        for container in container_statuses(pod)
        if container.get("name") in (names.MODEL_CONTAINER, names.SIDECAR_CONTAINER)
    )
    placed = sum(condition(pod, "PodScheduled").get("status") == "True" for pod in present)
    return WorkloadState(
        pods=len(present),
        ready=len(ready),
        problem=worst,
        start_seconds=starts,
        placed=placed,
        weights_mib_at_oom=_weights_mib_at_oom(present),
        needs_user_id=any(_is_user_refused(container) for pod in present for container in container_statuses(pod)),
        restart=restarts.latest(*ended),
        retried_start_seconds=tuple(filter(None, map(_start_seconds, retried))),
    )


def is_stuck(pod: Json, now: datetime) -> bool:
    """A volume that cannot be mounted shows only in Events; the pod just stays in ContainerCreating."""
    # Later containers wait for the first, which has its volumes once it has begun to run.
    first = container_statuses(pod)[:1]
    creating = any(_waiting(container).get("reason") in _CREATING_REASONS for container in first)
    return creating and _age(pod, now) > _STUCK_AFTER


def seconds_until_launch(pod: Json) -> float:
    """Returns the time from being scheduled until the first container ran, or 0 if a restart has hidden that."""
    placed = condition(pod, "PodScheduled").get("lastTransitionTime")
    first = next(iter(container_statuses(pod)), {})
    launched = first.get("state", {}).get("running", {}).get("startedAt")
    if not (placed and launched) or first.get("restartCount"):
        return 0
    return max((datetime.fromisoformat(launched) - datetime.fromisoformat(placed)).total_seconds(), 0)


def is_shutting_down(pod: Json, now: datetime) -> bool:
    """A pod past its grace period does not count, since on a lost node it could stay for ever."""
    return is_terminating(pod) and now < datetime.fromisoformat(pod["metadata"]["deletionTimestamp"])


def _waiting(container: Json) -> Json:
    waiting: Json = container.get("state", {}).get("waiting", {})
    return waiting


def _has_recovered(container: Json) -> bool:
    """vLLM's sidecar has done its own part once it has started. It is not ready until vLLM is."""
    return bool(container.get("started" if container.get("name") == names.SIDECAR_CONTAINER else "ready"))


def _weights_mib_at_oom(pods: Sequence[Json]) -> int | None:
    """Reads the failure reports of the servers that have ended and are not ready again."""
    failing = [container for pod in pods for container in container_statuses(pod) if not _has_recovered(container)]
    reports = [FailureReport.from_log(run.get("message", "")) for run in map(restarts.last_run, failing) if run]
    return max((each.weights_mib_at_oom for each in reports if each.weights_mib_at_oom is not None), default=None)


def _is_user_refused(container: Json) -> bool:
    is_refused = kubernetes_messages.refuses_image_user(_waiting(container).get("message", ""))
    return is_refused and container["name"] == names.MODEL_CONTAINER


def _start_seconds(pod: Json) -> float | None:
    """Returns the time from being scheduled to being ready, if the pod's conditions still show it."""
    placed = condition(pod, "PodScheduled").get("lastTransitionTime")
    ready = condition(pod, "ContainersReady").get("lastTransitionTime")
    if not (placed and ready):
        return None
    took = datetime.fromisoformat(ready) - datetime.fromisoformat(placed)
    return max(took.total_seconds(), 1) if took < _MAX_START_TIME else None


def _age(pod: Json, now: datetime) -> timedelta:
    return now - datetime.fromisoformat(pod["metadata"]["creationTimestamp"])


def _eviction(failed: Sequence[Json], now: datetime) -> Problem | None:
    """Returns the problem of pods that a node evicted or would not admit."""
    recent = [pod for pod in failed if _age(pod, now) < _FAILED_POD_RELEVANCE]
    if not recent:
        return None
    status = min(recent, key=lambda pod: _age(pod, now))["status"]
    severity = Severity.LASTING if len(recent) > _RESTARTS_OF_A_BROKEN_POD else Severity.PASSING
    return Problem("PodFailed", f"a node ended a pod: {status.get('reason')}: {status.get('message')}", severity)


def _pod_problem(
    pod: Json, warnings: Mapping[str, str], kills: Mapping[str, Sequence[Json]], now: datetime
) -> Problem | None:
    severity = Severity.PASSING if _age(pod, now) < _SCHEDULING_TIMEOUT else Severity.LASTING
    if condition(pod, "PodScheduled").get("reason") == "SchedulingGated":
        return Problem(UNSCHEDULABLE, "a pod is held back by another controller's scheduling gate", severity)
    if is_unschedulable(pod):
        why = kubernetes_messages.scheduling_cause(condition(pod, "PodScheduled").get("message", ""))
        if kubernetes_messages.is_claim_missing(why):
            return Problem("ClaimMissing", f"a pod cannot have its volume: {why}")
        if kubernetes_messages.is_claim_unbound(why):
            return Problem("ClaimNotBound", "a pod's claim has no volume yet; see the claim's Events", severity)
        if kubernetes_messages.lacks_free_gpu(why):
            return Problem(WAITING_FOR_GPU, f"a pod is waiting for a free GPU: {why}", severity)
        return Problem(UNSCHEDULABLE, f"a pod cannot be placed: {why}", severity)
    if warning := warnings.get(pod["metadata"]["uid"]):
        return Problem("PodNotStarting", f"a pod cannot start: {warning}")
    own_kills = kills.get(pod["metadata"]["uid"], ())
    return next(filter(None, (_container_problem(container, own_kills) for container in container_statuses(pod))), None)


def _container_problem(container: Json, kills: Sequence[Json]) -> Problem | None:
    waiting = _waiting(container)
    if waiting.get("reason") in _PULL_REASONS:
        return Problem("ImagePullFailed", f"cannot pull the image {container['image']}: {waiting.get('message')}")
    if _is_user_refused(container):
        message = "the image's user is root or only a name, so its pods are made anew as user 65532"
        return Problem("Starting", message, Severity.PASSING)
    if waiting.get("reason") not in _USUAL_REASONS:
        return Problem("ConfigError", f"a pod cannot start: {waiting.get('message') or waiting['reason']}")
    ended = restarts.last_run(container)
    if ended is None or _has_recovered(container):
        return None
    is_broken = container.get("restartCount", 0) >= _RESTARTS_OF_A_BROKEN_POD
    return Problem(*restarts.explain(container, ended, kills), Severity.FATAL if is_broken else Severity.PASSING)
