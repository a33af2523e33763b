"""Carrying a gRPC call to a pod, and its reply back."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass
from time import monotonic
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import StringValue
from grpc import ChannelConnectivity, StatusCode

from slicewise.api import names
from slicewise.router.admission import MAX_BODY_BYTES
from slicewise.router.balancer import Address, Endpoint
from slicewise.router.call import (
    CONNECT_SECONDS,
    Call,
    DroppedError,
    Purpose,
    RefusalError,
    Reply,
    UnreachableError,
)

Metadata = list[tuple[str, str | bytes]]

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
_NOT_PASSED_ON = (b"grpc-", b":", b"user-agent")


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
    leading: Metadata
    trailing: Metadata


class GrpcCall(Call[GrpcReply]):
    def __init__(self, method: str, purpose: Purpose, context: Any, channels: Channels) -> None:
        headers = {name.encode(): _bytes(value) for name, value in context.invocation_metadata()}
        super().__init__(b"POST", method.encode(), headers, purpose)
        self._context = context
        self._channels = channels
        if (seconds := context.time_remaining()) is not None:
            self.patience = seconds

    async def receive(self, hold: Callable[[int], None]) -> None:
        try:
            message = await asyncio.wait_for(self._context.read(), self.deadline - monotonic())
        except TimeoutError:
            raise RefusalError(408, "the request's message did not arrive in time") from None
        if not isinstance(message, bytes):
            raise RefusalError(400, "the call has no message")
        self.body, self.is_received = message, True
        hold(len(message))

    def model_in_body(self) -> str:
        """Every request of the protocol has the model's name as its first field, just as a StringValue has."""
        try:
            return StringValue.FromString(self.body).value
        except DecodeError:
            raise RefusalError(400, "the message is not valid protobuf") from None

    async def ask(self, endpoint: Endpoint) -> GrpcReply:
        channel = await self._channels.connected(endpoint.pod.address, self.deadline)
        metadata = tuple(
            (name.decode(), value if name.endswith(b"-bin") else value.decode("latin-1"))
            for name, value in self.headers.items()
            if not name.startswith(_NOT_PASSED_ON)
        )
        method: Any = channel.unary_unary(self.path.decode())
        asked = method(self.body, timeout=self.deadline - monotonic(), metadata=metadata)
        try:
            code = await asked.code()
        finally:
            asked.cancel()
        leading, trailing = list(await asked.initial_metadata()), list(await asked.trailing_metadata())
        if code is StatusCode.DEADLINE_EXCEEDED:
            raise TimeoutError
        # A pod that refuses a call says when to come back. A connection that broke cannot.
        if code in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED) and "retry-after" not in dict(trailing):
            raise DroppedError
        body = await asked if code is StatusCode.OK else b""
        may_be_stored = "no-store" not in dict(leading).get("cache-control", "")
        status, details = _STATUSES.get(code, 500), await asked.details()
        return GrpcReply(status, body, endpoint.revision, monotonic(), may_be_stored, code, details, leading, trailing)


def _bytes(value: str | bytes) -> bytes:
    return value if isinstance(value, bytes) else value.encode(errors="replace")
