"""Recognises a model of GPU under the names that users, NVIDIA and GKE give it, and knows roughly what it costs."""

import re
from collections.abc import Iterable, Sequence
from functools import cache

from slicewise.policy.gpu.devices.hardware import FAMILIES, GKE_FAMILIES, GKE_MEMORY_MIB, family_of
from slicewise.shared import nvidia

# These are what clouds ask for an hour of one card, in dollars and very roughly. Only their order matters. The first
# entry whose words a card's name has is its own.
_PRICES = {
    "T4": 0.4,
    "P4": 0.6,
    "L4": 0.8,
    "A10": 1.0,
    "A10G": 1.0,
    "A30": 1.2,
    "A40": 1.3,
    "P100": 1.5,
    "L40": 1.7,
    "L40S": 1.9,
    "V100": 2.5,
    "A100-80GB": 4.0,
    "A100": 3.0,
    "RTX-PRO-6000": 3.5,
    "H100": 7.0,
    "H200": 8.0,
    "GH200": 7.0,
    "B200": 14.0,
    "GB200": 16.0,
    "B300": 18.0,
    "GB300": 20.0,
}
# Any other card is priced by its memory, as an H100 is. One whose memory is not known counts as the dearest.
_PRICE_PER_MIB = 7.0 / 81559
_UNKNOWN_PRICE = 100.0
_OTHER_PRODUCTS = ("Tesla-T4", "NVIDIA-L4", "NVIDIA-A10", "NVIDIA-A10G", "NVIDIA-A40", "NVIDIA-L40", "NVIDIA-L40S")
_KNOWN_LABELS = {
    nvidia.PRODUCT: (*_OTHER_PRODUCTS, *(product for family in FAMILIES for product in family.products)),
    nvidia.GKE_ACCELERATOR: tuple(GKE_MEMORY_MIB),
}
_BRANDS = ("NVIDIA", "TESLA")


@cache
def short_name(product: str) -> str:
    """Turns NVIDIA-L4, nvidia-l4, Tesla-T4-SHARED or NVIDIA H100 80GB HBM3 into L4, L4, T4 or H100-80GB-HBM3."""
    card = product.removesuffix(nvidia.SHARED_SUFFIX).partition("-MIG-")[0]
    return "-".join(word for word in re.findall(r"[A-Z0-9]+", card.upper()) if word not in _BRANDS)


@cache
def is_named(product: str, wanted: str) -> bool:
    """Whether the card has every word of the user's name for it. So L4 is not an L40S, and H100 is any H100."""
    family = family_of(product.replace(" ", "-")) or GKE_FAMILIES.get(product)
    words = {*short_name(product).split("-"), *(family.name.split("-") if family else ())}
    return bool(product) and words.issuperset(short_name(wanted).split("-"))


def rank(product: str, wanted: Sequence[str]) -> int:
    """Returns the card's place among those wanted, or their number if it is none of them."""
    return next((place for place, name in enumerate(wanted) if is_named(product, name)), len(wanted))


def list_price(product: str, memory_mib: float | None) -> float:
    by_name = next((price for name, price in _PRICES.items() if is_named(product, name)), None)
    return by_name or (memory_mib or 0) * _PRICE_PER_MIB or _UNKNOWN_PRICE


def label_values(key: str, wanted: Sequence[str], seen: Iterable[str]) -> list[str]:
    """Lists the values of a node label that name these cards, also for nodes that an autoscaler has yet to bring."""
    known = {*seen, *_KNOWN_LABELS[key]}
    values = set()
    for name in wanted:
        guess = f"NVIDIA-{short_name(name)}"
        values |= {each for each in known if is_named(each, name)} or {
            guess if key == nvidia.PRODUCT else guess.lower()
        }
    return sorted(values)
