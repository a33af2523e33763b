"""Writes a metric family in Prometheus's text format.

prometheus_client checks and escapes every label of every sample. For a thousand services, that holds up the router's
requests for a second at each scrape. The label values here are Kubernetes names and constants, which need no escaping.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Literal

from slicewise.shared.metrics import LATENCY_BUCKETS

_BOUNDS = [*map(str, LATENCY_BUCKETS), "+Inf"]


class TextFamily:
    def __init__(
        self, kind: Literal["counter", "gauge", "histogram"], name: str, meaning: str, labels: Sequence[str]
    ) -> None:
        self.kind = kind
        self.name = name
        self.labels = labels
        self._template = ",".join(f'{label}="%s"' for label in labels)
        self._lines = [f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n"]

    def add(self, labels: tuple[str, ...], value: float) -> None:
        self._lines.append(f"{self.name}{{{self._template % labels}}} {value}\n")

    def add_latencies(self, labels: tuple[str, ...], counts: Sequence[int], total_seconds: float) -> None:
        """`counts` has one number for each of LATENCY_BUCKETS, and one for all that is slower."""
        written = self._template % labels
        self._lines.append(_buckets(self.name, tuple(counts)).replace("%s", written))
        self._lines.append(f"{self.name}_count{{{written}}} {sum(counts)}\n")
        self._lines.append(f"{self.name}_sum{{{written}}} {total_seconds}\n")

    def text(self) -> bytes:
        return "".join(self._lines).encode()


@lru_cache(maxsize=2048)
def _buckets(name: str, counts: tuple[int, ...]) -> str:
    """Returns the lines with %s in place of their labels. Most of many services have no request between scrapes."""
    totals = zip(_BOUNDS, accumulate(counts), strict=True)
    return "".join(f'{name}_bucket{{%s,le="{bound}"}} {total}\n' for bound, total in totals)
