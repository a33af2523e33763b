"""The device provider for NVIDIA's and GKE's device plugins, where a pod asks for a GPU by a resource limit.

The resource nvidia.com/gpu means a whole GPU on one node, a slice on another and a time-sliced share on a third. Each
request therefore carries node requirements that keep the pod from getting less than it asked for.
"""

from collections.abc import Iterable, Sequence

from slicewise.api.device import Device, GpuShare
from slicewise.api.schema import Json
from slicewise.policy import scheduling
from slicewise.policy.gpu.devices import cards
from slicewise.policy.gpu.devices.discovery import CARD_LABELS, asks_for_shares, available_devices, label_note
from slicewise.policy.gpu.devices.hardware import GKE_MEMORY_MIB, SHARED, WHOLE
from slicewise.policy.gpu.devices.inventory import AvailableDevice, GpuSupply
from slicewise.policy.gpu.devices.placement import placement
from slicewise.policy.gpu.devices.selection import GpuRequest, node_preferences, ranked
from slicewise.policy.scheduling import label_absent, label_requirement
from slicewise.shared import nvidia


class DevicePlugin:
    def discover(self, pod: Json, supply: GpuSupply) -> list[AvailableDevice]:
        return available_devices(supply.nodes, supply.resliceable, supply.prices, selects_shares=asks_for_shares(pod))

    def device_for(self, request: GpuRequest, available: Sequence[AvailableDevice]) -> Device:
        fitting = ranked(request, available)
        kind = fitting[0].kind if fitting else request.kind or WHOLE
        if kind == SHARED:
            return _share(fitting[0])
        if kind == WHOLE:
            states_memory = request.gpu.memory or any(each.kind == WHOLE and each.usable_mib for each in available)
            device = _whole_gpus(request.count, request.least_mib if states_memory else 0, available)
        else:
            device = _slice(kind, request.allowed(available))
        requirements = [*device.node_requirements, *_product_requirements(request.gpu.products, device, available)]
        if label_note(nvidia.SHARING) in available:
            strategy = f"{device.resource}.sharing-strategy"
            requirements += [
                label_requirement(strategy, "NotIn", nvidia.SHARING_STRATEGIES),
                label_absent(nvidia.GKE_SHARING),
            ]
        chosen = {
            "node_requirements": requirements,
            "node_preferences": node_preferences([each for each in fitting if each.kind == kind]),
            "products": request.gpu.products,
        }
        device = device.model_copy(update=chosen)
        return device.model_copy(update={"share": _selected_share(self.matching(device, available))})

    def matching(self, device: Device, available: Iterable[AvailableDevice]) -> list[AvailableDevice]:
        keys = CARD_LABELS if device.kind in (WHOLE, SHARED) else ()
        of_card = [each for each in device.node_requirements if each["key"] in keys]
        products = device.products or ()
        return [
            each
            for each in available
            if (each.kind, each.resource) == (device.kind, device.resource)
            and each.max_per_node >= device.count
            and all(scheduling.meets(requirement, dict(each.card_labels)) for requirement in of_card)
            and (device.kind != SHARED or device.node_selector.items() <= dict(each.card_labels).items())
            and (not products or cards.rank(each.product, products) < len(products))
        ]

    def attach(self, spec: Json, device: Device, workload: str) -> None:
        limits = spec["containers"][0]["resources"].setdefault("limits", {})
        limits[device.resource] = str(device.count)
        if device.node_selector.get(nvidia.GKE_SHARING) == "mps":
            spec["hostIPC"] = True
        spec.update(placement(spec, device))

    def companions(self, device: Device, workload: Json) -> list[Json]:
        return []


def _share(offered: AvailableDevice) -> Device:
    """The pod selects that very card and number of sharers, so that no node gives it less memory than it counts on."""
    share = GpuShare(method=offered.sharing, memory_mib=offered.usable_mib)
    return Device(kind=SHARED, resource=offered.resource, node_selector=dict(offered.card_labels), share=share)


def _selected_share(candidates: Sequence[AvailableDevice]) -> GpuShare | None:
    """Returns what a pod can count on whose own nodeSelector names shared nodes."""
    shared = [each for each in candidates if each.sharers > 1]
    if not shared:
        return None
    memory_mib = min((each.usable_mib for each in candidates if each.usable_mib), default=None)
    return GpuShare(method=shared[0].sharing, memory_mib=memory_mib)


