"""Decides which revisions a service has, and each one's share of the traffic and of the replicas."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from slicewise.api.experiment import Variant
from slicewise.api.history import PastRevision
from slicewise.api.service import InferenceService
from slicewise.api.status import Draining, Revision, Role, Startup
from slicewise.api.template import Gpu, Template
from slicewise.policy import rollout, weights
from slicewise.policy.autoscaling.decision import differs_much
from slicewise.policy.autoscaling.shares import apportion, apportion_rounding_up, relative_cost
from slicewise.policy.autoscaling.signals import Recommendation
from slicewise.policy.gpu.devices.selection import GpuRequest
from slicewise.policy.observed import Unknown, Workloads
from slicewise.policy.pods import defaults, devices
from slicewise.policy.pods.environment import PodEnvironment
from slicewise.policy.rollout import going_back, gpu_budget, past
from slicewise.policy.rollout.facts import RolloutFacts
from slicewise.policy.rollout.result import RolloutResult
from slicewise.policy.status import fallbacks, restarts

# A router that cannot be asked must not hold a revision's GPUs for ever. Deleted pods still finish their requests.
_DRAIN_TIMEOUT = timedelta(minutes=3)


class Arrangement(NamedTuple):
    revisions: list[Revision]
    """Stable, any canary, the variants, any previous revision and any probe, in that order."""
    rollout: RolloutResult
    past: list[PastRevision]


@dataclass(frozen=True)
class RevisionPlanner:
    service: InferenceService
    workloads: Workloads
    environment: PodEnvironment
    recommendation: Recommendation | None
    now: datetime

    @property
    def _stable(self) -> Revision | None:
        return self.service.status.revision(Role.STABLE)

    def arrange(self, replicas: int, facts: RolloutFacts) -> Arrangement:
        service = self.service
        spec = service.spec
        variants, own_replicas = self._arrange_variants(replicas)
        own_percent = 100 - sum(revision.percent for revision in variants)
        if own_percent <= 1:
            # The variants leave too little traffic to share with a canary, so there is nothing to judge it by.
            service = going_back.without_gates(service)
        sizing = self.service.status.sizing
        wanted = self._revision_for(spec.template(), size=sizing.kind if sizing else None)
        result = rollout.advance(service, wanted, facts, own_replicas, self.now)

        # Rounding must leave neither side without traffic, or there would be nothing to compare.
        canary_percent = min(math.ceil(own_percent * result.canary_percent / 100), max(own_percent - 1, 0))
        revisions = [self._assign(result.stable, Role.STABLE, own_percent - canary_percent, result.stable_replicas)]
        if result.canary:
            revisions.append(
                self._assign(result.canary, Role.CANARY, canary_percent, result.canary_replicas, result.mirror_percent)
            )
        revisions += variants
        ended = past.updated(service, result, self.workloads, self.now)
        if warm := past.warm_revision(self.service, ended, revisions, self.workloads, self.now):
            previous, warm_replicas = warm
            revisions.append(self._assign(previous, Role.PREVIOUS, percent=0, replicas=warm_replicas))
        if sizing and sizing.probe:
            probe = self._revision_for(spec.template(), size=sizing.probe.kind)
            revisions.append(self._assign(probe, Role.PROBE, percent=0, replicas=1))
        return Arrangement(revisions, result, ended)

    def _arrange_variants(self, replicas: int) -> tuple[list[Revision], int]:
        """Returns the variants' revisions, and how many replicas they leave to spec.model."""
        spec = self.service.spec
        planned, *counts = self._share_out(replicas, [(variant.name, variant.percent) for variant in spec.variants])
        variants = []
        for variant, count in zip(spec.variants, counts, strict=True):
            variants += self._variant_revisions(variant, count)
        left, *_ = self._share_out(replicas, [(revision.variant, revision.percent) for revision in variants])
        stable = self._stable
        if stable and any(gpu_budget.may_borrow(spec.rollout, each, stable, self.workloads) for each in variants):
            left = min(left, planned)  # Stable would otherwise keep the variant's GPU until the variant had one.
        return variants, left

    def _share_out(self, replicas: int, percents: list[tuple[str | None, int]]) -> Iterable[int]:
        """Divides replicas between spec.model and then each variant, by their traffic and their cost per request."""
        arms = [each for each in self.service.status.revisions if each.role in (Role.STABLE, Role.VARIANT)]
        capacities = {each.variant: each.capacity for each in arms}
        loads = [percent * relative_cost(capacities.get(name), capacities.get(None)) for name, percent in percents]
        divide = apportion_rounding_up if self.service.spec.replicas is None else apportion
        return divide(replicas, [100 - sum(percent for _, percent in percents), *loads])

    def _variant_revisions(self, variant: Variant, replicas: int) -> list[Revision]:
        """A variant gets its users once it has pods. If its model changed, the old pods keep them until then."""
        # It builds on stable and not on the spec, so that a shared setting reaches it only once its canary has passed.
        base = Template.model_validate(self._stable.template) if self._stable else self.service.spec.template()
        wanted = self._revision_for(variant.template(base), variant=variant.name)
        known = self.service.status.revisions
        serving = next((each for each in known if each.variant == variant.name and each.percent), None)
        old_pods = self.workloads.of(serving.name).ready if serving else 0
        enough = max(1, min(old_pods, replicas))
        if wanted is serving or self.workloads.of(wanted.name).ready >= enough:
            return [self._assign(wanted, Role.VARIANT, variant.percent, replicas)]
        if serving and gpu_budget.may_borrow(self.service.spec.rollout, wanted, serving, self.workloads):
            old_pods = 0  # They give up their GPUs, and stable answers their users meanwhile.
        kept = [self._assign(serving, Role.VARIANT, variant.percent, replicas)] if serving and old_pods else []
        return [*kept, self._assign(wanted, Role.VARIANT, percent=0, replicas=replicas)]

    def _revision_for(self, template: Template, *, variant: str | None = None, size: str | None = None) -> Revision:
        """Returns the revision that runs this template: the one in status if there is one, or else a new one."""
        status = self.service.status
        refreshes = weights.refreshes(self.service, template, variant)
        name = template.revision_name(self.service.metadata.name, variant, size, refreshes)
        revision = next((known for known in status.revisions if known.name == name), None)
        if revision is None:
            image = self.environment.image_for(template)
            revision = Revision(
                name=name,
                role=Role.VARIANT if variant else Role.STABLE,
                variant=variant,
                created_at=self.now,
                pin=weights.first_pin(status, template, variant, refreshes),
                refreshes=refreshes or None,
                image=image,
                tracing_endpoint=self.environment.tracing_endpoint,
                pod_defaults=defaults.for_new_revision(template, image, status.revisions, self.environment),
                template=template.wire(),
                model_pool=template.model_pool,
            )
        if template.gpu is None:
            return revision
        return devices.with_device(
            revision, self._gpu_request(template.gpu, size), self.workloads.of(name), self.environment
        )

    def _gpu_request(self, gpu: Gpu, size: str | None) -> GpuRequest:
        stable = self._stable
        sizing = self.service.status.sizing
        if not size and stable and stable.device:
            size = stable.device.kind
        elif not size and sizing:
            size = sizing.kind
        is_as_before = stable is not None and Template.model_validate(stable.template).gpu == gpu
        former_cards = (stable.cards if stable and is_as_before else None) or ()
        return GpuRequest(gpu, size, sizing.least_memory_mib if sizing and gpu.is_auto else 0, former_cards)

    def _assign(
        self, revision: Revision, role: Role, percent: int, replicas: int, mirror_percent: int | None = None
    ) -> Revision:
        """Returns the revision with its role and its shares, and with what has been observed of its pods."""
        workload = self.workloads.of(revision.name)
        revision = defaults.repaired(revision, workload, self.environment)
        # While some pod has not said what it loaded, what was known before still stands.
        remembered = revision.weights if None in workload.weights or not workload.weights else []
        capacity = self.recommendation.capacities.get(revision.name) if self.recommendation else None
        # What failed on one kind of GPU does not hold up a try on another.
        is_on_same_device = all(
            each.device == revision.device for each in self.service.status.revisions if each.name == revision.name
        )
        nodes = Template.model_validate(revision.template).nodes
        update = {
            "role": role,
            "percent": percent,
            "replicas": replicas,
            "mirror_percent": mirror_percent,
            "capacity": float(f"{capacity:.3g}") if differs_much(revision.capacity, capacity) else revision.capacity,
            "fallbacks": fallbacks.of(revision, workload),
            "last_restart": restarts.latest(revision.last_restart, workload.restart),
            "pin": weights.updated(revision.pin, workload),
            "startup": _startup(revision.startup, workload.startup),
            "cards": list(workload.cards) or revision.cards,
            "group_failure": workload.group_failure if is_on_same_device else None,
            "nodes": nodes if nodes > 1 else None,
            "transport": workload.transport or revision.transport,
            "ready_replicas": workload.ready,
            "has_served": revision.has_served or workload.ready > 0,
            "weights": sorted({*remembered, *filter(None, workload.weights)}),
        }
        return revision.model_copy(update=update)


