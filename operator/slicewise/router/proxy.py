"""What every request for a model goes through, in order, whichever protocol it came by."""

import math
from functools import partial
from importlib.metadata import version
from time import monotonic
from typing import TYPE_CHECKING, Any

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.router import cache, meter
from slicewise.router.access_log import AccessLog
from slicewise.router.call import GATEWAY, OBJECTIVE, Call, Headers, ReplyT
from slicewise.router.dispatch import dispatch
from slicewise.router.errors import CutShortError, RefusalError
from slicewise.router.lobby import Lobby
from slicewise.router.peers import Peers
from slicewise.router.route import Route
from slicewise.router.table import Table
from slicewise.router.turnstile import Turnstile

if TYPE_CHECKING:
    from slicewise.router.tracing import Tracing

SERVER_METADATA: Json = {
    "name": names.ROUTER_NAME,
    "version": version("slicewise"),
    "extensions": ["binary_tensor_data", "classification", "model_configuration"],
}

_CLIENT_LEFT = 499  # As nginx logs it.


class Proxy:
    def __init__(self, table: Table, access_log: AccessLog | None = None, tracing: "Tracing | None" = None) -> None:
        self.table = table
        self._access_log = access_log
        self._tracing = tracing
        self.peers = Peers(table)
        self._lobby = Lobby()
        self._strays = Turnstile()

    async def forward(self, call: Call[ReplyT]) -> ReplyT:
        """Raises RefusalError, or CutShortError if the client already has a part of the reply."""
        span = self._tracing.begin(call) if self._tracing else None
        status, revision = _CLIENT_LEFT, None
        try:
            if call.model is None:
                if not call.is_received:
                    await self._lobby.receive(call)
                call.model = call.model_in_body()
            route = self.table.routes.get(call.model or "")
            if turn := (route.turnstile if route else self._strays).enter():
                await turn
            reply = await self._serve(call, self._let_in(call, route))
            status, revision = reply.status, reply.revision
            return reply
        except RefusalError as refusal:
            status = refusal.status
            raise
        except CutShortError:
            status = 502
            raise
        finally:
            if self._access_log:
                self._access_log.add(call, status, revision)
            if self._tracing and span:
                self._tracing.end(span, call, status, revision)

    async def take_feedback(self, call: Call[Any]) -> Json:
        """Raises RefusalError. It needs the model's key, but is no load and counts against no rate limit."""
        route = self._let_in(call, self.table.routes.get(call.model or ""))
        if not call.is_received:
            await self._lobby.receive(call)
        return await route.feedback.take(call, route.split, self.peers.find_answer)

    def visible_models(self, headers: Headers) -> list[str]:
        """Those that a request with these headers could use."""

        def is_visible(route: Route) -> bool:
            try:
                if secret := route.traffic.api_key_secret_name:
                    self.table.keys.check(secret, headers)
            except RefusalError:
                return False
            return self._is_published(route, headers)

        return sorted(name for name, route in self.table.routes.items() if is_visible(route))

    def _is_published(self, route: Route, headers: Headers) -> bool:
        """Some routes name their model in the body, where a Gateway cannot see it. So it says who it is instead."""
        entrance, gateway = headers.get(GATEWAY), route.traffic.gateway
        if entrance is None or gateway is None:
            return entrance is None
        host = headers.get(b":authority") or headers.get(b"host", b"")
        return gateway.admits(entrance.decode("latin-1"), host.decode("latin-1"), self.table.namespace)

    def _let_in(self, call: Call[Any], route: Route | None) -> Route:
        if route is None or not self._is_published(route, call.headers):
            if not self.table.is_synced:
                raise RefusalError(503, "the router is starting")
            raise RefusalError(404, f"there is no model {(call.model or '')[:200]!r} here")
        if not route.is_understood:
            raise RefusalError(503, f"the router cannot read the traffic settings of model {route.name!r}")
        if secret := route.traffic.api_key_secret_name:
            try:
                self.table.keys.check(secret, call.headers)
            except RefusalError:
                route.meter.spared[meter.UNAUTHORIZED] += 1
                raise
            del call.headers[b"authorization"]
        if route.limiter and call.is_work and (seconds := route.limiter.take(monotonic())):
            route.meter.spared[meter.RATE_LIMITED] += 1
            rate = route.limiter.limit.requests_per_second
            raise RefusalError(429, f"model {route.name!r} is limited to {rate:g} requests/s", math.ceil(seconds))
        return route

    async def _serve(self, call: Call[ReplyT], route: Route) -> ReplyT:
        call.allow(route.timeout)
        call.headers[OBJECTIVE] = route.objective  # In place of any that the client sent.
        admission, is_admitted, is_whole = route.admission, False, False
        try:
            admission.enter()
            is_admitted = True
            if call.is_received:
                admission.hold(call, len(call.body))
            else:
                await call.receive(partial(admission.hold, call))
            is_whole, pools = True, route.split.choose(call.headers)
            if route.cache and pools and (key := cache.key_of(call, pools[0].revision)):
                reply = await route.cache.answer(key, call, partial(dispatch, call, route, pools))
                route.meter.spared[meter.CACHED] += call.is_from_cache
            else:
                reply = await dispatch(call, route, pools)
        except RefusalError as refusal:
            if call.is_work and not is_whole:
                route.meter.turn_away(refusal.status, monotonic())
            raise
        except TimeoutError:
            seconds = call.deadline - call.started
            raise RefusalError(504, f"model {route.name!r} did not answer in {seconds:.3g} s") from None
        finally:
            if is_admitted:
                admission.leave(call)
        if route.split.canary:
            route.mirror.consider(call, reply, route.split)
        if (route.feedback.of_experiment or route.feedback.of_step) and call.is_work and reply.status < 400:
            route.feedback.answered(call, reply, route.split)
        return reply