def _product_requirements(
    wanted: Sequence[str] | None, device: Device, available: Sequence[AvailableDevice]
) -> list[Json]:
    """Under the `single` strategy, a slice's own requirement already names the card."""
    is_named = device.kind != WHOLE and any(each["key"] == nvidia.PRODUCT for each in device.node_requirements)
    if not wanted or is_named:
        return []
    labels = [dict(each.card_labels) for each in available if each.kind and each.kind != SHARED]
    is_gke = label_note(nvidia.GKE_PARTITION) in available or any(
        nvidia.GKE_ACCELERATOR in each and nvidia.PRODUCT not in each for each in labels
    )
    key = nvidia.GKE_ACCELERATOR if is_gke else nvidia.PRODUCT
    return [
        label_requirement(key, "In", cards.label_values(key, wanted, (each[key] for each in labels if key in each)))
    ]


def _slice(kind: str, available: Sequence[AvailableDevice]) -> Device:
    same_kind = [each for each in available if each.kind == kind]
    candidates = same_kind or [each for each in available if each.label == (nvidia.GKE_PARTITION, "")]
    label = candidates[0].label if candidates else None
    if label is None:
        return Device(kind=kind, resource=nvidia.slice_resource(kind))
    if label[0] == nvidia.GKE_PARTITION:  # GKE's autoscaler reads only the selector.
        return Device(kind=kind, resource=nvidia.WHOLE_RESOURCE, node_selector={nvidia.GKE_PARTITION: kind})
    requirement = label_requirement(nvidia.PRODUCT, "In", _partial_gpu_products(same_kind))
    return Device(kind=kind, resource=nvidia.WHOLE_RESOURCE, node_requirements=[requirement])


def _whole_gpus(count: int, least_mib: int, available: Sequence[AvailableDevice]) -> Device:
    noted_keys = {each.label[0] for each in available if each.label}
    requirements = [label_absent(key) for key in (nvidia.GKE_PARTITION, nvidia.SLICE_SIZE) if key in noted_keys]
    if products := _partial_gpu_products(available):
        requirements.append(label_requirement(nvidia.PRODUCT, "NotIn", products))
    if least_mib:
        whole = [each for each in available if each.kind == WHOLE]
        requirements.append(_memory_requirement(least_mib, whole, is_gke=nvidia.GKE_PARTITION in noted_keys))
    return Device(kind=WHOLE, resource=nvidia.WHOLE_RESOURCE, count=count, node_requirements=requirements)


def _memory_requirement(least_mib: int, whole: Sequence[AvailableDevice], *, is_gke: bool) -> Json:
    """The requirement holds only on a node that is known to have the memory, also if that node joins later."""
    card_mib = least_mib * max((each.sharers for each in whole), default=1)
    by_memory = label_requirement(nvidia.MEMORY, "Gt", [str(card_mib - 1)])
    large_enough = [dict(each.card_labels) for each in whole if (each.usable_mib or 0) >= least_mib]
    if large_enough and all(nvidia.MEMORY in card for card in large_enough):
        return by_memory
    if is_gke or any(nvidia.GKE_ACCELERATOR in dict(each.card_labels) for each in whole):
        accelerators = {name for name, mib in GKE_MEMORY_MIB.items() if mib >= card_mib}
        accelerators |= {card[nvidia.GKE_ACCELERATOR] for card in large_enough if nvidia.GKE_ACCELERATOR in card}
        return label_requirement(nvidia.GKE_ACCELERATOR, "In", sorted(accelerators)) if accelerators else by_memory
    products = sorted({card[nvidia.PRODUCT] for card in large_enough if nvidia.PRODUCT in card})
    return label_requirement(nvidia.PRODUCT, "In", products) if products else by_memory


def _partial_gpu_products(available: Iterable[AvailableDevice]) -> list[str]:
    """Lists the product labels under which nvidia.com/gpu is a slice or a share."""
    return sorted({each.label[1] for each in available if each.label and each.label[0] == nvidia.PRODUCT})
