"""What each revision has answered since its rollout's current step began."""

from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime

from slicewise.api import metrics
from slicewise.api.metrics import Outcome
from slicewise.api.service import Key
from slicewise.clients.prometheus import Prometheus
from slicewise.controller.measurements.load import REVISION_LABELS, service_of
from slicewise.policy.observed import Traffic


async def read(prometheus: Prometheus, steps: Mapping[Key, datetime], now: datetime) -> dict[Key, dict[str, Traffic]]:
    if not steps:
        return {}
    # Kubernetes allows no quote or backslash in these names, so they cannot break out of the selector.
    ranges = [
        f'{{{metrics.NAMESPACE}="{key.namespace}",{metrics.MODEL}="{key.name}"}}'
        f"[{max(round((now - since).total_seconds()), 1)}s]"
        for key, since in steps.items()
    ]

    async def increases(series: str, label: str) -> dict[tuple[Key, str], dict[str, float]]:
        union = " or ".join(f"increase({series}{each})" for each in ranges)
        found: dict[tuple[Key, str], dict[str, float]] = defaultdict(dict)
        for labels, value in await prometheus.query(f"sum by ({REVISION_LABELS}, {label}) ({union})"):
            found[service_of(labels), labels.get(metrics.REVISION, "")][labels.get(label, "inf")] = value
        return found

    outcomes = await increases(metrics.REQUESTS, metrics.OUTCOME)
    buckets = await increases(f"{metrics.LATENCY}_bucket", "le")
    ages = await prometheus.query(f"max by ({REVISION_LABELS}) ({metrics.OLDEST_SECONDS})")
    oldest = {(service_of(labels), labels.get(metrics.REVISION)): age for labels, age in ages}
    traffic: dict[Key, dict[str, Traffic]] = defaultdict(dict)
    for (key, revision), counts in outcomes.items():
        if counts.keys() >= set(Outcome):
            traffic[key][revision] = Traffic(
                ok=counts[Outcome.OK],
                rejected=counts[Outcome.REJECTED],
                # A canary that hangs shows only as clients that give up.
                failed=counts[Outcome.FAILED] + counts[Outcome.ABANDONED],
                latency=sorted((float(bound), count) for bound, count in buckets[key, revision].items()),
                oldest_seconds=oldest.get((key, revision), 0),
            )
    return traffic
