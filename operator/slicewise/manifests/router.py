"""The objects of a namespace's router.

Every InferenceService in the namespace owns the service account, and the account owns the rest. So Kubernetes
removes the router with the last service, without a finalizer and even while the operator is down.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from slicewise.api import names
from slicewise.api.pods import base_url
from slicewise.api.schema import Json
from slicewise.api.service import reference
from slicewise.manifests import workload

_SELECTOR = {names.COMPONENT_LABEL: names.ROUTER_COMPONENT}
_LABELS = _SELECTOR | {names.MANAGED_BY_LABEL: names.MANAGER}


@dataclass(frozen=True)
class RouterSettings:
    image: str
    replicas: int = 2
    service_port: int = 80
    url_by_ip: bool = False
    pull_secrets: list[str] = field(default_factory=list)


def service_account(namespace: str, uids: Mapping[str, str]) -> Json:
    owners = [reference(name, uid) for name, uid in sorted(uids.items())]
    return {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": _metadata(namespace, owners)}


def dependents(namespace: str, account_uid: str, settings: RouterSettings) -> list[Json]:
    owner = {"apiVersion": "v1", "kind": "ServiceAccount", "name": names.ROUTER_NAME, "uid": account_uid}
    metadata = _metadata(namespace, [owner])
    binding = {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "RoleBinding",
        "metadata": metadata,
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": names.ROUTER_NAME},
        "subjects": [{"kind": "ServiceAccount", "name": names.ROUTER_NAME, "namespace": namespace}],
    }
    port = {"name": "http", "port": settings.service_port, "targetPort": "http"}
    service = {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": metadata,
        "spec": {"selector": _SELECTOR, "ports": [port]},
    }
    pods = _pod_template(namespace, account_uid, settings)
    return [binding, service, workload.deployment(metadata, settings.replicas, _SELECTOR, pods)]


def url(service: Json, settings: RouterSettings) -> str | None:
    if settings.url_by_ip:
        return base_url(service["spec"].get("clusterIP"), settings.service_port)
    port = "" if settings.service_port == 80 else f":{settings.service_port}"
    return f"http://{names.ROUTER_NAME}.{service['metadata']['namespace']}.svc{port}"


def _metadata(namespace: str, owners: list[Json]) -> Json:
    return {"name": names.ROUTER_NAME, "namespace": namespace, "labels": _LABELS, "ownerReferences": owners}


def _pod_template(namespace: str, account_uid: str, settings: RouterSettings) -> Json:
    container = workload.container(names.ROUTER_PORT, startup_seconds=300) | {
        "name": "router",
        "image": settings.image,
        "command": ["slicewise"],
        "args": ["router", f"--namespace={namespace}", "--host=0.0.0.0", f"--port={names.ROUTER_PORT}"],
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "1Gi"}},
    }
    spec = workload.pod_spec() | {"serviceAccountName": names.ROUTER_NAME, "containers": [container]}
    if settings.pull_secrets:
        spec["imagePullSecrets"] = [{"name": name} for name in settings.pull_secrets]
    # A pod's token dies with its account, so a recreated account needs new pods.
    annotations = workload.scrape_annotations(names.ROUTER_PORT) | {f"{names.GROUP}/account": account_uid}
    return {"metadata": {"labels": _LABELS, "annotations": annotations}, "spec": spec}
