"""The routing table: each InferenceService's status, joined with its ready pods."""

from collections import defaultdict
from collections.abc import Iterable

from slicewise.api import names
from slicewise.api.pods import is_serving, pod_url
from slicewise.api.schema import Json, duration
from slicewise.api.status import Role
from slicewise.router.balancer import Pool
from slicewise.router.split import CONTROL, Route


class Table:
    def __init__(self) -> None:
        self.routes: dict[str, Route] = {}

    def rebuild(self, services: Iterable[Json], pods: Iterable[Json]) -> None:
        """Reads raw objects, and only the few fields it needs, so that it can follow a newer operator."""
        urls = defaultdict(list)
        for pod in pods:
            if is_serving(pod) and (url := pod_url(pod, names.MODEL_PORT)):
                urls[pod["metadata"]["labels"].get(names.REVISION_LABEL)].append(url)
        known = {pool.revision: pool for route in self.routes.values() for pool in route.pools}
        self.routes = {service["metadata"]["name"]: _route(service, known) for service in services}
        for route in self.routes.values():
            for pool in route.pools:
                pool.update(urls[pool.revision])


def _route(service: Json, known: dict[str, Pool]) -> Route:
    route = Route(service["metadata"]["name"])
    route.sticky_header = service["spec"].get("experiment", {}).get("stickyHeader")
    if latency := service["spec"].get("slo", {}).get("latency"):
        route.objective = duration(latency).total_seconds()
    canary_percent = 0
    for revision in service.get("status", {}).get("revisions", []):
        pool, percent = known.get(revision["name"]) or Pool(revision["name"]), revision["percent"]
        if revision["role"] == Role.STABLE:
            route.stable = pool
        elif revision["role"] == Role.CANARY:
            route.canary, canary_percent = pool, percent
        elif percent:
            route.variants[revision["variant"]], route.arms[revision["variant"]] = pool, percent
    route.arms[CONTROL] = rest = 100 - sum(route.arms.values())
    route.canary_share = canary_percent / rest if rest else 0
    return route
