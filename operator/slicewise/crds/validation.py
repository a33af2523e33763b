"""Validates a manifest offline, with the same result as the API server would give."""

import difflib
import json
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from slicewise.api import names
from slicewise.api.model_pool import ModelPoolSpec
from slicewise.api.schema import DURATION_PATTERN, QUANTITY_PATTERN, Json
from slicewise.api.spec import Spec
from slicewise.crds import generate, json_schema

# An error message explains a pattern in words. Each key is the beginning of a pattern.
_PATTERNS = {
    DURATION_PATTERN: "a duration such as 500ms, 30s or 1h30m",
    QUANTITY_PATTERN: "a quantity such as 500m, 2 or 8Gi",
    "^[a-z0-9](": "a name of lower-case letters a to z, digits and hyphens",
}


class FieldError(NamedTuple):
    path: str
    message: str

    def __str__(self) -> str:
        return f"{self.path}: {self.message}" if self.path else self.message


def is_ours(document: Json) -> bool:
    """Returns whether a document is meant for Slicewise, even if its kind or group is misspelt. KServe's are not."""
    group = str(document.get("apiVersion", "")).partition("/")[0]
    return "slicewise" in group.lower() or (document.get("kind") in tuple(generate.RESOURCES) and "kserve" not in group)


def field_errors(document: Json) -> list[FieldError]:
    try:
        json.dumps(document, skipkeys=True, default=str)
    except (ValueError, RecursionError):
        return [FieldError("", "cannot be sent as JSON: an anchor contains itself, or a number is far too long")]
    kind = _kind_meant(str(document.get("kind")).lower())
    found = [
        FieldError(field, f"must be {expected}")
        for field, expected in (("apiVersion", names.API_VERSION), ("kind", kind))
        if document.get(field) != expected
    ]
    # The API server drops a status that comes with a manifest.
    known = _prune({key: value for key, value in document.items() if key != "status"}, _schema(kind), "", found)
    metadata = known.get("metadata")
    if isinstance(metadata, dict) and "name" not in metadata and "generateName" in metadata:
        metadata["name"] = f"{metadata['generateName']}"[:58] + "xxxxx"
    try:
        generate.RESOURCES[kind].model.model_validate(known)
    except ValidationError as error:
        found.extend(explain(error))
    return found


def _kind_meant(written: str) -> str:
    if "pool" not in written:
        return names.KIND
    return names.MODEL_POOL_KIND if "model" in written else names.POOL_KIND


def pool_spec_of(document: Json) -> ModelPoolSpec:
    """Returns the spec of a ModelPool that has passed validation."""
    schema = _schema(names.MODEL_POOL_KIND)["properties"]["spec"]
    return ModelPoolSpec.model_validate(_prune(document.get("spec") or {}, schema, "spec", []))


def spec_of(document: Json) -> Spec:
    """Returns the spec of an InferenceService that has passed validation."""
    return Spec.model_validate(_prune(document["spec"], _schema(names.KIND)["properties"]["spec"], "spec", []))


def explain(error: ValidationError) -> Iterator[FieldError]:
    for detail in error.errors():
        parts = (*detail["loc"], detail.get("ctx", {}).get("field") or None)
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts if part is not None)
        yield FieldError(path.lstrip("."), _message(detail))


def _message(detail: ErrorDetails) -> str:
    pattern = detail.get("ctx", {}).get("pattern", "")
    if meaning := next((words for start, words in _PATTERNS.items() if pattern.startswith(start)), None):
        return f"must be {meaning}, not {detail['input']!r}"
    message = "must be a mapping" if detail["type"] == "model_type" else detail["msg"]
    return message if isinstance(detail["input"], dict | list) else f"{message}, not {detail['input']!r}"


@cache
def _schema(kind: str) -> Json:
    schema = generate.schema(kind)
    schema["properties"]["metadata"] = {"properties": {name: {} for name in json_schema.METADATA_FIELDS}}
    return schema


def _prune(value: Any, schema: Json, path: str, found: list[FieldError]) -> Any:
    """Drops nulls, as the API server does, and adds unknown fields to `found`, as strict field validation does."""
    if isinstance(value, list) and "items" in schema:
        return [_prune(item, schema["items"], f"{path}[{index}]", found) for index, item in enumerate(value)]
    if isinstance(value, float) and value.is_integer():
        return int(value)  # kubectl sends 3.0 as 3.
    if not isinstance(value, dict):
        return value
    present = {str(name): field for name, field in value.items() if field is not None}
    if (fields := schema.get("properties")) is None:
        return {name: _prune(field, {}, path, found) for name, field in present.items()}
    prefix = f"{path}." if path else ""
    for name in present:
        if name not in fields:
            close = difflib.get_close_matches(name, fields, n=1)
            found.append(FieldError(prefix + name, "unknown field" + (f"; did you mean {close[0]}?" if close else "")))
    return {
        name: _prune(field, fields[name], prefix + name, found) for name, field in present.items() if name in fields
    }
