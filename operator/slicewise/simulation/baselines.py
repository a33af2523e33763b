"""HPA, KEDA and Knative's KPA, by their documented defaults. Each is given the requests per second for one replica."""

import math
from collections import deque

from slicewise.simulation.fluid import History


class Hpa:
    period = 15

    def __init__(self, target: float) -> None:
        self._target = target
        self._recommendations: deque[int] = deque(maxlen=300 // self.period)

    def decide(self, past: History) -> int:
        current, exact = past.replicas[-1], past.mean_arrivals(60) / self._target
        wanted = current if abs(exact / current - 1) <= 0.1 else math.ceil(exact)
        self._recommendations.append(wanted)
        return min(wanted, self._most_after(current)) if wanted > current else min(current, max(self._recommendations))

    def _most_after(self, current: int) -> int:
        return max(2 * current, current + 4)


class Keda(Hpa):
    """Above zero replicas it is an HPA with no `behavior`, which has an older limit on growth."""

    def _most_after(self, current: int) -> int:
        return max(2 * current, 4)


class Kpa:
    period = 2

    def __init__(self, target: float) -> None:
        self._target = target
        self._panics_until = self._most_in_panic = 0

    def decide(self, past: History) -> int:
        now, ready = len(past.arrivals), past.ready[-1]
        stable, urgent = (math.ceil(past.mean_arrivals(seconds) / self._target) for seconds in (60, 6))
        if urgent >= 2 * ready:
            self._panics_until = now + 60
        wanted = max(stable, ready // 2)
        self._most_in_panic = max(self._most_in_panic, wanted, urgent) if now <= self._panics_until else 0
        return max(wanted, self._most_in_panic)


BASELINES: dict[str, type[Hpa | Kpa]] = {"HPA": Hpa, "KEDA": Keda, "KPA": Kpa}
