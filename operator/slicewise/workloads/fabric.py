"""Gives a group's pod the devices and networks of `gpu.fabric`, and sets NCCL up for them."""

from slicewise.api.schema import Json
from slicewise.api.status import PodDefaults
from slicewise.api.template import Template
from slicewise.workloads.storage import SCRATCH_PATH

_NETWORKS_ANNOTATION = "k8s.v1.cni.cncf.io/networks"
_EFA = "vpc.amazonaws.com/efa"
# The leader reads from these logs which transport NCCL has chosen.
_NCCL_LOG = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET", "NCCL_DEBUG_FILE": f"{SCRATCH_PATH}/nccl-%p.log"}


def environment(template: Template) -> dict[str, str]:
    """NCCL finds InfiniBand and RoCE devices by itself. EFA is reached through libfabric."""
    if template.nodes == 1:
        return {}
    fabric = template.fabric
    has_efa = fabric is not None and _EFA in fabric.resources
    return _NCCL_LOG | ({"FI_PROVIDER": "efa"} if has_efa else {})


def attach(pod: Json, template: Template, defaults: PodDefaults | None) -> None:
    fabric = template.fabric
    if fabric is None:
        return
    container = pod["spec"]["containers"][0]
    container["resources"].setdefault("limits", {}).update(fabric.resources)
    if fabric.networks:
        annotations = pod["metadata"]["annotations"]
        annotations[_NETWORKS_ANNOTATION] = ",".join(
            filter(None, [annotations.get(_NETWORKS_ANNOTATION), *fabric.networks])
        )
    if defaults and defaults.locks_memory:
        container["securityContext"]["capabilities"]["add"] = ["IPC_LOCK"]
