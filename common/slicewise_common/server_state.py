"""Defines what a model server tells the operator: its state while it runs, and a report when it cannot start."""

from enum import StrEnum
from typing import Annotated, TypedDict

import msgspec

from slicewise_common.adapters import AdapterState

# A server whose event loop is blocked is ended by SIGALRM, and exits with that signal's number.
HUNG_EXIT_CODE = 14
TCP_TRANSPORT = "TCP"
_REPORT_PREFIX = "slicewise-failure: "


class StartupPhase(StrEnum):
    DOWNLOADING = "Downloading"
    LOADING = "Loading"
    WARMING = "Warming"
    READY = "Ready"


class SampleMeasurement(TypedDict):
    """A sample request's latency, the requests per second in full batches, and the GPU memory in use."""

    seconds: float | None
    rate: float | None
    memory_mib: float | None


class StartupTimes(msgspec.Struct, frozen=True):
    """The seconds that each part of a server's start took. Together they are the time from its launch until ready."""

    imports: float = 0
    download: float = 0
    """A download runs beside the imports. This is how much longer it took."""
    load: float = 0
    warm_up: float = 0


class ServerState(msgspec.Struct, frozen=True, kw_only=True):
    """The answer of the server's state route. Pods outlive an upgrade of the operator, so fields may only be added."""

    phase: StartupPhase
    note: str = ""
    """Why the current phase is slow."""
    retrying: bool = False
    """Whether a download has failed and is being tried again."""
    weights: str | None = None
    """The version that the server loaded."""
    source: str | None = None
    """The version that the model's URI named when the server last looked."""
    measured: SampleMeasurement | None = None
    fast_paths: tuple[str, ...] = ()
    fallbacks: dict[str, str] = msgspec.field(default_factory=dict)
    """Why each fast path that failed its check is not used."""
    gives_embeddings: bool = False
    """Whether the model's task gives embeddings, which must never be mixed with those of another model."""
    adapters: tuple[AdapterState, ...] | None = None
    """It is None for a server that does not follow a list of adapters."""
    startup: StartupTimes | None = None
    """It is None until the server is ready."""
    transport: str | None = None
    """For the leader of a group, how its ranks reach those of other nodes."""


class FailureReport(msgspec.Struct, frozen=True):
    """The facts of a failed start that the operator acts on.

    The kubelet keeps the end of the log as the termination message. The server writes this report there, just before
    its last line, which gives the cause in words.
    """

    weights_mib_at_oom: Annotated[int, msgspec.Meta(ge=0, le=10**9)] | None = None
    """Set if the model does not fit in the GPU's memory, to the size of its weights or to 0 if that is not known."""

    def to_log_line(self) -> str:
        return _REPORT_PREFIX + msgspec.json.encode(self).decode()

    @classmethod
    def from_log(cls, log: str) -> "FailureReport":
        """Returns the last report in the log, or an empty one if there is none or it is malformed."""
        _, found, rest = log.rpartition(_REPORT_PREFIX)
        try:
            return msgspec.json.decode(rest.partition("\n")[0], type=cls) if found else cls()
        except (msgspec.DecodeError, UnicodeError):
            return cls()
