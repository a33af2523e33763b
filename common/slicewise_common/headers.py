"""The headers that clients, routers and model servers exchange. gRPC has the same names as metadata."""

Headers = dict[bytes, bytes]
"""Names are in lower case."""

# Clients may send these.
REQUEST_ID = b"x-request-id"
TIMEOUT = b"slicewise-timeout"
"""The seconds for which the sender will still wait."""
PRIORITY = b"slicewise-priority"
"""`low` asks for only the capacity that other requests leave idle."""

# The router writes these, in place of any that its client sent.
OBJECTIVE = b"slicewise-objective"
"""The service's latency objective, in seconds."""
CALLER = b"slicewise-caller"
"""Identifies the caller for fair sharing. It stands for the API key or, without keys, for the client's address."""
CACHE_SCOPE = b"slicewise-cache-scope"
"""Requests share cached work only if this is equal. It stands for the API key, and is empty without keys."""
MEMBER = b"slicewise-member"
"""For a pod of a ModelPool, the revision that is to answer."""


def is_low_priority(headers: Headers) -> bool:
    return headers.get(PRIORITY, b"").lower() == b"low"


def may_use_cache(headers: Headers) -> bool:
    """Whether a request allows its answer to come from a cache, and to be kept in one."""
    directives = headers.get(b"cache-control", b"").lower()
    return b"no-cache" not in directives and b"no-store" not in directives