def _startup(stored: Startup | None, latest: Startup | None) -> Startup | None:
    return latest if latest and differs_much(stored.total if stored else None, latest.total) else stored


def retire(
    before: list[Draining],
    in_use: list[Revision],
    workloads: Workloads,
    routed: frozenset[str] | Unknown,
    now: datetime,
) -> tuple[list[Draining], list[str]]:
    """Returns the revisions that are draining, and the names of those of them that may now be deleted.

    Only what the stored status already lists as draining is deleted, since the routers follow the stored status.
    """
    known = {entry.name: entry for entry in before}
    unused = sorted(workloads.by_revision.keys() - {revision.name for revision in in_use})

    def is_drained(entry: Draining) -> bool:
        is_released = not isinstance(routed, Unknown) and entry.name not in routed
        return is_released or not workloads.of(entry.name).ready or now - entry.since > _DRAIN_TIMEOUT

    drained = [known[name] for name in unused if name in known and is_drained(known[name])]
    draining = [
        known.get(name) or Draining(name=name, since=now, model_pool=workloads.of(name).model_pool) for name in unused
    ]
    # A pool's member has no Deployment to delete. It leaves the pool's list as it leaves this one.
    remaining = [entry for entry in draining if not (entry.model_pool and entry in drained)]
    return remaining, [entry.name for entry in drained if not entry.model_pool]
