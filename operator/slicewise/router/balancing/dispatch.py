"""Gets one call answered by some pod: it tries another when that is safe, and waits when there is none.

Inference has no side effects, so a request may be sent again for as long as the client has got none of the reply.
A pod's own error is not retried, because the next pod would most likely give the same.
"""

import asyncio
from time import monotonic
from typing import Any

from slicewise.router.balancing import health
from slicewise.router.balancing.backend import Backend
from slicewise.router.balancing.failover import Failover
from slicewise.router.balancing.pool import EndpointPool
from slicewise.router.core.call import Call, Purpose, ReplyT
from slicewise.router.core.endpoint import Endpoint, ModelPod
from slicewise.router.core.errors import (
    BUSY_STATUSES,
    ConnectionDroppedError,
    PodUnreachableError,
    ScaledToZeroError,
    TruncatedReplyError,
)
from slicewise.router.telemetry.meter import NO_REVISION
from slicewise.shared.metrics import Outcome
from slicewise_common.errors import RefusalError

# A request may itself be what crashed its pod, and must not go on to crash all of them.
_MAX_BROKEN_ATTEMPTS = 2
# A pod that is still listed as ready may come back without any change that the router would hear of.
_RECONNECT_SECONDS = 0.25
# This is how long a custom engine may stand idle before it gets a waiting request of low priority.
IDLE_POLL_SECONDS = 0.005
# A request of low priority delays no other, so it has the least weight there is when pods are compared.
_LOW_PRIORITY_WEIGHT = 1 / 16
# The event loop's timers count in milliseconds, and so may fire this much early.
_TIMER_SECONDS = 0.001


async def dispatch(call: Call[ReplyT], backend: Backend, pools: list[EndpointPool]) -> ReplyT:
    """`pools` has the request's revision, and then its fallback if it has one."""
    meter = backend.meter
    began = monotonic()
    revision = NO_REVISION
    outcome = Outcome.ABANDONED
    status = None
    unreachable_revisions: frozenset[str] = frozenset()
    broken: list[ModelPod] = []
    # Health and metadata calls are quick and never fail, so counting them would make a canary look better.
    if call.is_metered:
        meter.record_start(call, began)
        backend.retry_budget.count_request()
    elif call.is_low_priority:
        meter.record_low_priority(began)
    failover = backend.failover
    try:
        if failover and (reply := await _skip_own_pods(call, failover, pools)):
            outcome = Outcome.of(reply.status)
            return reply
        while True:
            for pool in pools:
                if call.is_out_of_retries or not (pool.holding(call.adapter) if call.adapter else pool.endpoints):
                    continue
                if revision != NO_REVISION:
                    unreachable_revisions |= {revision}
                revision = pool.revision
                reply = await _try_revision(call, backend, pool, broken)
                if reply is None:
                    began = monotonic()
                    continue
                if failover and reply.status in BUSY_STATUSES and failover.may_take(call):
                    reply = await failover.send(call) or reply
                status = reply.status
                outcome = Outcome.of(status)
                if outcome is Outcome.OK and call.is_metered and not call.served_by:
                    missed_before = meter.demand.missed
                    meter.record_success(call, reply, reply.first_byte_at - began, monotonic())
                    if failover:
                        failover.learn(call.concurrency, was_late=meter.demand.missed > missed_before)
                return reply
            call.endpoint = None
            if failover and failover.may_take(call):
                if reply := await _send_for_lack_of_pods(call, backend, failover):
                    outcome = Outcome.of(reply.status)
                    return reply
            # If the pod that broke is the only one, waiting for it would only let the request crash it again.
            elif call.is_out_of_retries or (broken and _pod_names(pools, call.adapter) == {broken[0].name}):
                raise RefusalError(502, f"the connection to a pod of model {backend.model!r} broke")
            else:
                await _wait_for_pod(call, backend, pools)
            pools = backend.split.choose(call.headers)
            began = monotonic()
    except (RefusalError, TruncatedReplyError) as error:
        outcome = Outcome.FAILED
        status = error.status if isinstance(error, RefusalError) else None
        raise
    finally:
        if call.is_metered:
            if call.served_by:
                meter.record_failover(call, outcome, monotonic())
                unreachable_revisions |= {revision} - {NO_REVISION}
                revision = NO_REVISION
            elif outcome is not Outcome.OK:
                meter.record_failure(call, revision, outcome, status, monotonic())
            for other in unreachable_revisions:
                if other != revision:  # It has failed, even if its fallback answered.
                    meter.count_outcome(other, Outcome.FAILED)


