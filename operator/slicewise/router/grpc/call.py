"""Carrying a gRPC call to a pod, and its reply back."""

import asyncio
import base64
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import StringValue
from grpc import ChannelConnectivity, StatusCode

from slicewise.api import names
from slicewise.router.balancer import Address, Endpoint
from slicewise.router.call import CONNECT_SECONDS, REQUEST_ID, Call, Headers, Purpose, Reply, read_timing
from slicewise.router.errors import MAX_BODY_BYTES, DroppedError, RefusalError, UnreachableError
from slicewise.router.grpc.connection import Fields, Stream
from slicewise.router.incoming import inflated
from slicewise.router.trials import answers

REVISION = names.REVISION_HEADER.lower().encode()
CACHE = names.CACHE_HEADER.lower().encode()

_STATUSES = {
    StatusCode.OK: 200,
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.UNIMPLEMENTED: 404,
    StatusCode.RESOURCE_EXHAUSTED: 413,
    StatusCode.UNAVAILABLE: 503,
}
_OPTIONS = [
    ("grpc.max_receive_message_length", 4 * MAX_BODY_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # The timeout also becomes the kernel's, which is what notices a lost node. Servers refuse more frequent pings.
    ("grpc.keepalive_time_ms", 360_000),
    ("grpc.keepalive_timeout_ms", 8000),
]
_PASSED_ON = re.compile(rb"(?!grpc-|(?:te|host|user-agent|content-type|content-length)$)[-0-9a-z_.]+")
_TIMEOUT = re.compile(rb"(\d{1,8})([HMSmun])")
_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}


class Channels:
    """One for each pod, made when it is first needed."""

    def __init__(self) -> None:
        self._channels: dict[Address, grpc.aio.Channel] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def keep_only(self, addresses: Collection[Address]) -> None:
        for address in self._channels.keys() - addresses:
            closing = asyncio.create_task(self._channels.pop(address).close(grace=names.MAX_TIMEOUT_SECONDS))
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)

    async def close(self) -> None:
        self.keep_only(())
        await asyncio.gather(*self._closing)

    async def connected(self, address: Address, deadline: float) -> grpc.aio.Channel:
        """Connecting first is what tells a pod that cannot be reached from one that broke off a call."""
        if (channel := self._channels.get(address)) is None:
            target = f"ipv6:[{address.host}]" if ":" in address.host else f"ipv4:{address.host}"
            channel = self._channels[address] = grpc.aio.insecure_channel(f"{target}:{address.port}", _OPTIONS)
        give_up = monotonic() + CONNECT_SECONDS
        while self._channels.get(address) is channel and (now := monotonic()) < give_up:
            state = channel.get_state(try_to_connect=True)
            if state is ChannelConnectivity.READY:
                return channel
            if state is ChannelConnectivity.TRANSIENT_FAILURE:
                break
            if now > deadline:
                raise TimeoutError
            await asyncio.sleep(0.002)  # grpcio's own wait cannot be cancelled, and outlives a closed channel.
        raise UnreachableError


@dataclass(slots=True)
class GrpcReply(Reply):
    code: StatusCode
    details: str
    leading: Fields
    trailing: Fields


class GrpcCall(Call[GrpcReply]):
    def __init__(self, stream: Stream, purpose: Purpose, channels: Channels) -> None:
        super().__init__(b"POST", stream.headers[b":path"], stream.headers, purpose, stream)
        self.client = stream.client.host
        self._channels = channels
        if given := _TIMEOUT.fullmatch(self.headers.get(b"grpc-timeout", b"")):
            self.patience = int(given[1]) * _SECONDS[given[2]]

    async def receive(self, hold: Callable[[int], None]) -> None:
        await super().receive(hold)
        prefix, message = self.body[:5], self.body[5:]
        if len(prefix) < 5 or int.from_bytes(prefix[1:]) != len(message):
            raise RefusalError(400, "the call must have exactly one message")
        self.body = inflated(message) if prefix[0] else message

    def model_in_body(self) -> str:
        """Every request of the protocol has the model's name as its first field, just as a StringValue has."""
        try:
            return StringValue.FromString(self.body).value
        except DecodeError:
            raise RefusalError(400, "the message is not valid protobuf") from None

    def rows(self, reply: GrpcReply) -> answers.Rows:
        return answers.from_grpc(reply.body)

    async def ask(self, endpoint: Endpoint) -> GrpcReply:
        channel = await self._channels.connected(endpoint.pod.address, self.deadline)
        method: Any = channel.unary_unary(self.path.decode())
        asked = method(self.body, timeout=self.deadline - monotonic(), metadata=tuple(_metadata(self.headers)))
        try:
            code = await asked.code()
        finally:
            asked.cancel()
        leading, trailing = _fields(await asked.initial_metadata()), _fields(await asked.trailing_metadata())
        if code is StatusCode.DEADLINE_EXCEEDED:
            raise TimeoutError
        # A pod that refuses a call says when to come back. A connection that broke cannot.
        if code in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED) and b"retry-after" not in dict(trailing):
            raise DroppedError
        body = await asked if code is StatusCode.OK else b""
        may_be_stored = b"no-store" not in dict(leading).get(b"cache-control", b"")
        timing = read_timing(dict(trailing).get(b"server-timing", b""))
        common = _STATUSES.get(code, 500), body, endpoint.revision, monotonic(), may_be_stored, timing
        return GrpcReply(*common, code, await asked.details(), leading, trailing)


def _metadata(headers: Headers) -> Iterator[tuple[str, str | bytes]]:
    """grpcio takes binary values decoded, and fails a call for any other that is not printable."""
    for name, value in headers.items():
        if _PASSED_ON.fullmatch(name):
            if name.endswith(b"-bin"):
                with suppress(ValueError):
                    yield name.decode(), base64.b64decode(value + b"==")
            elif value.isascii() and value.decode().isprintable():
                yield name.decode(), value.decode()


def _fields(metadata: Iterable[tuple[str, str | bytes]]) -> Fields:
    return [
        (name.encode(), base64.b64encode(value) if isinstance(value, bytes) else value.encode(errors="replace"))
        for name, value in metadata
        if name.encode() not in (REQUEST_ID, REVISION, CACHE)
    ]
