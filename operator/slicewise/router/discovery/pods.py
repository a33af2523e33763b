"""Sorts the namespace's pods into those that may get requests, starting ones, routers and request-file pods."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.router.core.endpoint import Address, ModelPod, PoolPodLoad
from slicewise.shared.groups import groups_of, is_worker
from slicewise.shared.pods import (
    condition,
    internal_port,
    is_custom_engine,
    is_for_storage,
    is_present,
    is_serving,
    model_port,
    pod_url,
)

# A pod that passed the router's own probe counts as ready for this long, by when its kubelet has reported it.
_ASSUME_READY_SECONDS = 15


class StartingPod(NamedTuple):
    revision: str | None
    url: str


class FilePod(NamedTuple):
    """A pod that serves a service's file of requests to replay."""

    created_at: str
    name: str
    url: str
    run_id: str
    """The replay for which it read the file. A pod of an earlier one may serve another file."""


class PodDirectory:
    def __init__(self, own_pod: str) -> None:
        self.by_revision: dict[str | None, list[ModelPod]] = {}
        """The pods of a ModelPool are under `pool_key` of its name."""
        self.peer_urls: list[str] = []
        self.starting: dict[str, StartingPod] = {}
        """The pods that have an address but are not yet ready, by name."""
        self.file_pods: dict[str | None, FilePod] = {}
        """The newest one of each service. It is changed in place, since replays hold it."""
        self._own_pod = own_pod
        self._pool_loads: dict[str, PoolPodLoad] = {}
        self._assumed_ready_until: dict[str, float] = {}

    def assume_ready(self, pods: Iterable[str], now: float) -> None:
        self._assumed_ready_until |= dict.fromkeys(pods, now + _ASSUME_READY_SECONDS)

    def update(self, pods: Collection[Json], now: float) -> None:
        self._assumed_ready_until = {name: until for name, until in self._assumed_ready_until.items() if now < until}
        zone = next((_label(pod, names.ZONE_LABEL) for pod in pods if pod["metadata"]["name"] == self._own_pod), None)
        ready: dict[str | None, list[ModelPod]] = defaultdict(list)
        containers_ready: dict[str | None, list[ModelPod]] = defaultdict(list)
        self.peer_urls = []
        self.starting = {}
        self.file_pods.clear()
        pooled = [pod["metadata"]["name"] for pod in pods if _model_pool(pod)]
        self._pool_loads = {name: self._pool_loads.get(name) or PoolPodLoad() for name in pooled}
        # A leader may still be ready for some seconds after it has lost a worker.
        broken = {group.leader["metadata"]["name"] for group in groups_of(pods) if not group.has_its_workers}
        for pod in pods:
            name = pod["metadata"]["name"]
            pool = _model_pool(pod)
            revision = pool_key(pool) if pool else _label(pod, names.REVISION_LABEL)
            is_router = _label(pod, names.COMPONENT_LABEL) == names.ROUTER_COMPONENT
            port = internal_port(pod) if is_router else model_port(pod)
            url = pod_url(pod, port)
            # A pod that has ended still shows its address, which may be another pod's by now.
            if not is_present(pod) or not url:
                continue
            if is_router:
                if is_serving(pod) and name != self._own_pod:
                    self.peer_urls.append(url)
                continue
            if _label(pod, names.COMPONENT_LABEL) == names.REQUEST_FILE_COMPONENT:
                service = _label(pod, names.SERVICE_LABEL)
                run_id = pod["metadata"].get("annotations", {}).get(names.REPLAY_RUN_ANNOTATION, "")
                file_pod = FilePod(pod["metadata"].get("creationTimestamp", ""), name, url, run_id)
                self.file_pods[service] = max(file_pod, self.file_pods.get(service, file_pod))
                continue
            if is_for_storage(pod) or is_worker(pod) or name in broken:
                continue
            entry = ModelPod(
                name=name,
                address=Address(pod["status"]["podIP"], port),
                is_in_other_zone=zone is not None and _label(pod, names.ZONE_LABEL) not in (zone, None),
                is_custom_engine=is_custom_engine(pod),
                is_vllm=_label(pod, names.ENGINE_LABEL) == "vllm",
                node=pod.get("spec", {}).get("nodeName"),
                adapters=_loaded_adapters(pod),
                restarts=sum(each.get("restartCount", 0) for each in pod["status"].get("containerStatuses") or ()),
                pool_load=self._pool_loads.get(name),
            )
            if is_serving(pod) or name in self._assumed_ready_until:
                ready[revision].append(entry)
            elif condition(pod, "ContainersReady").get("status") == "True":
                containers_ready[revision].append(entry)
            else:
                self.starting[name] = StartingPod(revision, url)
        # After an outage of the control plane, Kubernetes may mark healthy pods unready because it missed their nodes'
        # heartbeats. A revision that has no other pods uses those.
        self.by_revision = containers_ready | ready


def pool_key(name: str) -> str:
    """No revision's name has a slash."""
    return f"modelpool/{name}"


def _model_pool(pod: Json) -> str | None:
    """A service's pod cannot pass for a pool's by a label of the user's, since it always has its service's label."""
    return None if _label(pod, names.SERVICE_LABEL) else _label(pod, names.MODEL_POOL_LABEL)


def _loaded_adapters(pod: Json) -> frozenset[str]:
    listed: str = pod["metadata"].get("annotations", {}).get(names.LOADED_ADAPTERS_ANNOTATION, "")
    return frozenset(filter(None, listed.split(",")))


def _label(pod: Json, name: str) -> str | None:
    value: str | None = pod["metadata"]["labels"].get(name)
    return value
