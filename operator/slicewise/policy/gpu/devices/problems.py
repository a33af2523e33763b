"""Explains why a revision cannot get the GPU that it asks for."""

import difflib
import math
import re
from collections.abc import Sequence

from slicewise.api.device import Device
from slicewise.api.template import Gpu, Template
from slicewise.policy.gpu.devices import cards, provider
from slicewise.policy.gpu.devices.hardware import SHARED, WHOLE
from slicewise.policy.gpu.devices.inventory import AvailableDevice
from slicewise.policy.observed import Problem, Severity
from slicewise.policy.status.diagnosis import WAITING_FOR_GPU
from slicewise.shared import nvidia

_PROFILE = re.compile(r"(\dc\.)?\dg\.\d+gb([+.-](me|me\.all|gfx))?")


def is_profile(name: str) -> bool:
    return _PROFILE.fullmatch(name) is not None


def refusal(template: Template, available: Sequence[AvailableDevice]) -> Problem | None:
    """Reports a request that no cluster could meet. No pod is made for it."""
    profile = template.gpu.profile if template.gpu and not template.gpu.is_auto else None
    if profile and not is_profile(profile):
        close = difflib.get_close_matches(profile.lower(), [*_profiles(available), "auto"], n=1)
        hint = f"; did you mean {close[0]}?" if close else "."
        message = f"{profile} is not the name of a MIG profile{hint} {_describe(available)}"
        return Problem("UnknownProfile", message, Severity.FATAL)
    if resources := template.pod and template.pod.resources:
        asked = resources.requests | resources.limits
        if direct := [f"{amount} of {name}" for name, amount in sorted(asked.items()) if nvidia.is_gpu(name)]:
            message = (
                f"spec.pod.resources asks for {' and '.join(direct)}. Use spec.gpu instead: a pod can use only "
                f"one MIG slice, so for more ask for a larger profile or for whole GPUs. {_describe(available)}"
            )
            return Problem("InvalidGPURequest", message, Severity.FATAL)
    return None


def absence(gpu: Gpu, device: Device, available: Sequence[AvailableDevice], severity: Severity) -> Problem | None:
    """Reports a request that no node meets today. Its pending pods are the signal to a GPUPool or an autoscaler."""
    found = provider.matching(device, available)
    if any(each.exists for each in found):
        return None
    if device.share and device.kind == SHARED:
        wanted = "the share of a GPU that its pods were made for"
    elif device.kind != WHOLE:
        wanted = f"the MIG profile {device.kind}"
    elif gpu.memory:
        wanted = f"a GPU with {gpu.memory}"
    else:
        wanted = f"{device.count} whole GPUs" if device.count > 1 else "a whole GPU"
    if gpu.products:
        wanted += f" of the products {', '.join(gpu.products)}"
    if found:
        return Problem(WAITING_FOR_GPU, f"a pod is waiting for a GPUPool to make {wanted}; see its status", severity)
    reason = "GPUsNotOffered" if device.kind in (WHOLE, SHARED) else "ProfileNotOffered"
    is_unknown = gpu.memory and any(each.kind == WHOLE and not each.usable_mib for each in available)
    hint = f" Some do not state their memory; label those nodes {nvidia.MEMORY}=MIB." if is_unknown else ""
    most = max((each.max_per_node for each in available if each.kind == WHOLE), default=0)
    if 0 < most < device.count:
        nodes = math.ceil(device.count * (gpu.nodes or 1) / most)
        hint += f" A language model can span nodes, with gpu.nodes: {nodes} and gpu.count: {most}."
    if names := gpu.products and sorted({cards.short_name(each.product) for each in available if each.product}):
        hint += f" Its cards are {', '.join(names)}."
    return Problem(reason, f"no node offers {wanted}. {_describe(available)}{hint}")


def _profiles(available: Sequence[AvailableDevice]) -> list[str]:
    return sorted({each.kind for each in available if each.exists} - {WHOLE, SHARED})


def _describe(available: Sequence[AvailableDevice]) -> str:
    has_whole = any(each.exists and each.kind == WHOLE for each in available)
    choices = _profiles(available) + (["whole GPUs"] if has_whole else [])
    if shares := sorted({each.usable_mib or 0 for each in available if each.kind == SHARED}):
        choices.append(f"shares of up to {shares[-1]} MiB for gpu.shared" if shares[-1] else "shares for gpu.shared")
    if choices:
        return f"This cluster offers {', '.join(choices)}."
    return "No node of this cluster offers a GPU."
