"""Lists the GPUs that support MIG and their profiles, and works out which layouts each allows.

The figures are from NVIDIA's MIG guide and from listings of real cards, and are the lowest seen. Usable memory varies
with the driver, so a node's own label is preferred. Where no listing was at hand, it is a low estimate.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

Layout = tuple[str, ...]
"""One GPU's slices, largest first."""

WHOLE = "whole"
SHARED = "shared"
"""A time-sliced or MPS share of a whole card, for a spec that has gpu.shared."""
UNCUT: Layout = (WHOLE,)
BLANK: Layout = ()
"""MIG is on, but there are no slices. Nothing can be scheduled there, and it can be sliced without a change of mode."""

_VARIANT = re.compile(r"[+-].*")
_SIZE = re.compile(r"(\d)g\.(\d+)gb")
# Slices of one, two, four and eight eighths have at least these parts of the memory on every card that has a listing.
_USABLE_PARTS = 0.11, 0.225, 0.48, 0.97


class Profile(NamedTuple):
    name: str
    compute: int
    memory: int
    """How many of the GPU's compute slices and memory slices the profile takes."""
    usable_mib: int
    starts: tuple[int, ...]
    """The memory slices at which it may begin."""

    @property
    def is_plain(self) -> bool:
        return not _VARIANT.search(self.name)

    @property
    def takes_media(self) -> bool:
        """Whether the profile takes the GPU's media engines, which only one slice can."""
        return "+me" in self.name


@dataclass(frozen=True, eq=False, repr=False)
class Family:
    name: str
    products: tuple[str, ...]
    memory_mib: int
    compute: int
    memory: int
    profiles: dict[str, Profile]

    def __repr__(self) -> str:
        return self.name

    def share(self, kind: str) -> float:
        """Returns the fraction of a GPU that one such slice makes unusable for others."""
        if kind not in self.profiles:
            return 1
        return max(self.profiles[kind].compute / self.compute, self.profiles[kind].memory / self.memory)

    def allows(self, slices: Iterable[str]) -> bool:
        return _fits(self, layout_of(slices), 0)

    def allows_beside(self, slices: Iterable[str], existing: Iterable[tuple[str, int]]) -> bool:
        """Whether the slices fit around existing ones, each given with its start. MIG Manager never tries that."""
        taken = sum(_mask(self.profiles[name], start) for name, start in existing)
        return _fits(self, layout_of(slices), taken)


def layout_of(slices: Iterable[str]) -> Layout:
    def size_then_name(name: str) -> list[int]:
        return [*map(int, re.findall(r"\d+", name)), *name.encode()]

    return tuple(sorted(slices, key=size_then_name, reverse=True))


def counts_of(layouts: Iterable[Layout]) -> Counter[str]:
    return Counter(kind for layout in layouts for kind in layout)


def describe(layout: Layout) -> str:
    parts = [f"{count} x {kind}" if count > 1 else kind for kind, count in Counter(layout).items()]
    return ", ".join(parts) or "no slices"


@cache
def _fits(family: Family, slices: Layout, taken: int) -> bool:
    if not slices:
        return True
    if not all(name in family.profiles for name in slices):
        return False
    profiles = [family.profiles[name] for name in slices]
    first = profiles[0]
    if sum(each.compute for each in profiles) > family.compute or sum(each.takes_media for each in profiles) > 1:
        return False
    masks = (_mask(first, start) for start in first.starts)
    return any(_fits(family, slices[1:], taken | mask) for mask in masks if not mask & taken)


def _mask(profile: Profile, start: int) -> int:
    return ((1 << profile.memory) - 1) << start


@cache
def layouts(family: Family, kinds: frozenset[str]) -> list[Layout]:
    """Lists every legal layout that can be made of those profiles."""
    found: set[Layout] = set()
    grown = {BLANK}
    while grown:
        grown = {layout_of((*old, kind)) for old in grown for kind in kinds if family.allows((*old, kind))}
        found |= grown
    return sorted(found)