async def _try_revision(
    call: Call[ReplyT], backend: Backend, pool: EndpointPool, broken: list[ModelPod]
) -> ReplyT | None:
    """Returns None if none of its pods could be reached. Adds to `broken` the pods whose connection broke."""
    # A pod that lacks the call's adapter is passed over like one that has been tried.
    tried = pool.lacking(call.adapter) if call.adapter else []
    busy_reply: ReplyT | None = None
    while endpoint := await _choose_pod(call, backend, pool, tried, broken):
        tried.append(endpoint)
        broken_before = call.broken_attempts
        try:
            reply = await _try_pod(call, pool, endpoint)
        except (PodUnreachableError, ConnectionDroppedError):
            if call.broken_attempts > broken_before:
                broken.append(endpoint.pod)
                if not _may_retry(call, backend, from_reserve=True):
                    call.is_out_of_retries = True
                    return None
            continue
        is_worth_retrying = reply.status in BUSY_STATUSES and busy_reply is None and len(tried) < len(pool.serving)
        if call.is_streamed or not (is_worth_retrying and _may_retry(call, backend, from_reserve=False)):
            return reply
        busy_reply = reply
    return busy_reply


async def _choose_pod(
    call: Call[Any], backend: Backend, pool: EndpointPool, tried: list[Endpoint], broken: list[ModelPod]
) -> Endpoint | None:
    if broken:
        # The last attempt is safer with the stable revision than with a canary or a variant on the same node.
        stable = backend.split.stable
        has_fallback = pool is not stable and not call.is_pinned and bool(stable and stable.holding(call.adapter))
        return pool.pick_away_from(broken[0], tried, may_share_node=not has_fallback)
    endpoint = pool.pick(tried, call.hints.prefix)
    if not (call.is_low_priority and endpoint and endpoint.pod.is_custom_engine):
        return endpoint
    # A custom engine knows no priorities, so it gets such a request only when it has nothing else to do.
    async with asyncio.timeout(call.deadline - monotonic()), backend.low_priority_lock:
        while (endpoint := pool.pick(tried)) and endpoint.in_flight:  # noqa: ASYNC110 - only one request polls.
            await asyncio.sleep(IDLE_POLL_SECONDS)
        return endpoint


async def _try_pod(call: Call[ReplyT], pool: EndpointPool, endpoint: Endpoint) -> ReplyT:
    """Sends the call, and keeps the pod's load and health up to date."""
    hints = call.hints
    extra_weight = (_LOW_PRIORITY_WEIGHT if call.is_low_priority else hints.weight) - 1
    is_long_running = hints.is_non_streaming or call.is_low_priority
    if hints.prefix:
        pool.affinity.record(hints.prefix, endpoint, pool.endpoints)
    sent_at = monotonic()
    health.record_sent(endpoint, sent_at)
    endpoint.in_flight += 1
    endpoint.extra_weight += extra_weight
    endpoint.long_running += is_long_running
    call.endpoint = endpoint
    call.attempts += 1
    call.has_other_pods = len(pool.holding(call.adapter) if call.adapter else pool.endpoints) > 1
    call.concurrency = endpoint.in_flight
    if pool_load := endpoint.pod.pool_load:
        pool_load.in_flight += 1
    try:
        reply = await call.send_to(endpoint)
    except PodUnreachableError:
        call.attempts -= 1
        health.record_unreachable(pool, endpoint, monotonic())
        raise
    except (ConnectionDroppedError, TruncatedReplyError):
        call.broken_attempts += 1
        health.record_failure(pool, endpoint, monotonic())
        raise
    finally:
        endpoint.in_flight -= 1
        endpoint.extra_weight -= extra_weight
        endpoint.long_running -= is_long_running
        if pool_load:
            pool_load.in_flight -= 1
    if call.is_metered:
        seconds = None if is_long_running else reply.first_byte_at - sent_at
        health.record_reply(pool, endpoint, reply.status, seconds, monotonic())
    else:
        health.record_unmetered_reply(endpoint)
    return reply


