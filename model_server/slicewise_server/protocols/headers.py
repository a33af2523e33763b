"""What a caller says about a request, beside its content. gRPC has the same names as metadata."""

import math
import re
from collections.abc import Mapping

Headers = Mapping[bytes, bytes]

OBJECTIVE_HEADER = b"slicewise-objective"
TIMEOUT_HEADER = b"slicewise-timeout"
REQUEST_ID_HEADER = b"x-request-id"

_LONGEST_ID = 128
_UNPRINTABLE = re.compile(rb"[^ -~]")


def seconds(text: bytes | None) -> float | None:
    """None for anything but a positive, finite number."""
    try:
        return number if text and 0 < (number := float(text)) < math.inf else None
    except ValueError:
        return None


def request_id(headers: Headers) -> str:
    """Safe for a log line, and empty if there is none."""
    return _UNPRINTABLE.sub(b"?", headers.get(REQUEST_ID_HEADER, b"")[:_LONGEST_ID]).decode()
