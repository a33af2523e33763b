"""An OpenAPI description with examples for the loaded model, and a page to try them on. It needs no internet."""

from collections.abc import Sequence
from typing import Any

from swagger_ui_bundle import swagger_ui_path

from slicewise_server.model import Model
from slicewise_server.protocols import metadata
from slicewise_server.protocols.http.messages import Response
from slicewise_server.tensors import DTYPES, TensorSpec

Json = dict[str, Any]

ASSETS = {"swagger-ui.css": b"text/css", "swagger-ui-bundle.js": b"text/javascript"}
PAGE = Response(
    b"""<!doctype html>
<title>Slicewise model server</title>
<link rel="stylesheet" href="docs/swagger-ui.css">
<div id="page"></div>
<script src="docs/swagger-ui-bundle.js"></script>
<script>SwaggerUIBundle({url: "openapi.json", dom_id: "#page"})</script>
""",
    content_type=b"text/html; charset=utf-8",
)


def asset(name: str) -> Response:
    return Response((swagger_ui_path / name).read_bytes(), content_type=ASSETS[name] + b"; charset=utf-8")


def _object(*required: str, **properties: Json) -> Json:
    return {"type": "object", "properties": properties} | ({"required": list(required)} if required else {})


def _list(items: Json) -> Json:
    return {"type": "array", "items": items}


def _json(schema: Json, **more: Any) -> Json:
    return {"content": {"application/json": {"schema": schema, **more}}}


def _example(spec: TensorSpec) -> Json:
    shape = [abs(size) for size in spec.shape]
    data: Any = {"BYTES": "A delight.", "BOOL": False}.get(spec.datatype, 0)
    for size in reversed(shape or [1]):
        data = [data] * size
    return {"name": spec.name, "datatype": spec.datatype, "shape": shape, "data": data}


def document(model: Model) -> Json:
    text: Json = {"type": "string"}
    inputs = model.task.inputs if model.ready else ()
    examples = list(map(_example, inputs))
    fields: dict[str, Json] = {
        "name": text,
        "datatype": text | {"enum": list(DTYPES)},
        "shape": _list({"type": "integer"}),
    }
    tensors = _list(_object(*fields, **fields, data=_list({}), parameters=_object()))

    def get(summary: str) -> Json:
        return {"get": {"summary": summary, "responses": {"200": {"description": "OK", **_json(_object())}}}}

    def post(summary: str, request: Json, example: Json, reply: Json) -> Json:
        faults: Sequence[tuple[str, str]] = (
            ("400", "The request is at fault; the error names the field"),
            ("413", "The body is too large"),
            ("500", "The model failed"),
            ("503", "Loading or overloaded; see Retry-After"),
        )
        responses = {code: {"description": why, **_json(_object("error", error={}))} for code, why in faults}
        responses["200"] = {"description": "The answer", **_json(reply)}
        body = {"required": True, **_json(request, example=example)}
        return {"post": {"summary": summary, "requestBody": body, "responses": responses}}

    paths = {
        f"/v2/models/{model.name}/infer": post(
            "Open Inference Protocol v2",
            _object("inputs", id=text, parameters=_object(), inputs=tensors, outputs=_list(_object("name", name=text))),
            {"inputs": examples},
            _object("model_name", "outputs", model_name=text, model_version=text, id=text, outputs=tensors),
        ),
        f"/v1/models/{model.name}:predict": post(
            "KServe v1",
            _object("instances", instances=_list({}), parameters=_object()),
            {"instances": [{example["name"]: example["data"][0] for example in examples}]},
            _object("predictions", predictions=_list({})),
        ),
        "/v1/embeddings": post(
            "OpenAI embeddings",
            _object("model", "input", model=text, input={}, encoding_format=text, dimensions={"type": "integer"}),
            {"model": model.name, "input": "A delight."},
            _object("data", data=_list(_object(index={"type": "integer"}, embedding={})), usage=_object()),
        ),
        "/v1/completions": post(
            "OpenAI completions",
            _object("model", "prompt", model=text, prompt={}, stream={"type": "boolean"}),
            {"model": model.name, "prompt": "Once upon a time", "max_tokens": 20},
            _object("choices", choices=_list(_object(text=text)), usage=_object()),
        ),
        "/v1/chat/completions": post(
            "OpenAI chat completions",
            _object("model", "messages", model=text, messages=_list(_object(role=text)), stream={"type": "boolean"}),
            {"model": model.name, "messages": [{"role": "user", "content": "Hello."}], "max_tokens": 20},
            _object("choices", choices=_list(_object(message=_object())), usage=_object()),
        ),
        f"/v2/models/{model.name}": get("The model's inputs and outputs"),
        f"/v2/models/{model.name}/ready": get("Whether the model is ready"),
        "/v2/health/live": get("Whether the server runs"),
        "/v2/health/ready": get("Whether the server is ready"),
        "/v2": get("The server's name, version and extensions"),
        "/v1/models": get("The model's name, for OpenAI's and KServe's clients"),
    }
    info = {"title": f"Slicewise: {model.name}", "version": metadata.of_server()["version"]}
    return {"openapi": "3.0.3", "info": info, "paths": paths}
