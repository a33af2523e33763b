"""What a revision asks of NVIDIA's device plugin, and whether the cluster can ever grant it."""

import difflib
import re
from collections.abc import Collection, Iterable

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.template import Gpu, Template
from slicewise.policy.observed import Problem, Severity

_PROFILE = re.compile(r"(\dc\.)?\dg\.\d+gb([+.-](me|me\.all|gfx))?")


def request(gpu: Gpu) -> tuple[str, int]:
    if gpu.profile:
        return names.slice_resource(gpu.profile), 1
    return names.WHOLE_GPU_RESOURCE, gpu.count or 1


def offers(nodes: Iterable[Json]) -> dict[str, int]:
    """For each GPU resource in the cluster, the most that one node has."""
    most: dict[str, int] = {}
    for node in nodes:
        for resource, amount in node.get("status", {}).get("allocatable", {}).items():
            if _is_gpu(resource) and amount != "0":
                count = int(amount[:-1]) * 1000 if amount.endswith("k") else int(amount)
                most[resource] = max(most.get(resource, 0), count)
    return most


def refusal(template: Template, offered: Collection[str]) -> Problem | None:
    """A request that no cluster could meet. No pod is made for it."""
    profile = template.gpu.profile if template.gpu else None
    if profile and not _PROFILE.fullmatch(profile):
        close = difflib.get_close_matches(profile.lower(), _profiles(offered), n=1)
        hint = f"; did you mean {close[0]}?" if close else "."
        message = f"{profile} is not the name of a MIG profile{hint} {_describe(offered)}"
        return Problem("UnknownProfile", message, Severity.FATAL)
    if resources := template.pod and template.pod.resources:
        asked = resources.requests | resources.limits
        if direct := [f"{amount} of {name}" for name, amount in sorted(asked.items()) if _is_gpu(name)]:
            message = (
                f"spec.pod.resources asks for {' and '.join(direct)}. Use spec.gpu instead: a pod can use only "
                f"one MIG slice, so for more ask for a larger profile or for whole GPUs. {_describe(offered)}"
            )
            return Problem("InvalidGPURequest", message, Severity.FATAL)
    return None


def absence(gpu: Gpu, offered: dict[str, int]) -> Problem | None:
    """A request that no node meets today. Its pods stay pending, which is what calls a cluster autoscaler."""
    resource, count = request(gpu)
    if offered.get(resource, 0) >= count:
        return None
    if gpu.profile:
        return Problem("ProfileNotOffered", f"no node offers the MIG profile {gpu.profile}. {_describe(offered)}")
    wanted = f"{count} whole GPUs" if count > 1 else "a whole GPU"
    return Problem("GPUsNotOffered", f"no node offers {wanted}. {_describe(offered)}")


def _is_gpu(resource: str) -> bool:
    return resource == names.WHOLE_GPU_RESOURCE or resource.startswith(names.SLICE_RESOURCE_PREFIX)


def _profiles(offered: Collection[str]) -> list[str]:
    prefix = names.SLICE_RESOURCE_PREFIX
    slices = (resource.removeprefix(prefix) for resource in offered if resource.startswith(prefix))
    return sorted(profile.replace("gb.", "gb+") for profile in slices)


def _describe(offered: Collection[str]) -> str:
    choices = _profiles(offered) + (["whole GPUs"] if names.WHOLE_GPU_RESOURCE in offered else [])
    return f"This cluster offers {', '.join(choices)}." if choices else "No node of this cluster offers a GPU."
