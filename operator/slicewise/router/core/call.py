"""A call is one request on its way through the router. The stages handle it alike whether it is HTTP or gRPC."""

import copy
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from random import getrandbits
from time import monotonic
from typing import Generic, NamedTuple, Self, TypeVar

from slicewise.api import names
from slicewise.router.core.endpoint import Endpoint
from slicewise.router.core.generation import GenerationHints
from slicewise.router.core.usage import TokenUsage
from slicewise_common.headers import CACHE_SCOPE, REQUEST_ID, is_low_priority
from slicewise_common.transport.request import Request

GATEWAY_HEADER = names.GATEWAY_HEADER.lower().encode()
FAILOVER_HEADER = names.FAILOVER_HEADER.lower().encode()
PIN_HEADER = names.REVISION_HEADER.lower().encode()
# This allows for one lost SYN, which the kernel sends again after a second.
CONNECT_SECONDS = 2
# A larger reply of stable's is not compared with the canary's, since both would have to be held and parsed.
MAX_COMPARED_BYTES = 2**20
# The reply to a mirrored or replayed request is read no further than this.
MAX_COPIED_REPLY_BYTES = 4 * 2**20

_MAX_ID_BYTES = 128
_NOT_GENERATION = GenerationHints(is_sampled=False)
_SERVER_TIMING = re.compile(rb"alone;dur=(\d{1,9}\.\d+), work;dur=(\d{1,9}\.\d+)(, cached|, cold)?")


class Purpose(Enum):
    READINESS = auto()
    METADATA = auto()
    INFERENCE = auto()
    GENERATION = auto()
    TOKENIZATION = auto()
    FEEDBACK = auto()
    EXAMPLES = auto()


@dataclass(frozen=True, slots=True, eq=False)
class ApiRoute:
    """A route that names its model in the body."""

    path: bytes
    purpose: Purpose
    is_anthropic: bool = False
    """Whether its errors have Anthropic's shape, and not OpenAI's."""
    is_multipart: bool = False
    is_replayed: bool = False
    has_stream_options: bool = False
    """Whether its streams report their usage only on request."""


class ServerTiming(NamedTuple):
    """What the bundled server says of a request in the header Server-Timing, with the times in seconds."""

    unloaded_latency: float
    service_time: float
    is_untimed: bool
    """Whether its latency says little of the model, since rows were cached or the model had to be loaded first."""


@dataclass(slots=True)
class Reply:
    status: int
    """The HTTP status or, for gRPC, the one nearest to its code."""
    body: bytes
    revision: str
    first_byte_at: float
    is_cacheable: bool
    timing: ServerTiming | None


def read_timing(server_timing: bytes) -> ServerTiming | None:
    found = _SERVER_TIMING.search(server_timing)
    return ServerTiming(float(found[1]) / 1000, float(found[2]) / 1000, bool(found[3])) if found else None


ReplyT = TypeVar("ReplyT", bound=Reply)


class Call(ABC, Generic[ReplyT]):
    # These defaults are class attributes, so that creating a call does not spend time on setting them.
    model: str | None = None
    """The service's name."""
    adapter: str | None = None
    api: ApiRoute | None = None
    """It is None for KServe's protocols."""
    key_name: str = ""
    """The entry of the Secret that holds the caller's API key. It is empty if the service needs none."""
    on_reply_part: Callable[[bytes], None] | None = None
    """It is called with each part of a streamed reply, as the client gets it."""
    body = b""
    is_received = False
    client_deadline = math.inf
    """The time until which the client has said that it will wait."""
    timeout = 0.0
    deadline = 0.0
    endpoint: Endpoint | None = None
    attempts = 0
    broken_attempts = 0
    """The attempts that may have reached a pod, whose connection then broke."""
    is_out_of_retries = False
    has_other_pods = False
    """Whether its revision has other pods than the one that it was sent to."""
    concurrency = 1
    """How many requests its pod had when it was sent, including itself."""
    has_failed_over = False
    """Whether it has been sent to another cluster."""
    served_by = b""
    """The host of that cluster, if it has answered."""
    is_from_cache = False
    is_streamed = False
    """Whether its reply has gone to the client part by part."""
    streamed_lines = b""
    """The pod's header lines for such a reply."""
    is_mirrored = False
    """Whether it is a copy, whose reply no client gets."""
    seconds_per_token = 0.0
    usage: TokenUsage | None = None
    """The tokens of its reply so far."""
    _hints: GenerationHints | None = None

    def __init__(self, request: Request, method: bytes, purpose: Purpose) -> None:
        headers = request.headers
        self.request = request
        self.method = method
        self.path = request.path
        self.headers = headers
        self.purpose = purpose
        self.runs_model = purpose is Purpose.INFERENCE or purpose is Purpose.GENERATION
        self.is_low_priority = self.runs_model and is_low_priority(headers)
        self.is_metered = self.runs_model and not self.is_low_priority
        """Whether it counts as load for scaling and, unless it is pinned, as evidence about a revision."""
        self.started = monotonic()
        given = headers.get(REQUEST_ID)
        if not (given and len(given) <= _MAX_ID_BYTES and given.isascii() and given.decode().isprintable()):
            headers[REQUEST_ID] = b"%032x" % getrandbits(128)
        self.id = headers[REQUEST_ID]

    def set_timeout(self, seconds: float, since: float) -> None:
        self.timeout = seconds
        self.deadline = min(since + seconds, self.client_deadline)

    @property
    def hints(self) -> GenerationHints:
        """They are parsed from the body on first use, so the body must have been received."""
        if self._hints is None:
            if self.purpose is not Purpose.GENERATION:
                return _NOT_GENERATION
            self._hints = GenerationHints.of(self.body, self.headers.get(CACHE_SCOPE, b""), self.adapter)
        return self._hints

    @property
    def is_pinned(self) -> bool:
        """Whether the client has named the revision that is to answer."""
        return bool(self.headers.get(PIN_HEADER))

    @property
    def client_address(self) -> bytes:
        """Behind a Gateway this is the last entry of X-Forwarded-For, the only one that the client cannot forge."""
        if GATEWAY_HEADER in self.headers and (forwarded := self.headers.get(b"x-forwarded-for")):
            return forwarded.rpartition(b",")[2].strip()[:64]
        return self.request.client.encode()

    @property
    def loggable_path(self) -> str:
        """The query is left out, since it may hold a secret."""
        return self.path.partition(b"?")[0][:256].decode("latin-1")

    def mirrored(self) -> Self:
        """Returns a copy that has the model's whole timeout, however much of it this call has used."""
        duplicate = copy.copy(self)
        duplicate.is_mirrored = True
        duplicate.deadline = monotonic() + self.timeout
        return duplicate

    async def receive(self) -> None:
        self.body = await self.request.read(self.deadline)
        self.is_received = True

    async def model_in_body(self) -> str:
        """Only a call whose path names no model has this. Raises RefusalError."""
        raise NotImplementedError

    @abstractmethod
    async def send_to(self, endpoint: Endpoint) -> ReplyT:
        """Raises PodError or TimeoutError. A streamed reply has gone to the client by the time this returns."""
