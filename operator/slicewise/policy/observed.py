"""The observed facts that every part of the policy shares: the state of pods, their problems, and missing values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from slicewise.api.status import Fallback, GroupFailure, Restart, Role, Startup, Status
from slicewise.shared.groups import PodGroup


@dataclass(frozen=True)
class Unknown:
    """A measurement that is missing. It is never taken for zero, nor for a pass."""

    reason: str


class Severity(IntEnum):
    PASSING = 1  # The problem may well clear by itself.
    LASTING = 2  # Someone has to act, though perhaps not on the spec.
    FATAL = 3  # The revision itself is broken.


@dataclass(frozen=True)
class Problem:
    """Why something does not work, as a condition's reason and message."""

    reason: str
    message: str
    severity: Severity = Severity.LASTING


class StartupStage(NamedTuple):
    """What a starting server is doing: Downloading, Loading or Warming, which also sort in that order."""

    name: str
    note: str = ""
    is_retrying: bool = False

    @property
    def reason(self) -> str:
        return "DownloadRetrying" if self.is_retrying else self.name

    def __str__(self) -> str:
        return f"{self.name.lower()} the model" + (f" ({self.note})" if self.note else "")


class StartupBenchmark(NamedTuple):
    """What a server measured of itself as it started. One without a sample request has no timings."""

    seconds: float | None
    rate: float | None
    memory_mib: int | None


@dataclass(frozen=True)
class WorkloadState:
    """The pods of one revision, or of a namespace's router."""

    pods: int = 0
    ready: int = 0
    problem: Problem | None = None
    stage: StartupStage | None = None
    weights: tuple[str | None, ...] = ()
    """What each ready pod loaded; None for one that has not said."""
    source: str | None = field(default=None, kw_only=True)
    """The version that the model's URI names now, if a pod has said."""
    start_seconds: tuple[float, ...] = ()
    """How long each ready pod took from being scheduled to being ready."""
    placed: int = 0
    """The pods that have a node."""
    measured: StartupBenchmark | None = None
    weights_mib_at_oom: int | None = None
    """Set if a pod has run out of GPU memory: to the size of its weights, or to 0 if that is not known."""
    fallbacks: tuple[tuple[Fallback, ...] | None, ...] = ()
    """The fast paths that each ready pod does without; None for one that has not said."""
    needs_user_id: bool = False
    """Whether a kubelet refuses the image's own user, which is root or only a name."""
    restart: Restart | None = None
    """The latest of its pods' restarts."""
    retried_start_seconds: tuple[float, ...] = ()
    """Like `start_seconds`, for the ready pods that have been restarted. It includes their failed attempts."""
    gives_embeddings: bool = False
    """Whether one of its servers has said that its task gives embeddings."""
    lacks_adapters: bool = False
    """Whether it is a canary, and one of its ready pods does not serve an adapter that stable serves."""
    startup: Startup | None = None
    """The phases of the start of its newest pod that has reported them."""
    cards: tuple[str, ...] = ()
    """The models of GPU that its pods have."""
    model_pool: str | None = None
    """The ModelPool whose pods these are."""
    groups: tuple[PodGroup, ...] = ()
    """If its replicas are groups, those that are not being deleted. The counts above are then of groups."""
    group_failure: GroupFailure | None = None
    transport: str | None = None
    """How a group's nodes reach each other. If groups differ, this is the slowest."""


@dataclass(frozen=True)
class Workloads:
    """The pods of all of a service's revisions."""

    by_revision: Mapping[str, WorkloadState] = field(default_factory=dict)
    """There is one entry for each Deployment that exists or that the API server refused, and each member of a pool."""
    has_terminating_pods: bool = False
    """Whether some pod of the service is shutting down, and will soon give back its GPU."""
    request_file_problem: Problem | None = None
    """Why the pod that reads rollout.replay.requests is not running."""
    payload_log_problem: Problem | None = None
    """Why the pod that writes traffic.payloadLog is not running."""
    is_room_wanted: bool = False
    """Whether a pod of any service finds no node, and might use what this service's previous revision holds."""
    pool_replica_limit: int | None = None
    """If a ModelPool serves both stable and the spec, the most pods that it may have."""

    def ready(self, status: Status) -> int:
        """Counts the ready pods, without those of a previous revision, which take no traffic."""
        previous = status.revision(Role.PREVIOUS)
        idle = self.of(previous.name).ready if previous else 0
        return sum(workload.ready for workload in self.by_revision.values()) - idle

    def of(self, revision: str) -> WorkloadState:
        return self.by_revision.get(revision, WorkloadState())

    def stable(self, status: Status) -> WorkloadState:
        revision = status.revision(Role.STABLE)
        return self.of(revision.name) if revision else WorkloadState()
