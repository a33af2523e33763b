"""Keeping each service's learner, and telling it how the service stands."""

import statistics
from collections.abc import Collection
from datetime import datetime

from slicewise.api.service import InferenceService, Key
from slicewise.policy.observed import Advice, Observed
from slicewise.policy.scaling.learner import Facts, Goal, Learner


class Learners:
    def __init__(self) -> None:
        self._learners: dict[Key, tuple[str, Learner]] = {}

    def advise(self, service: InferenceService, observed: Observed, measured: datetime, now: datetime) -> Advice:
        """`measured` is the time of the load in `observed`. A learner takes each measurement once."""
        goal, status, scaling = Goal.of(service.spec), service.status, service.spec.scaling
        uid, learner = self._learners.get(service.key, ("", None))
        if learner is None or uid != service.metadata.uid or learner.goal != goal:
            learner = Learner(goal, status, now)
            self._learners[service.key] = service.metadata.uid, learner
        starts = [seconds for workload in observed.workloads.values() for seconds in workload.start_seconds]
        facts = Facts(
            shares={revision.name: revision.percent for revision in status.revisions},
            replicas=status.scaling.replicas if status.scaling else 0,
            ready=observed.ready,
            fewest=scaling.min_replicas,
            most=scaling.ceiling,
            cold_start=statistics.median(starts) if starts else None,
        )
        learner.observe(observed.load, facts, measured)
        return learner.advise(facts, observed.backlog, now)

    def keep_only(self, services: Collection[Key]) -> None:
        for key in self._learners.keys() - services:
            del self._learners[key]
