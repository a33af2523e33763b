"""One reconcile's decisions for one service."""

from dataclasses import dataclass
from datetime import datetime

from slicewise.api import names
from slicewise.api.service import InferenceService
from slicewise.api.status import Status
from slicewise.policy import conditions, revisions
from slicewise.policy.observed import Observed
from slicewise.policy.scaling.decision import decide


@dataclass(frozen=True)
class Plan:
    status: Status
    """Each of its revisions is to have a Deployment."""
    delete: list[str]
    """The Deployments of drained revisions."""


def plan(service: InferenceService, observed: Observed, now: datetime) -> Plan:
    decision = decide(service.spec, service.status.scaling, observed.stable(service.status), observed, now)
    in_use, rollout = revisions.arrange(service, observed, decision.replicas, now)
    draining, delete = revisions.retire(service.status.draining, in_use, observed, now)
    status = Status(
        observed_generation=service.metadata.generation,
        url=observed.url,
        replicas=sum(observed.workload(revision.name).pods for revision in in_use),
        ready_replicas=sum(revision.ready_replicas for revision in in_use),
        selector=f"{names.SERVICE_LABEL}={service.metadata.name}",
        revisions=in_use,
        draining=draining,
        rollout=rollout,
        scaling=decision,
    )
    summary = conditions.summarise(service, status, observed, now)
    return Plan(status.model_copy(update={"conditions": summary}), delete)
