"""Chooses the GPU that a revision's pods request, or a ModelPool's."""

from collections.abc import Sequence

from slicewise.api.device import Device
from slicewise.api.status import Revision
from slicewise.api.template import Template
from slicewise.policy.gpu.devices import provider
from slicewise.policy.gpu.devices.hardware import SHARED, WHOLE
from slicewise.policy.gpu.devices.inventory import AvailableDevice
from slicewise.policy.gpu.devices.selection import GpuRequest
from slicewise.policy.observed import Severity, WorkloadState
from slicewise.policy.pods import defaults
from slicewise.policy.pods.environment import PodEnvironment


def with_device(revision: Revision, request: GpuRequest, pods: WorkloadState, environment: PodEnvironment) -> Revision:
    """Chooses a device for a new revision, and anew for one whose pods have long found no node."""
    is_stranded = not pods.placed and pods.problem is not None and pods.problem.severity is Severity.LASTING
    if revision.device and not is_stranded:
        return revision
    offers = environment.offers
    device = _another(request, revision.device, offers) if revision.device else provider.device_for(request, offers)
    if device == revision.device:
        return revision
    # A new device means new pods anyway, so this is when their requests can be set without restarting a model.
    template = Template.model_validate(revision.template)
    pod_defaults = revision.pod_defaults and defaults.on_device(revision.pod_defaults, template, device, environment)
    return revision.model_copy(update={"device": device, "pod_defaults": pod_defaults})


def _another(request: GpuRequest, current: Device, offers: Sequence[AvailableDevice]) -> Device:
    """It has no running pod to lose, so it takes a device that exists or, failing that, one that a GPUPool could make.

    If its own kind exists, all of those are taken. A GPUPool will not make more whole cards or shares, or any device of
    the other provider, so then it tries what else fits.
    """
    existing = [offer for offer in offers if offer.exists or not offer.kind]
    taken = provider.matching(current, existing)
    is_fixed_supply = current.kind in (WHOLE, SHARED) or any(offer.is_claimed for offer in offers)
    others = [offer for offer in existing if offer not in taken] if taken and is_fixed_supply else []
    for candidates in (others, existing, offers):
        device = provider.device_for(request, candidates)
        if provider.matching(device, candidates):
            return device
    return current
