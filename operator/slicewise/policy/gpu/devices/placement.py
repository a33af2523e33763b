"""Builds the scheduling rules that every GPU pod gets, whichever provider supplies its device."""

from slicewise.api import names
from slicewise.api.device import Device
from slicewise.api.schema import Json
from slicewise.policy.scheduling import PREFERRED, REQUIRED, label_absent
from slicewise.shared import nvidia

GPU_TOLERATION = {"key": nvidia.WHOLE_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}


def placement(pod: Json, device: Device | None) -> Json:
    """Adds to the user's nodeSelector, affinity and tolerations, so that a pod avoids sick and changing nodes."""
    added = [label_absent(names.QUARANTINE_LABEL), label_absent(names.RESLICING_KEY)]
    selector = pod.get("nodeSelector", {})
    if device:
        added += device.node_requirements
        selector = selector | device.node_selector
    affinity = pod.get("affinity") or {}
    node_affinity = affinity.get("nodeAffinity") or {}
    written_terms = (node_affinity.get(REQUIRED) or {}).get("nodeSelectorTerms") or [{}]
    # A node need satisfy only one term, so each term gets every added requirement.
    terms = [term | {"matchExpressions": [*(term.get("matchExpressions") or ()), *added]} for term in written_terms]
    node_affinity = node_affinity | {REQUIRED: {"nodeSelectorTerms": terms}}
    if device and device.node_preferences:
        node_affinity[PREFERRED] = [*(node_affinity.get(PREFERRED) or ()), *device.node_preferences]
    fields = {
        "affinity": affinity | {"nodeAffinity": node_affinity},
        "tolerations": [*pod.get("tolerations", ()), GPU_TOLERATION],
    }
    return fields | ({"nodeSelector": selector} if selector else {})
