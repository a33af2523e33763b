"""This module passes each request to the member that it is for, and answers those that are about the whole pod."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from slicewise_common.errors import RefusalError
from slicewise_common.headers import MEMBER
from slicewise_common.transport.grpc_request import GrpcRequest, GrpcResponse
from slicewise_common.transport.http_request import HttpRequest
from slicewise_common.transport.request import Request
from slicewise_server.core.errors import BadRequestError, NotFoundError, UnavailableError
from slicewise_server.pool.member import Member
from slicewise_server.pool.member_list import MemberList
from slicewise_server.pool.members import PoolMembers
from slicewise_server.pool.reports import PoolReports
from slicewise_server.protocols.response import RestResponse
from slicewise_server.protocols.rest import STATE_PATH

_NAMES_A_MODEL = re.compile(rb"/v[12]/models/([^/:?]+)")
# Routers hear of a new revision before the pod does, whose list comes by way of the kubelet.
_LIST_DELAY_SECONDS = 10


class PoolRoutes:
    def __init__(self, members: PoolMembers, member_list: MemberList, reports: PoolReports) -> None:
        self._members = members
        self._list = member_list
        self._own: dict[bytes, Callable[[], RestResponse]] = {
            b"/v2/health/live": lambda: RestResponse.json({"live": True}),
            b"/v2/health/ready": lambda: RestResponse.json({"ready": True}),
            b"/v2/models": lambda: RestResponse.json({"models": sorted(member_list.revisions_by_service)}),
            b"/metrics": lambda: RestResponse(reports.exposition(), content_type=CONTENT_TYPE_PLAIN_0_0_4.encode()),
            STATE_PATH.encode(): lambda: RestResponse(msgspec.json.encode(reports.state())),
        }

    async def handle_http(self, request: HttpRequest) -> None:
        if MEMBER not in request.headers and (respond := self._own.get(request.path.partition(b"?")[0])):
            return await respond().send(request)
        try:
            member = await self._member_for(request)
            model = await self._members.enter(member)
        except RefusalError as error:
            return await RestResponse.json({"error": str(error)}, error.status).send(request)
        try:
            return await model.rest.handle(request)
        finally:
            self._members.leave(member)

    async def handle_grpc(self, call: GrpcRequest) -> GrpcResponse:
        try:
            member = await self._member_for(call)
            model = await self._members.enter(member)
        except RefusalError as error:
            return GrpcResponse.refusal(error)
        try:
            return await model.grpc.handle(call)
        finally:
            self._members.leave(member)

    async def _member_for(self, request: Request) -> Member:
        """The member itself checks that the request's path or body names its service."""
        revision = request.headers.get(MEMBER, b"").decode("latin-1") or self._revision_in(request.path)
        if member := self._members.by_revision.get(revision):
            return member
        with suppress(TimeoutError):
            async with asyncio.timeout(_LIST_DELAY_SECONDS):
                while revision not in self._members.by_revision:
                    await self._list.next_change()
                return self._members.by_revision[revision]
        raise UnavailableError(f"this pod has not been told of the revision {revision[:100]!r}")

    def _revision_in(self, path: bytes) -> str:
        named = _NAMES_A_MODEL.match(path)
        service = named[1].decode("latin-1") if named else None
        revisions = self._list.revisions_by_service.get(service or "", [])
        if service and not revisions:
            raise NotFoundError(f"there is no model {service[:100]!r} in this pool")
        if len(revisions) != 1:
            raise BadRequestError(f"name the revision that is to answer in the header {MEMBER.decode().title()}")
        return revisions[0]
