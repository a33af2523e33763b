"""Builds the objects of a namespace's router.

Every InferenceService in the namespace owns the service account, and the account owns the rest. So Kubernetes
removes the router with the last service, without a finalizer and even while the operator is down.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.service import reference
from slicewise.policy.pods import spreading
from slicewise.shared.pods import base_url
from slicewise.workloads import base_pod
from slicewise.workloads.deployment import build_deployment
from slicewise.workloads.network import NetworkSettings

_SELECTOR = {names.COMPONENT_LABEL: names.ROUTER_COMPONENT}
LABELS = _SELECTOR | {names.MANAGED_BY_LABEL: names.MANAGER}
_TLS_FLAG = "--tls="
RESOURCES = {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "1Gi"}}


@dataclass(frozen=True)
class RouterSettings:
    image: str
    replicas: int = 2
    service_port: int = 80
    url_by_ip: bool = False
    pull_secrets: list[str] = field(default_factory=list)
    max_replicas: int = 10
    resources: Json | None = None
    access_log: bool = True
    tracing_endpoint: str | None = None
    tracing_ratio: float = 1
    network: NetworkSettings | None = None
    """With None there are no NetworkPolicies, and every port is open to all."""

    @property
    def grpc_port(self) -> int:
        """The pods speak both protocols on one port, but a Gateway learns the protocol from the Service's."""
        return self.service_port + 1

    @property
    def tls_port(self) -> int:
        return 443 if self.service_port == 80 else self.service_port + 2


def service_account(namespace: str, uids: Mapping[str, str]) -> Json:
    owners = [reference(name, uid) for name, uid in sorted(uids.items())]
    return {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": _metadata(namespace, owners)}


def dependent_metadata(account: Json) -> Json:
    owner = {"apiVersion": "v1", "kind": "ServiceAccount", "name": names.ROUTER_NAME, "uid": account["metadata"]["uid"]}
    return _metadata(account["metadata"]["namespace"], [owner])


def dependents(
    account: Json,
    settings: RouterSettings,
    replicas: int,
    key_secrets: Collection[str],
    tls_secrets: Sequence[str] = (),
    failover_secrets: Collection[str] = (),
) -> list[Json]:
    namespace = account["metadata"]["namespace"]
    template = _pod_template(
        namespace, account["metadata"]["uid"], settings, key_secrets, tls_secrets, failover_secrets
    )
    metadata = dependent_metadata(account)

    def head(api_version: str, kind: str) -> Json:
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata}

    binding = {
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": names.ROUTER_NAME},
        "subjects": [{"kind": "ServiceAccount", "name": names.ROUTER_NAME, "namespace": namespace}],
    }
    ports = [
        {"name": "http", "port": settings.service_port, "targetPort": "http"},
        {"name": "grpc", "port": settings.grpc_port, "targetPort": "http", "appProtocol": "kubernetes.io/h2c"},
    ]
    if tls_secrets:
        # The target is a name, so that the port leads only to the pods that have restarted with a certificate.
        ports.append({"name": "https", "port": settings.tls_port, "targetPort": "https", "appProtocol": "https"})
    return [
        head("rbac.authorization.k8s.io/v1", "RoleBinding") | binding,
        head("v1", "Service") | {"spec": {"selector": _SELECTOR, "ports": ports}},
        build_deployment(metadata, replicas=replicas, selector=_SELECTOR, template=template),
    ]


def ordered_tls_secrets(wanted: Collection[str], deployment: Json | None) -> list[str]:
    """Keeps the order of the live Deployment, so that a new certificate takes no hostname from one that is in use."""
    containers = deployment["spec"]["template"]["spec"]["containers"] if deployment else []
    arguments = [argument for container in containers for argument in container.get("args", [])]
    mounted = [each.removeprefix(_TLS_FLAG).partition("=")[0] for each in arguments if each.startswith(_TLS_FLAG)]
    return [secret for secret in dict.fromkeys([*mounted, *sorted(wanted)]) if secret in wanted]


