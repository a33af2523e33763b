"""Chooses the GPU that a revision's pods request, or a ModelPool's."""

from functools import partial

from slicewise.api.device import Device
from slicewise.api.status import Revision
from slicewise.api.template import Gpu, Template
from slicewise.policy.gpu.devices.provider import device_provider
from slicewise.policy.observed import Severity, WorkloadState
from slicewise.policy.pods import defaults
from slicewise.policy.pods.environment import PodEnvironment


def with_device(
    revision: Revision,
    template: Template,
    pods: WorkloadState,
    environment: PodEnvironment,
    size: str | None = None,
    least_mib: int = 0,
) -> Revision:
    """Chooses a device for a new revision, and anew for one whose pods have long found no node.

    `profile: auto` supplies `size` and `least_mib`.
    """
    is_stranded = not pods.placed and pods.problem is not None and pods.problem.severity is Severity.LASTING
    if template.gpu is None or (revision.device and not is_stranded):
        return revision
    device = _choose(template.gpu, revision.device, environment, size, least_mib)
    if device == revision.device:
        return revision
    # A new device means new pods anyway, so this is when their requests can be set without restarting a model.
    pod_defaults = revision.pod_defaults and defaults.on_device(revision.pod_defaults, template, device, environment)
    return revision.model_copy(update={"device": device, "pod_defaults": pod_defaults})


def _choose(gpu: Gpu, current: Device | None, environment: PodEnvironment, size: str | None, least_mib: int) -> Device:
    choose = partial(device_provider().device_for, gpu, chosen=size, least_mib=least_mib)
    offers = environment.offers
    if current is None:
        return choose(offers)
    # It has no running pod to lose, so it takes a device that exists or, failing that, one that a GPUPool could make.
    for candidates in ([offer for offer in offers if offer.exists or not offer.kind], offers):
        device = choose(candidates)
        if device_provider().matching(device, candidates):
            return device
    return current
