"""The HTTP routes that go to a model. Each request becomes a call, and its reply or refusal is written back."""

import re
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import msgspec

from slicewise.api import names
from slicewise.router.admission.pipeline import RequestPipeline
from slicewise.router.core.api_routes import API_ROUTES
from slicewise.router.core.call import ApiRoute, Purpose
from slicewise.router.core.errors import BUSY_STATUSES, ScaledToZeroError, TruncatedReplyError
from slicewise.router.listening import examples
from slicewise.router.listening.local_routes import (
    DOCUMENTATION_PATHS,
    NO_STORE_LINE,
    LocalRoutes,
    model_card,
    path_of,
    query_of,
    send_error,
    send_json,
)
from slicewise.router.upstream.api_call import ApiCall
from slicewise.router.upstream.connections import ConnectionPool
from slicewise.router.upstream.http_call import ROUTER_LINES, SERVED_BY_LINE, HttpCall, HttpReply
from slicewise_common.errors import RefusalError
from slicewise_common.transport.http_request import JSON_LINE, HttpRequest

_MODEL_PATHS = re.compile(r"/v2/models/(?P<v2>[^/]+)(?P<rest>/.*)?|/v1/models/(?P<v1>[^/:]+)(:\w+)?", re.DOTALL)
_ADAPTER_PATH = re.compile(r"/v1/models/([^/:]+):([^/]+)")
# These could lead to a pod's other routes: a parent folder, a backslash, or an escape that is decoded a second time.
# Triton's settings for tracing are the one administrative route that lies under a model's path.
_CLOSED_PATHS = re.compile(r"/\.\.(?:[/;]|$)|\\|%[0-9a-fA-F]{2}|^/v2/models/[^/]+/(?:.*/)?trace\b", re.DOTALL)
_CACHE_HIT_LINE = f"{names.CACHE_HEADER}: hit\r\n".encode()


class _AdapterName(NamedTuple):
    model: str
    adapter: str


@lru_cache(maxsize=1024)
def _resolve(method: bytes, target: bytes) -> tuple[str, Purpose] | ApiRoute | _AdapterName | None:
    """Returns the model and what is asked of it, if the path says so. Returns None for a route of the router's."""
    path = path_of(target)
    if method == b"POST" and path in API_ROUTES:
        return API_ROUTES[path]
    if method in (b"GET", b"HEAD") and (named := _ADAPTER_PATH.fullmatch(path)):
        return _AdapterName(named[1], named[2])
    found = _MODEL_PATHS.fullmatch(path)
    if found is None or _CLOSED_PATHS.search(path):
        return None
    model = found["v2"] or found["v1"]
    if method == b"POST":
        return model, Purpose.FEEDBACK if found["rest"] == "/feedback" else Purpose.INFERENCE
    if found["rest"] == "/examples":
        return model, Purpose.EXAMPLES
    return model, Purpose.READINESS if found["v1"] or path.endswith("/ready") else Purpose.METADATA


class ModelRoutes:
    def __init__(self, pipeline: RequestPipeline, connections: ConnectionPool, local: LocalRoutes) -> None:
        self._pipeline = pipeline
        self._connections = connections
        self._local = local

    async def handle(self, request: HttpRequest) -> None:
        resolved = _resolve(request.method, request.path) or self._resolve_documentation(request)
        if resolved is None:
            await self._local.handle_public(request)
            return
        if isinstance(resolved, _AdapterName):
            self._send_adapter_card(request, resolved)
            return
        call: HttpCall
        if isinstance(resolved, ApiRoute):
            call = ApiCall(request, resolved, self._connections)
        else:
            call = HttpCall(request, resolved[0], resolved[1], self._connections)
        purpose = call.purpose
        try:
            if purpose is Purpose.FEEDBACK:
                send_json(request, await self._pipeline.record_feedback(call))
            elif purpose is Purpose.EXAMPLES:
                found = await examples.of_all_routers(self._pipeline, call.model or "", request)
                send_json(request, found, lines=NO_STORE_LINE)
            else:
                _send_reply(request, call, await self._pipeline.forward(call))
        except ScaledToZeroError:
            send_json(request, _ready_document(call))
        except (RefusalError, TruncatedReplyError) as error:
            if isinstance(error, RefusalError) and not request.is_answered:
                _send_refusal(request, error, b"%b: %b\r\n" % (names.REQUEST_ID_HEADER.encode(), call.id))
            else:
                request.keeps_alive = False  # Closing early is how HTTP/1.1 says that a reply is incomplete.

    def _send_adapter_card(self, request: HttpRequest, name: _AdapterName) -> None:
        try:
            route = self._pipeline.table.routes.get(name.model)
            route, _ = self._pipeline.authenticate(name.model, route, request)
            route.require_adapter(name.adapter)
        except RefusalError as refusal:
            _send_refusal(request, refusal)
        else:
            send_json(request, model_card(f"{name.model}:{name.adapter}"))

    def _resolve_documentation(self, request: HttpRequest) -> tuple[str, Purpose] | None:
        """Each model serves its own OpenAPI page. The files that the page loads name the model only in Referer."""
        if request.method != b"GET" or not DOCUMENTATION_PATHS.fullmatch(path_of(request.path)):
            return None
        for url in (request.path, request.headers.get(b"referer", b"")):
            if model := query_of(url).get("model"):
                return model, Purpose.METADATA
        models = self._pipeline.visible_models(request)
        return (models[0], Purpose.METADATA) if len(models) == 1 else None


def _ready_document(call: HttpCall) -> object:
    """OpenAI's clients ask for a model's card on the path of KServe's v1."""
    card = model_card(call.model or "") if path_of(call.path).startswith("/v1/") else {}
    return {"name": call.model, "ready": True, **card}


def _send_reply(request: HttpRequest, call: HttpCall, reply: HttpReply) -> None:
    if call.is_streamed:
        return
    if (
        reply.status == 404
        and call.purpose is Purpose.READINESS
        and call.endpoint
        and call.endpoint.pod.is_custom_engine
    ):
        # The engine lacks this route, but has passed its own readiness probe.
        document = msgspec.json.encode(_ready_document(call))
        reply = replace(reply, status=200, body=document, lines=JSON_LINE)
    lines = reply.lines + ROUTER_LINES % (reply.revision.encode(), call.id)
    if call.served_by:
        lines += SERVED_BY_LINE % call.served_by
    request.answer(reply.status, lines + _CACHE_HIT_LINE if call.is_from_cache else lines, reply.body)


def _send_refusal(request: HttpRequest, refusal: RefusalError, lines: bytes = b"") -> None:
    if refusal.status in BUSY_STATUSES:
        lines += b"Retry-After: %d\r\n" % refusal.retry_after
    elif refusal.status == 401:
        lines += b"WWW-Authenticate: Bearer\r\n"
    send_error(request, refusal.status, str(refusal), lines)
