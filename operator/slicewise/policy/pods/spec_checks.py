"""Finds what the API server accepts in a spec, but what cannot be meant or cannot run.

The CRD does not refuse these, since it would then also refuse every change to a stored spec that has one.
"""

import difflib
import re
from collections.abc import Iterator
from typing import NamedTuple

from kubernetes.utils.quantity import parse_quantity

from slicewise.api.experiment import Variant
from slicewise.api.schema import DNS_NAME, duration
from slicewise.api.spec import Spec
from slicewise.api.template import Gpu, Model, Pod, Resources, Server, Template
from slicewise.policy.gpu.devices import problems
from slicewise.policy.gpu.devices.hardware import FAMILIES
from slicewise.policy.observed import Problem, Severity
from slicewise.policy.pods import marks, vllm
from slicewise.shared import nvidia

# No container starts in less, so a smaller size has lost its unit, or has m (a thousandth of a byte) for M.
_MIN_BYTES = 4 * 2**20
# From here on a count of cores is taken for millicores that have lost their m.
_TOO_MANY_CORES = 500
_SIZES = ("memory", "ephemeral-storage")
_WORD = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_HUB_URI = re.compile(r"hf://[\w.-]+(/[\w.-]+)?(@\S*)?/*")
_IMAGE = re.compile(r"([\w.:\[\]-]+/)?[a-z0-9][a-z0-9._/-]*(:\w[\w.-]*)?(@\w+:[0-9a-f]{32,})?")
_HAS_REGISTRY = re.compile(r"(localhost|[^/]*[.:][^/]*)/")


class Mistake(NamedTuple):
    path: str
    message: str
    is_certain: bool = True
    """False for a setting that works on some clusters."""

    def __str__(self) -> str:
        return f"{self.path}: {self.message}"


def of_spec(spec: Spec) -> Iterator[Mistake]:
    parts: dict[str, Spec | Variant] = {"spec": spec}
    parts |= {f"spec.experiment.variants[{index}]": variant for index, variant in enumerate(spec.variants)}
    for path, part in parts.items():
        yield from _under(f"{path}.model", _of_model(part.model))
        if part.server:
            yield from _under(f"{path}.server", _of_server(part.server))
        template = part.template(spec.template()) if isinstance(part, Variant) else spec.template()
        yield from (Mistake(f"{path}.{field}", message) for field, message in vllm.mistakes(template))
        yield from (Mistake(f"{path}.{field}", message) for field, message in _of_group(template))
        if part.gpu:
            yield from _under(f"{path}.gpu", _of_gpu(part.gpu))
    if spec.pod:
        yield from _under("spec.pod", _of_pod(spec.pod))
    if misused := marks.refusal(spec.template()):
        yield Mistake("spec.pod", misused.message)
    if spec.slo and not duration(spec.slo.latency):
        yield Mistake("spec.slo.latency", "no request can be answered in no time")
    elif spec.slo and duration(spec.slo.latency) > duration(spec.traffic.timeout):
        message = f"{spec.slo.latency} is longer than traffic.timeout, {spec.traffic.timeout}; is ms meant?"
        yield Mistake("spec.slo.latency", message, is_certain=False)


def refusal(template: Template) -> Problem | None:
    """A limit that no container starts under gets only an obscure error from the container runtime."""
    for field, why in vllm.mistakes(template):
        return Problem("InvalidServerSpec", f"spec.{field}: {why}", Severity.FATAL)
    for field, why in _of_group(template):
        return Problem("InvalidGPURequest", f"spec.{field}: {why}", Severity.FATAL)
    limits = template.pod.resources.limits if template.pod and template.pod.resources else {}
    for name in _SIZES:
        if name in limits and (message := _wrong_amount(name, limits[name])):
            return Problem("InvalidPodSpec", f"spec.pod.resources.limits.{name}: {message}", Severity.FATAL)
    return None


def _under(parent: str, mistakes: Iterator[Mistake]) -> Iterator[Mistake]:
    return (each._replace(path=f"{parent}.{each.path}") for each in mistakes)


def _of_group(template: Template) -> Iterator[tuple[str, str]]:
    if template.nodes > 1 and (template.model.handler or template.runs_custom_server):
        yield "gpu.nodes", "only a language model on the bundled server or on vLLM can span nodes"
    for name in template.fabric.resources if template.fabric else ():
        if nvidia.is_gpu(name) or not ("/" in name or name.startswith("hugepages-")):
            yield f"gpu.fabric.resources.{name}", "is no network device, such as rdma/hca, and no size of huge pages"


