"""Spec types for how the router treats a service's requests. Changing them restarts no model pod."""

import math
import re
from fnmatch import fnmatchcase
from typing import Annotated, ClassVar

from kubernetes.utils.quantity import parse_quantity
from pydantic import Field

from slicewise.api import names
from slicewise.api.schema import (
    DNS_LABEL,
    DNS_NAME,
    Count,
    Duration,
    Number,
    ObjectName,
    Quantity,
    Struct,
    Text,
    ValidationRule,
    duration,
)
from slicewise.api.template import URI_PATTERN
from slicewise_common.limits import MAX_TIMEOUT_SECONDS

_WRITABLE_SCHEMES = "^(s3|gs|pvc|file):"
_PORT = "[1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]"
_ORIGIN_PATTERN = f"^https?://[A-Za-z0-9]([-A-Za-z0-9]{{0,62}}[.][A-Za-z0-9])*[-A-Za-z0-9]{{0,62}}[.]?(:({_PORT}))?/?$"
_Hostname = Annotated[Text, Field(pattern=rf"^(\*\.)?{DNS_NAME}$", max_length=253)]


class RateLimit(Struct):
    """A limit on inference requests, for all routers together. Requests above the limit get status 429."""

    requests_per_second: Annotated[Number, Field(ge=0.001, le=1_000_000)]
    """The sustained rate that is allowed."""
    burst: Annotated[Count, Field(ge=1, le=1_000_000)] | None = None
    """How many requests may arrive at once after a quiet period. By default, one second's worth."""

    @property
    def bucket_size(self) -> int:
        return self.burst or math.ceil(self.requests_per_second)


class PerKeyLimit(Struct):
    """Limits for each entry of the Secret of API keys, for all routers together. Requests above them get status 429."""

    requests_per_second: Annotated[Number, Field(ge=0.001, le=1_000_000)] | None = None
    """The sustained rate of inference requests."""
    tokens_per_minute: Annotated[Count, Field(ge=1, le=2_000_000_000)] | None = None
    """The sustained rate of prompt and completion tokens together."""

    rules: ClassVar[tuple[ValidationRule, ...]] = (
        ValidationRule(
            "has(self.requestsPerSecond) || has(self.tokensPerMinute)",
            lambda self: self.requests_per_second is not None or self.tokens_per_minute is not None,
            "set requestsPerSecond, tokensPerMinute or both",
        ),
    )


class Tls(Struct):
    """Serves the model over HTTPS, and gRPC over TLS."""

    secret_name: ObjectName
    """A Secret with tls.crt and tls.key. A renewed certificate is picked up with no restart."""


class PayloadLog(Struct):
    """Writes requests and their answers to a store."""

    uri: Annotated[Text, Field(max_length=2048)]
    """The folder to write to: s3://, gs://, pvc://claim/path or file:///path. It is reached as model.uri is."""
    percent: Annotated[Number, Field(gt=0, le=100)] = 100
    """The percent of requests that are written."""

    rules: ClassVar[tuple[ValidationRule, ...]] = (
        ValidationRule(
            f"self.uri.matches('{URI_PATTERN}') && self.uri.matches('{_WRITABLE_SCHEMES}')",
            lambda self: bool(re.match(URI_PATTERN, self.uri) and re.match(_WRITABLE_SCHEMES, self.uri)),
            "must be s3://, gs://, pvc://claim/path or file:///absolute/path",
            field="uri",
        ),
    )


class TrafficFailover(Struct):
    """Sends requests to the service of the same name in another cluster, while this one has no room for them."""

    url: Annotated[Text, Field(max_length=300)]
    """The other cluster's router or Gateway, as in https://models.us.example.com."""
    secret_name: ObjectName | None = None
    """A Secret with an API key of the other service and, if its certificate is from your own authority, ca.crt."""

    rules: ClassVar[tuple[ValidationRule, ...]] = (
        ValidationRule(
            f"self.url.matches('{_ORIGIN_PATTERN}')",
            lambda self: bool(re.fullmatch(_ORIGIN_PATTERN, self.url)),
            "must be https://host or http://host, with a port if need be, and with no path, user or query",
            field="url",
        ),
    )


