"""The router's gRPC methods. Those that name a model become calls, and the router answers the rest itself."""

from typing import Any

from grpc import StatusCode
from open_inference.grpc import protocol

from slicewise.api import names
from slicewise.router.admission.pipeline import RequestPipeline
from slicewise.router.core.call import Purpose
from slicewise.router.core.errors import ScaledToZeroError
from slicewise.router.listening.local_routes import SERVER_METADATA
from slicewise.router.upstream.channels import ChannelPool
from slicewise.router.upstream.grpc_call import CACHE_FIELD, REVISION_FIELD, GrpcCall
from slicewise_common.errors import RefusalError
from slicewise_common.headers import REQUEST_ID
from slicewise_common.transport.grpc_request import GrpcRequest, GrpcResponse

_MODEL_METHODS = {
    "ModelInfer": Purpose.INFERENCE,
    "ModelReady": Purpose.READINESS,
    "ModelMetadata": Purpose.METADATA,
    "ModelConfig": Purpose.METADATA,
}


class GrpcMethods:
    def __init__(self, pipeline: RequestPipeline, channels: ChannelPool) -> None:
        self._pipeline = pipeline
        self._channels = channels

    async def handle(self, request: GrpcRequest) -> GrpcResponse:
        method = request.path.decode("latin-1").removeprefix(f"/{names.GRPC_SERVICE}/")
        if method in _MODEL_METHODS:
            return await self._forward(GrpcCall(request, _MODEL_METHODS[method], self._channels))
        local: dict[str, Any] = {
            "ServerLive": protocol.ServerLiveResponse(live=True),
            "ServerReady": protocol.ServerReadyResponse(ready=self._pipeline.table.is_synced),
            "ServerMetadata": protocol.ServerMetadataResponse(**SERVER_METADATA),
        }
        if method not in local:
            return GrpcResponse.unimplemented(request)
        return GrpcResponse(local[method].SerializeToString())

    async def _forward(self, call: GrpcCall) -> GrpcResponse:
        added = [(REQUEST_ID, call.id)]
        try:
            reply = await self._pipeline.forward(call)
        except ScaledToZeroError:
            return GrpcResponse(protocol.ModelReadyResponse(ready=True).SerializeToString(), added)
        except RefusalError as refusal:
            if call.purpose is Purpose.READINESS and refusal.status in (404, 503):
                return GrpcResponse(b"", added)  # The protocol says "not ready" with an empty reply, not an error.
            return GrpcResponse.refusal(refusal, added)
        added.append((REVISION_FIELD, reply.revision.encode()))
        if call.served_by:
            added.append((names.SERVED_BY_HEADER.lower().encode(), call.served_by))
        if call.is_from_cache:
            added.append((CACHE_FIELD, b"hit"))
        if reply.code is StatusCode.OK:
            return GrpcResponse(reply.body, leading=reply.leading + added, trailing=reply.trailing)
        return GrpcResponse(None, trailing=reply.trailing + added, code=reply.code, details=reply.details)
