"""The device provider for NVIDIA's DRA driver, where each pod has a ResourceClaim, made from a template."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kubernetes.utils.quantity import parse_quantity

from slicewise.api import names
from slicewise.api.device import ClaimAlternative, Device
from slicewise.api.schema import Json
from slicewise.policy.gpu.devices import cards, nodes
from slicewise.policy.gpu.devices.hardware import WHOLE, family_of, share_of
from slicewise.policy.gpu.devices.inventory import AvailableDevice, GpuSupply
from slicewise.policy.gpu.devices.placement import placement
from slicewise.policy.gpu.devices.selection import GpuRequest, node_preferences, ranked
from slicewise.shared import nvidia

API_VERSION = "resource.k8s.io/v1"
_CLAIM = "gpu"
# Kubernetes allows no more in firstAvailable.
_MAX_ALTERNATIVES = 8


class PublishedDevice(NamedTuple):
    """One device of a ResourceSlice."""

    node: str
    pool: str
    name: str
    kind: str
    product: str
    memory_mib: int | None

    @property
    def share(self) -> float:
        return share_of(self.kind, family_of(self.product.replace(" ", "-")))


def published_devices(resource_slices: Iterable[Json]) -> Iterator[PublishedDevice]:
    """While a driver replaces a pool's slices, only those of the latest generation count."""
    specs = [each["spec"] for each in resource_slices if each["spec"].get("driver") == nvidia.DRA_DRIVER]
    latest = {each["pool"]["name"]: each["pool"]["generation"] for each in sorted(specs, key=_generation)}
    for spec in specs:
        pool = spec["pool"]["name"]
        for device in spec.get("devices") or () if _generation(spec) == latest[pool] else ():
            kind = {"gpu": WHOLE, "mig": _field(device, "attributes", "profile", "string")}.get(
                _field(device, "attributes", "type", "string")
            )
            memory_mib = int(parse_quantity(_field(device, "capacity", "memory", "value") or 0)) >> 20
            product = _field(device, "attributes", "productName", "string")
            if kind and spec.get("nodeName"):
                yield PublishedDevice(spec["nodeName"], pool, device["name"], kind, product, memory_mib or None)


class DynamicAllocation:
    def discover(self, pod: Json, supply: GpuSupply) -> list[AvailableDevice]:
        eligible = {node["metadata"]["name"]: node for node in supply.nodes}
        published = [each for each in published_devices(supply.resource_slices) if each.node in eligible]
        counts = Counter(each._replace(pool="", name="") for each in published)
        per_node = Counter[str]()
        for device, count in counts.items():
            per_node[device.node] += count
        return [
            _available(device, count, eligible[device.node], 1 / per_node[device.node], supply.prices.get(device.node))
            for device, count in sorted(counts.items(), key=repr)
        ]

    def device_for(self, request: GpuRequest, available: Sequence[AvailableDevice]) -> Device:
        fitting = ranked(request, available)
        least_mib = request.least_mib or None
        named = [ClaimAlternative(kind=each.kind, product=each.product, least_mib=least_mib) for each in fitting]
        # The last alternative also takes cards that join the cluster later, or that an autoscaler has yet to bring.
        kind = request.kind or WHOLE
        if request.gpu.products:
            guesses = cards.label_values(nvidia.PRODUCT, request.gpu.products, ())
            last = [
                ClaimAlternative(kind=kind, product=each.replace("-", " "), least_mib=least_mib) for each in guesses
            ]
            alternatives = list(dict.fromkeys(named or last))[:_MAX_ALTERNATIVES]
        else:
            alternatives = list(dict.fromkeys(named))[: _MAX_ALTERNATIVES - 1]
            general = ClaimAlternative(kind=kind, least_mib=least_mib)
            is_enough = len(alternatives) == 1 and alternatives[0].kind == kind
            alternatives = [general] if is_enough else [*alternatives, general]
        return Device(
            kind=alternatives[0].kind,
            resource=_device_class(alternatives[0].kind),
            count=request.count,
            node_preferences=node_preferences(fitting),
            products=request.gpu.products,
            alternatives=alternatives,
        )

    def matching(self, device: Device, available: Iterable[AvailableDevice]) -> list[AvailableDevice]:
        def meets(each: AvailableDevice, wanted: ClaimAlternative) -> bool:
            has_memory = (each.usable_mib or 0) >= (wanted.least_mib or 0)
            return each.kind == wanted.kind and wanted.product in (None, each.product) and has_memory

        claimed = (each for each in available if each.is_claimed and each.max_per_node >= device.count)
        return [each for each in claimed if any(meets(each, wanted) for wanted in device.alternatives or ())]

    def attach(self, spec: Json, device: Device, workload: str) -> None:
        spec["resourceClaims"] = [{"name": _CLAIM, "resourceClaimTemplateName": _template_name(workload, device)}]
        spec["containers"][0]["resources"]["claims"] = [{"name": _CLAIM}]
        spec.update(placement(spec, device))

    def companions(self, device: Device, workload: Json) -> list[Json]:
        """The template's spec cannot be changed, so its name ends in a digest of that."""
        metadata = workload["metadata"]
        owner = {key: workload[key] for key in ("apiVersion", "kind")} | {key: metadata[key] for key in ("name", "uid")}
        template = {
            "apiVersion": API_VERSION,
            "kind": "ResourceClaimTemplate",
            "metadata": {
                "name": _template_name(metadata["name"], device),
                "namespace": metadata["namespace"],
                "labels": metadata["labels"],
                "ownerReferences": [owner],
            },
            "spec": {
                "metadata": {"labels": metadata["labels"]},
                "spec": {"devices": {"requests": [_claim_request(device)]}},
            },
        }
        return [template]


