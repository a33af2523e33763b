"""Turns a revision into an entry of its pool's list, and what the pool's pods say of it into the state of a workload.

Rollouts and scaling then treat a member as any other revision. Its replicas are the pods over which it is spread.
"""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from kubernetes.utils.quantity import parse_quantity

from slicewise.api.model_pool import ModelPool
from slicewise.api.schema import duration
from slicewise.api.spec import Spec
from slicewise.api.status import ConditionType, Restart, Revision
from slicewise.api.template import DEFAULT_FEATURE_CACHE_SIZE, Batching, Model, Pod, Server, Template
from slicewise.policy.observed import Problem, Severity, StartupStage, WorkloadState
from slicewise_common.members import FailureKind, MemberEntry, MemberFailure, MemberState, PoolPodState
from slicewise_common.server_state import StartupPhase

POOL_MISSING = "ModelPoolMissing"
POOL_NOT_READY = "ModelPoolNotReady"
SET_ASIDE = "SetAside"
# A pool and its members are often applied together, in any order.
_POOL_GRACE = timedelta(minutes=1)
# A store may fail for some seconds, and one crash may be bad luck.
_FAILURES_OF_A_BROKEN_MEMBER = {FailureKind.LOAD_FAILED: 3, FailureKind.CRASHED: 2, FailureKind.HUNG: 2}


class ObservedModelPool(NamedTuple):
    resource: ModelPool | None
    pods: Mapping[str, PoolPodState | None]
    """By name, the state of each ready pod, or None if it has not said yet."""
    list_refusal: Problem | None = None


def entry_id(revision: Revision) -> str:
    return f"{revision.created_at.timestamp():.0f}" if revision.created_at else ""


def entry(service: str, revision: Revision) -> MemberEntry:
    """`revision` must have its template."""
    template = Template.model_validate(revision.template)
    model = template.model
    server = template.server or Server()
    batching = server.batching or Batching()
    feature_cache = server.feature_cache and (server.feature_cache.max_size or DEFAULT_FEATURE_CACHE_SIZE)
    return MemberEntry(
        revision=revision.name,
        id=entry_id(revision),
        service=service,
        uri=model.uri,
        version=revision.pin.version if revision.pin else None,
        needs_check=not revision.has_served,
        task=model.task,
        handler=model.handler,
        allow_pickle=bool(model.allow_pickle),
        trust_remote_code=bool(model.trust_remote_code),
        engine=server.engine,
        precision=server.precision,
        max_batch_size=batching.max_size,
        max_batch_wait=_seconds(batching.max_wait),
        feature_cache_bytes=int(parse_quantity(feature_cache)) if feature_cache else None,
        load_timeout=_seconds(server.startup_timeout),
    )


def within_pool(spec: Spec, replica_limit: int | None) -> Spec:
    """Returns the spec to scale by. A member has at most its pool's pods, and gains nothing by sleeping."""
    if replica_limit is None:
        return spec
    highest = min(spec.scaling.replica_limit, replica_limit)
    bounds = {"min_replicas": min(max(spec.scaling.min_replicas, 1), highest), "max_replicas": highest}
    replicas = spec.replicas and min(spec.replicas, replica_limit)
    return spec.model_copy(update={"scaling": spec.scaling.model_copy(update=bounds), "replicas": replicas})


def workload(revision: Revision, pool: ObservedModelPool, model: Model, now: datetime) -> WorkloadState:
    """`model` is the spec's. The result does not change as the pool scales, so that its members' statuses need not."""
    reports = {pod: _state_in(state, revision) for pod, state in sorted(pool.pods.items())}
    states = list(filter(None, reports.values()))
    loaded = [state.weights for state in states if state.weights]
    pinned = revision.pin.version if revision.pin else None
    version = pinned if pinned in loaded else min(loaded, default=None)
    failures = {pod: state.failure for pod, state in reports.items() if state and state.failure}
    able = len(reports) - len(failures) if revision.has_served or version else 0
    problem = _pool_problem(revision, pool, now)
    restart = None
    if failures:
        pod, failure = max(failures.items(), key=lambda each: each[1].count)
        problem = _set_aside(failure, model, pool)
        if failure.kind is not FailureKind.LOAD_FAILED:
            at = datetime.fromtimestamp(int(failure.at), UTC)
            restart = Restart(pod=pod, at=at, reason=SET_ASIDE, message=failure.message)
    sources = {state.source for state in states if state.source}
    ready = min(able, revision.replicas)
    return WorkloadState(
        pods=min(len(reports), revision.replicas),
        ready=ready,
        placed=ready,
        problem=problem,
        stage=StartupStage(StartupPhase.LOADING) if reports and not able and not problem else None,
        weights=(version,) if version else (),
        source=min(sources - {version or ""} or sources, default=None),
        restart=restart,
        gives_embeddings=any(state.gives_embeddings for state in states),
        model_pool=revision.model_pool,
    )


def _state_in(pod: PoolPodState | None, revision: Revision) -> MemberState | None:
    state = pod.members.get(revision.name) if pod else None
    return state if state and state.id == entry_id(revision) else None


def _pool_problem(revision: Revision, pool: ObservedModelPool, now: datetime) -> Problem | None:
    name = revision.model_pool
    if pool.resource is None:
        is_new = revision.created_at is not None and now - revision.created_at < _POOL_GRACE
        severity = Severity.PASSING if is_new else Severity.LASTING
        return Problem(POOL_MISSING, f"this namespace has no ModelPool {name}", severity)
    if not pool.pods:
        stalled = next((each for each in pool.resource.status.conditions if each.type == ConditionType.STALLED), None)
        if stalled and stalled.status == "True":
            return Problem(POOL_NOT_READY, f"the ModelPool {name} has no ready pod: {stalled.message}")
        return Problem(POOL_NOT_READY, f"the ModelPool {name} has no ready pod yet", Severity.PASSING)
    return None if revision.has_served else pool.list_refusal


def _set_aside(failure: MemberFailure, model: Model, pool: ObservedModelPool) -> Problem:
    is_broken = failure.count >= _FAILURES_OF_A_BROKEN_MEMBER[failure.kind]
    message = failure.message
    pod = (pool.resource and pool.resource.spec.pod) or Pod()
    lacks_secret = model.secret_name and all(
        each.get("secretRef") != {"name": model.secret_name} for each in pod.env_from
    )
    if failure.kind is FailureKind.LOAD_FAILED and lacks_secret:
        message += f" (a pool downloads with its own credentials, so add {model.secret_name} to its pod.envFrom)"
    return Problem(SET_ASIDE, message, Severity.FATAL if is_broken else Severity.PASSING)


def _seconds(text: str | None) -> float | None:
    return duration(text).total_seconds() if text else None
