"""The steps that every call for a model takes, in order, before and after it is dispatched to a pod."""

import math
from collections.abc import Hashable
from functools import partial
from hashlib import sha256
from time import monotonic
from typing import TYPE_CHECKING, Any

from slicewise.api.schema import Json
from slicewise.router.admission import cache
from slicewise.router.admission.accounting import TokenAccounting
from slicewise.router.admission.certificates import Certificates
from slicewise.router.admission.fair_queue import FairQueue
from slicewise.router.admission.key_limits import KeyLimits
from slicewise.router.admission.keys import NO_KEY, ApiKey, ApiKeys
from slicewise.router.admission.route import Route
from slicewise.router.admission.table import RoutingTable
from slicewise.router.balancing.dispatch import dispatch
from slicewise.router.core.call import FAILOVER_HEADER, GATEWAY_HEADER, Call, ReplyT
from slicewise.router.core.errors import TruncatedReplyError
from slicewise.router.discovery.peers import PeerClient
from slicewise.router.telemetry import meter
from slicewise.router.telemetry.access_log import AccessLog
from slicewise.router.upstream.api_call import ApiCall
from slicewise.router.upstream.reported_usage import usage_in
from slicewise_common.errors import RefusalError
from slicewise_common.headers import CACHE_SCOPE, CALLER, OBJECTIVE, Headers
from slicewise_common.transport.request import Request

if TYPE_CHECKING:
    from slicewise.router.telemetry.tracing import RouterTracing

_CLIENT_CLOSED_STATUS = 499  # This is what nginx logs.
# A body that names its model gets the default timeout, since the model's own is not known until it has arrived.
_RECEIVE_SECONDS = 60


class RequestPipeline:
    def __init__(
        self,
        table: RoutingTable,
        keys: ApiKeys,
        access_log: AccessLog | None = None,
        tracing: "RouterTracing | None" = None,
        certificates: Certificates | None = None,
    ) -> None:
        self.table = table
        self.keys = keys
        self.certificates = certificates
        """With None, the router has no port for TLS."""
        self.peers = PeerClient(table.pods)
        self.accounting = TokenAccounting()
        self._access_log = access_log
        self._tracing = tracing
        self._unknown_model_queue = FairQueue()

    async def forward(self, call: Call[ReplyT]) -> ReplyT:
        """Raises RefusalError, or TruncatedReplyError if the client already has a part of the reply."""
        span = self._tracing.begin(call) if self._tracing else None
        status = _CLIENT_CLOSED_STATUS
        revision = None
        key_limits = None
        capture = None
        reply = None
        error = None
        try:
            if call.model is None:
                call.model = await self._read_model(call)
            route = self.table.routes.get(call.model or "")
            key_limits = route.key_limits if route else None
            queue = route.fair_queue if route else self._unknown_model_queue
            if route and key_limits and self._is_over_its_limit(call, route, key_limits):
                queue = key_limits.refused_queue
            if turn := queue.enter():
                await turn
            route = self._authorize(call, route)
            if (key_limits or route.rate_limiter) and (call.runs_model or call.api):
                await _check_limits(call, route, key_limits)
            if route.traffic.payload_log:
                capture = self.table.payload_logs.sample(call, route.name, route.traffic.payload_log)
            reply = await _serve(call, route)
            if call.api and reply.status < 300 and not call.is_streamed:
                call.usage = usage_in(reply.body)
            status = reply.status
            revision = reply.revision
            return reply
        except RefusalError as refusal:
            status = refusal.status
            error = str(refusal)
            raise
        except TruncatedReplyError:
            status = 502
            error = "the reply broke off"
            raise
        finally:
            if call.api and isinstance(call, ApiCall):
                tokens = self.accounting.count(call, has_client_left=status == _CLIENT_CLOSED_STATUS)
                if key_limits:
                    key_limits.settle(call, tokens, monotonic())
            if capture:
                capture.end(status, reply, error)
            if self._access_log:
                self._access_log.add(call, status, revision)
            if self._tracing and span:
                self._tracing.end(span, call, status, revision)

    async def record_feedback(self, call: Call[Any]) -> Json:
        """Raises RefusalError. Feedback needs the model's key, but is not load and counts against no rate limit."""
        route = self._authorize(call, self.table.routes.get(call.model or ""))
        call.set_timeout(_RECEIVE_SECONDS, call.started)
        await call.receive()
        return await route.feedback.record_reward(call, route.backend.split, self.peers)

    def visible_models(self, request: Request) -> list[str]:
        """Returns the models that this request's client could use."""
        headers = request.headers

        def is_visible(route: Route) -> bool:
            try:
                if secret := route.traffic.api_key_secret_name:
                    self.keys.check(secret, headers)
            except RefusalError:
                return False
            return self._is_published(route, headers) and (request.is_encrypted or not route.traffic.tls)

        return sorted(name for name, route in self.table.routes.items() if is_visible(route))

    def track_keys(self) -> None:
        """Gives each key of each model its token counters, so that they are at zero before its first request."""
        routes = self.table.routes.values()
        key_names = {route.name: self.keys.names_in(route.traffic.api_key_secret_name) for route in routes}
        self.accounting.counters.track(key_names, monotonic())

    def _is_over_its_limit(self, call: Call[Any], route: Route, limits: KeyLimits) -> bool:
        key = self.keys.find(route.traffic.api_key_secret_name or "", call.headers)
        return key is not None and limits.is_refusing(key.name, call.started)

    async def _read_model(self, call: Call[Any]) -> str:
        """A key that fits no model is refused before a large or compressed body is read."""
        headers = call.headers
        is_compressed = b"content-encoding" in headers or b"grpc-encoding" in headers
        if self.table.required_secrets and (is_compressed or not call.request.is_whole):
            self.keys.check_any(self.table.required_secrets, headers)
        call.set_timeout(_RECEIVE_SECONDS, call.started)
        await call.receive()
        return await call.model_in_body()

    def _is_published(self, route: Route, headers: Headers) -> bool:
        """A Gateway cannot see a model's name in a body, so it names itself in a header and the router checks."""
        listener = headers.get(GATEWAY_HEADER)
        gateway = route.traffic.gateway
        if listener is None or gateway is None:
            return listener is None
        host = headers.get(b":authority") or headers.get(b"host", b"")
        return gateway.is_published_on(listener.decode("latin-1"), host.decode("latin-1"), self.table.namespace)

    def authenticate(self, model: str | None, route: Route | None, request: Request) -> tuple[Route, ApiKey]:
        """Checks that the model exists, and the API key. Returns NO_KEY if it needs none."""
        headers = request.headers
        if route is None or not self._is_published(route, headers):
            if not self.table.is_synced:
                raise RefusalError(503, "the router is starting")
            raise RefusalError(404, f"there is no model {(model or '')[:200]!r} here")
        if not route.is_readable:
            raise RefusalError(503, f"the router cannot read the traffic settings of model {route.name!r}")
        # A Gateway is no exception, since any client in the cluster can send a Gateway's header.
        if route.traffic.tls and not request.is_encrypted:
            raise RefusalError(403, f"model {route.name!r} is served only over TLS, at the https URL in its status")
        secret = route.traffic.api_key_secret_name
        try:
            return route, self.keys.check(secret, headers) if secret else NO_KEY
        except RefusalError:
            route.meter.not_forwarded[meter.UNAUTHORIZED] += 1
            raise

    def _authorize(self, call: Call[Any], route: Route | None) -> Route:
        """Checks the API key and the adapter, and tells the pod in headers who the caller is."""
        route, key = self.authenticate(call.model, route, call.request)
        key_id = key.id
        if key_id:
            call.key_name = key.name
            self.keys.remove_from(route.traffic.api_key_secret_name or "", call.headers)
        if call.adapter is not None:
            route.require_adapter(call.adapter)
        # These replace any that the client sent.
        call.headers[CALLER] = key_id or call.client_address
        call.headers[CACHE_SCOPE] = (
            key_id + _scope_in_other_cluster(call.headers) if FAILOVER_HEADER in call.headers else key_id
        )
        call.headers[OBJECTIVE] = route.objective_header
        return route


