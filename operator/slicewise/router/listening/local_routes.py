"""The HTTP routes that the router answers itself: health, the list of models, metrics and state."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from time import monotonic
from urllib.parse import parse_qsl, quote, unquote

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Metric, ProcessCollector, generate_latest

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.router.admission.pipeline import RequestPipeline
from slicewise.router.core.api_routes import API_ROUTES, NO_STORED_RESPONSES
from slicewise.router.discovery import peers
from slicewise.router.listening import examples, state
from slicewise.router.telemetry import exposition
from slicewise.router.telemetry.scrapes import ScrapeLog, is_from_prometheus
from slicewise.router.upstream.api_errors import error_document
from slicewise.shared.pods import base_url
from slicewise_common.errors import RefusalError
from slicewise_common.transport.http_request import JSON_LINE, HttpRequest

SERVER_METADATA: Json = {
    "name": names.ROUTER_NAME,
    "version": version("slicewise"),
    "extensions": ["binary_tensor_data", "classification", "model_configuration"],
}
DOCUMENTATION_PATHS = re.compile(r"/openapi\.json|/docs(/[-\w]+[-\w.]*)?")
NO_STORE_LINE = b"Cache-Control: no-store\r\n"
_API_FOLDERS = ("/v1/responses/", "/v1/messages/", "/v1/audio/")
_METRICS_LINE = f"Content-Type: {CONTENT_TYPE_PLAIN_0_0_4}\r\n".encode()


@dataclass(frozen=True)
class InternalPort:
    """A NetworkPolicy tells callers apart by port and not by path, so metrics and state need a port of their own."""

    number: int
    public_metrics: bool = False
    """Whether the public port serves /metrics as well."""

    def is_only_way_to(self, path: str) -> bool:
        return path.startswith(names.STATE_PATH) or (path == "/metrics" and not self.public_metrics)


def path_of(target: bytes) -> str:
    return unquote(target.partition(b"?")[0]).rstrip("/") or "/"


def query_of(url: bytes) -> dict[str, str]:
    return dict(parse_qsl(url.partition(b"?")[2].decode("latin-1")))


def send_json(request: HttpRequest, document: object, status: int = 200, lines: bytes = b"") -> None:
    request.answer(status, JSON_LINE + lines, msgspec.json.encode(document))


def send_error(request: HttpRequest, status: int, message: str, lines: bytes = b"") -> None:
    """The error has the shape of the API that the path belongs to, which is KServe's unless it is another's."""
    path = path_of(request.path)
    if path in API_ROUTES or path.startswith(_API_FOLDERS):
        send_json(request, error_document(status, message, is_anthropic=path.startswith("/v1/messages")), status, lines)
    else:
        send_json(request, {"error": message}, status, lines)


def model_card(name: str) -> Json:
    """An adapter's parent is its service, as in vLLM."""
    service, _, adapter = name.partition(":")
    card: Json = {"id": name, "object": "model", "created": 0, "owned_by": "slicewise"}
    return card | {"parent": service} if adapter else card


