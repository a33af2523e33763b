"""Sorts the pods of LeaderWorkerSets into groups, so that the operator and the router agree on which are whole."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.shared.pods import is_present, is_serving

API_VERSION = "leaderworkerset.x-k8s.io/v1"
KIND = "LeaderWorkerSet"
GROUP_INDEX_LABEL = "leaderworkerset.sigs.k8s.io/group-index"


class PodGroup(NamedTuple):
    """One replica of a model that spans several nodes."""

    leader: Json
    workers: list[Json]

    @property
    def members(self) -> list[Json]:
        return [self.leader, *self.workers]

    @property
    def size(self) -> int:
        """How many members it should have."""
        return int(self.leader["metadata"]["labels"][names.GROUP_SIZE_LABEL])

    @property
    def is_present(self) -> bool:
        return is_present(self.leader)

    @property
    def has_its_workers(self) -> bool:
        return sum(map(is_serving, self.workers)) >= self.size - 1

    @property
    def placed(self) -> list[Json]:
        return [pod for pod in self.members if pod["spec"].get("nodeName")]


def is_in_group(pod: Json) -> bool:
    return names.GROUP_SIZE_LABEL in pod["metadata"].get("labels", {})


def is_worker(pod: Json) -> bool:
    return bool(pod["metadata"].get("labels", {}).get(names.COMPONENT_LABEL) == names.WORKER_COMPONENT)


def groups_of(pods: Iterable[Json]) -> list[PodGroup]:
    """The pods must be of one namespace. A worker that is older than its leader is left from an earlier group."""
    leaders: list[Json] = []
    workers = defaultdict[tuple[str, str], list[Json]](list)
    for pod in filter(is_in_group, pods):
        (workers[_place(pod)] if is_worker(pod) else leaders).append(pod)
    return [
        PodGroup(leader, [pod for pod in workers[_place(leader)] if _created(pod) >= _created(leader)])
        for leader in sorted(leaders, key=_place)
    ]


def _place(pod: Json) -> tuple[str, str]:
    labels = pod["metadata"]["labels"]
    return labels.get(names.REVISION_LABEL, ""), labels.get(GROUP_INDEX_LABEL, "").zfill(4)


def _created(pod: Json) -> str:
    return str(pod["metadata"].get("creationTimestamp", ""))
