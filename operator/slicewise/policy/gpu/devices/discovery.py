"""Reads what the device plugin offers from nodes' allocatable resources and from NVIDIA's and GKE's labels."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import MappingProxyType

from slicewise.api.schema import Json
from slicewise.policy.gpu.devices import nodes
from slicewise.policy.gpu.devices.hardware import SHARED, WHOLE, counts_of, families_with, share_of
from slicewise.policy.gpu.devices.inventory import AvailableDevice
from slicewise.shared import nvidia

CARD_LABELS = (nvidia.PRODUCT, nvidia.MEMORY, nvidia.GKE_ACCELERATOR)
_SHARE_LABELS = (nvidia.PRODUCT, nvidia.MEMORY, nvidia.REPLICAS, nvidia.SHARING)
_GKE_SHARE_LABELS = (nvidia.GKE_ACCELERATOR, nvidia.GKE_CLIENTS, nvidia.GKE_SHARING)
_MAX_LABEL_VALUE_LENGTH = 63


def label_note(key: str, value: str = "") -> AvailableDevice:
    """Notes a label under which nvidia.com/gpu is not a whole GPU, or would not be after a re-slice."""
    return AvailableDevice("", nvidia.WHOLE_RESOURCE, (key, value), None, share=1, max_per_node=0, exists=False)


def available_devices(
    cluster: Iterable[Json],
    resliceable: Collection[str] = (),
    prices: Mapping[str, float | None] = MappingProxyType({}),
    *,
    selects_shares: bool = False,
) -> list[AvailableDevice]:
    """Lists the devices of those nodes. A share is of the kind SHARED, unless the pod selects shared nodes itself."""
    seen = Counter[AvailableDevice]()
    for node in cluster:
        name = node["metadata"]["name"]
        devices = (*_devices_of(node, name in resliceable), *_shares_of(node))
        seen.update({each._replace(price=prices.get(name)) if each.kind else each for each in devices})
    found = {each._replace(nodes=count) if each.kind == WHOLE else each for each, count in seen.items()}
    if not selects_shares:
        shared = {device for device in found if device.sharers > 1 and device.kind != SHARED}
        found -= shared
        found.add(label_note(nvidia.SHARING))
        # Older feature discovery marks a shared node only in its product.
        products = (dict(device.card_labels).get(nvidia.PRODUCT, "") for device in shared)
        found |= {label_note(nvidia.PRODUCT, each) for each in products if each.endswith(nvidia.SHARED_SUFFIX)}
    return sorted(
        found,
        key=lambda device: (not device.exists, device.label or (), device.kind, device.max_per_node, repr(device)),
    )


def asks_for_shares(pod: Json) -> bool:
    """Whether a pod's nodeSelector names time-sliced or MPS nodes."""
    return any(
        key in (nvidia.GKE_SHARING, nvidia.GKE_CLIENTS)
        or (key.endswith(".sharing-strategy") and value in nvidia.SHARING_STRATEGIES)
        or (key.endswith(".product") and value.endswith(nvidia.SHARED_SUFFIX))
        for key, value in pod.get("nodeSelector", {}).items()
    )


