"""The nodes: one with CPUs only, and two with simulated H100s."""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.clients.kubernetes import NODES, ApiError, Kubernetes
from slicewise.local.network import Network

log = logging.getLogger(__name__)

WHOLE: tuple[str, ...] = ()
_HEARTBEAT_SECONDS = 10


@dataclass(frozen=True)
class Node:
    name: str
    zone: str
    gpus: tuple[tuple[str, ...], ...] = ()
    """Each GPU's MIG slices."""

    def resources(self) -> dict[str, str]:
        """As the device plugin offers them under its `mixed` strategy."""
        devices = Counter(names.slice_resource(profile) for gpu in self.gpus for profile in gpu)
        devices.update(names.WHOLE_GPU_RESOURCE for gpu in self.gpus if gpu == WHOLE)
        machine = {"cpu": "64", "memory": "512Gi", "ephemeral-storage": "1Ti", "pods": "250"}
        return machine | {resource: str(count) for resource, count in devices.items()}

    def labels(self) -> dict[str, str]:
        labels = {"kubernetes.io/hostname": self.name, "kubernetes.io/os": "linux", names.ZONE_LABEL: self.zone}
        if not self.gpus:
            return labels
        slices = Counter(profile for gpu in self.gpus for profile in gpu)
        return labels | {
            f"{names.GROUP}/simulated": "true",
            "nvidia.com/gpu.present": "true",
            "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3",
            "nvidia.com/gpu.count": str(len(self.gpus)),
            "nvidia.com/mig.capable": "true",
            "nvidia.com/mig.strategy": "mixed",
            **{f"{names.slice_resource(profile)}.count": str(count) for profile, count in slices.items()},
        }


FLEET = (
    Node("cpu-1", "local-a"),
    Node("h100-1", "local-a", gpus=(("1g.10gb",) * 7, ("3g.40gb", "2g.20gb", "2g.20gb"))),
    Node("h100-2", "local-b", gpus=(WHOLE, WHOLE)),
)


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _status(node: Node, network: Network, since: str) -> Json:
    ready = {"type": "Ready", "status": "True", "reason": "AgentReady", "lastTransitionTime": since}
    return {
        "capacity": node.resources(),
        "allocatable": node.resources(),
        "conditions": [ready | {"lastHeartbeatTime": now()}],
        "addresses": [{"type": "InternalIP", "address": network.host}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": network.kubelet_port}},
    }


async def keep_registered(kubernetes: Kubernetes, network: Network) -> None:
    since = now()
    for node in FLEET:
        taints = [{"key": names.WHOLE_GPU_RESOURCE, "value": "present", "effect": "NoSchedule"}] if node.gpus else []
        metadata = {"name": node.name, "labels": node.labels()}
        await kubernetes.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {"taints": taints}})
    while True:
        for node in FLEET:
            try:
                await kubernetes.merge(
                    f"{NODES.path(name=node.name)}/status", {"status": _status(node, network, since)}
                )
            except ApiError as error:
                log.warning("no heartbeat for %s: %s", node.name, error)
        await asyncio.sleep(_HEARTBEAT_SECONDS)
