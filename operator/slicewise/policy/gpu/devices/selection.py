"""Finds the devices that meet a request and puts them in order, whichever provider offers them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.template import Gpu
from slicewise.policy.gpu.devices import cards
from slicewise.policy.gpu.devices.hardware import SHARED, WHOLE
from slicewise.policy.gpu.devices.inventory import AvailableDevice, sizes
from slicewise.policy.scheduling import label_requirement
from slicewise.shared import nvidia

_MAX_WEIGHT = 100
# Under DRA, no label need name a node's card, and a preference lists nodes. It is only a hint, so a few will do.
_MAX_PREFERRED_VALUES = 32


@dataclass(frozen=True)
class GpuRequest:
    gpu: Gpu
    size: str | None = None
    """The kind of device that `profile: auto` has chosen."""
    measured_mib: int = 0
    """The memory that `profile: auto` has found the model to need."""
    former_cards: Sequence[str] = ()
    """The cards of the revision that this one follows. A canary on a slower card would be rolled back for that."""

    @property
    def count(self) -> int:
        return self.gpu.count or 1

    @property
    def least_mib(self) -> int:
        return self.gpu.memory_mib or self.measured_mib

    @property
    def kind(self) -> str | None:
        """The kind of device that is named, if any."""
        return self.size if self.gpu.is_auto else self.gpu.profile and nvidia.profile_named(self.gpu.profile)

    def allowed(self, available: Sequence[AvailableDevice]) -> list[AvailableDevice]:
        """Leaves out the cards that the spec does not name."""
        wanted = self.gpu.products
        return [
            each for each in available if not (wanted and each.kind) or cards.rank(each.product, wanted) < len(wanted)
        ]


def ranked(request: GpuRequest, available: Sequence[AvailableDevice]) -> list[AvailableDevice]:
    """Returns the devices that fit: in the order of gpu.products, and then the cheapest first."""
    allowed = request.allowed(available)
    plain = sizes([each for each in allowed if not each.is_claimed])
    # A device plugin's pod may get a profile on any card, and so can count only on its least memory.
    promised_mib = {size.kind: size.usable_mib for size in plain if size.kind != WHOLE}
    by_size = {size.kind: place for place, size in enumerate(sizes(allowed))}

    def fits(device: AvailableDevice) -> bool:
        if request.kind and request.kind != WHOLE:
            return device.kind == request.kind
        may_be_slice = bool(request.gpu.memory) and device.kind in by_size
        if not (device.kind == WHOLE or may_be_slice or (device.kind == SHARED and request.gpu.shared)):
            return False
        usable_mib = (device.usable_mib or 0) if device.is_claimed else promised_mib.get(device.kind, device.usable_mib)
        return device.max_per_node >= request.count and (usable_mib or 0) >= request.least_mib

    fitting = list(filter(fits, allowed))
    # A GPUPool's price is in the user's own currency, and so can be compared only with another pool's.
    are_priced = all(each.price is not None for each in fitting)

    def order(device: AvailableDevice) -> tuple[int, bool, float, int, bool, str]:
        card_mib = device.usable_mib and device.usable_mib / device.share
        price = (device.price or 0) if are_priced else cards.list_price(device.product, card_mib)
        return (
            cards.rank(device.product, request.gpu.products or ()),
            bool(request.former_cards) and cards.short_name(device.product) not in request.former_cards,
            round(price * device.share, 6),
            by_size.get(device.kind, 0),
            device.is_claimed,
            cards.short_name(device.product),
        )

    return sorted(fitting, key=order)


def on_one_card(
    request: GpuRequest, available: Sequence[AvailableDevice]
) -> tuple[GpuRequest, Sequence[AvailableDevice]]:
    """Narrows a group's request to the best card that enough nodes have, since its slowest member sets its pace."""
    needed = request.gpu.nodes or 1
    nodes = Counter[tuple[str, bool]]()
    for each in ranked(request, available) if needed > 1 else ():
        nodes[cards.short_name(each.product), each.is_claimed] += each.nodes
    for (card, is_claimed), count in nodes.items():
        if card and count >= needed:
            narrowed = replace(request, gpu=request.gpu.model_copy(update={"products": [card]}))
            return narrowed, [each for each in available if each.is_claimed == is_claimed]
    return request, available


def node_preferences(devices: Sequence[AvailableDevice]) -> list[Json] | None:
    """Returns node affinity terms that favour the nodes of the earlier devices, if the devices differ."""
    steps = [list(alike) for _, alike in groupby(devices, lambda each: (each.kind, cards.short_name(each.product)))]
    terms = []
    seen = set()
    for place, step in enumerate(steps[:-1]):
        labels = {label for label in map(_label_of, step) if label and label not in seen}
        seen |= labels
        weight = max(_MAX_WEIGHT * (len(steps) - 1 - place) // (len(steps) - 1), 1)
        for key, alike in groupby(sorted(labels), lambda label: label[0]):
            values = [value for _, value in alike][:_MAX_PREFERRED_VALUES]
            terms.append({"weight": weight, "preference": {"matchExpressions": [label_requirement(key, "In", values)]}})
    return terms or None


def _label_of(device: AvailableDevice) -> tuple[str, str] | None:
    labels = dict(device.card_labels)
    key = next((each for each in (nvidia.PRODUCT, nvidia.GKE_ACCELERATOR, names.HOST_LABEL) if each in labels), None)
    return (key, labels[key]) if key else None
