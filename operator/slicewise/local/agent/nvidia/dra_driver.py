"""Builds the DeviceClasses and ResourceSlices that NVIDIA's DRA driver would publish. The real scheduler allocates."""

from collections.abc import Iterator

from slicewise.api.schema import Json
from slicewise.local.agent.nodes import SimulatedNode
from slicewise.policy.gpu.devices.dynamic_allocation import API_VERSION
from slicewise.policy.gpu.devices.hardware import WHOLE
from slicewise.shared import nvidia

_TYPES = {nvidia.DRA_WHOLE_CLASS: "gpu", nvidia.DRA_SLICE_CLASS: "mig"}


def device_classes() -> Iterator[Json]:
    for name, kind in _TYPES.items():
        expression = (
            f"device.driver == '{nvidia.DRA_DRIVER}' && device.attributes['{nvidia.DRA_DRIVER}'].type == '{kind}'"
        )
        spec = {"selectors": [{"cel": {"expression": expression}}]}
        yield {"apiVersion": API_VERSION, "kind": "DeviceClass", "metadata": {"name": name}, "spec": spec}


def resource_slice(node: SimulatedNode) -> Json:
    spec = {
        "driver": nvidia.DRA_DRIVER,
        "nodeName": node.name,
        "pool": {"name": node.name, "generation": 1, "resourceSliceCount": 1},
        "devices": [
            _device(node, gpu, place, kind) for gpu, layout in enumerate(node.gpus) for place, kind in enumerate(layout)
        ],
    }
    metadata = {"name": f"{node.name}-{nvidia.DRA_DRIVER}"}
    return {"apiVersion": API_VERSION, "kind": "ResourceSlice", "metadata": metadata, "spec": spec}


def _device(node: SimulatedNode, gpu: int, place: int, kind: str) -> Json:
    card = f"GPU-{node.name}-{gpu}"
    name = f"gpu-{gpu}"
    memory_mib = node.family.memory_mib
    attributes = {"type": "gpu", "uuid": card, "productName": node.family.products[0].replace("-", " ")}
    if kind != WHOLE:
        name += f"-mig-{kind.replace('.', '')}-{place}"
        memory_mib = node.family.profiles[kind].usable_mib
        attributes |= {"type": "mig", "uuid": f"MIG-{node.name}-{gpu}-{place}", "profile": kind, "parentUUID": card}
    return {
        "name": name,
        "attributes": {key: {"string": value} for key, value in attributes.items()},
        "capacity": {"memory": {"value": f"{memory_mib}Mi"}},
    }
