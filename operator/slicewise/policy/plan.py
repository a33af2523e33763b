"""One reconcile's decisions for one service."""

from dataclasses import dataclass
from datetime import datetime

from slicewise.api import names
from slicewise.api.progress import RolloutStatus
from slicewise.api.service import InferenceService
from slicewise.api.status import Status
from slicewise.policy import conditions, experiment, history, ledger, revisions
from slicewise.policy.observed import Observed
from slicewise.policy.rollout import commands
from slicewise.policy.scaling.decision import decide


@dataclass(frozen=True)
class Plan:
    status: Status
    """Each of its revisions is to have a Deployment."""
    delete: list[str]
    """The Deployments of drained revisions."""


def plan(service: InferenceService, observed: Observed, now: datetime) -> Plan:
    before = service.status
    service = service.model_copy(update={"status": commands.obey(service, observed, now)})
    decision = decide(service.spec, before.scaling, observed.stable(before), observed, now)
    in_use, track = revisions.arrange(service, observed, decision.replicas, now)
    draining, delete = revisions.retire(before.draining, in_use, observed, now)
    status = Status(
        observed_generation=service.metadata.generation,
        url=observed.url,
        replicas=sum(observed.workload(revision.name).pods for revision in in_use),
        ready_replicas=sum(revision.ready_replicas for revision in in_use),
        selector=f"{names.SERVICE_LABEL}={service.metadata.name}",
        revisions=in_use,
        draining=draining,
        rollout=track.rollout and _with_ledger(track.rollout, service),
        experiment=experiment.follow(service, in_use, observed.ledger, now),
        command=service.status.command,
        scaling=decision,
    )
    summaries = {
        "conditions": conditions.summarise(service, status, observed, now),
        "history": history.extended(before, status, track.passed, now),
    }
    return Plan(status.model_copy(update=summaries), delete)


def _with_ledger(rollout: RolloutStatus, service: InferenceService) -> RolloutStatus:
    """Each step has its own: its split differs from the last one's, and rewards drift over time."""
    began = rollout.step_started_at if rollout.step and service.spec.rollout.gates.max_reward_drop is not None else None
    name = began and ledger.name_for(service.metadata.uid, rollout.revision, rollout.step, int(began.timestamp()))
    return rollout.model_copy(update={"ledger": name})