def url(service: Json, settings: RouterSettings, *, has_tls: bool = False) -> str | None:
    scheme = "https" if has_tls else "http"
    port = settings.tls_port if has_tls else settings.service_port
    if settings.url_by_ip:
        return base_url(service["spec"].get("clusterIP"), port, scheme)
    suffix = "" if settings.service_port == 80 else f":{port}"
    return f"{scheme}://{names.ROUTER_NAME}.{service['metadata']['namespace']}.svc{suffix}"


def _metadata(namespace: str, owners: list[Json]) -> Json:
    return {"name": names.ROUTER_NAME, "namespace": namespace, "labels": LABELS, "ownerReferences": owners}


def _volume_names(purpose: str, secrets: Sequence[str]) -> dict[str, str]:
    return {f"{purpose}-{hashlib.sha256(secret.encode()).hexdigest()[:12]}": secret for secret in secrets}


def _pod_template(
    namespace: str,
    account_uid: str,
    settings: RouterSettings,
    key_secrets: Collection[str],
    tls_secrets: Sequence[str],
    failover_secrets: Collection[str],
) -> Json:
    key_volumes = _volume_names("keys", sorted(key_secrets))
    tls_volumes = _volume_names("tls", tls_secrets)
    failover_volumes = _volume_names("failover", sorted(failover_secrets))
    volumes = key_volumes | tls_volumes | failover_volumes
    arguments = ["router", f"--namespace={namespace}", "--host=0.0.0.0", f"--port={names.ROUTER_PORT}"]
    arguments += [f"--keys={secret}=/etc/slicewise/{volume}" for volume, secret in key_volumes.items()]
    arguments += [f"{_TLS_FLAG}{secret}=/etc/slicewise/{volume}" for volume, secret in tls_volumes.items()]
    arguments += [f"--failover={secret}=/etc/slicewise/{volume}" for volume, secret in failover_volumes.items()]
    arguments += [] if settings.access_log else ["--no-access-log"]
    annotations = base_pod.scrape_annotations(names.ROUTER_PORT)
    if settings.network:
        # The container does not declare this port: a Prometheus that scrapes every declared port would count twice.
        arguments.append(f"--internal-port={names.ROUTER_INTERNAL_PORT}")
        if settings.network.public_metrics:
            arguments.append("--public-metrics")
        else:
            annotations = base_pod.scrape_annotations(names.ROUTER_INTERNAL_PORT)
        annotations[names.INTERNAL_PORT_ANNOTATION] = str(names.ROUTER_INTERNAL_PORT)
    tracing = base_pod.tracing_environment(settings.tracing_endpoint, settings.tracing_ratio)
    container: Json = base_pod.container(names.ROUTER_PORT, startup_seconds=300) | {
        "name": "router",
        "image": settings.image,
        "command": ["slicewise"],
        "args": arguments,
        "env": [
            {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            *({"name": name, "value": value} for name, value in tracing.items()),
        ],
        "resources": settings.resources or RESOURCES,
    }
    if tls_secrets:
        container["ports"].append({"name": "https", "containerPort": names.ROUTER_TLS_PORT})
    spec = base_pod.pod_spec() | {
        "serviceAccountName": names.ROUTER_NAME,
        "containers": [container],
        "topologySpreadConstraints": base_pod.spread_constraints(_SELECTOR, names.HOST_LABEL, names.ZONE_LABEL),
    }
    spec |= spreading.anti_affinity(spec, _SELECTOR)
    if volumes:
        # Optional, so that one service's missing Secret closes that service and not the whole router.
        spec["volumes"] = [
            {"name": volume, "secret": {"secretName": secret, "optional": True}} for volume, secret in volumes.items()
        ]
        container["volumeMounts"] = [
            {"name": volume, "mountPath": f"/etc/slicewise/{volume}", "readOnly": True} for volume in volumes
        ]
    if settings.pull_secrets:
        spec["imagePullSecrets"] = [{"name": name} for name in settings.pull_secrets]
    # A pod's token dies with its account, so a recreated account needs new pods.
    annotations[f"{names.GROUP}/account"] = account_uid
    return {"metadata": {"labels": LABELS, "annotations": annotations}, "spec": spec}