def _of_model(model: Model) -> Iterator[Mistake]:
    if model.uri.startswith("hf://") and not _HUB_URI.fullmatch(model.uri):
        yield Mistake("uri", "must be hf://org/name, or hf://org/name@revision")
    if re.match(r"https?://(huggingface\.co|hf\.co)/[^/]+/[^/]+/?$", model.uri):
        yield Mistake("uri", "is the model's web page; write hf://org/name")


def _of_server(server: Server) -> Iterator[Mistake]:
    if server.startup_timeout and duration(server.startup_timeout).total_seconds() < 1:
        yield Mistake("startupTimeout", "no server starts in less than a second")
    if server.image and not _IMAGE.fullmatch(server.image):
        yield Mistake("image", "must be registry/name:tag, with the name in lower case")
    elif server.image and not _HAS_REGISTRY.match(server.image):
        yield Mistake(
            "image", f"names no registry, which CRI-O refuses; try docker.io/{server.image}", is_certain=False
        )
    words = " ".join([server.image or "", *(server.command or ()), *(server.args or ())])
    if server.is_custom and "vllm" in words and not re.search("shutdown.timeout", words):
        yield Mistake("args", "without --shutdown-timeout, a vLLM that stops drops its requests", is_certain=False)


def _of_gpu(gpu: Gpu) -> Iterator[Mistake]:
    if gpu.profile is None or gpu.is_auto:
        return
    known = sorted({name for family in FAMILIES for name in family.profiles})
    close = difflib.get_close_matches(gpu.profile.lower(), [*known, "auto"], n=1)
    hint = f"; did you mean {close[0]}?" if close else ""
    if not problems.is_profile(gpu.profile) or not re.match(r"(\dc\.)?[12347]g\.[1-9]", gpu.profile):
        yield Mistake("profile", f"{gpu.profile} is not the name of a MIG profile{hint}")
    elif not any(re.search(rf"\b{re.escape(name)}", gpu.profile) for name in known):
        yield Mistake("profile", f"no GPU that Slicewise knows has the profile {gpu.profile}{hint}", is_certain=False)


def _of_pod(pod: Pod) -> Iterator[Mistake]:
    if pod.resources:
        yield from _under("resources", _of_resources(pod.resources))
    for field, labels in (("labels", pod.labels), ("nodeSelector", pod.node_selector)):
        for key, value in labels.items():
            if not re.fullmatch(f"({DNS_NAME}/)?{_WORD}", key) or not re.fullmatch(f"({_WORD})?", value):
                yield Mistake(f"{field}.{key}", "a label has up to 63 letters, digits, dots, hyphens and underscores")
    for index, variable in enumerate(pod.env):
        if not isinstance(variable.get("value"), str | None):
            yield Mistake(f"env[{index}].value", "must be a string; put it in quotes")
    volumes = [volume.get("name") for volume in pod.volumes]
    for index, mount in enumerate(pod.volume_mounts):
        if mount.get("name") not in volumes and not str(mount.get("name")).startswith("slicewise-"):
            yield Mistake(f"volumeMounts[{index}].name", f"pod.volumes has no volume {mount.get('name')}")


def _of_resources(resources: Resources) -> Iterator[Mistake]:
    for field, amounts in (("requests", resources.requests), ("limits", resources.limits)):
        for name, amount in amounts.items():
            if message := _wrong_name(name) or _wrong_amount(name, amount):
                yield Mistake(f"{field}.{name}", message)
    for name, request in resources.requests.items():
        if (limit := resources.limits.get(name)) and parse_quantity(request) > parse_quantity(limit):
            yield Mistake(f"requests.{name}", f"{request} is above its limit, {limit}")


def _wrong_name(name: str) -> str | None:
    if nvidia.is_gpu(name) or name == "gpu":
        return "ask for GPUs in spec.gpu"
    if name in ("cpu", *_SIZES) or name.startswith("hugepages-") or "/" in name:
        return None
    close = difflib.get_close_matches(name.lower(), ["cpu", *_SIZES], n=1)
    return "is not a resource" + (f"; did you mean {close[0]}?" if close else "")


def _wrong_amount(name: str, amount: str) -> str | None:
    value = parse_quantity(amount)
    if name in _SIZES and 0 < value < _MIN_BYTES:
        return f"{amount} is {value.normalize():f} bytes; write a size such as 512Mi or 2Gi"
    if name == "cpu" and value >= _TOO_MANY_CORES:
        return f"{amount} is {value.normalize():f} cores; write an amount such as 500m or 2"
    return None