class LocalRoutes:
    def __init__(self, pipeline: RequestPipeline, internal: InternalPort | None) -> None:
        self._pipeline = pipeline
        self._table = pipeline.table
        self._internal = internal
        self.scrapes = ScrapeLog(pipeline.accounting.counters)
        self._is_scraped_by_prometheus = False
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._documents: dict[str, Callable[[HttpRequest], object]] = {
            "/": lambda _: {"status": "alive"},
            "/v1/models": self._models,
            "/v2": lambda _: SERVER_METADATA,
            "/v2/models": lambda request: {"models": pipeline.visible_models(request)},
            "/v2/health/live": lambda _: {"live": True},
            peers.DEMAND_PATH: lambda _: state.request_rates(self._table),
            peers.KEY_LOAD_PATH: lambda _: state.key_loads(self._table),
            peers.ANSWER_PATH: lambda request: state.exposure(self._table, query_of(request.path)),
            names.JOURNAL_PATH: lambda request: state.events(self._table, query_of(request.path)),
            names.PAYLOAD_LOGS_PATH: lambda _: {"failures": self._table.payload_logs.problems()},
            names.REPLAY_PATH: lambda request: state.replay_page(self._table, query_of(request.path)),
        }

    async def handle_public(self, request: HttpRequest) -> None:
        """Prometheus follows the redirect, so a scrape job that names the public port works if policies admit it."""
        path = path_of(request.path)
        # Peers ask here for the examples of a service with TLS, and show the caller's key and grant.
        is_peers_request = request.is_encrypted and path == peers.EXAMPLES_PATH
        if self._internal and self._internal.is_only_way_to(path) and not is_peers_request:
            port = self._internal.number
            location = f"{base_url(request.server_host, port)}{quote(request.path, safe='/?&=%')}"
            send_json(request, {"error": f"this route is on port {port}"}, 307, f"Location: {location}\r\n".encode())
        else:
            await self.handle(request)

    async def handle_after_drain(self, request: HttpRequest) -> None:
        if path_of(request.path) == "/metrics":
            await self.handle_public(request)
        else:
            request.keeps_alive = False
            send_error(request, 503, "this router is stopping", b"Retry-After: 1\r\n")

    async def handle(self, request: HttpRequest) -> None:
        path = path_of(request.path)
        folder, _, name = path.rpartition("/")
        if path in API_ROUTES or (request.method not in (b"GET", b"HEAD") and path in self._documents):
            allowed = b"Allow: POST\r\n" if path in API_ROUTES else b"Allow: GET, HEAD\r\n"
            send_error(request, 405, f"{path} does not take {request.method.decode()}", allowed)
        elif path in self._documents:
            send_json(request, self._documents[path](request))
        elif path == "/v2/health/ready":
            send_json(request, {"ready": self._table.is_synced}, 200 if self._table.is_synced else 503)
        elif path == "/metrics":
            self._send_metrics(request)
        elif path == names.BACKLOG_PATH:
            send_json(request, await state.backlogs(self._table, long_poll=request.path.endswith(b"?wait")))
        elif path == peers.EXAMPLES_PATH:
            self._send_examples(request)
        elif folder == names.STATE_PATH:
            send_json(request, state.of_model(self._table, self._pipeline.keys, self._pipeline.certificates, name))
        elif DOCUMENTATION_PATHS.fullmatch(path):
            send_json(request, {"error": f"name a model, as in {path}?model=NAME"}, 400)
        elif path.startswith("/v1/responses/"):
            send_error(request, 404, NO_STORED_RESPONSES)
        else:
            send_error(request, 404, f"there is no route {path[:200]}")

    def _send_metrics(self, request: HttpRequest) -> None:
        self.scrapes.record(request, monotonic())
        self._is_scraped_by_prometheus = is_from_prometheus(request)
        routes = self._table.routes.values()
        for route in routes:
            route.backend.update_gauges()
        families = exposition.families(self._table.namespace, [route.meter for route in routes])
        texts = [family.text() for family in families]
        request.answer(200, _METRICS_LINE, b"".join([*texts, generate_latest(self._registry)]))

    def collect(self) -> Iterator[Metric]:
        """prometheus_client calls this at each scrape."""
        tokens = self._pipeline.accounting.counters.scrape(monotonic(), by_prometheus=self._is_scraped_by_prometheus)
        yield exposition.token_family(self._table.namespace, tokens)
        yield from self._table.payload_logs.families()

    def _send_examples(self, request: HttpRequest) -> None:
        model = query_of(request.path).get("model", "")
        try:
            send_json(request, examples.of_this_router(self._pipeline, model, request), lines=NO_STORE_LINE)
        except RefusalError as refusal:
            send_json(request, {"error": str(refusal)}, refusal.status)

    def _models(self, request: HttpRequest) -> object:
        """One object has both the fields that OpenAI's clients expect and the one that KServe's do."""
        models = self._pipeline.visible_models(request)
        adapters = [f"{name}:{adapter}" for name in models for adapter in sorted(self._table.routes[name].adapters)]
        return {"object": "list", "data": [model_card(name) for name in models + adapters], "models": models}
