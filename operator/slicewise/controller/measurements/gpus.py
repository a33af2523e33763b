"""Each pod's use of its GPUs, in percent, from NVIDIA's DCGM exporter."""

import statistics
from collections import defaultdict
from collections.abc import Collection

from slicewise.api.service import Key
from slicewise.clients.prometheus import Prometheus
from slicewise.policy.observed import Unknown

_DEVICE = "UUID, GPU_I_ID, namespace, pod, exported_namespace, exported_pod"
_USED, _FREE = (f"max by ({_DEVICE}) (DCGM_FI_DEV_FB_{each})" for each in ("USED", "FREE"))
_QUERIES = {
    # The classic figure is absent or zero for a slice, and cards without profiling have only that.
    "GPUUtilization": f"100 * max by ({_DEVICE}) (avg_over_time(DCGM_FI_PROF_GR_ENGINE_ACTIVE[1m])) "
    f'or max by ({_DEVICE}) (avg_over_time(DCGM_FI_DEV_GPU_UTIL{{GPU_I_ID=""}}[1m]))',
    "GPUMemory": f"100 * {_USED} / ({_USED} + {_FREE})",
}
TYPES = tuple(_QUERIES)

Readings = dict[tuple[str, Key], list[float]]
"""By type and pod, one for each of its GPUs."""


async def read(prometheus: Prometheus, *, is_wanted: bool) -> Readings:
    readings: Readings = defaultdict(list)
    for kind, promql in _QUERIES.items() if is_wanted else ():
        for labels, value in await prometheus.query(promql):
            # Unless it is told to honour them, Prometheus renames the exporter's labels and puts in the exporter's own.
            namespace, pod = (labels.get(f"exported_{name}") or labels.get(name, "") for name in ("namespace", "pod"))
            readings[kind, Key(namespace, pod)].append(value)
    return readings


def total(readings: Readings | Unknown, kind: str, pods: Collection[Key]) -> float | Unknown:
    """Pods that the exporter has yet to show are taken to be like the rest."""
    if isinstance(readings, Unknown):
        return readings
    if known := [statistics.fmean(readings[kind, pod]) for pod in pods if (kind, pod) in readings]:
        return statistics.fmean(known) * len(pods)
    return Unknown("Prometheus has no samples from the DCGM exporter for these pods") if pods else 0
