"""Describes the local cluster's nodes: one with CPUs only, and seven with simulated GPUs."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.local.agent.nvidia.manager import COMPONENTS
from slicewise.local.host.network import Network
from slicewise.policy.gpu.devices.hardware import FAMILIES, UNCUT, WHOLE, Family, Layout
from slicewise.shared import nvidia

FAMILY = next(family for family in FAMILIES if family.name == "H100-80GB")
_L4 = Family("L4", ("NVIDIA-L4",), memory_mib=23034, compute=1, memory=1, profiles={})
_L40S = Family("L40S", ("NVIDIA-L40S",), memory_mib=46068, compute=1, memory=1, profiles={})
_T4 = Family("T4", ("Tesla-T4",), memory_mib=15360, compute=1, memory=1, profiles={})


@dataclass(frozen=True)
class SimulatedNode:
    name: str
    zone: str
    gpus: tuple[Layout, ...] = ()
    config: str = nvidia.ALL_DISABLED
    family: Family = FAMILY
    sharers: int = 1
    """How many pods get each card, by time-slicing."""
    uses_dra: bool = False
    """Whether NVIDIA's DRA driver offers its GPUs. It then has no device plugin, feature discovery or MIG Manager."""

    @property
    def has_mig_manager(self) -> bool:
        return bool(self.gpus and self.family.profiles) and not self.uses_dra

    def manifest(self) -> Json:
        labels = {names.HOST_LABEL: self.name, "kubernetes.io/os": "linux", names.ZONE_LABEL: self.zone}
        metadata: Json = {"name": self.name, "labels": labels}
        if not self.gpus:
            return {"apiVersion": "v1", "kind": "Node", "metadata": metadata}
        labels |= {f"{names.GROUP}/simulated": "true", "nvidia.com/gpu.present": "true"}
        labels |= {} if self.uses_dra else self._discovered_labels()
        if self.config != nvidia.ALL_DISABLED:  # As if it had been handed over, so that a pool may change it.
            metadata["annotations"] = {
                names.CONFIG_ANNOTATION: self.config,
                names.GPUS_ANNOTATION: json.dumps({self.config: self.gpus}),
            }
        taints = [{"key": nvidia.WHOLE_RESOURCE, "value": "present", "effect": "NoSchedule"}]
        return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {"taints": taints}}

    def _discovered_labels(self) -> dict[str, str]:
        labels = {
            "nvidia.com/mig.capable": str(self.has_mig_manager).lower(),
            nvidia.PRODUCT: self.family.products[0] + nvidia.SHARED_SUFFIX * (self.sharers > 1),
            nvidia.COUNT: str(len(self.gpus)),
            nvidia.MEMORY: str(self.family.memory_mib),
            nvidia.DRIVER: "580.105.08",
            nvidia.STRATEGY: "mixed",
        }
        if self.sharers > 1:
            labels |= {nvidia.SHARING: "time-slicing", nvidia.REPLICAS: str(self.sharers)}
        if self.has_mig_manager:
            labels |= dict.fromkeys(COMPONENTS, "true") | {nvidia.CONFIG: self.config, nvidia.CONFIG_STATE: "success"}
        return labels


FLEET = (
    SimulatedNode("cpu-1", "local-a"),
    SimulatedNode("h100-1", "local-a", (("1g.10gb",) * 7, ("3g.40gb", "2g.20gb", "2g.20gb")), "local-mixed"),
    SimulatedNode("h100-2", "local-b", (UNCUT, UNCUT)),
    SimulatedNode("l4-1", "local-a", (UNCUT,), family=_L4),
    SimulatedNode("l40s-1", "local-a", (UNCUT,) * 4, family=_L40S),
    SimulatedNode("l40s-2", "local-a", (UNCUT,) * 4, family=_L40S),
    SimulatedNode("t4-1", "local-b", (UNCUT,), family=_T4, sharers=4),
    SimulatedNode("dra-1", "local-b", (("3g.40gb", "2g.20gb", "1g.10gb"), UNCUT), uses_dra=True),
)


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def slice_labels(offered: Mapping[str, int], known: Collection[str]) -> dict[str, str | None]:
    """Returns feature discovery's labels for slices, with None for each profile that has gone."""
    return {
        f"{nvidia.slice_resource(kind)}.{fact}": str(value) if kind in offered else None
        for kind in set(known) - {WHOLE}
        for fact, value in (("count", offered.get(kind)), ("memory", FAMILY.profiles[kind].usable_mib))
    }


def status(offered: Mapping[str, int], network: Network, since: str) -> Json:
    """Returns a node's status under the `mixed` strategy, in which a resource that has gone stays at zero."""
    resources = {"cpu": "64", "memory": "512Gi", "ephemeral-storage": "1Ti", "pods": "2000"} | {
        nvidia.WHOLE_RESOURCE if kind == WHOLE else nvidia.slice_resource(kind): str(count)
        for kind, count in offered.items()
    }
    ready = {"type": "Ready", "status": "True", "reason": "AgentReady", "lastTransitionTime": since}
    return {
        "capacity": resources,
        "allocatable": resources,
        "conditions": [ready | {"lastHeartbeatTime": now()}],
        "addresses": [{"type": "InternalIP", "address": network.host}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": network.kubelet_port}},
    }