def _seven_slice_family(
    name: str, products: str, total_mib: int, sizes: Sequence[int], usable: Sequence[int] = ()
) -> Family:
    """`sizes` and `usable` are for one, two, four and all eight slices of memory."""
    usable = usable or [int(total_mib * part) for part in _USABLE_PARTS]
    # Each shape is its compute slices, the power of two of its memory slices, and its possible starts.
    shapes = [(1, 0, range(7)), (1, 1, (0, 2, 4, 6)), (2, 1, (0, 2, 4)), (3, 2, (0, 4)), (4, 2, (0,)), (7, 3, (0,))]
    plain = [
        Profile(f"{compute}g.{sizes[power]}gb", compute, 2**power, usable[power], tuple(starts))
        for compute, power, starts in shapes
    ]
    return Family(name, tuple(products.split()), total_mib, 7, 8, _with_variants(plain, ["+me"]))


def _four_slice_family(
    name: str, products: str, total_mib: int, gigabytes: int, usable: Sequence[int], *variants: str
) -> Family:
    plain = [
        Profile(f"{size}g.{size * gigabytes}gb", size, size, mib, tuple(range(0, 4, size)))
        for size, mib in zip((1, 2, 4), usable, strict=True)
    ]
    return Family(name, tuple(products.split()), total_mib, 4, 4, _with_variants(plain, variants))


def _two_slice_family(name: str, products: str, total_mib: int, gigabytes: int) -> Family:
    plain = [
        Profile(f"{size}g.{size * gigabytes}gb", size, size, int(total_mib * part), tuple(range(0, 2, size)))
        for size, part in zip((1, 2), _USABLE_PARTS[2:], strict=True)
    ]
    return Family(name, tuple(products.split()), total_mib, 2, 2, _with_variants(plain, ()))


def _with_variants(plain: Sequence[Profile], variants: Sequence[str]) -> dict[str, Profile]:
    """`variants` has the suffixes of the smallest profile, then of the next, and so on."""
    extra = [
        profile._replace(name=profile.name + suffix)
        for profile, suffixes in zip(plain, variants, strict=False)
        for suffix in suffixes.split()
    ]
    return {profile.name: profile for profile in (*plain, *extra)}


_A100_40 = "NVIDIA-A100-SXM4-40GB A100-SXM4-40GB NVIDIA-A100-PCIE-40GB NVIDIA-A800-40GB-Active NVIDIA-A800-SXM4-40GB"
_A100_80 = (
    "NVIDIA-A100-SXM4-80GB NVIDIA-A100-80GB-PCIe NVIDIA-A800-SXM4-80GB NVIDIA-A800-80GB-PCIe NVIDIA-A800-80GB-PCIe-LC"
)
_H100_80 = "NVIDIA-H100-80GB-HBM3 NVIDIA-H100-PCIe NVIDIA-H800 NVIDIA-H800-PCIe"
_H100_94 = "NVIDIA-H100-NVL NVIDIA-H800-NVL NVIDIA-H100"
_RTX = " ".join(
    f"NVIDIA-RTX-PRO-6000-Blackwell-{each}-Edition" for each in ("Server", "Workstation", "Max-Q-Workstation")
)

