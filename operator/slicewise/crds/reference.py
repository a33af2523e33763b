"""Renders the manual's API reference from the resources' schemas."""

import json
import re
from collections.abc import Iterator, Mapping

from slicewise.api import names
from slicewise.api.schema import DURATION_PATTERN, Json

PATH = "docs/reference/api.md"

_HEAD = f"""\
<!-- Generated from operator/slicewise/api by `make crds`. Do not edit. -->

# API reference

Every field of the three kinds in `{names.API_VERSION}`. [Services](../guides/services.md),
[Model pools](../guides/model-pools.md) and [GPU pools](../guides/cluster/pools.md) explain them.

A duration is written as `500ms`, `30s` or `1h30m`, and a quantity as `500m`, `2` or `8Gi`. A required field is needed
only if its parent is there. `slicewise validate` also checks the rules that span several fields.
"""
_COLUMNS = "| Field | Type | Default | Meaning |\n|---|---|---|---|"


def _fields(schema: Json) -> Json:
    fields: Json = schema.get("items", schema).get("properties", {})
    return fields


def _range(schema: Json) -> str:
    low = schema.get("minimum")
    high = schema.get("maximum")
    if low is None:
        return "" if high is None else f", at most {high:.10g}"
    if schema.get("exclusiveMinimum"):
        return f", above {low:.10g}" + ("" if high is None else f", at most {high:.10g}")
    return f", at least {low:.10g}" if high is None else f", {low:.10g} to {high:.10g}"


def _type(schema: Json) -> str:
    if "enum" in schema:
        return ", ".join(f"`{choice}`" for choice in schema["enum"])
    if "items" in schema:
        limit = f", at most {schema['maxItems']}" if schema.get("maxItems") else ""
        return f"list of {_type(schema['items'])}{limit}"
    if "additionalProperties" in schema:
        return f"map of {_type(schema['additionalProperties'])}"
    if schema.get("x-kubernetes-int-or-string"):
        return "quantity"
    if schema.get("pattern") == DURATION_PATTERN:
        return "duration"
    return "time" if schema.get("format") == "date-time" else schema["type"] + _range(schema)


def _default(schema: Json) -> str:
    value = schema.get("default")
    if value in (None, "", {}, []):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _meaning(schema: Json) -> str:
    """Returns the description with Markdown escaped: on GitHub, `$` starts a formula and `|` a new cell."""
    return re.sub(r"[|$<*]", r"\\\g<0>", " ".join(schema.get("description", "").split()))


def _rows(schema: Json, prefix: str, listed: dict[str, str], top: str, *, is_deep: bool = True) -> Iterator[str]:
    """`listed` records where each set of fields first appeared, so that a repeated type refers back to it."""
    required = schema.get("items", schema).get("required", ())
    for name, field in _fields(schema).items():
        path = prefix + name
        inner = _fields(field)
        if inner and not is_deep:
            continue
        first = listed.setdefault(json.dumps(inner), f"{top}.{path}") if inner else None
        is_repeat = first not in (None, f"{top}.{path}")
        meaning = _meaning(field) + (f" Its fields are those of `{first}`." if is_repeat else "")
        yield f"| `{path}` | {_type(field)} | {'required' if name in required else _default(field)} | {meaning} |"
        if not is_repeat:
            yield from _rows(field, path + ("[]." if "items" in field else "."), listed, top)


def _sections(kind: str, schema: Json) -> Iterator[str]:
    listed: dict[str, str] = {}
    for part in ("spec", "status"):
        whole = schema["properties"][part]
        yield f"## {kind} {part}\n\n{_meaning(whole)}"
        yield "\n".join([_COLUMNS, *_rows(whole, "", listed, part, is_deep=False)])
        for name, field in _fields(whole).items():
            if _fields(field):
                top = f"{part}.{name}" + ("[]" if "items" in field else "")
                listed.setdefault(json.dumps(_fields(field)), top)
                required = " Required." if name in whole.get("required", ()) else ""
                yield f"### `{top}`\n\n{_meaning(field)}{required}"
                yield "\n".join([_COLUMNS, *_rows(field, "", listed, top)])


def render(schemas: Mapping[str, Json]) -> str:
    sections = (section for kind, schema in schemas.items() for section in _sections(kind, schema))
    return _HEAD + "\n" + "\n\n".join(sections) + "\n"
