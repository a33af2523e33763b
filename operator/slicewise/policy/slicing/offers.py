"""What a pod could ask this cluster for, and how spec.gpu becomes such a request."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from kubernetes.utils.quantity import parse_quantity

from slicewise.api import names, nvidia
from slicewise.api.device import Device
from slicewise.api.schema import Json
from slicewise.api.template import Gpu
from slicewise.policy.slicing import nodes
from slicewise.policy.slicing.hardware import WHOLE, counts_of, namesakes, share_of
from slicewise.policy.slicing.reslice import Change


class Offer(NamedTuple):
    kind: str
    resource: str
    label: tuple[str, str] | None
    """Where nvidia.com/gpu stands for a slice, the node's label that says so."""
    usable_mib: int | None
    share: float
    most: int
    """On one node."""
    exists: bool = True
    """If not, a GPUPool would cut it."""
    cores: float = 0
    disk_mib: float = 0
    """Its part of the node's allocatable CPU and ephemeral storage; 0 if that is not known."""


def offered(fleet: Iterable[Json], cuttable: Collection[str] = ()) -> list[Offer]:
    """`cuttable` names the nodes that a pool may re-slice."""
    found = {offer for node in fleet for offer in _of_node(node, node["metadata"]["name"] in cuttable)}
    return sorted(found, key=lambda offer: (not offer.exists, offer.label or (), offer.kind, offer.most))


def _of_node(node: Json, is_cuttable: bool) -> Iterator[Offer]:
    labels, family, bare = nodes.labels(node), nodes.family(node), nodes.bare_kind(node)
    cards = len(nodes.gpus(node)[0])

    def offer(kind: str, most: int, *, exists: bool) -> Offer:
        device = device_only(kind, most, exists=exists)
        part = 1 / max(cards / device.share, most, 1)
        disk_mib = nodes.amount(node, "ephemeral-storage") / 2**20
        return device._replace(cores=nodes.amount(node, "cpu") * part, disk_mib=disk_mib * part)

    def device_only(kind: str, most: int, *, exists: bool) -> Offer:
        if kind == WHOLE:
            memory = nodes.number(node, nvidia.MEMORY) or (family.memory_mib if family else None)
            return Offer(kind, nvidia.WHOLE_RESOURCE, None, memory, 1, most, exists)
        resource, label, told = nvidia.slice_resource(kind), None, f"{nvidia.slice_resource(kind)}.memory"
        if kind == bare:
            key = nvidia.GKE_PARTITION if nvidia.GKE_PARTITION in labels else nvidia.PRODUCT
            resource, label, told = (
                nvidia.WHOLE_RESOURCE,
                (key, labels[key]),
                nvidia.MEMORY if key == nvidia.PRODUCT else "",
            )
        usable = min((each.profiles[kind].usable_mib for each in namesakes(kind, family)), default=None)
        return Offer(kind, resource, label, nodes.number(node, told) or usable, share_of(kind, family), most, exists)

    yield from (offer(kind, count, exists=True) for kind, count in nodes.allocatable(node).items())
    if is_cuttable and family:
        yield offer(WHOLE, cards, exists=False)
        yield from (offer(kind, 1, exists=False) for kind in family.profiles)
    if change := Change.on(node):
        yield from (offer(kind, count, exists=False) for kind, count in counts_of(change.gpus).items())
    # The rest are no offers. They tell how slices would be named here, if there were any.
    if family and labels.get(nvidia.STRATEGY) == "single":
        product = labels[nvidia.PRODUCT].partition("-MIG-")[0]
        sliced = (f"{product}-MIG-{kind.replace('+', '.')}" for kind in family.profiles)
        yield from (
            Offer("", nvidia.WHOLE_RESOURCE, (nvidia.PRODUCT, each), None, 1, 0, exists=False) for each in sliced
        )
    if nvidia.GKE_POOL in labels and nvidia.STRATEGY not in labels:
        yield Offer("", nvidia.WHOLE_RESOURCE, (nvidia.GKE_PARTITION, ""), None, 1, 0, exists=False)


class Size(NamedTuple):
    kind: str
    usable_mib: float
    share: float

    @property
    def compute(self) -> float:
        return math.inf if self.kind == WHOLE else int(self.kind[0])