def _may_retry(call: Call[Any], backend: Backend, *, from_reserve: bool) -> bool:
    if call.broken_attempts >= _MAX_BROKEN_ATTEMPTS:
        return False
    is_allowed = backend.retry_budget.spend(monotonic(), from_reserve=from_reserve)
    backend.meter.retries += is_allowed
    return is_allowed


def _pod_names(pools: list[EndpointPool], adapter: str | None) -> set[str]:
    return {each.pod.name for pool in pools for each in pool.holding(adapter)}


async def _skip_own_pods(call: Call[ReplyT], failover: Failover, pools: list[EndpointPool]) -> ReplyT | None:
    """Sends a request straight to the other cluster if it asks for that, or if it would be late here."""
    if failover.is_asked_for(call):
        if reply := await failover.send(call):
            return reply
        raise RefusalError(502, failover.problem)
    is_overloaded = call.runs_model and bool(pools) and failover.is_overloaded(pools[0], monotonic())
    return await failover.send(call) if is_overloaded and failover.may_take(call) else None


async def _send_for_lack_of_pods(call: Call[ReplyT], backend: Backend, failover: Failover) -> ReplyT | None:
    """The operator is asked for a pod all the same, so that the service wakes and its traffic comes home."""
    with backend.asking_for_pod():
        reply = await failover.send(call)
    if backend.scales_to_zero:  # The request's timeout counts from the end of a wake-up.
        call.set_timeout(backend.timeout, monotonic())
    return reply


async def _wait_for_pod(call: Call[Any], backend: Backend, pools: list[EndpointPool]) -> None:
    """Raises RefusalError if no pod is to be expected, or the time is up. Admission bounds how many requests wait."""
    is_any_listed = any(pool.endpoints for pool in pools)
    awaits_adapter = is_any_listed and not any(pool.holding(call.adapter) for pool in pools)
    if backend.expects_pods and backend.scales_to_zero and call.purpose is Purpose.READINESS and not awaits_adapter:
        raise ScaledToZeroError(503, f"model {backend.model!r} is scaled to zero")
    if not backend.expects_pods or call.purpose is Purpose.READINESS:
        raise RefusalError(503, f"model {backend.model!r} has no ready {_wanted_pod(call)}")
    if backend.scales_to_zero and not is_any_listed:
        await _wait_for_wake_up(call, backend)
        return
    left = call.deadline - monotonic()
    if awaits_adapter:  # Another pod would load it no sooner.
        await backend.wait_for_change(left)
    else:
        await backend.hold(min(left, _RECONNECT_SECONDS) if is_any_listed else left)
    if call.deadline - monotonic() < _TIMER_SECONDS:
        raise RefusalError(503, f"model {backend.model!r} had no ready {_wanted_pod(call)} in time")


def _wanted_pod(call: Call[Any]) -> str:
    return f"pod with the adapter {call.adapter!r}" if call.adapter else "pod"


async def _wait_for_wake_up(call: Call[Any], backend: Backend) -> None:
    """Scaling from zero has a timeout of its own, and the request's timeout counts from its end."""
    deadline = min(call.started + backend.wake_up_timeout, call.client_deadline)
    await backend.hold(deadline - monotonic())
    now = monotonic()
    if deadline - now < _TIMER_SECONDS:
        waited = f"had no {_wanted_pod(call)} in {now - call.started:.3g} s"
        raise RefusalError(503, f"model {backend.model!r} is waking up, and {waited}")
    call.set_timeout(backend.timeout, now)
