"""Open Inference Protocol v2 over gRPC."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import grpc
from google.protobuf.message import DecodeError
from open_inference.grpc import protocol

from slicewise_server import limits
from slicewise_server.errors import BadRequestError, RequestError
from slicewise_server.model import VERSION, Answer, Model
from slicewise_server.protocols import metadata, triton_config, v2, wire
from slicewise_server.protocols.exchange import Decoded, exchange
from slicewise_server.tensors import DATATYPES, Array

if TYPE_CHECKING:
    from slicewise_server.protocols.tracing import Tracing

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
_CONTENTS = {
    "BOOL": "bool",
    **{f"{sign}INT{bits}": f"{sign.lower()}int" for sign in ("", "U") for bits in (8, 16, 32)},
    **{datatype: datatype.lower() for datatype in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
# By this the router tells a refusal from a broken connection, which has the same code.
_RETRY_AFTER = (("retry-after", "1"),)
_NO_STORE = (("cache-control", "no-store"),)
_OPTIONS = [
    ("grpc.max_receive_message_length", limits.MAX_BODY_BYTES),
    ("grpc.max_connection_idle_ms", limits.IDLE_SECONDS * 1000),
]


def create_server(service: "Service", socket: str) -> grpc.aio.Server:
    server = grpc.aio.server(options=_OPTIONS, maximum_concurrent_rpcs=limits.MAX_CONNECTIONS)
    methods = {
        "ServerLive": service.server_live,
        "ServerReady": service.server_ready,
        "ModelReady": service.model_ready,
        "ServerMetadata": service.server_metadata,
        "ModelMetadata": service.model_metadata,
        "ModelInfer": service.model_infer,
    }
    handlers = {
        name: _handler(method, getattr(protocol, f"{name}Request"), getattr(protocol, f"{name}Response"))
        for name, method in methods.items()
    }
    # Triton's request has the same fields as that for metadata.
    handlers["ModelConfig"] = _handler(
        service.model_config, protocol.ModelMetadataRequest, triton_config.response_type()
    )
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)])
    server.add_insecure_port(f"unix-abstract:{socket[1:]}" if socket.startswith("\0") else f"unix:{socket}")
    return server


def _handler(method: Callable[[Any, Any], Awaitable[dict[str, Any]]], request_type: Any, response_type: Any) -> Any:
    """Each method returns the fields of its response."""

    def parse(message: bytes) -> Any:
        """Left to grpcio, a corrupt message would get UNKNOWN, which a router holds against the pod."""
        try:
            return request_type.FromString(message)
        except DecodeError:
            raise BadRequestError(f"the message is not a valid {request_type.__name__}") from None

    async def handle(message: bytes, context: Any) -> Any:
        try:
            return response_type(**await method(parse(message), context))
        except RequestError as error:
            code = _CODES.get(error.status, grpc.StatusCode.INTERNAL)
            await context.abort(code, str(error)[:1000], _RETRY_AFTER if error.status == 503 else ())

    return grpc.unary_unary_rpc_method_handler(handle, response_serializer=response_type.SerializeToString)


@dataclass
class Service:
    model: Model
    tracing: "Tracing | None"
    in_flight: int = 0
    """Inference calls, each until its reply has been sent."""

    async def server_live(self, *_: Any) -> dict[str, Any]:
        return {"live": True}

    async def server_ready(self, *_: Any) -> dict[str, Any]:
        return {"ready": self.model.ready}

    async def model_ready(self, request: Any, _: Any) -> dict[str, Any]:
        return {"ready": self.model.ready and request.name == self.model.name and request.version in ("", VERSION)}

    async def server_metadata(self, *_: Any) -> dict[str, Any]:
        return metadata.of_server()

    async def model_metadata(self, request: Any, _: Any) -> dict[str, Any]:
        self.model.require(request.name, request.version)
        return metadata.of_model(self.model)

    async def model_config(self, request: Any, _: Any) -> dict[str, Any]:
        self.model.require(request.name, request.version)
        return {"config": triton_config.of_model(self.model)}

    async def model_infer(self, request: Any, context: Any) -> dict[str, Any]:
        self.model.require(request.model_name, request.model_version)
        self.in_flight += 1
        context.add_done_callback(self._landed)
        # Only the values of names that end in -bin are bytes.
        headers = {name.encode(): value.encode() for name, value in context.invocation_metadata() if type(value) is str}
        fields, is_cacheable, timing = await exchange(
            self.model, lambda: _decode(self.model, request), headers, context.time_remaining() or None, self.tracing
        )
        context.set_trailing_metadata((("server-timing", timing.decode()),))
        if not is_cacheable:
            await context.send_initial_metadata(_NO_STORE)
        return fields

    def _landed(self, _: Any) -> None:
        self.in_flight -= 1


def _decode(model: Model, request: Any) -> Decoded[dict[str, Any]]:
    raws = list(request.raw_input_contents) or [None] * len(request.inputs)
    if not request.inputs or len(raws) != len(request.inputs):
        raise BadRequestError("the request needs 'inputs', and either no 'raw_input_contents' or one for each")
    inputs = {tensor.name: _tensor(tensor, raw) for tensor, raw in zip(request.inputs, raws, strict=True)}
    if len(inputs) != len(raws):
        raise BadRequestError("'inputs' names a tensor twice")
    class_counts = {each.name: v2.class_count(model.task, each.name, _parameters(each)) for each in request.outputs}

    def encode(answer: Answer) -> dict[str, Any]:
        outputs = v2.requested_outputs(answer.outputs, class_counts)
        fields = {
            "model_name": request.model_name,
            "model_version": VERSION,
            "id": request.id,
            "outputs": [
                {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
                for name, array in outputs.items()
            ],
            # Triton's client reads nothing else.
            "raw_output_contents": [wire.to_raw(array) for array in outputs.values()],
        }
        if answer.truncated_rows:
            fields["parameters"] = {"truncated_rows": {"string_param": v2.truncated_rows(answer)}}
        return fields

    return inputs, _parameters(request), encode


def _parameters(owner: Any) -> dict[str, Any]:
    return {name: value for name, each in owner.parameters.items() for _, value in each.ListFields()}


def _tensor(tensor: Any, raw: bytes | None) -> Array:
    name, datatype, shape = tensor.name, tensor.datatype, list(tensor.shape)
    wire.check_header(name, datatype, shape)
    given = _parameters(tensor)
    v2.check_input(name, given)
    if raw is not None:
        array = wire.from_raw(name, datatype, shape, raw)
    elif datatype in _CONTENTS:
        values = list(getattr(tensor.contents, f"{_CONTENTS[datatype]}_contents"))
        array = wire.from_values(name, datatype, shape, values)
    else:
        raise BadRequestError(f"input {name!r}: {datatype} can be sent only in 'raw_input_contents'")
    return v2.decoded_input(name, array, given)
