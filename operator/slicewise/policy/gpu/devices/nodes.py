"""Reads a node's GPUs and MIG layouts from its labels, annotations and allocatable resources."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

import msgspec
from kubernetes.utils.quantity import parse_quantity

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.policy.gpu.devices.hardware import (
    BLANK,
    GKE_FAMILIES,
    GKE_MEMORY_MIB,
    UNCUT,
    WHOLE,
    Family,
    Layout,
    counts_of,
    family_of,
    layout_of,
)
from slicewise.policy.gpu.devices.packing import pack
from slicewise.shared import nvidia

# Drivers differ by a percent or two in the memory that they report. More than this is another model of the card.
_MEMORY_TOLERANCE = 0.05


class NodeGpus(NamedTuple):
    layouts: tuple[Layout, ...]
    is_exact: bool
    """False if the layouts are only a guess from the node's totals."""


class _ResliceTarget(msgspec.Struct):
    gpus: tuple[Layout, ...]


def labels(node: Json) -> Mapping[str, str]:
    found: Mapping[str, str] = node["metadata"].get("labels") or {}
    return found


def annotations(node: Json) -> Mapping[str, str]:
    found: Mapping[str, str] = node["metadata"].get("annotations") or {}
    return found


def number(node: Json, label: str) -> int:
    """Returns a label's value as an integer, or 0 if it is missing or is no number."""
    text = labels(node).get(label, "")
    return int(text) if text.isdecimal() else 0


def family(node: Json) -> Family | None:
    """Identifies the card by feature discovery's labels. One with other memory has other profiles, and is unknown."""
    found = family_of(labels(node).get(nvidia.PRODUCT, ""))
    memory = number(node, nvidia.MEMORY) if plain_resource_kind(node) == WHOLE else 0
    return None if found and memory and abs(memory / found.memory_mib - 1) > _MEMORY_TOLERANCE else found


def card(node: Json) -> Family | None:
    """Identifies the card by feature discovery's labels or, failing that, by GKE's."""
    return family(node) or GKE_FAMILIES.get(labels(node).get(nvidia.GKE_ACCELERATOR, ""))


def memory_mib(node: Json) -> int | None:
    """The memory of one whole GPU, if anything tells it."""
    known = family(node)
    by_name = known.memory_mib if known else GKE_MEMORY_MIB.get(labels(node).get(nvidia.GKE_ACCELERATOR, ""))
    return number(node, nvidia.MEMORY) or by_name


def sharers(node: Json, resource: str) -> int:
    """How many pods get the same device, by time-slicing or MPS, when each asks for one of the resource."""
    found = labels(node)
    is_shared = (
        nvidia.GKE_SHARING in found
        or found.get(f"{resource}.sharing-strategy") in nvidia.SHARING_STRATEGIES
        or found.get(f"{resource}.product", "").endswith(nvidia.SHARED_SUFFIX)
    )
    return max(number(node, f"{resource}.replicas"), number(node, nvidia.GKE_CLIENTS), 2 if is_shared else 1)


def sharing_method(node: Json, resource: str) -> Literal["time-slicing", "mps"]:
    stated = (labels(node).get(nvidia.GKE_SHARING), labels(node).get(f"{resource}.sharing-strategy"))
    return "mps" if "mps" in stated else "time-slicing"


def product(node: Json) -> str:
    return labels(node).get(nvidia.PRODUCT) or labels(node).get(nvidia.GKE_ACCELERATOR, "")


def has_gpus(node: Json) -> bool:
    """A node that is being re-sliced counts, though feature discovery is stopped and its labels may be gone."""
    return nvidia.PRODUCT in labels(node) or bool(allocatable(node)) or names.CHANGE_ANNOTATION in annotations(node)


def plain_resource_kind(node: Json) -> str:
    """What nvidia.com/gpu stands for on this node. Under the `single` strategy, and on GKE, it is a slice."""
    sliced = labels(node).get(nvidia.PRODUCT, "").removesuffix(nvidia.SHARED_SUFFIX).partition("-MIG-")[2]
    return labels(node).get(nvidia.GKE_PARTITION) or nvidia.profile_named(sliced) or WHOLE


def kind_of(resource: str, node: Json | None) -> str:
    if resource != nvidia.WHOLE_RESOURCE:
        return nvidia.profile_named(resource)
    return plain_resource_kind(node) if node else WHOLE


def allocatable(node: Json) -> Counter[str]:
    offered = node.get("status", {}).get("allocatable", {})
    return +Counter(
        {kind_of(name, node): int(parse_quantity(offered[name])) for name in filter(nvidia.is_gpu, offered)}
    )


def amount(node: Json, resource: str) -> float:
    """How much of it is allocatable, in cores or bytes; 0 if the node does not say."""
    return float(parse_quantity(node.get("status", {}).get("allocatable", {}).get(resource, 0)))


def target_layouts(node: Json) -> tuple[Layout, ...]:
    """Returns the layouts that a re-slice in progress will give the node, if there is one."""
    with suppress(KeyError, ValueError):
        return msgspec.json.decode(annotations(node)[names.CHANGE_ANNOTATION], type=_ResliceTarget).gpus
    return ()


def gpus(node: Json) -> NodeGpus:
    """Returns each GPU's layout. Our own annotation is preferred, since a rebooting node offers zero of everything."""
    with suppress(KeyError, ValueError):
        by_config = msgspec.json.decode(annotations(node)[names.GPUS_ANNOTATION], type=dict[str, list[list[str]]])
        return NodeGpus(tuple(map(layout_of, by_config[labels(node)[nvidia.CONFIG]])), is_exact=True)
    slices = allocatable(node)
    whole_gpus = slices.pop(WHOLE, 0)
    count = number(node, nvidia.COUNT)
    is_mixed = plain_resource_kind(node) == WHOLE
    if is_mixed and not slices and labels(node).get(nvidia.CONFIG) == nvidia.ALL_DISABLED:
        return NodeGpus((UNCUT,) * (count or whole_gpus), is_exact=True)
    sliced_gpus = count - whole_gpus if is_mixed else 0
    guess = _guess_layouts(slices, sliced_gpus, family(node))
    blank = [BLANK] * (sliced_gpus - len(guess))
    return NodeGpus((*guess, *blank, *[UNCUT] * whole_gpus), is_exact=not guess and sliced_gpus <= 0)


def _guess_layouts(slices: Counter[str], sliced_gpus: int, known: Family | None) -> list[Layout]:
    """Assumes that all sliced GPUs are alike if the totals allow it, and otherwise that they are packed tightly."""
    if sliced_gpus > 0 and all(total % sliced_gpus == 0 for total in slices.values()):
        per_gpu = Counter({kind: total // sliced_gpus for kind, total in slices.items()})
        return [layout_of(per_gpu.elements())] * sliced_gpus
    guess = pack(known, slices) if known else []
    unplaced = slices - counts_of(guess)
    return [*guess, layout_of(unplaced.elements())] if unplaced else guess
