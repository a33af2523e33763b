"""The operator's copy of the cluster, indexed by the service or the namespace that each object belongs to.

Watches, listings and the operator's own writes all feed it, and can overtake one another in any order. So it compares
resourceVersions, and never goes back to an older version of an object.
"""

from collections import defaultdict
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from dataclasses import dataclass

from cachetools import TTLCache
from pydantic import ValidationError

from slicewise.api import names
from slicewise.api.model_pool import ModelPool
from slicewise.api.schema import Json
from slicewise.api.service import InferenceService, Key
from slicewise.kube import apply, client
from slicewise.kube.client import INFERENCE_SERVICES, NODES, PODS, Kind
from slicewise.kube.informer import without_managed_fields
from slicewise.policy.pods import availability
from slicewise.policy.pods.quotas import NamespaceRules
from slicewise.shared import nvidia
from slicewise.shared.groups import is_worker
from slicewise.shared.pods import condition, internal_port, is_for_storage, is_serving, pod_url

CLUSTER_SCOPED = (NODES, client.GPU_POOLS, client.RESOURCE_SLICES)
# A deletion is remembered for much longer than the reply to an earlier write, or a page of a listing, can take.
_DELETION_MEMORY_SECONDS = 300
_MAX_DELETIONS = 100_000


@dataclass(frozen=True)
class ModelPoolScope:
    key: Key


Scope = Key | ModelPoolScope | str
"""What an object belongs to: a service, by its key; a ModelPool; or else its namespace, as a router's pods do."""


class ClusterCache:
    def __init__(self, on_change: Callable[[Kind, Scope], None]) -> None:
        self._on_change = on_change
        self._objects: dict[Kind, dict[Key, Json]] = defaultdict(dict)
        self._by_scope: dict[tuple[Kind, Scope], dict[str, Json]] = {}
        self._services: dict[Key, InferenceService] = {}
        self._model_pools: dict[Key, ModelPool] = {}
        self._deleted_versions: MutableMapping[tuple[Kind, str], int] = TTLCache(
            _MAX_DELETIONS, _DELETION_MEMORY_SECONDS
        )

    def get(self, kind: Kind, key: Key) -> Json | None:
        return self._objects[kind].get(key)

    def keys(self, kind: Kind, namespace: str | None = None) -> list[Key]:
        return [key for key in self._objects[kind] if namespace in (None, key.namespace)]

    def all(self, kind: Kind) -> list[Json]:
        return list(self._objects[kind].values())

    def concerning(self, kind: Kind, scope: Scope) -> list[Json]:
        """Returns the scope's objects, without groups' workers, and without the storage pods and their Deployments."""
        return [body for body in self._by_scope.get((kind, scope), {}).values() if not _is_auxiliary(kind, body)]

    def workloads(self, scope: Scope) -> list[Json]:
        return [body for kind in client.WORKLOADS for body in self.concerning(kind, scope)]

    def workload(self, key: Key) -> Json | None:
        return next(filter(None, (self.get(kind, key) for kind in client.WORKLOADS)), None)

    def with_workers(self, scope: Scope) -> list[Json]:
        """Returns all pods of the scope's replicas."""
        return [pod for pod in self._by_scope.get((PODS, scope), {}).values() if not is_for_storage(pod)]

    def storage_pods(self, service: Key) -> list[Json]:
        return list(filter(is_for_storage, self._by_scope.get((PODS, service), {}).values()))

    def service(self, key: Key) -> InferenceService | None:
        """Returns the service as it was parsed on arrival, or None if it is absent or not valid."""
        return self._services.get(key)

    def services(self) -> list[InferenceService]:
        """Returns every valid service."""
        return list(self._services.values())

    def model_pool(self, key: Key) -> ModelPool | None:
        return self._model_pools.get(key)

    def quotas(self, namespace: str) -> NamespaceRules:
        quotas = self.concerning(client.RESOURCE_QUOTAS, namespace)
        queues = [each["metadata"]["name"] for each in self.concerning(client.LOCAL_QUEUES, namespace)]
        return NamespaceRules(quotas, self.concerning(client.LIMIT_RANGES, namespace), queues=queues)

    def node_of(self, pod: Json) -> Json | None:
        return self.get(NODES, Key("", pod["spec"]["nodeName"] or ""))

    def routers(self, namespace: str) -> list[str]:
        """Returns the URLs of the namespace's ready routers."""
        pods = filter(is_serving, self.concerning(PODS, namespace))
        urls = (pod_url(pod, internal_port(pod)) for pod in pods)
        return list(filter(None, urls))

    def put(self, kind: Kind, body: Json) -> None:
        key = Key.of(body)
        known = self.get(kind, key)
        deleted_version = self._deleted_versions.get((kind, body["metadata"]["uid"]), 0)
        if _version(body) <= max(_version(known) if known else 0, deleted_version):
            return
        scope = _scope_of(kind, body)
        if known and _scope_of(kind, known) != scope:
            self._forget(kind, known)
        body = _slim(kind, body)
        self._objects[kind][key] = body
        self._by_scope.setdefault((kind, scope), {})[key.name] = body
        if kind == INFERENCE_SERVICES:
            self._services.pop(key, None)
            with suppress(ValidationError):  # The service's reconcile reports it.
                self._services[key] = InferenceService.model_validate(body)
        elif kind == client.MODEL_POOLS:
            with suppress(ValidationError):  # Its pods and its members go on as its last valid spec says.
                self._model_pools[key] = ModelPool.model_validate(body)
        # A node's heartbeat changes only what is not kept.
        if not (kind == NODES and known and _unversioned(known) == _unversioned(body)):
            self._on_change(kind, scope)

    def remove(self, kind: Kind, body: Json) -> None:
        # An object that has lost our label is also reported as deleted. It may come back with a later version.
        uid = body["metadata"]["uid"]
        self._deleted_versions[kind, uid] = _version(body)
        known = self.get(kind, Key.of(body))
        if known and known["metadata"]["uid"] == uid:
            self._forget(kind, known)

    def _forget(self, kind: Kind, body: Json) -> None:
        key = Key.of(body)
        scope = _scope_of(kind, body)
        del self._objects[kind][key]
        del self._by_scope[kind, scope][key.name]
        if not self._by_scope[kind, scope]:
            del self._by_scope[kind, scope]
        if kind == INFERENCE_SERVICES:
            self._services.pop(key, None)
        elif kind == client.MODEL_POOLS:
            self._model_pools.pop(key, None)
        self._on_change(kind, scope)


