"""A member is one revision in a pool. This is all that the pod keeps of one that is not loaded."""

import asyncio
from dataclasses import dataclass, field
from enum import StrEnum
from time import monotonic
from typing import TYPE_CHECKING

from slicewise_common.members import MemberEntry

if TYPE_CHECKING:
    from slicewise_server.pool.footprint import Footprint
    from slicewise_server.pool.model import PooledModel

# A request counts half as much after this long, so that the pool follows a change of demand within minutes.
_HALF_LIFE_SECONDS = 120


class Tier(StrEnum):
    DEVICE = "device"
    """It is ready to run, on the GPU or, in a pool without one, on the CPU."""
    HOST = "host"
    DISK = "disk"


@dataclass(eq=False, slots=True)
class Member:
    entry: MemberEntry
    tier: Tier = Tier.DISK
    model: "PooledModel | None" = None
    footprint: "Footprint | None" = None
    """What it takes when it is ready to run, once that has been measured."""
    is_open: bool = False
    """Whether a new request may use `model` at once."""
    running: int = 0
    """The requests that are using `model`."""
    waiting: list["asyncio.Future[PooledModel]"] = field(default_factory=list)
    transition: asyncio.Task[None] | None = None
    """The task that is loading it, or evicting it."""
    version: str | None = None
    """The weights that this pod has loaded."""
    source: str | None = None
    gives_embeddings: bool = False
    findings: dict[str, object] = field(default_factory=dict)
    load_seconds: float = 0
    """How long the last load from disk took."""
    opened_at: float = 0
    _demand: float = 0
    _demand_at: float = 0

    def count_request(self) -> None:
        now = monotonic()
        self._demand = self.demand(now) + 1
        self._demand_at = now

    def demand(self, now: float) -> float:
        """Counts its recent requests, also those from before it was last evicted."""
        return float(self._demand * 0.5 ** ((now - self._demand_at) / _HALF_LIFE_SECONDS))

    @property
    def is_wanted(self) -> bool:
        return any(not each.done() for each in self.waiting)
