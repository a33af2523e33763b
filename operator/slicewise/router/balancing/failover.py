"""Sends a request to the same service in another cluster, when this one has no pod for it or its pods are overloaded.

Each request is judged by itself, so traffic comes home as soon as there is room.
"""

import logging
import math
from hashlib import sha256
from time import monotonic
from typing import Any

from slicewise.api import names
from slicewise.router.balancing.pool import EndpointPool
from slicewise.router.core.call import FAILOVER_HEADER, PIN_HEADER, Call, Purpose, ReplyT
from slicewise.router.core.endpoint import Address, Endpoint, ModelPod
from slicewise.router.core.errors import ConnectionDroppedError, PodUnreachableError
from slicewise.router.core.remote import RemoteCluster
from slicewise.router.telemetry.meter import Meter
from slicewise_common.headers import CACHE_SCOPE, CALLER, OBJECTIVE, Headers

log = logging.getLogger(__name__)

FAILOVER_REVISION = "failover"
"""Replies from the other cluster name this revision, and a request that names it goes there."""

# These statuses tell of the other cluster, or of our key for it, and not of the request.
_REFUSALS = frozenset((*range(300, 400), 401, 403, 404, 407, 421, 429, 502, 503, 504))
# The other cluster gets none of a caller's credentials, and nothing that says how the request reached this one.
_KEPT_AT_HOME = frozenset(
    (
        *b"authorization x-api-key api-key cookie forwarded x-forwarded-for x-forwarded-host x-forwarded-proto".split(),
        names.GATEWAY_HEADER.lower().encode(),
        PIN_HEADER,
        CALLER,
        OBJECTIVE,
    )
)
# After a failure, an overloaded service keeps its requests for this long.
_PAUSE_SECONDS = 2
_LOG_EVERY_SECONDS = 60
# A request that was late lowers the limit to this part of what its pod had in flight.
_LIMIT_DECREASE = 0.75


class _NotServedError(Exception):
    pass


class Failover:
    def __init__(self, remote: RemoteCluster, key: bytes | None, meter: Meter) -> None:
        """`key` is empty if the other cluster needs none, and None if the Secret that should hold it is missing."""
        self.remote = remote
        self.key = key
        self.address = Address(remote.url.raw_host or "", remote.url.port or 0, remote)
        self.problem = ""
        """Why the last request that was sent there was not served."""
        self._host = (remote.url.host_port_subcomponent or "").encode()
        self._endpoint = Endpoint(ModelPod(self._host.decode(), self.address), FAILOVER_REVISION, monotonic())
        self._meter = meter
        self._concurrency_limit = math.inf
        self._paused_until = 0.0
        self._next_log = 0.0

    def is_asked_for(self, call: Call[Any]) -> bool:
        return call.headers.get(PIN_HEADER) == FAILOVER_REVISION.encode() and FAILOVER_HEADER not in call.headers

    def may_take(self, call: Call[Any]) -> bool:
        """A request goes there once at most, and one that came from another cluster never does."""
        is_bound_here = call.is_pinned or call.is_low_priority or call.purpose is Purpose.READINESS
        return not (is_bound_here or call.has_failed_over or call.is_streamed or FAILOVER_HEADER in call.headers)

    def is_overloaded(self, pool: EndpointPool, now: float) -> bool:
        """Whether every pod has as many requests as it has been seen to answer in time."""
        is_full = all(each.in_flight + 1 > self._concurrency_limit for each in pool.serving)
        return is_full and bool(pool.serving) and now >= self._paused_until

    def learn(self, concurrency: int, *, was_late: bool) -> None:
        """The limit rises by one for each round of timely requests, and falls at a late one, as TCP's window does."""
        if was_late and concurrency > 1:
            self._concurrency_limit = max(min(self._concurrency_limit, _LIMIT_DECREASE * concurrency), 1)
        elif not was_late and concurrency + 1 > self._concurrency_limit:
            self._concurrency_limit += 1 / self._concurrency_limit

    async def send(self, call: Call[ReplyT]) -> ReplyT | None:
        """Returns None if the other cluster did not serve it. Raises TruncatedReplyError."""
        call.has_failed_over = True
        try:
            reply = await self._exchange(call)
        except _NotServedError as error:
            self._record_failure(str(error))
            return None
        self._meter.failovers["served"] += 1
        call.served_by = self._host
        return reply

    async def _exchange(self, call: Call[ReplyT]) -> ReplyT:
        if self.key is None:
            raise _NotServedError("the Secret with its key is missing or has no key")
        own_headers = call.headers
        call.headers = self._headers(own_headers, self.key)
        call.endpoint = self._endpoint
        call.has_other_pods = False
        try:
            reply = await call.send_to(self._endpoint)
        except (PodUnreachableError, ConnectionDroppedError) as error:
            raise _NotServedError(str(error.__cause__ or "") or "the connection failed") from error
        except TimeoutError:
            if call.is_streamed:
                raise
            raise _NotServedError("it did not answer in time") from None
        finally:
            call.headers = own_headers
            call.endpoint = None
        if reply.status in _REFUSALS and not call.is_streamed:
            raise _NotServedError(f"it answered {reply.status}")
        return reply

    def _headers(self, own: Headers, key: bytes) -> Headers:
        headers = {name: value for name, value in own.items() if name not in _KEPT_AT_HOME}
        headers |= {b"host": self._host, FAILOVER_HEADER: b"1"}
        # All callers arrive there with one key, and their caches must still be kept apart.
        caller = b"\n".join(own.get(name, b"") for name in (CACHE_SCOPE, b"authorization"))
        headers[CACHE_SCOPE] = sha256(caller).hexdigest().encode()
        return headers | ({b"authorization": b"Bearer " + key} if key else {})

    def _record_failure(self, why: str) -> None:
        now = monotonic()
        self.problem = f"{self.remote.url} did not serve it: {why}"
        self._paused_until = now + _PAUSE_SECONDS
        self._meter.failovers["failed"] += 1
        if now >= self._next_log:
            self._next_log = now + _LOG_EVERY_SECONDS
            log.warning("a request for the model %s was sent on, but %s", self._meter.model, self.problem)
