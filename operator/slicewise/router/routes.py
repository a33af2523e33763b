"""The router's HTTP routes."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from slicewise.api import names
from slicewise.router.admission import RefusalError
from slicewise.router.meter import Meter
from slicewise.router.proxy import Proxy
from slicewise.router.split import Route
from slicewise.router.table import Table


def _json(body: object, status: int = 200) -> web.Response:
    headers = {"Retry-After": "1"} if status == 503 else {}
    # With a charset in the type, KServe's client would not show an error's text.
    return web.Response(body=json.dumps(body).encode(), status=status, headers=headers, content_type="application/json")


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RefusalError as refusal:
        is_openai = request.path == "/v1/embeddings"
        kind = "invalid_request_error" if refusal.status < 500 else "server_error"
        return _json({"error": {"message": str(refusal), "type": kind} if is_openai else str(refusal)}, refusal.status)
    except web.HTTPClientError as error:
        return _json({"error": f"{error.reason}: {request.method} {request.path}"}, error.status)


@dataclass(frozen=True)
class Routes:
    table: Table
    meter: Meter
    proxy: Proxy
    is_synced: Callable[[], bool]

    def application(self) -> web.Application:
        app = web.Application(middlewares=[_errors_as_json])
        app.router.add_route("*", "/v2/models/{model}{rest:(/.*)?}", self._model)
        app.router.add_route("*", "/v1/models/{model:[^/:]+}{verb:(:predict)?}", self._model)
        app.router.add_post("/v1/embeddings", self._model_in_body)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/", self._alive)
        app.router.add_get("/v2", self._metadata)
        app.router.add_get("/v2/health/live", self._live)
        app.router.add_get("/v2/health/ready", self._ready)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get(names.STATE_PATH + "/{model}", self._state)
        return app

    async def _model(self, request: web.Request) -> web.Response:
        return await self.proxy.forward(request, self._route(request.match_info["model"]))

    async def _model_in_body(self, request: web.Request) -> web.Response:
        body = await self.proxy.receive(request)
        try:
            name = json.loads(body)["model"]
        except (ValueError, TypeError, KeyError, RecursionError):
            name = None
        if not isinstance(name, str):
            raise RefusalError(400, "the body must be an uncompressed JSON object that names a 'model'")
        return await self.proxy.forward(request, self._route(name), body)

    async def _models(self, _: web.Request) -> web.Response:
        """In one object, what OpenAI's clients and KServe's expect."""
        known = sorted(self.table.routes)
        cards = [{"id": name, "object": "model", "created": 0, "owned_by": "slicewise"} for name in known]
        return _json({"object": "list", "data": cards, "models": known})

    async def _alive(self, _: web.Request) -> web.Response:
        return _json({"status": "alive"})

    def _route(self, name: str) -> Route:
        if route := self.table.routes.get(name):
            return route
        if not self.is_synced():
            raise RefusalError(503, "the router is starting")
        raise RefusalError(404, f"there is no model {name!r} in this namespace")

    async def _metadata(self, _: web.Request) -> web.Response:
        return _json({"name": names.ROUTER_NAME, "version": version("slicewise"), "extensions": ["binary_tensor_data"]})

    async def _live(self, _: web.Request) -> web.Response:
        return _json({"live": True})

    async def _ready(self, _: web.Request) -> web.Response:
        return _json({"ready": self.is_synced()}, 200 if self.is_synced() else 503)

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=self.meter.exposition(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _state(self, request: web.Request) -> web.Response:
        """The operator deletes a revision only once no router lists it here."""
        name = request.match_info["model"]
        route = self.table.routes.get(name)
        routed = {pool.revision for pool in route.pools} if route else set()
        return _json({"revisions": sorted(routed | self.meter.awaited_revisions(name))})
