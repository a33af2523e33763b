"""A model's pod, and what this router has measured of it."""

from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from slicewise.router.core.prefix import PrefixIndex
from slicewise.router.core.remote import RemoteCluster
from slicewise.router.core.usage import UsageDetail


class Address(NamedTuple):
    host: str
    port: int
    remote: RemoteCluster | None = None
    """It is set if this is no pod, but another cluster."""


@dataclass(eq=False, slots=True)
class PoolPodLoad:
    """The requests that this router has in flight on one pod of a ModelPool, for all its members together."""

    in_flight: int = 0


class ModelPod(NamedTuple):
    name: str
    address: Address
    is_in_other_zone: bool = False
    is_custom_engine: bool = False
    node: str | None = None
    is_vllm: bool = False
    adapters: frozenset[str] = frozenset()
    """The adapters that it has loaded."""
    restarts: int = 0
    pool_load: PoolPodLoad | None = None
    """Only the pod of a ModelPool has this."""


@dataclass(eq=False, slots=True)
class Endpoint:
    """A ready pod with its load and its health. Fields that end in `_at` or `_until` are on the monotonic clock."""

    pod: ModelPod
    revision: str
    joined_at: float
    """When the pod became ready, or came back from an ejection."""
    penalty: float = 1
    """The factor by which its load is multiplied when pods are compared."""
    in_flight: int = 0
    extra_weight: float = 0
    """How much more work the requests in flight are than the same number of typical requests."""
    long_running: int = 0
    """The requests in flight that may rightly be silent for long: streams, generations and those of low priority."""
    successes: int = 0
    replayed: int = 0
    """The replayed requests that it has had. They are not among its successes."""
    ignores_priority: bool = False
    """Whether its answer to a replayed request has shown that it treats low priority like any other."""
    is_compared: bool = True
    """Whether its latency counts when the canary is compared with stable."""
    usage_details: dict[bytes, UsageDetail] = field(default_factory=dict)
    """For each route, the most that it has let a stream ask for."""
    unanswered: int = 0
    """The requests that it has left unanswered since `silent_since`, including those whose client has left."""
    silent_since: float = 0
    last_success_at: float = 0
    log_latency: float | None = None
    """A moving average of the logarithm of its latency, which one slow request moves little."""
    failure_rate: float = 0
    consecutive_failures: int = 0
    ejected_until: float = 0
    ejections: int = 0
    last_progress_at: float = field(default_factory=monotonic)
    """When it last sent a successful reply, or a part of one."""
    stalled_seconds: float = 0
    """How long it has had overdue requests since `last_progress_at`."""
    stall_counted_until: float = 0
    prefixes: PrefixIndex = field(default_factory=PrefixIndex)
    recent_prefill_bytes: float = 0
    """A fading sum of the bytes of prompt that it was sent and did not have cached."""
    recent_adapters: tuple[str, ...] = ()
    """The adapters of its last requests, the latest first."""

    @property
    def short_running(self) -> int:
        return self.in_flight - self.long_running

    @property
    def cost(self) -> float:
        """The load that the pod would have with one more request, times its penalty."""
        return (self.in_flight + self.extra_weight + 1) * self.penalty