def _scope_of(kind: Kind, body: Json) -> Scope:
    key = Key.of(body)
    if kind == INFERENCE_SERVICES:
        return key
    if kind == client.MODEL_POOLS:
        return ModelPoolScope(key)
    if kind in (*CLUSTER_SCOPED, client.LIMIT_RANGES, client.LOCAL_QUEUES, client.RESOURCE_QUOTAS):
        return key.namespace
    if kind in (client.DISRUPTION_BUDGETS, client.NETWORK_POLICIES) and not availability.is_ours(body):
        return key.namespace
    labels = body["metadata"].get("labels", {})
    if service := labels.get(names.SERVICE_LABEL):
        return Key(key.namespace, service)
    pool = labels.get(names.MODEL_POOL_LABEL)
    return ModelPoolScope(Key(key.namespace, pool)) if pool else key.namespace


def _is_auxiliary(kind: Kind, body: Json) -> bool:
    return kind in (PODS, client.DEPLOYMENTS) and (is_for_storage(body) or is_worker(body))


def _slim(kind: Kind, body: Json) -> Json:
    """Returns only the parts that the operator reads, since pods and nodes are many and large."""
    if kind == client.RESOURCE_SLICES and body["spec"]["driver"] != nvidia.DRA_DRIVER:
        return without_managed_fields(body | {"spec": {}})
    if kind not in (PODS, NODES):
        return body if apply.reclaimed_fields(body) else without_managed_fields(body)
    status = body.get("status", {})
    spec = body.get("spec", {})
    if kind == NODES:
        ready = {"type": "Ready", "status": condition(body, "Ready").get("status")}
        status = {"allocatable": status.get("allocatable", {}), "conditions": [ready]}
    else:
        containers = [{"resources": each.get("resources", {})} for each in spec.get("containers", ())]
        spec = {
            "nodeName": spec.get("nodeName"),
            "containers": containers,
            "resourceClaims": spec.get("resourceClaims"),
            "schedulingGates": spec.get("schedulingGates"),
        }
    return without_managed_fields({"metadata": body["metadata"], "spec": spec, "status": status})


def _version(body: Json) -> int:
    return int(body["metadata"]["resourceVersion"])


def _unversioned(body: Json) -> Json:
    return body | {"metadata": body["metadata"] | {"resourceVersion": ""}}