def _generation(spec: Json) -> int:
    return int(spec["pool"]["generation"])


def _field(device: Json, part: str, name: str, form: str) -> str:
    """A name may have the driver's own domain before it."""
    fields = device.get(part) or {}
    return str((fields.get(name) or fields.get(f"{nvidia.DRA_DRIVER}/{name}") or {}).get(form, ""))


def _available(
    device: PublishedDevice, count: int, node: Json, part_of_node: float, price: float | None
) -> AvailableDevice:
    return AvailableDevice(
        kind=device.kind,
        resource=_device_class(device.kind),
        label=None,
        usable_mib=device.memory_mib,
        share=device.share,
        max_per_node=count,
        cores=nodes.amount(node, "cpu") * part_of_node,
        disk_mib=nodes.amount(node, "ephemeral-storage") / 2**20 * part_of_node,
        card_labels=((names.HOST_LABEL, nodes.labels(node).get(names.HOST_LABEL, device.node)),),
        product=device.product,
        price=price,
    )


def _device_class(kind: str) -> str:
    return nvidia.DRA_WHOLE_CLASS if kind == WHOLE else nvidia.DRA_SLICE_CLASS


def _template_name(workload: str, device: Device) -> str:
    return f"{workload}-{hashlib.sha256(json.dumps(_claim_request(device)).encode()).hexdigest()[:6]}"


def _claim_request(device: Device) -> Json:
    wanted = [_selecting(each, device.count) for each in device.alternatives or ()]
    if len(wanted) == 1:  # That works also where firstAvailable is turned off.
        return {"name": _CLAIM, "exactly": wanted[0]}
    return {
        "name": _CLAIM,
        "firstAvailable": [{"name": f"choice-{place}", **each} for place, each in enumerate(wanted)],
    }


def _selecting(alternative: ClaimAlternative, count: int) -> Json:
    """The class is checked first, so `profile` is read only of devices that have it. JSON's quoting is also CEL's."""
    attributes = f"device.attributes['{nvidia.DRA_DRIVER}']"
    conditions = []
    if alternative.kind != WHOLE:
        conditions.append(f"{attributes}.profile == {json.dumps(alternative.kind)}")
    if alternative.product:
        conditions.append(f"{attributes}.productName == {json.dumps(alternative.product)}")
    if alternative.least_mib:
        memory = f"device.capacity['{nvidia.DRA_DRIVER}'].memory"
        conditions.append(f"{memory}.compareTo(quantity('{alternative.least_mib}Mi')) >= 0")
    selectors = {"selectors": [{"cel": {"expression": " && ".join(conditions)}}]} if conditions else {}
    return {
        "deviceClassName": _device_class(alternative.kind),
        "allocationMode": "ExactCount",
        "count": count,
        **selectors,
    }
