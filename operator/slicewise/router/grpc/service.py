"""The router's gRPC methods: those that go to a model, and those that it answers itself."""

import secrets
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc
from grpc import StatusCode
from open_inference.grpc import protocol

from slicewise.api import names
from slicewise.router.admission import MAX_BODY_BYTES
from slicewise.router.call import REQUEST_ID, Purpose, RefusalError
from slicewise.router.grpc.bridge import Bridge
from slicewise.router.grpc.call import Channels, GrpcCall, Metadata
from slicewise.router.proxy import SERVER_METADATA, Proxy

_OF_A_MODEL = {
    "ModelInfer": Purpose.INFERENCE,
    "ModelReady": Purpose.READINESS,
    "ModelMetadata": Purpose.METADATA,
    "ModelConfig": Purpose.METADATA,
}
_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.DEADLINE_EXCEEDED,
    413: StatusCode.RESOURCE_EXHAUSTED,
    429: StatusCode.RESOURCE_EXHAUSTED,
    504: StatusCode.DEADLINE_EXCEEDED,
}
_MAX_CONNECTIONS = 5000
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
    ("grpc.max_concurrent_streams", 1024),
    ("grpc.server_handshake_timeout_ms", 10_000),
    ("grpc.max_connection_idle_ms", 120_000),
    # As for HTTP: clients must reconnect now and then, to find routers that were added.
    ("grpc.max_connection_age_ms", 60_000),
    ("grpc.max_connection_age_grace_ms", names.MAX_TIMEOUT_SECONDS * 1000),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
]


class Service:
    def __init__(self, proxy: Proxy, channels: Channels) -> None:
        self._proxy = proxy
        self._channels = channels
        own = {
            "ServerLive": lambda: protocol.ServerLiveResponse(live=True),
            "ServerReady": lambda: protocol.ServerReadyResponse(ready=proxy.table.is_synced),
            "ServerMetadata": lambda: protocol.ServerMetadataResponse(**SERVER_METADATA),
        }
        methods = {name: partial(_answer_locally, reply) for name, reply in own.items()}
        methods |= {name: partial(self._forward, name) for name in _OF_A_MODEL}
        # As streams, so that the wait for a client's message is ours to bound. On the wire it is all the same.
        handlers: Any = {name: grpc.stream_unary_rpc_method_handler(method) for name, method in methods.items()}
        self._server = grpc.aio.server(options=_OPTIONS)
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(names.GRPC_SERVICE, handlers)])
        name = f"slicewise-{secrets.token_hex(8)}"
        # Linux's abstract sockets need no writable folder.
        path = f"\0{name}" if sys.platform == "linux" else f"{tempfile.gettempdir()}/{name}"
        self._server.add_insecure_port(f"unix-abstract:{name}" if sys.platform == "linux" else f"unix:{path}")
        self.bridge = Bridge(path, _MAX_CONNECTIONS)

    async def start(self) -> None:
        await self._server.start()

    async def drain(self, seconds: float) -> None:
        await self._server.stop(seconds)
        await self.bridge.emptied(min(seconds, 30))

    async def _forward(self, method: str, _: Any, context: Any) -> bytes:
        call = GrpcCall(f"/{names.GRPC_SERVICE}/{method}", _OF_A_MODEL[method], context, self._channels)
        own: Metadata = [(REQUEST_ID.decode(), call.id.decode())]
        try:
            reply = await self._proxy.forward(call)
        except RefusalError as refusal:
            if call.purpose is Purpose.READINESS and refusal.status in (404, 503):
                return b""  # Not ready, which the protocol says with a reply and not with an error.
            own += [("retry-after", str(refusal.retry_after))] if refusal.status in (429, 503) else []
            await context.abort(_CODES.get(refusal.status, StatusCode.UNAVAILABLE), str(refusal), tuple(own))
        own.append((names.REVISION_HEADER.lower(), reply.revision))
        own += [(names.CACHE_HEADER.lower(), "hit")] if call.is_from_cache else []
        if reply.code is not StatusCode.OK:
            await context.abort(reply.code, reply.details, (*reply.trailing, *own))
        await context.send_initial_metadata((*reply.leading, *own))
        context.set_trailing_metadata(tuple(reply.trailing))
        return reply.body


async def _answer_locally(reply: Callable[[], Any], *_: Any) -> bytes:
    return bytes(reply().SerializeToString())
