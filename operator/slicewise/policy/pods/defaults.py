"""Chooses the defaults that let a revision's pods run in their namespace and with their image.

A change here replaces pods. So it is made only for a new revision, or for one whose pods cannot run as they are.
"""

from collections.abc import Iterable
from decimal import Decimal

from slicewise.api.device import Device
from slicewise.api.status import GpuSize, PodDefaults, Revision, SidecarDefaults, UserSource
from slicewise.api.template import Pod, Resources, Template
from slicewise.policy.gpu.devices import provider
from slicewise.policy.observed import WorkloadState
from slicewise.policy.pods import requests
from slicewise.policy.pods.environment import PodEnvironment
from slicewise.policy.pods.groups import QUEUE_LABEL
from slicewise.policy.pods.quotas import NamespaceRules, Needs
from slicewise.policy.status.diagnosis import PODS_REFUSED

# A quarter each for stable and a canary leaves half of a quota to further replicas and the routers.
_QUOTA_SHARE = Decimal("0.25")
# The limits for a namespace that insists on some. On the CPU they hold a model of some hundred million parameters.
_CPU_POD_LIMITS = {"cpu": "2", "memory": "4Gi"}
# Weights pass through the host's memory on their way to a GPU.
_CORES_PER_GPU = 4
_GIB_PER_GPU = 16
# vLLM's processes take about 3 GB with the smallest model.
_VLLM_REQUESTS = {"memory": "4Gi"}
_VLLM_CPU_POD_LIMITS = {"cpu": "4", "memory": "8Gi"}
# vLLM's sidecar is idle once it has fetched the weights. Its limits leave room for the buffers of a fast download.
_SIDECAR_NEEDS = Needs(
    defaults=Resources(requests={"cpu": "10m", "memory": "256Mi"}),
    spare_limits={"cpu": "1", "memory": "2Gi"},
    quota_share=_QUOTA_SHARE / 8,
    pod_share=Decimal("0.125"),
)


def for_new_revision(
    template: Template, image: str, known: Iterable[Revision], environment: PodEnvironment
) -> PodDefaults | None:
    if environment.pod_defaults is None and not template.runs_vllm and template.nodes == 1:
        return None
    user = UserSource.NAMESPACE if environment.namespace.assigns_ids else UserSource.IMAGE
    earlier = (each.pod_defaults.user for each in known if each.image == image and each.pod_defaults)
    # vLLM's image would run as root, and it must be able to read what its sidecar writes.
    if user is UserSource.IMAGE and (template.runs_vllm or UserSource.FIXED in earlier):
        user = UserSource.FIXED
    chosen: dict[str, object] = {"user": user}
    chosen |= {"engine_liveness": True} if template.runs_custom_server else {"adapters": True}
    if template.runs_vllm:
        chosen["sidecar"] = SidecarDefaults(image=environment.default_image, resources=_SIDECAR_NEEDS.defaults)
        chosen["requests"] = _VLLM_REQUESTS
    if template.nodes > 1:
        chosen["queue"] = _queue(template, environment.namespace)
    if template.fabric and environment.namespace.is_privileged:
        chosen["locks_memory"] = True
    defaults = (environment.pod_defaults or PodDefaults()).model_copy(update=chosen)
    return within_quotas(defaults, template, environment.namespace)


def _queue(template: Template, rules: NamespaceRules) -> str | None:
    usual = rules.queues[0] if len(rules.queues) == 1 else "default" if "default" in rules.queues else None
    return (template.pod or Pod()).labels.get(QUEUE_LABEL, usual)


def on_device(defaults: PodDefaults, template: Template, device: Device, environment: PodEnvironment) -> PodDefaults:
    wanted = requests.for_gpu_pod(template.model, device, environment.offers)
    chosen: dict[str, object] = {"requests": wanted}
    if template.runs_vllm:
        chosen = {"requests": _VLLM_REQUESTS | wanted, "gpu_size": _gpu_size(device, environment)}
    return within_quotas(defaults.model_copy(update=chosen), template, environment.namespace)


def _gpu_size(device: Device, environment: PodEnvironment) -> GpuSize:
    """If one of the GPUs does not state its memory, nothing is known of the smallest or the largest."""
    candidates = provider.matching(device, environment.offers)
    memories = [each.usable_mib for each in candidates if each.usable_mib]
    sharers = max((each.sharers for each in candidates), default=1)
    if not memories or len(memories) < len(candidates):
        return GpuSize(sharers=sharers)
    return GpuSize(least_mib=min(memories), most_mib=max(memories), sharers=sharers)


def within_quotas(defaults: PodDefaults, template: Template, rules: NamespaceRules) -> PodDefaults:
    pod = template.pod or Pod()
    gpu_limits = {"cpu": str(_CORES_PER_GPU * template.gpus), "memory": f"{_GIB_PER_GPU * template.gpus}Gi"}
    cpu_limits = _VLLM_CPU_POD_LIMITS if template.runs_vllm else _CPU_POD_LIMITS
    needs = Needs(
        defaults=Resources(requests=requests.DEFAULTS | (defaults.requests or {})),
        spare_limits=gpu_limits if template.gpu else cpu_limits,
        quota_share=_QUOTA_SHARE,
    )
    if defaults.sidecar:
        needs = needs.beside(_SIDECAR_NEEDS)
        own = rules.fit(Resources(), _SIDECAR_NEEDS, pod.priority_class_name) or Resources()
        resources = Resources(requests=_SIDECAR_NEEDS.defaults.requests | own.requests, limits=own.limits)
        sidecar = SidecarDefaults(image=defaults.sidecar.image, resources=resources)
        defaults = defaults.model_copy(update={"sidecar": sidecar})
    fitted = rules.fit(pod.resources or Resources(), needs, pod.priority_class_name)
    return defaults.model_copy(update={"namespace_resources": fitted})


def repaired(revision: Revision, workload: WorkloadState, environment: PodEnvironment) -> Revision:
    """Returns the revision with other defaults, if its own keep its pods from starting."""
    before = defaults = revision.pod_defaults or PodDefaults()
    if workload.needs_user_id:
        defaults = defaults.model_copy(update={"user": UserSource.FIXED})
    elif not workload.pods and workload.problem and workload.problem.reason == PODS_REFUSED:
        defaults = within_quotas(defaults, Template.model_validate(revision.template), environment.namespace)
        if environment.namespace.assigns_ids:
            defaults = defaults.model_copy(update={"user": UserSource.NAMESPACE})
    return revision if defaults == before else revision.model_copy(update={"pod_defaults": defaults})