FAMILIES = (
    _four_slice_family("A30", "NVIDIA-A30", 24576, 6, (5952, 11968, 24000), "+me", "+me"),
    _seven_slice_family("A100-40GB", _A100_40, 40960, (5, 10, 20, 40), (4864, 9856, 19968, 40192)),
    _seven_slice_family("A100-80GB", _A100_80, 81920, (10, 20, 40, 80), (9728, 19968, 40192, 80384)),
    _seven_slice_family("H100-80GB", _H100_80, 81559, (10, 20, 40, 80), (9984, 20096, 40320, 81152)),
    _seven_slice_family("H100-94GB", _H100_94, 95830, (12, 24, 47, 94), (10880, 22016, 47232, 94848)),
    _seven_slice_family("H20", "NVIDIA-H20", 97871, (12, 24, 48, 96), (11264, 23552, 47616, 95232)),
    _seven_slice_family(
        "H200", "NVIDIA-H200 NVIDIA-H200-NVL", 143771, (18, 35, 71, 141), (16384, 33024, 71168, 142336)
    ),
    _seven_slice_family(
        "GH200-96GB", "NVIDIA-GH200-480GB NVIDIA-GH200-120GB", 97871, (12, 24, 48, 96), (11264, 23552, 47616, 95232)
    ),
    _seven_slice_family("GH200-144GB", "NVIDIA-GH200-144G-HBM3e", 146831, (18, 36, 72, 144)),
    _seven_slice_family("GB200", "NVIDIA-GB200", 189471, (23, 47, 93, 186)),
    _seven_slice_family("B300", "NVIDIA-B300-SXM6-AC", 275040, (34, 67, 135, 269)),
    _seven_slice_family("GB300", "NVIDIA-GB300", 284208, (35, 70, 139, 278)),
    _two_slice_family(
        "RTX-PRO-4500", "NVIDIA-RTX-PRO-4500-Blackwell NVIDIA-RTX-PRO-4500-Blackwell-Server-Edition", 32623, 16
    ),
    _two_slice_family("RTX-PRO-5000", "NVIDIA-RTX-PRO-5000-Blackwell", 48935, 24),
    _seven_slice_family("B200", "NVIDIA-B200", 183359, (23, 45, 90, 180), (20992, 45312, 90624, 181248)),
    _four_slice_family(
        "RTX-PRO-6000", _RTX, 97887, 24, (24192, 48512, 97280), "+me +gfx +me.all -me", "+gfx +me.all -me", "+gfx"
    ),
)
_BY_PRODUCT = {product: family for family in FAMILIES for product in family.products}
_BY_NAME = {family.name: family for family in FAMILIES}

# GKE's own stack says nothing of a card but its name, in the label cloud.google.com/gke-accelerator.
GKE_FAMILIES = {
    "nvidia-tesla-a100": _BY_NAME["A100-40GB"],
    "nvidia-a100-80gb": _BY_NAME["A100-80GB"],
    "nvidia-h100-80gb": _BY_NAME["H100-80GB"],
    "nvidia-h100-mega-80gb": _BY_NAME["H100-80GB"],
    "nvidia-h200-141gb": _BY_NAME["H200"],
    "nvidia-b200": _BY_NAME["B200"],
    "nvidia-gb200": _BY_NAME["GB200"],
    "nvidia-gb300": _BY_NAME["GB300"],
    "nvidia-rtx-pro-6000": _BY_NAME["RTX-PRO-6000"],
}
GKE_MEMORY_MIB = {name: family.memory_mib for name, family in GKE_FAMILIES.items()} | {
    "nvidia-tesla-p4": 7680,
    "nvidia-tesla-t4": 15360,
    "nvidia-tesla-p100": 16384,
    "nvidia-tesla-v100": 16384,
    "nvidia-l4": 23034,
}


def families_with(kind: str, family: Family | None) -> list[Family]:
    """Lists the families that a slice could be from: its own if that is known, or else all with that profile."""
    return [each for each in ([family] if family else FAMILIES) if kind in each.profiles]


def share_of(kind: str, family: Family | None) -> float:
    """Returns a slice's fraction of a GPU. The nearest profile counts, since DCGM calls a 1g.10gb a 1g.11gb."""
    size = _SIZE.search(kind)
    if size is None:
        return 1
    compute = int(size[1])
    gigabytes = int(size[2])
    candidates = [
        (abs(int(named[2]) - gigabytes), each.share(name))
        for each in ([family] if family else FAMILIES)
        for name in each.profiles
        if (named := _SIZE.match(name)) and int(named[1]) == compute
    ]
    return min(candidates)[1] if candidates else min(compute / 7, 1)


def family_of(product: str) -> Family | None:
    """Looks up an nvidia.com/gpu.product label. The match is exact, since NVIDIA-H20 is a prefix of NVIDIA-H200."""
    return _BY_PRODUCT.get(product.removesuffix("-SHARED").partition("-MIG-")[0])
