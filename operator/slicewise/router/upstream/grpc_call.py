"""Sends a gRPC call to a pod, and reads its reply once there is memory for it."""

import asyncio
import base64
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import StringValue
from grpc import StatusCode

from slicewise.api import names
from slicewise.router.core.call import Call, Purpose, Reply, read_timing
from slicewise.router.core.endpoint import Endpoint
from slicewise.router.core.errors import ConnectionDroppedError
from slicewise.router.upstream.channels import ChannelPool
from slicewise_common.errors import RefusalError
from slicewise_common.headers import MEMBER, REQUEST_ID, Headers
from slicewise_common.transport.grpc_request import RETRY_AFTER, Fields, GrpcRequest

REVISION_FIELD = names.REVISION_HEADER.lower().encode()
CACHE_FIELD = names.CACHE_HEADER.lower().encode()

_HTTP_STATUSES = {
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
_FORWARDED = re.compile(rb"(?!grpc-|(?:te|host|user-agent|content-type|content-length|slicewise-member)$)[-0-9a-z_.]+")
# A reply is read while holding this part of the memory budget: 32 of 384 MiB, the size of the largest request.
_REPLY_ALLOWANCE_DIVISOR = 12


@dataclass(slots=True)
class GrpcReply(Reply):
    code: StatusCode
    details: str
    leading: Fields
    trailing: Fields


class GrpcCall(Call[GrpcReply]):
    def __init__(self, request: GrpcRequest, purpose: Purpose, channels: ChannelPool) -> None:
        super().__init__(request, b"POST", purpose)
        self.client_deadline = self.started + request.timeout
        self._channels = channels

    async def receive(self) -> None:
        await super().receive()
        self.request.reservation.grow(len(self.body))  # grpcio sends a copy.

    async def model_in_body(self) -> str:
        """Every request of the protocol has the model's name as its first field, just as a StringValue has."""
        try:
            return StringValue.FromString(self.body).value
        except DecodeError:
            raise RefusalError(400, "the message is not valid protobuf") from None

    async def send_to(self, endpoint: Endpoint) -> GrpcReply:
        channel = await self._channels.connected(endpoint.pod.address, self.deadline)
        # A unary call would take in the reply at once. As a stream, the reply stays with the pod until it is read.
        method: Any = channel.unary_stream(self.path.decode())
        member = [(MEMBER.decode(), endpoint.revision)] if endpoint.pod.pool_load else []
        rpc = method(self.body, timeout=self.deadline - monotonic(), metadata=(*_metadata(self.headers), *member))
        try:
            leading = _fields(await rpc.initial_metadata())
            body = await self._read_reply(rpc)
            code = await rpc.code()
        finally:
            rpc.cancel()
        trailing = _fields(await rpc.trailing_metadata())
        if code is StatusCode.DEADLINE_EXCEEDED:
            raise TimeoutError
        if code in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED) and RETRY_AFTER not in dict(trailing):
            raise ConnectionDroppedError
        return GrpcReply(
            status=_HTTP_STATUSES.get(code, 500),
            body=body,
            revision=endpoint.revision,
            first_byte_at=monotonic(),
            is_cacheable=b"no-store" not in dict(leading).get(b"cache-control", b""),
            timing=read_timing(dict(trailing).get(b"server-timing", b"")),
            code=code,
            details=await rpc.details(),
            leading=leading,
            trailing=trailing,
        )

    async def _read_reply(self, rpc: Any) -> bytes:
        """Waits for room for a large reply, since its size is not known before. Returns b"" if the call failed."""
        reservation = self.request.reservation
        allowance = reservation.budget.limit // _REPLY_ALLOWANCE_DIVISOR
        # The allowance has an account of its own, or it would wait for the very requests that are waiting for it.
        account = (reservation.account, "reading replies")
        if not reservation.budget.take(account, allowance):
            async with asyncio.timeout(self.deadline - monotonic()):
                await reservation.budget.wait_to_take(account, allowance)
        try:
            message = await rpc.read()
            body: bytes = b"" if message is grpc.aio.EOF else message
            if not self.is_mirrored:
                reservation.charge(len(body))
        except grpc.aio.AioRpcError:
            return b""
        finally:
            reservation.budget.give_back(account, allowance)
        return body


def _metadata(headers: Headers) -> Iterator[tuple[str, str | bytes]]:
    """grpcio takes binary values decoded, and fails a call for any other that is not printable."""
    for name, value in headers.items():
        if _FORWARDED.fullmatch(name):
            if name.endswith(b"-bin"):
                with suppress(ValueError):
                    yield name.decode(), base64.b64decode(value + b"==")
            elif value.isascii() and value.decode().isprintable():
                yield name.decode(), value.decode()


def _fields(metadata: Iterable[tuple[str, str | bytes]]) -> Fields:
    return [
        (name.encode(), base64.b64encode(value) if isinstance(value, bytes) else value.encode(errors="replace"))
        for name, value in metadata
        if name.encode() not in (REQUEST_ID, REVISION_FIELD, CACHE_FIELD)
    ]
