"""This module defines the HTTP routes."""

import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import unquote_to_bytes

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from slicewise_common.errors import RefusalError
from slicewise_common.headers import TIMEOUT
from slicewise_common.server_state import ServerState, StartupPhase
from slicewise_common.transport.http_request import HttpRequest
from slicewise_server.core.errors import NotFoundError
from slicewise_server.protocols import openapi
from slicewise_server.protocols.headers import seconds
from slicewise_server.protocols.inference import Decoded, run_inference
from slicewise_server.protocols.kserve import metadata, triton_config, v1, v2_rest
from slicewise_server.protocols.openai_api import routes as openai_routes
from slicewise_server.protocols.openai_api.errors import error_response
from slicewise_server.protocols.request import ReceivedRequest, receive_json, reserve_reply
from slicewise_server.protocols.response import RestResponse
from slicewise_server.serving.model import VERSION, ServedModel

if TYPE_CHECKING:
    from slicewise_server.protocols.tracing import ServerTracing

STATE_PATH = "/slicewise/state"

_NAMES_A_MODEL = re.compile(r"/v[12]/models/([^/:]+)(?:/versions/([^/]+))?")


class RestRoutes:
    """There is one model, so every path is known from the start, and routing is one look-up."""

    def __init__(self, model: ServedModel, tracing: "ServerTracing | None" = None) -> None:
        self._model = model
        self._tracing = tracing
        v1_path = f"/v1/models/{model.name}"
        v2_path = f"/v2/models/{model.name}"
        posts: dict[str, Callable[[ServedModel, ReceivedRequest], Decoded[RestResponse]]] = {
            f"{v1_path}:predict": v1.decode,
            **openai_routes.DECODERS,
        }
        gets: dict[str, Callable[[], RestResponse]] = {
            "/": lambda: RestResponse.json({"status": "alive"}),
            "/v1/models": self._models,
            v1_path: partial(self._readiness, **openai_routes.card(model)),
            "/v2": lambda: RestResponse.json(metadata.of_server()),
            "/v2/models": lambda: RestResponse.json({"models": [model.name]}),
            "/v2/health/live": lambda: RestResponse.json({"live": True}),
            "/v2/health/ready": self._readiness,
            "/metrics": lambda: RestResponse(
                model.metrics.exposition(), content_type=CONTENT_TYPE_PLAIN_0_0_4.encode()
            ),
            STATE_PATH: self._state,
            "/openapi.json": lambda: RestResponse.json(openapi.document(model)),
            "/docs": lambda: openapi.PAGE,
            **{f"/docs/{name}": partial(openapi.asset, name) for name in openapi.ASSETS},
        }
        for base in (v2_path, f"{v2_path}/versions/{VERSION}"):
            posts[f"{base}/infer"] = v2_rest.decode
            gets[base] = lambda: RestResponse.json(metadata.of_model(model))
            gets[f"{base}/config"] = lambda: RestResponse.json(triton_config.of_model(model))
            gets[f"{base}/ready"] = self._readiness
        self._posts = {path.encode(): decode for path, decode in posts.items()}
        self._gets = {path.encode(): respond for path, respond in gets.items()}

    async def handle(self, request: HttpRequest) -> None:
        path = request.path.partition(b"?")[0]
        if path not in self._posts:
            path = unquote_to_bytes(path).rstrip(b"/") or b"/"
        try:
            response = await self._respond(request, path)
            reserve_reply(request, len(response.body))
        except RefusalError as error:
            is_openai = path in openai_routes.PATHS
            response = error_response(error) if is_openai else RestResponse.json({"error": str(error)}, error.status)
        await response.send(request)

    async def _respond(self, request: HttpRequest, path: bytes) -> RestResponse:
        model = self._model
        if request.method == b"POST" and (decode := self._posts.get(path)):
            received = await receive_json(request, may_have_binary=decode is v2_rest.decode)
            timeout = seconds(request.headers.get(TIMEOUT))
            response, is_cacheable, timing = await run_inference(
                model, partial(decode, model, received), request, timeout, self._tracing, len(received.body)
            )
            response.describe(timing, is_cacheable=is_cacheable)
            return response
        if request.method == b"POST" and (answer := openai_routes.HANDLERS.get(path)):
            return await answer(model, request, self._tracing)
        if request.method in (b"GET", b"HEAD") and path in self._gets:
            return self._gets[path]()
        return self._no_route(request.method.decode(), path)

    def _models(self) -> RestResponse:
        cards = [openai_routes.card(self._model), *openai_routes.adapter_cards(self._model)]
        return RestResponse.json({"object": "list", "data": cards, "models": [self._model.name]})

    def _state(self) -> RestResponse:
        model = self._model
        state = ServerState(
            phase=model.status.phase,
            note=model.status.note,
            retrying=model.weights.is_retrying,
            weights=model.weights.version,
            source=model.weights.poll_source(),
            measured=model.status.measured,
            fast_paths=tuple(model.status.fast_paths),
            fallbacks=model.status.fallbacks,
            gives_embeddings=model.status.gives_embeddings,
            adapters=model.adapters.states,
            startup=model.status.clock.times if model.status.phase is StartupPhase.READY else None,
            transport=model.status.transport,
        )
        return RestResponse.json(msgspec.to_builtins(state))

    def _readiness(self, **more: object) -> RestResponse:
        ready = self._model.ready
        return RestResponse.json({"name": self._model.name, "ready": ready, **more}, 200 if ready else 503)

    def _no_route(self, method: str, path: bytes) -> RestResponse:
        text = path.decode(errors="replace")[:200]
        if path in self._posts or path in self._gets or path in openai_routes.HANDLERS:
            response = RestResponse.json({"error": f"{text} does not take {method}"}, 405)
            response.headers = b"Allow: GET, HEAD\r\n" if path in self._gets else b"Allow: POST\r\n"
            return response
        for card in openai_routes.adapter_cards(self._model):
            if method == "GET" and text == f"/v1/models/{card['id']}":
                return RestResponse.json(card)
        if named := _NAMES_A_MODEL.match(text):
            self._model.require(named[1], named[2] or "")
        raise NotFoundError(f"there is no route {text}; see /docs")
