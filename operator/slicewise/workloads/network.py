"""Builds a namespace's NetworkPolicies: callers reach the routers' public ports, and only trusted pods reach the rest.

They outlive the operator, as the pods do, because a model pod checks no API key itself.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from slicewise.api import names
from slicewise.api.schema import Json

# A user's own policy for these pods may well be named slicewise-router.
_MODELS_POLICY = "slicewise-managed-models"
_ROUTERS_POLICY = "slicewise-managed-routers"
_PAYLOAD_LOGS_POLICY = "slicewise-managed-payload-logs"
_GROUPS_POLICY = "slicewise-managed-groups"
POLICIES = (_MODELS_POLICY, _GROUPS_POLICY, _ROUTERS_POLICY, _PAYLOAD_LOGS_POLICY)

_ROUTERS = {"matchLabels": {names.COMPONENT_LABEL: names.ROUTER_COMPONENT}}
_PAYLOAD_LOGS = {"matchLabels": {names.COMPONENT_LABEL: names.PAYLOAD_LOG_COMPONENT}}
# In Istio's ambient mode, the kubelet's probes come from these addresses and not from the node's.
_AMBIENT_PROBES = ("169.254.7.127/32", "fd16:9254:7127:1337:ffff:ffff:ffff:ffff/128")
# Meshes carry a caller's connection to a port of their own: Istio's ambient mode to 15008, and Linkerd to 4143.
_PUBLIC_PORTS = (names.ROUTER_PORT, names.ROUTER_TLS_PORT, 15008, 4143)
# Istio's sidecar serves a copy of its pod's metrics here, and points the pod's annotations at it.
_ISTIO_METRICS_PORT = 15020


@dataclass(frozen=True)
class NetworkSettings:
    trusted_peers: Sequence[Json] = ()
    """NetworkPolicy peers that may reach every port: the operator, Prometheus, and those that the user adds."""
    public_metrics: bool = False
    """Whether anyone may read metrics, because the user's Prometheus may be none of those peers."""


def policies(metadata: Json, settings: NetworkSettings, keyless: Collection[str], *, admit_callers: bool) -> list[Json]:
    """`keyless` names the services that have no API keys."""

    def policy(name: str, selector: Json, rules: list[Json]) -> Json:
        return {
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": metadata | {"name": name},
            "spec": {"podSelector": selector, "policyTypes": ["Ingress"], "ingress": rules},
        }

    # A peer with no namespaceSelector is in this namespace, so another namespace's routers are not admitted.
    trusted: Json = {"from": [{"podSelector": _ROUTERS}, *settings.trusted_peers]}
    ports = [*_PUBLIC_PORTS, _ISTIO_METRICS_PORT] if settings.public_metrics else _PUBLIC_PORTS
    callers: Json = {"ports": [{"protocol": "TCP", "port": port} for port in ports]}
    components = [names.MODEL_COMPONENT, names.REQUEST_FILE_COMPONENT]
    models: Json = {"matchExpressions": [{"key": names.COMPONENT_LABEL, "operator": "In", "values": components}]}
    models["matchExpressions"].append({"key": names.GROUP_SIZE_LABEL, "operator": "DoesNotExist"})
    # Ranks trust each other enough to run each other's code, on ports that they choose as they start.
    in_groups = {"matchExpressions": [{"key": names.GROUP_SIZE_LABEL, "operator": "Exists"}]}
    server_ports = [{"protocol": "TCP", "port": port} for port in (names.MODEL_PORT, names.VLLM_PORT)]
    if settings.public_metrics and keyless:
        # A model pod has one port for inference and metrics. Listing the open services keeps a new one closed.
        models["matchExpressions"].append({"key": names.SERVICE_LABEL, "operator": "NotIn", "values": sorted(keyless)})
    # Whoever reaches the pod of a payload log can forge records, so not even monitoring does.
    only_routers: Json = {
        "from": [{"podSelector": _ROUTERS}, *({"ipBlock": {"cidr": each}} for each in _AMBIENT_PROBES)]
    }
    return [
        policy(_MODELS_POLICY, models, [trusted]),
        policy(_GROUPS_POLICY, in_groups, [trusted | {"ports": server_ports}, {"from": [{"podSelector": in_groups}]}]),
        policy(_ROUTERS_POLICY, _ROUTERS, [trusted, callers] if admit_callers else [trusted]),
        policy(_PAYLOAD_LOGS_POLICY, _PAYLOAD_LOGS, [only_routers]),
    ]
