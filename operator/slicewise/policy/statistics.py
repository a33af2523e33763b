"""Confidence intervals for shares and for quantiles. `z` is their width in standard deviations."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Interval(NamedTuple):
    low: float
    estimate: float
    high: float


def share(hits: float, trials: float, z: float) -> Interval:
    """Wilson's interval, which stays honest when there are no hits."""
    estimate = hits / trials
    centre = hits + z * z / 2
    spread = z * math.sqrt(hits * (1 - estimate) + z * z / 4)
    return Interval((centre - spread) / (trials + z * z), estimate, (centre + spread) / (trials + z * z))


def difference(first: Interval, second: Interval) -> Interval:
    """Newcombe's interval for the first share less the second."""
    estimate = first.estimate - second.estimate
    return Interval(
        estimate - math.hypot(first.estimate - first.low, second.high - second.estimate),
        estimate,
        estimate + math.hypot(first.high - first.estimate, second.estimate - second.low),
    )


def quantile(buckets: Sequence[tuple[float, float]], rank: float, z: float) -> Interval:
    """A quantile of a cumulative histogram, bounded by the ranks that a sample of this size could give."""
    count = buckets[-1][1]
    ranks = share(rank * count, count, z)
    return Interval(*(_value_at(buckets, each * count) for each in ranks))


def _value_at(buckets: Sequence[tuple[float, float]], position: float) -> float:
    lower, before = 0.0, 0.0
    for upper, count in buckets:
        if math.isinf(upper):
            break
        if count >= position and count > before:
            return lower + (upper - lower) * (position - before) / (count - before)
        lower, before = upper, count
    return lower
