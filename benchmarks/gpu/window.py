"""Finds the steady part of a load, and what was done in it."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Window:
    per_second: float
    """The arrivals a second, of all clients together."""
    mean_position: float
    """How many arrivals came before one in the window, on its own connection, on average."""


def steady(arrivals: Sequence[Sequence[float]], warm_up: int) -> Window | None:
    """The window opens when every client has had `warm_up` arrivals, and closes when the first has had its last.

    Returns None if one client finished before another had warmed up.
    """
    start = max(times[warm_up - 1] for times in arrivals)
    end = min(times[-1] for times in arrivals)
    if end <= start:
        return None
    positions = [each for times in arrivals for each in range(bisect_right(times, start), bisect_right(times, end))]
    return Window(len(positions) / (end - start), sum(positions) / len(positions))
