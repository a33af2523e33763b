"""Plays LeaderWorkerSet's controller: one StatefulSet of leaders for each set, and one of workers for each leader.

It knows only the default policies, and writes no status. The real StatefulSet controller makes the pods.
"""

import asyncio
import logging
from collections.abc import Collection

from slicewise.api.schema import Json
from slicewise.api.service import Key
from slicewise.kube.client import LEADER_WORKER_SETS, PODS, ApiError, Kind, Kubernetes
from slicewise.kube.informer import Informer, MemoryStore
from slicewise.local.agent.groups.webhook import NAME_LABEL, SIZE_ANNOTATION, WORKER_INDEX_LABEL
from slicewise.shared import groups
from slicewise.shared.pods import container_statuses, is_terminating

log = logging.getLogger(__name__)

_STATEFUL_SETS = Kind("apps/v1", "statefulsets")
_RETRY_SECONDS = 1


async def install_definition(kubernetes: Kubernetes) -> None:
    group, version = groups.API_VERSION.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": groups.KIND, "plural": LEADER_WORKER_SETS.plural, "shortNames": ["lws"]},
        "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
    }
    head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    await kubernetes.apply(head | {"metadata": {"name": f"{LEADER_WORKER_SETS.plural}.{group}"}, "spec": spec})


class GroupController:
    def __init__(self, kubernetes: Kubernetes) -> None:
        self._kubernetes = kubernetes
        self._changed = asyncio.Event()
        self._sets, self._stateful_sets, self._pods = (MemoryStore(self._changed.set) for _ in range(3))
        self._applied_generations: dict[str, int] = {}
        self._workers_seen: dict[str, set[str]] = {}
        """By the uid of each leader, those of the workers that it has had."""

    async def run(self) -> None:
        kubernetes = self._kubernetes
        async with asyncio.TaskGroup() as group:
            group.create_task(Informer(kubernetes, LEADER_WORKER_SETS, self._sets, is_optional=True).run())
            group.create_task(Informer(kubernetes, _STATEFUL_SETS, self._stateful_sets, selector=NAME_LABEL).run())
            group.create_task(Informer(kubernetes, PODS, self._pods, selector=NAME_LABEL).run())
            while await self._changed.wait():
                self._changed.clear()
                self._workers_seen = {
                    uid: seen for uid, seen in self._workers_seen.items() if uid in self._pods.objects
                }
                for body in list(self._sets.objects.values()):
                    try:
                        await self._reconcile(body)
                    except ApiError as error:
                        log.warning("cannot reconcile the LeaderWorkerSet %s: %s", Key.of(body), error)
                        asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._changed.set)

    async def _reconcile(self, body: Json) -> None:
        metadata = body["metadata"]
        if is_terminating(body):
            return
        if self._applied_generations.get(metadata["uid"]) != metadata["generation"]:
            await self._kubernetes.apply(_leaders(body))
            self._applied_generations[metadata["uid"]] = metadata["generation"]
        for leader in _owned_by(_owned_by([body], self._stateful_sets), self._pods):
            if not is_terminating(leader):
                await self._keep_group(body, leader)

    async def _keep_group(self, body: Json, leader: Json) -> None:
        worker_sets = _owned_by([leader], self._stateful_sets)
        workers = _owned_by(worker_sets, self._pods)
        present = {pod["metadata"]["uid"] for pod in workers if not is_terminating(pod)}
        seen = self._workers_seen.setdefault(leader["metadata"]["uid"], set())
        seen |= present
        has_restarted = any(each["restartCount"] for pod in (leader, *workers) for each in container_statuses(pod))
        if has_restarted or seen != present:
            await self._kubernetes.delete(PODS, leader, propagationPolicy="Foreground")
        elif not worker_sets:
            try:
                await self._kubernetes.create(_workers(body, leader))
            except ApiError as error:
                if error.status != 409:  # That is the last leader's, whose deletion will be the next change.
                    raise


def _owned_by(owners: Collection[Json], store: MemoryStore) -> list[Json]:
    uids = {each["metadata"]["uid"] for each in owners}
    return [
        body
        for body in store.objects.values()
        if any(owner["uid"] in uids for owner in body["metadata"].get("ownerReferences", ()))
    ]


def _leaders(body: Json) -> Json:
    group = body["spec"]["leaderWorkerTemplate"]
    template = group.get("leaderTemplate", group["workerTemplate"])
    owner = body | {"apiVersion": groups.API_VERSION, "kind": groups.KIND}
    return _stateful_set(body, owner, template, {WORKER_INDEX_LABEL: "0"}, {"replicas": body["spec"]["replicas"]})


def _workers(body: Json, leader: Json) -> Json:
    group = body["spec"]["leaderWorkerTemplate"]
    index = {groups.GROUP_INDEX_LABEL: leader["metadata"]["labels"][groups.GROUP_INDEX_LABEL]}
    owner = leader | {"apiVersion": "v1", "kind": "Pod"}
    counts = {"replicas": group["size"] - 1, "ordinals": {"start": 1}}
    return _stateful_set(body, owner, group["workerTemplate"], index, counts)


def _stateful_set(body: Json, owner: Json, template: Json, own_labels: dict[str, str], counts: Json) -> Json:
    """It has its owner's name."""
    labels = own_labels | {NAME_LABEL: body["metadata"]["name"]}
    size = {SIZE_ANNOTATION: str(body["spec"]["leaderWorkerTemplate"]["size"])}
    written = template.get("metadata", {})
    metadata = {"labels": written.get("labels", {}) | labels, "annotations": written.get("annotations", {}) | size}
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {"controller": True, "blockOwnerDeletion": True}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    return {
        "apiVersion": _STATEFUL_SETS.api_version,
        "kind": "StatefulSet",
        "metadata": Key.of(owner)._asdict() | {"labels": labels, "ownerReferences": [reference]},
        "spec": {
            "serviceName": body["metadata"]["name"],
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": labels},
            "template": template | {"metadata": metadata},
            **counts,
        },
    }
