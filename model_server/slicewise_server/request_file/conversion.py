"""This module turns a user's file of requests into the lines that a router replays.

Its messages reach the service's status, so they say where a mistake is and never quote the file.
"""

from collections.abc import Iterator
from typing import Any

from slicewise_common import files
from slicewise_common.files import ReadError
from slicewise_common.limits import MIB
from slicewise_common.request_routes import OPENAI_ROUTES, encoded, route_of_body, unwrapped

# Every router holds the requests in memory, and both revisions must answer them within minutes.
MAX_REQUESTS = 2000
MAX_BYTES = 16 * MIB

_WRAPPER_FIELDS = {"request", "body", "url", "path", "method", "id", "custom_id", "comment"}


def convert(content: bytes, service: str) -> bytes:
    """Returns JSON Lines with the fields path, body and, if the file gives it, expected. Raises ReadError."""
    lines: list[bytes] = []
    size = 0
    for place, entry in _entries(files.decode(content)):
        if len(lines) == MAX_REQUESTS:
            raise ReadError(f"it has more than {MAX_REQUESTS:,} requests; the limit is passed at {place}")
        try:
            lines.append(encoded(_request(entry, service)) + b"\n")
        except ReadError as error:
            raise ReadError(f"{place} {error}") from None
        size += len(lines[-1])
        if size > MAX_BYTES:
            raise ReadError(f"its requests take more than {MAX_BYTES // MIB} MiB; the limit is passed at {place}")
    if not lines:
        raise ReadError("it has no requests")
    return b"".join(lines)


def _entries(text: str) -> Iterator[tuple[str, Any]]:
    """Yields each entry after the words that say where it is."""
    for line, value in files.json_values(text):
        if isinstance(value, list):
            yield from ((f"item {number} of the array at line {line}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _request(entry: Any, service: str) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise ReadError('is not a JSON object; write a request as in {"instances": ["some text"]}')
    has_expected = "expected" in entry
    expected = entry.pop("expected", None)
    if entry.keys().isdisjoint(("request", "body")):
        body = entry
        route = route_of_body(body)
    else:
        if not (has_expected or entry.keys() <= _WRAPPER_FIELDS):
            raise ReadError('has an unknown field beside its request; an answer goes in "expected"')
        body, route = unwrapped(entry)
    if route in OPENAI_ROUTES.values():
        body["model"] = service
    request = {"path": route.format(service), "body": body}
    return request if expected is None else request | {"expected": expected}
