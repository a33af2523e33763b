"""The HTTP routes."""

import logging
import time
from dataclasses import asdict, dataclass
from importlib.metadata import version

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from slicewise_server.errors import BadRequestError, NotFoundError, RequestError, one_line
from slicewise_server.model import Model
from slicewise_server.protocols import v2_json

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 32 * 2**20


def _reply(body: object, status: int = 200) -> web.Response:
    return web.Response(
        body=body if isinstance(body, bytes) else orjson.dumps(body),
        status=status,
        headers={"Retry-After": "1"} if status == 503 else None,
        content_type="application/json",
    )


@dataclass(frozen=True)
class Routes:
    model: Model

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._answer], client_max_size=MAX_BODY_BYTES)
        app.router.add_post("/v2/models/{model}/infer", self._infer)
        app.router.add_get("/v2/models/{model}", self._model_metadata)
        app.router.add_get("/v2/models/{model}/ready", self._ready)
        app.router.add_get("/v2/health/ready", self._ready)
        app.router.add_get("/v2/health/live", self._live)
        app.router.add_get("/v2", self._server_metadata)
        app.router.add_get("/metrics", self._metrics)
        return app

    @web.middleware
    async def _answer(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        started = time.monotonic()
        try:
            if (name := request.match_info.get("model", self.model.name)) != self.model.name:
                raise NotFoundError(f"there is no model {name!r}; this server has {self.model.name!r}")
            response = await handler(request)
        except RequestError as error:
            response = _reply({"error": str(error)}, error.status)
        except web.HTTPRequestEntityTooLarge:
            response = _reply({"error": f"the request body is over the limit of {MAX_BODY_BYTES // 2**20} MiB"}, 413)
        except web.HTTPClientError as error:
            response = _reply({"error": f"{error.reason}: {request.method} {request.path}"}, error.status)
        except Exception as error:
            log.exception("a request failed")
            response = _reply({"error": f"the model failed: {one_line(error)}"}, 500)
        if request.method == "POST":
            self.model.metrics.answered(response.status, time.monotonic() - started)
        return response

    async def _infer(self, request: web.Request) -> web.Response:
        if "Inference-Header-Content-Length" in request.headers:
            raise BadRequestError("binary tensors are not supported; send each input's 'data' as JSON")
        try:
            message = v2_json.decode(await request.read())
        except web.RequestPayloadError as error:
            raise BadRequestError(f"the body cannot be read: {one_line(error)}") from None
        return _reply(v2_json.encode(self.model.name, message, await self.model.infer(message.inputs)))

    async def _model_metadata(self, _: web.Request) -> web.Response:
        task = self.model.task
        tensors = {"inputs": list(map(asdict, task.inputs)), "outputs": list(map(asdict, task.outputs))}
        return _reply({"name": self.model.name, "platform": "pytorch", **tensors})

    async def _ready(self, _: web.Request) -> web.Response:
        return _reply({"name": self.model.name, "ready": self.model.ready}, 200 if self.model.ready else 503)

    async def _live(self, _: web.Request) -> web.Response:
        return _reply({"live": True})

    async def _server_metadata(self, _: web.Request) -> web.Response:
        return _reply({"name": "slicewise-server", "version": version("slicewise"), "extensions": []})

    async def _metrics(self, _: web.Request) -> web.Response:
        body = generate_latest(self.model.metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})
