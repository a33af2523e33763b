"""Generates the CRDs from the resource types. `make crds` writes them, the JSON schemas and the API reference."""

import sys
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import NamedTuple

import yaml

from slicewise.api import names
from slicewise.api.model_pool import ModelPool
from slicewise.api.pool import GpuPool
from slicewise.api.schema import Json, Struct
from slicewise.api.service import InferenceService
from slicewise.crds import json_schema, reference

_READY = '.status.conditions[?(@.type=="Ready")]'
_SCALE = {
    "specReplicasPath": ".spec.replicas",
    "statusReplicasPath": ".status.replicas",
    "labelSelectorPath": ".status.selector",
}


def _column(name: str, path: str, kind: str = "string", **more: int) -> Json:
    return {"name": name, "type": kind, "jsonPath": path, **more}


class ResourceDefinition(NamedTuple):
    model: type[Struct]
    plural: str
    scope: str
    columns: list[Json]
    subresources: Json
    short_names: list[str]


_STATE_COLUMNS = [_column("Ready", f"{_READY}.status"), _column("Status", f"{_READY}.reason")]
_AGE = _column("Age", ".metadata.creationTimestamp", "date")
_MESSAGE = _column("Message", f"{_READY}.message", priority=1)
_SERVICE_COLUMNS = [
    *_STATE_COLUMNS,
    _column("Available", ".status.readyReplicas", "integer"),
    _column("Rollout", ".status.rollout.phase"),
    _column("URL", ".status.url"),
    _AGE,
    # Stable is the first revision. After a rollback, the spec names a model that does not serve.
    _column("Model", ".status.revisions[0].modelUri", priority=1),
    _column("GPU", ".status.revisions[0].device.kind", priority=1),
    _column("Card", ".status.revisions[0].cards[0]", priority=1),
    _column("Pool", ".status.revisions[0].modelPool", priority=1),
    _MESSAGE,
]
_POOL_COLUMNS = [
    _column("Mode", ".spec.mode"),
    *_STATE_COLUMNS,
    _column("GPUs", ".status.gpus", "integer"),
    _AGE,
    _MESSAGE,
]
_MODEL_POOL_COLUMNS = [
    *_STATE_COLUMNS,
    _column("Available", ".status.readyReplicas", "integer"),
    _column("Members", ".status.members", "integer"),
    _AGE,
    _column("GPU", ".status.pods.device.kind", priority=1),
    _MESSAGE,
]
RESOURCES = {
    names.KIND: ResourceDefinition(
        InferenceService, names.PLURAL, "Namespaced", _SERVICE_COLUMNS, {"scale": _SCALE}, ["infsvc"]
    ),
    names.POOL_KIND: ResourceDefinition(GpuPool, names.POOL_PLURAL, "Cluster", _POOL_COLUMNS, {}, []),
    names.MODEL_POOL_KIND: ResourceDefinition(
        ModelPool, names.MODEL_POOL_PLURAL, "Namespaced", _MODEL_POOL_COLUMNS, {}, []
    ),
}


def _structural(schema: Json, definitions: Json) -> Json:
    """Rewrites pydantic's JSON Schema as the structural schema that Kubernetes requires."""
    schema = {key: value for key, value in schema.items() if key != "title" and value is not None}
    if choices := schema.pop("anyOf", None):
        (present,) = (choice for choice in choices if choice.get("type") != "null")
        return _structural(present | schema, definitions)
    if target := schema.pop("$ref", None):
        if isinstance(schema.get("default"), dict):
            schema["default"] = {}  # The nested fields' own defaults fill it.
        return _structural(definitions[target.rpartition("/")[2]] | schema, definitions)
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if "exclusiveMinimum" in schema:
        schema |= {"minimum": schema["exclusiveMinimum"], "exclusiveMinimum": True}
    for key in ("items", "additionalProperties"):
        if key in schema:
            schema[key] = _structural(schema[key], definitions)
    if "properties" in schema:
        fields = schema["properties"].items()
        schema["properties"] = {name: _structural(field, definitions) for name, field in fields}
    return schema


def schema(kind: str) -> Json:
    generated = RESOURCES[kind].model.model_json_schema()
    definitions = generated.pop("$defs")
    del generated["properties"]["metadata"]  # The API server has its own rules for it.
    root = _structural(generated, definitions)
    root["required"] = [name for name in root["required"] if name != "metadata"]
    root["properties"] |= {"apiVersion": {"type": "string"}, "kind": {"type": "string"}, "metadata": {"type": "object"}}
    return root


def definition(kind: str) -> Json:
    resource = RESOURCES[kind]
    version = {
        "name": names.VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}} | resource.subresources,
        "additionalPrinterColumns": resource.columns,
        "schema": {"openAPIV3Schema": schema(kind)},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{resource.plural}.{names.GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": names.GROUP,
            "scope": resource.scope,
            "names": {
                "kind": kind,
                "plural": resource.plural,
                "singular": kind.lower(),
                "shortNames": resource.short_names,
            },
            "versions": [version],
        },
    }


def render(kind: str) -> str:
    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

    header = "# Generated from operator/slicewise/api by `make crds`. Do not edit.\n"
    return header + yaml.dump(definition(kind), Dumper=Dumper, sort_keys=False, width=120)


def files(crd_folders: Iterable[str]) -> dict[str, str]:
    """Returns the text of each generated file, by its path from the root of the repository."""
    schemas = {kind: schema(kind) for kind in RESOURCES}
    return {
        **{f"{folder}/{RESOURCES[kind].plural}.yaml": render(kind) for folder, kind in product(crd_folders, RESOURCES)},
        **{json_schema.path(kind): json_schema.render(kind, each) for kind, each in schemas.items()},
        reference.PATH: reference.render(schemas),
    }


if __name__ == "__main__":
    for path, text in files(sys.argv[1:]).items():
        Path(path).write_text(text)