def _devices_of(node: Json, is_resliceable: bool) -> Iterator[AvailableDevice]:
    labels = nodes.labels(node)
    family = nodes.family(node)
    # A slice's product label can be too long to be set. Then nothing says which slice nvidia.com/gpu stands for.
    if nvidia.SLICE_SIZE in labels and nodes.plain_resource_kind(node) == WHOLE:
        yield label_note(nvidia.SLICE_SIZE)
        return
    cards = len(nodes.gpus(node).layouts)

    def describe(kind: str, count: int, *, exists: bool) -> AvailableDevice:
        device = _unshared_device(node, kind)
        share_of_node = 1 / max(cards / device.share, count, 1)
        sharers = nodes.sharers(node, device.resource)
        return device._replace(
            usable_mib=device.usable_mib and device.usable_mib // sharers,
            share=device.share / sharers,
            max_per_node=count,
            exists=exists,
            cores=nodes.amount(node, "cpu") * share_of_node,
            disk_mib=nodes.amount(node, "ephemeral-storage") / 2**20 * share_of_node,
            card_labels=tuple((key, labels[key]) for key in CARD_LABELS if key in labels),
            sharers=sharers,
            sharing=nodes.sharing_method(node, device.resource),
            product=nodes.product(node),
        )

    yield from (describe(kind, count, exists=True) for kind, count in nodes.allocatable(node).items())
    yield from (describe(kind, count, exists=False) for kind, count in counts_of(nodes.target_layouts(node)).items())
    if is_resliceable and family:
        yield describe(WHOLE, cards, exists=False)
        yield from (describe(kind, 1, exists=False) for kind in family.profiles)
    if family and labels.get(nvidia.STRATEGY) == "single":
        product = labels[nvidia.PRODUCT].removesuffix(nvidia.SHARED_SUFFIX).partition("-MIG-")[0]
        for kind in family.profiles:
            sliced = f"{product}-MIG-{kind.replace('+', '.')}"
            fits_label = len(sliced) <= _MAX_LABEL_VALUE_LENGTH
            yield label_note(nvidia.PRODUCT, sliced) if fits_label else label_note(nvidia.SLICE_SIZE)
    if nvidia.GKE_POOL in labels and nvidia.STRATEGY not in labels:
        yield label_note(nvidia.GKE_PARTITION)


def _shares_of(node: Json) -> Iterator[AvailableDevice]:
    """A share is offered only if the node says how many there are to a card, since its memory follows from that."""
    labels = nodes.labels(node)
    sharers = max(nodes.number(node, nvidia.REPLICAS), nodes.number(node, nvidia.GKE_CLIENTS))
    resource = nvidia.SHARED_RESOURCE if nodes.amount(node, nvidia.SHARED_RESOURCE) else nvidia.WHOLE_RESOURCE
    count = int(nodes.amount(node, resource))
    if sharers < 2 or not count or nodes.plain_resource_kind(node) != WHOLE or nvidia.SLICE_SIZE in labels:
        return
    memory_mib = nodes.memory_mib(node)
    keys = _GKE_SHARE_LABELS if nvidia.GKE_CLIENTS in labels else _SHARE_LABELS
    yield AvailableDevice(
        kind=SHARED,
        resource=resource,
        label=None,
        usable_mib=memory_mib and memory_mib // sharers,
        share=1 / sharers,
        max_per_node=count,
        cores=nodes.amount(node, "cpu") / count,
        disk_mib=nodes.amount(node, "ephemeral-storage") / 2**20 / count,
        card_labels=tuple((key, labels[key]) for key in keys if key in labels),
        sharers=sharers,
        sharing=nodes.sharing_method(node, nvidia.WHOLE_RESOURCE),
        product=nodes.product(node),
    )


def _unshared_device(node: Json, kind: str) -> AvailableDevice:
    """Says how one device of that kind is requested on the node, and how much memory it has."""
    if kind == WHOLE:
        return AvailableDevice(kind, nvidia.WHOLE_RESOURCE, None, nodes.memory_mib(node), share=1, max_per_node=1)
    labels = nodes.labels(node)
    family = nodes.card(node)
    resource = nvidia.slice_resource(kind)
    label = None
    if kind == nodes.plain_resource_kind(node):
        key = nvidia.GKE_PARTITION if nvidia.GKE_PARTITION in labels else nvidia.PRODUCT
        resource = nvidia.WHOLE_RESOURCE
        label = (key, labels[key])
    labelled_mib = 0 if nvidia.GKE_PARTITION in labels else nodes.number(node, f"{resource}.memory")
    listed_mib = min((each.profiles[kind].usable_mib for each in families_with(kind, family)), default=None)
    return AvailableDevice(kind, resource, label, labelled_mib or listed_mib, share_of(kind, family), max_per_node=1)
