"""The CustomResourceDefinition, generated from the types. `make crds` writes it out."""

import yaml

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.service import InferenceService

_READY = '.status.conditions[?(@.type=="Ready")]'
_COLUMNS = [
    {"name": "Ready", "type": "string", "jsonPath": f"{_READY}.status"},
    {"name": "Status", "type": "string", "jsonPath": f"{_READY}.reason"},
    {"name": "Available", "type": "integer", "jsonPath": ".status.readyReplicas"},
    {"name": "Rollout", "type": "string", "jsonPath": ".status.rollout.phase"},
    {"name": "URL", "type": "string", "jsonPath": ".status.url"},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
    {"name": "Model", "type": "string", "jsonPath": ".spec.model.uri", "priority": 1},
    {"name": "Message", "type": "string", "jsonPath": f"{_READY}.message", "priority": 1},
]


def _structural(schema: Json, definitions: Json) -> Json:
    """Rewrite pydantic's JSON Schema in the subset that Kubernetes accepts."""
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


def schema() -> Json:
    generated = InferenceService.model_json_schema()
    definitions = generated.pop("$defs")
    del generated["properties"]["metadata"]  # The API server has its own rules for it.
    root = _structural(generated, definitions)
    root["required"] = ["spec"]
    root["properties"] |= {"apiVersion": {"type": "string"}, "kind": {"type": "string"}, "metadata": {"type": "object"}}
    return root


def definition() -> Json:
    scale = {
        "specReplicasPath": ".spec.replicas",
        "statusReplicasPath": ".status.replicas",
        "labelSelectorPath": ".status.selector",
    }
    version = {
        "name": names.VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}, "scale": scale},
        "additionalPrinterColumns": _COLUMNS,
        "schema": {"openAPIV3Schema": schema()},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names.PLURAL}.{names.GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": names.GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": names.KIND,
                "plural": names.PLURAL,
                "singular": names.KIND.lower(),
                "shortNames": ["infsvc"],
            },
            "versions": [version],
        },
    }


def render() -> str:
    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

    header = "# Generated from operator/slicewise/api by `make crds`. Do not edit.\n"
    return header + yaml.dump(definition(), Dumper=Dumper, sort_keys=False, width=120)


if __name__ == "__main__":
    print(render(), end="")
