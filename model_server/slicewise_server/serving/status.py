"""This module defines what a model reports about its start-up, on the state route that the operator reads."""

import time
from dataclasses import dataclass, field
from typing import Literal

from slicewise_common.server_state import SampleMeasurement, StartupPhase, StartupTimes
from slicewise_server.core.settings import EngineName, FastPath


class StartupClock:
    def __init__(self, launched_at: float | None = None) -> None:
        """`launched_at` is in seconds since the epoch, and is now by default."""
        self._seconds: dict[str, float] = {}
        self._since = launched_at or time.time()

    def count_as(self, part: Literal["imports", "download", "load", "warm_up"]) -> None:
        """Adds the time since the last call to that part."""
        now = time.time()
        self._seconds[part] = self._seconds.get(part, 0) + max(now - self._since, 0)
        self._since = now

    @property
    def times(self) -> StartupTimes:
        return StartupTimes(**{part: round(seconds, 2) for part, seconds in self._seconds.items()})


@dataclass
class StartupStatus:
    engine: EngineName
    phase: StartupPhase = StartupPhase.DOWNLOADING
    note: str = ""
    """Why the current phase is slow, such as a download that is being retried."""
    weights_mib: int = 0
    measured: SampleMeasurement | None = None
    fast_paths: list[FastPath] = field(default_factory=list)
    fallbacks: dict[str, str] = field(default_factory=dict)
    """Why each fast path that failed its check is not used. torch.compile is listed as `compile`."""
    gives_embeddings: bool = False
    transport: str | None = None
    clock: StartupClock = field(default_factory=StartupClock)