class ResultCache(Struct):
    """Caches answers by revision and input. Identical requests that are in flight together share one answer."""

    ttl: Duration = "5m"
    """How long an answer is cached. With 0s nothing is kept, but identical requests in flight are still merged."""
    max_size: Quantity = "64Mi"
    """The memory that each router may use for this cache, from 1Ki to 256Mi."""

    rules: ClassVar[tuple[ValidationRule, ...]] = (
        ValidationRule(
            "[quantity(string(self.maxSize))].all(q, "
            "!q.isLessThan(quantity('1Ki')) && !q.isGreaterThan(quantity('256Mi')))",
            lambda self: 2**10 <= self.max_bytes <= names.MAX_CACHE_BYTES,
            "must be from 1Ki to 256Mi",
            field="maxSize",
        ),
    )

    @property
    def max_bytes(self) -> int:
        return int(parse_quantity(self.max_size))


class Gateway(Struct):
    """Exposes the model outside the cluster, through a Gateway of the Gateway API."""

    name: ObjectName
    """The Gateway's name."""
    namespace: Annotated[Text, Field(pattern=f"^{DNS_LABEL}$", max_length=63)] | None = None
    """The Gateway's namespace. By default, the service's own."""
    section_name: ObjectName | None = None
    """The name of one of the Gateway's listeners. By default, all listeners that allow the route."""
    hostnames: list[_Hostname] = Field(default_factory=list, max_length=16)
    """The hostnames under which the model is served. By default, those of the listeners."""

    def listener_key(self, own_namespace: str) -> str:
        """Returns the header value with which the Gateway tells the router which listener took a request."""
        return f"{self.namespace or own_namespace}/{self.name}/{self.section_name or ''}"

    def is_published_on(self, listener: str, host: str, own_namespace: str) -> bool:
        """Returns whether the model is published on that listener and host. Any service's route may lead here."""
        own = self.listener_key(own_namespace)
        name = host.partition(":")[0].lower()
        is_here = listener == own if self.section_name else listener.startswith(own)
        return is_here and (not self.hostnames or any(fnmatchcase(name, pattern) for pattern in self.hostnames))


class Traffic(Struct):
    """Timeouts, rate limits, caching, API keys, TLS, the payload log, exposure through a Gateway, and failover."""

    timeout: Duration = "60s"
    """The longest wait for an answer or, if the answer is streamed, for its next chunk. At most 10m."""
    rate_limit: RateLimit | None = None
    cache: ResultCache | None = None
    api_key_secret_name: ObjectName | None = None
    """A Secret with API keys, one on each line of any value. Requests must carry one of them as a bearer token."""
    per_key: PerKeyLimit | None = None
    tls: Tls | None = None
    payload_log: PayloadLog | None = None
    gateway: Gateway | None = None
    failover: TrafficFailover | None = None

    rules: ClassVar[tuple[ValidationRule, ...]] = (
        ValidationRule(
            "!has(self.timeout) || duration(self.timeout) >= duration('1ms') "
            f"&& duration(self.timeout) <= duration('{MAX_TIMEOUT_SECONDS}s')",
            lambda self: 0.001 <= self.timeout_seconds <= MAX_TIMEOUT_SECONDS,
            "must be from 1ms to 10m, which is the time that a terminating pod has to finish its requests",
            field="timeout",
        ),
        ValidationRule(
            "!has(self.perKey) || has(self.apiKeySecretName)",
            lambda self: self.per_key is None or self.api_key_secret_name is not None,
            "needs traffic.apiKeySecretName",
            field="perKey",
        ),
    )

    @property
    def timeout_seconds(self) -> float:
        return duration(self.timeout).total_seconds()