def sizes(offers: Sequence[Offer]) -> list[Size]:
    """The plain profiles by usable memory, and then a whole GPU. Of namesakes, a pod may get the smallest."""
    found = []
    for kind in {offer.kind for offer in offers if offer.kind.endswith("gb")}:
        if known := [offer for offer in offers if offer.kind == kind and offer.usable_mib]:
            found.append(Size(kind, min(offer.usable_mib or 0 for offer in known), max(each.share for each in known)))
    whole = [offer.usable_mib or math.inf for offer in offers if offer.kind == WHOLE]
    # Of two with the same memory in their names, the one with less compute comes first, whatever the driver reserves.
    found.sort(key=lambda size: (int(size.kind.rpartition(".")[2][:-2]), size.share, size.kind))
    return found + ([Size(WHOLE, max(whole), 1)] if whole else [])


def mebibytes(quantity: str) -> int:
    return math.ceil(float(parse_quantity(quantity)) / 2**20)


def device_for(gpu: Gpu, offers: Sequence[Offer], chosen: str | None = None, least_mib: int = 0) -> Device:
    """`chosen` and `least_mib` are what `auto` has found."""
    kind = chosen if gpu.is_auto else gpu.profile and nvidia.profile_named(gpu.profile)
    if gpu.memory:
        least_mib = mebibytes(gpu.memory)
        kind = next((size.kind for size in sizes(offers) if size.usable_mib >= least_mib), None)
    if kind in (None, WHOLE):
        return _whole(gpu.count or 1, least_mib, offers)
    kind = str(kind)
    first = next((offer for offer in offers if offer.kind == kind), None) or next(
        (each for each in offers if each.label == (nvidia.GKE_PARTITION, "")), None
    )
    if first is None or first.label is None:
        return Device(kind=kind, resource=nvidia.slice_resource(kind))
    if first.label[0] == nvidia.GKE_PARTITION:  # GKE's autoscaler reads only the selector.
        return Device(kind=kind, resource=nvidia.WHOLE_RESOURCE, node_selector={nvidia.GKE_PARTITION: kind})
    products = _products(offer for offer in offers if offer.kind == kind)
    return Device(kind=kind, resource=nvidia.WHOLE_RESOURCE, node_requirements=[_is(nvidia.PRODUCT, "In", products)])


def _whole(count: int, least_mib: int, offers: Sequence[Offer]) -> Device:
    requirements = []
    if any(offer.label and offer.label[0] == nvidia.GKE_PARTITION for offer in offers):
        requirements.append({"key": nvidia.GKE_PARTITION, "operator": "DoesNotExist"})
    if products := _products(offers):
        requirements.append(_is(nvidia.PRODUCT, "NotIn", products))
    if any(offer.kind == WHOLE and (offer.usable_mib or math.inf) < least_mib for offer in offers):
        requirements.append(_is(nvidia.MEMORY, "Gt", [str(least_mib - 1)]))
    return Device(kind=WHOLE, resource=nvidia.WHOLE_RESOURCE, count=count, node_requirements=requirements)


def _products(offers: Iterable[Offer]) -> list[str]:
    return sorted({offer.label[1] for offer in offers if offer.label and offer.label[0] == nvidia.PRODUCT})


def _is(key: str, operator: str, values: list[str]) -> Json:
    return {"key": key, "operator": operator, "values": values}


def matching(device: Device, offers: Iterable[Offer]) -> list[Offer]:
    least = max((int(each["values"][0]) for each in device.node_requirements if each["operator"] == "Gt"), default=0)
    return [
        offer
        for offer in offers
        if (offer.kind, offer.resource) == (device.kind, device.resource)
        and offer.most >= device.count
        and (offer.usable_mib or math.inf) > least
    ]


def placement(pod: Json, device: Device | None) -> Json:
    """The nodeSelector, affinity and tolerations of a GPU pod, from those that the user wrote."""
    ours = [{"key": key, "operator": "DoesNotExist"} for key in (names.QUARANTINE_LABEL, names.RESLICING_MARK)]
    ours += device.node_requirements if device else []
    affinity = pod.get("affinity") or {}
    on_nodes, when = affinity.get("nodeAffinity") or {}, "requiredDuringSchedulingIgnoredDuringExecution"
    terms = [
        term | {"matchExpressions": [*(term.get("matchExpressions") or ()), *ours]}
        for term in (on_nodes.get(when) or {}).get("nodeSelectorTerms") or [{}]
    ]
    toleration = {"key": nvidia.WHOLE_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}
    selector = pod.get("nodeSelector", {}) | (device.node_selector if device else {})
    return {
        "affinity": affinity | {"nodeAffinity": on_nodes | {when: {"nodeSelectorTerms": terms}}},
        "tolerations": [*pod.get("tolerations", ()), toleration],
    } | ({"nodeSelector": selector} if selector else {})
