"""Finds the route of a request in a user's file. A message goes on from the words that say where the request is."""

import json
import re
from typing import Any

from slicewise_common.files import ReadError

V1 = "/v1/models/{}:predict"
_V2 = "/v2/models/{}/infer"
OPENAI_ROUTES = {"messages": "/v1/chat/completions", "prompt": "/v1/completions", "input": "/v1/embeddings"}
_ROUTE_BY_FIELD = {"instances": V1, "inputs": V1, **OPENAI_ROUTES}
_ROUTE_BY_PATTERN = {
    re.compile(r"/v1/models/[^/:]+:predict"): V1,
    re.compile(r"/v2/models/[^/]+(/versions/[^/]+)?/infer"): _V2,
    # Azure's batch files leave the version out.
    **{re.compile(f"(/v1)?{route.removeprefix('/v1')}"): route for route in OPENAI_ROUTES.values()},
}


def unwrapped(entry: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Returns the body and the route of an entry that holds its request in a field."""
    body = entry.get("request", entry.get("body"))
    if not isinstance(body, dict):
        raise ReadError("has a request that is not a JSON object")
    if str(entry.get("method", "POST")).upper() != "POST":
        raise ReadError("has a method other than POST")
    url = entry.get("url", entry.get("path"))
    return body, route_of_body(body) if url is None else _route_of_url(str(url))


def route_of_body(body: dict[str, Any]) -> str:
    fields = [field for field in _ROUTE_BY_FIELD if body.get(field) is not None]
    if not fields:
        raise ReadError(f"is not a request: it has none of the fields {', '.join(_ROUTE_BY_FIELD)}")
    if len(fields) > 1:
        raise ReadError(f"has both {fields[0]} and {fields[1]}, so its route is unclear")
    return _V2 if _has_tensors(body.get("inputs")) else _ROUTE_BY_FIELD[fields[0]]


def _has_tensors(inputs: Any) -> bool:
    """Both of KServe's protocols have the field inputs. Only in v2 is it a list of tensors."""
    first = inputs[0] if isinstance(inputs, list) and inputs else None
    return isinstance(first, dict) and ("datatype" in first or first.keys() >= {"name", "data"})


def _route_of_url(url: str) -> str:
    """No part of the URL is kept, so a file cannot address another model or another route of the pods."""
    for pattern, route in _ROUTE_BY_PATTERN.items():
        if pattern.fullmatch(url):
            return route
    routes = ", ".join(route.format("NAME") for route in _ROUTE_BY_PATTERN.values())
    raise ReadError(f"names a route that is none of {routes}")


def encoded(value: Any) -> bytes:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except UnicodeEncodeError:
        raise ReadError("has a \\u escape that is only half of a character") from None
    except ValueError:
        raise ReadError("has NaN or an infinite number, which JSON does not allow; write null") from None
    except RecursionError:
        raise ReadError("is nested too deeply") from None
