"""Lets a canary borrow the stable revision's GPUs when the cluster has no free ones."""

from dataclasses import dataclass

from slicewise.api.rollout import Rollout
from slicewise.api.status import Revision, Role, Status
from slicewise.api.template import Pod, Template
from slicewise.policy.observed import Workloads
from slicewise.policy.status.diagnosis import WAITING_FOR_GPU


@dataclass(frozen=True)
class GpuBudget:
    """The GPUs or MIG partitions that both revisions share, and how many one replica of each takes."""

    devices: int
    per_stable: int
    per_canary: int

    @property
    def max_canary_replicas(self) -> int:
        """The most replicas that the canary can have while stable keeps one."""
        return max(self.devices - self.per_stable, 0) // self.per_canary

    def canary_replicas(self, needed: int, ready: int) -> int:
        """Moves a quarter of the budget at a time, because a GPU serves nothing while its pod is replaced."""
        return min(needed, self.max_canary_replicas, ready + max(self.devices // self.per_canary // 4, 1))

    def stable_replicas(self, canary_replicas: int) -> int:
        return (self.devices - canary_replicas * self.per_canary) // self.per_stable


def find(
    settings: Rollout, stable: Revision, canary: Revision, stored: int | None, status: Status, workloads: Workloads
) -> GpuBudget | None:
    """Returns the GPUs that the two revisions must share, or None if sharing is not needed or would not help.

    The budget is what both hold when the cluster is first found full, and it never shrinks. Otherwise, if another
    workload took each GPU that stable released, stable would release them all one after another.
    """
    sizes = None if settings.when_full == "Wait" else _devices_per_replica(stable, canary)
    if not sizes:
        return None
    is_gpu_coming_free = status.draining or status.revision(Role.PREVIOUS) or workloads.has_terminating_pods
    if stored is None and (is_gpu_coming_free or not may_borrow(settings, canary, stable, workloads)):
        return None
    held = sum(workloads.of(each.name).placed * size for each, size in zip((stable, canary), sizes, strict=True))
    budget = GpuBudget(max(held, stored or 0), *sizes)
    may_replace = settings.when_full == "Replace" and budget.devices >= budget.per_canary
    return budget if budget.max_canary_replicas or may_replace else None


def may_borrow(settings: Rollout, borrower: Revision, holder: Revision, workloads: Workloads) -> bool:
    """Returns whether one revision is waiting for the kind of GPU that another holds, and may take it."""
    return settings.when_full != "Wait" and _waits_for_gpu_of(borrower, holder, workloads)


def is_stable_starved(stable: Revision, canary: Revision, workloads: Workloads) -> bool:
    """Returns whether stable has no GPU and the canary may have taken it, as when both start from zero at once."""
    return not workloads.of(stable.name).placed and _waits_for_gpu_of(stable, canary, workloads)


def _waits_for_gpu_of(borrower: Revision, holder: Revision, workloads: Workloads) -> bool:
    problem = workloads.of(borrower.name).problem
    return (
        problem is not None and problem.reason == WAITING_FOR_GPU and _devices_per_replica(holder, borrower) is not None
    )


def _devices_per_replica(holder: Revision, borrower: Revision) -> tuple[int, int] | None:
    """Returns the devices of one replica of each revision, if the borrower could use those of the holder."""
    old, new = (Template.model_validate(each.template).pod or Pod() for each in (holder, borrower))
    if not (holder.device and borrower.device) or (old.node_selector, old.affinity) != (
        new.node_selector,
        new.affinity,
    ):
        return None
    is_alike = (holder.device.kind, holder.device.resource) == (borrower.device.kind, borrower.device.resource)
    is_alike &= borrower.device.products in (None, holder.device.products)
    is_alike &= holder.device.node_selector == borrower.device.node_selector
    return (holder.device.count, borrower.device.count) if is_alike else None
