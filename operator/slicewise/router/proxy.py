"""Carrying one request to a pod, and its reply back."""

import asyncio
import io
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from slicewise.api import names
from slicewise.api.metrics import Outcome
from slicewise.router.admission import Admission, RefusalError
from slicewise.router.balancer import Endpoint, Pool
from slicewise.router.meter import NO_REVISION, Meter
from slicewise.router.split import Route

# Few, so that a request that kills its pod cannot work its way through all of them.
_ATTEMPTS_PER_REVISION = 3
_CONNECT_SECONDS = 2
_MAX_REPLY_BYTES = 128 * 2**20
_HOP_BY_HOP = frozenset(
    [
        "connection",
        "content-length",
        "expect",
        "host",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    ]
)


def open_session() -> aiohttp.ClientSession:
    """A session that passes bytes on as they are, and shares nothing between clients."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
    )


def _end_to_end(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in _HOP_BY_HOP)


async def _read(stream: aiohttp.StreamReader, allow: Callable[[int], None]) -> bytes:
    """`allow` is told each size that the body reaches, and raises to end it."""
    body = io.BytesIO()
    async for chunk in stream.iter_any():
        allow(body.tell() + len(chunk))
        body.write(chunk)
    return body.getvalue()


def _allow_reply(size: int) -> None:
    if size > _MAX_REPLY_BYTES:
        raise RefusalError(502, f"the reply is over the limit of {_MAX_REPLY_BYTES // 2**20} MiB")


@dataclass(frozen=True)
class Proxy:
    session: aiohttp.ClientSession
    meter: Meter
    admission: Admission = field(default_factory=Admission)
    timeout: float = names.ROUTER_TIMEOUT_SECONDS

    async def receive(self, request: web.Request) -> bytes:
        """A body that must be read to learn its model. Until then, all such requests share one model's bounds."""
        try:
            with self.admission.admit("") as ticket:
                async with asyncio.timeout(self.timeout):
                    return await _read(request.content, ticket.grow_to)
        except TimeoutError:
            raise RefusalError(408, f"the body did not arrive in {self.timeout:g} s") from None

    async def forward(self, request: web.Request, route: Route, body: bytes | None = None) -> web.Response:
        try:
            with self.admission.admit(route.name) as ticket:
                async with asyncio.timeout(self.timeout):
                    if body is None:
                        body = await _read(request.content, ticket.grow_to)
                    ticket.grow_to(len(body))
                    return await self._dispatch(request, body, route)
        except TimeoutError:
            raise RefusalError(504, f"model {route.name!r} did not answer in {self.timeout:g} s") from None
        except RefusalError as refusal:
            if refusal.status != 502:
                self._record(request, route, NO_REVISION, Outcome.of(refusal.status))
            raise

    async def _dispatch(self, request: web.Request, body: bytes, route: Route) -> web.Response:
        pools = [pool for pool in route.choose(request.headers) if pool.endpoints]
        if not pools:
            raise RefusalError(503, f"model {route.name!r} has no ready pod")
        headers = _end_to_end(request.headers)
        headers[names.OBJECTIVE_HEADER] = str(route.objective or 0)  # In place of any that the client sent.
        for pool in pools:
            started, outcome = time.monotonic(), Outcome.ABANDONED
            try:
                with self.meter.awaiting(route.name, pool.revision):
                    reply = await self._ask(request, headers, body, pool)
                outcome = Outcome.FAILED if reply is None else Outcome.of(reply.status)
            finally:
                self._record(request, route, pool.revision, outcome, time.monotonic() - started)
            if reply is not None:
                return reply
        raise RefusalError(502, f"no pod of model {route.name!r} could be reached")

    async def _ask(
        self, request: web.Request, headers: CIMultiDict[str], body: bytes, pool: Pool
    ) -> web.Response | None:
        """Inference has no side effect, so a request whose connection failed may go to another pod."""
        tried: list[Endpoint] = []
        while len(tried) < _ATTEMPTS_PER_REVISION and (endpoint := pool.pick(tried)):
            tried.append(endpoint)
            endpoint.in_flight += 1
            try:
                async with self.session.request(
                    request.method,
                    URL(endpoint.url + request.rel_url.raw_path_qs, encoded=True),
                    headers=headers,
                    data=body or None,
                    allow_redirects=False,
                ) as upstream:
                    returned = _end_to_end(upstream.headers)
                    returned[names.REVISION_HEADER] = pool.revision
                    reply = await _read(upstream.content, _allow_reply)
                    return web.Response(status=upstream.status, body=reply, headers=returned)
            except aiohttp.ClientError:
                continue
            finally:
                endpoint.in_flight -= 1
        return None

    def _record(self, request: web.Request, route: Route, revision: str, outcome: Outcome, seconds: float = 0) -> None:
        # Health and metadata calls are quick and never fail, and would flatter a canary.
        if request.method == "POST":
            self.meter.record(route.name, revision, outcome, seconds)
