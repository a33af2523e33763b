"""The cluster as a fluid queue.

Each second, arrivals join the queue and every ready replica serves its capacity, oldest first. A request that has
waited for the whole objective is missed and dropped. A new replica is paid for at once, and ready a cold start later.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple, Protocol


@dataclass(frozen=True)
class Setting:
    capacity: float
    cold_start: float = 60
    objective: float = 2
    percentile: float = 99
    fewest: int = 1
    most: int = 1000
    warm_up: int = 600
    """The seconds at the start that are not scored."""


@dataclass
class History:
    """All that a scaler may see. Each list has the seconds that are over, and nothing else."""

    arrivals: list[float] = field(default_factory=list)
    served: list[float] = field(default_factory=list)
    missed: list[float] = field(default_factory=list)
    queue: list[float] = field(default_factory=list)
    replicas: list[int] = field(default_factory=list)
    ready: list[int] = field(default_factory=list)
    cold_start: float | None = None
    """Known once a replica has been seen to start."""

    def mean_arrivals(self, seconds: int) -> float:
        recent = self.arrivals[-seconds:]
        return sum(recent) / len(recent)


class Scaler(Protocol):
    period: int

    def decide(self, past: History) -> int: ...


class Result(NamedTuple):
    history: History
    missed_share: float
    mean_replicas: float
    replica_hours: float


def run(trace: Sequence[float], scaler: Scaler, setting: Setting) -> Result:
    past, arrived = History(), [0, *accumulate(trace)]
    replicas = ready = setting.fewest
    starting: deque[float] = deque()
    queue, patience = 0.0, math.floor(setting.objective)
    for second, arrivals in enumerate(trace):
        if second and second % scaler.period == 0:
            wanted = max(setting.fewest, min(scaler.decide(past), setting.most))
            starting.extend([second + setting.cold_start] * (wanted - replicas))
            for _ in range(min(replicas - wanted, len(starting))):
                starting.pop()
            replicas, ready = wanted, wanted - len(starting)
        while starting and starting[0] <= second:
            starting.popleft()
            ready, past.cold_start = ready + 1, setting.cold_start
        served = min(queue + arrivals, ready * setting.capacity)
        still_in_time = arrived[second + 1] - arrived[max(second + 1 - patience, 0)]
        missed = max(queue + arrivals - served - still_in_time, 0)
        queue = max(queue + arrivals - served - missed, 0)
        past.arrivals.append(arrivals)
        past.served.append(served)
        past.missed.append(missed if missed > 1e-6 else 0)
        past.queue.append(queue)
        past.replicas.append(replicas)
        past.ready.append(ready)
    scored = slice(setting.warm_up, None)
    paid = past.replicas[scored]
    return Result(past, sum(past.missed[scored]) / (sum(trace[scored]) or 1), sum(paid) / len(paid), sum(paid) / 3600)