def _scope_in_other_cluster(headers: Headers) -> bytes:
    """Another cluster sends all its callers with one key. This divides that key's caches, and leads into no other's."""
    return b"-" + sha256(headers.get(CACHE_SCOPE, b"")).hexdigest()[:24].encode()


async def _check_limits(call: Call[Any], route: Route, key_limits: KeyLimits | None) -> None:
    """A key's own limits come first, so that what they refuse takes nothing from the limit that all keys share."""
    try:
        if key_limits:
            await key_limits.admit(call)
        if route.rate_limiter and (wait_seconds := route.rate_limiter.take(monotonic())):
            message = f"model {route.name!r} is limited to {route.rate_limiter.limit.requests_per_second:g} requests/s"
            raise RefusalError(429, message, retry_after=math.ceil(wait_seconds))
    except RefusalError:
        route.meter.not_forwarded[meter.RATE_LIMITED] += 1
        raise


def _cache_key(call: Call[Any], route: Route, revision: str) -> cache.CacheKey | None:
    if call.adapter is None:
        return cache.key_of(call, revision)
    uri = route.weights_of(call.adapter, call.started)
    return cache.key_of(call, revision, uri) if uri else None


async def _serve(call: Call[ReplyT], route: Route) -> ReplyT:
    """Answers the call from the cache or from a pod, and then shows the reply to analysis and to replay."""
    backend = route.backend
    call.set_timeout(backend.timeout, call.started)
    account = (route.name, call.headers[CALLER], call.is_low_priority)
    await _reserve(call, route, account)
    try:
        pools = [] if backend.failover and backend.failover.is_asked_for(call) else backend.split.choose(call.headers)
        if route.cache and pools and (key := _cache_key(call, route, pools[0].revision)):
            reply = await route.cache.answer(key, call, partial(dispatch, call, backend, pools))
            route.meter.not_forwarded[meter.CACHED] += call.is_from_cache
        else:
            reply = await dispatch(call, backend, pools)
    except TimeoutError:
        seconds = min(call.timeout, call.client_deadline - call.started)
        raise RefusalError(504, f"model {route.name!r} did not answer in {seconds:.3g} s") from None
    finally:
        route.request_slots.give_back(account, 1)
    if call.served_by:
        return reply
    if backend.split.canary:
        route.mirror.consider(call, reply, backend.split)
    if route.feedback.logs and call.runs_model and reply.status < 400:
        route.feedback.record_exposure(call, reply, backend.split)
    if reply.status >= 400 or call.started >= route.replay.sample.next_at:
        route.replay.consider(call, reply)
    return reply


async def _reserve(call: Call[Any], route: Route, account: Hashable) -> None:
    """Takes one of the model's request slots, and receives the body within the caller's share of the memory."""
    has_slot = route.request_slots.take(account, 1)
    try:
        if not has_slot:
            raise RefusalError(503, f"this caller has too many requests in flight for model {route.name!r}")
        call.request.reservation.move_to(account)
        if not call.is_received:
            await call.receive()
    except BaseException as error:
        route.request_slots.give_back(account, has_slot)
        if call.is_metered and isinstance(error, RefusalError):
            route.meter.record_refusal(error.status, monotonic())
        raise
