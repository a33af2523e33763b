"""Reconciles one InferenceService in four steps: observe, plan once, apply, write status.

Some facts show only when a plan is applied, such as a Deployment that the API server refuses. They are kept for the
next observation, and the service is queued again.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from pydantic import ValidationError

from slicewise.api.schema import Json
from slicewise.api.service import InferenceService, Key
from slicewise.api.status import Status
from slicewise.controller.runtime import labels
from slicewise.controller.runtime.budgets import Budgets
from slicewise.controller.runtime.cache import ClusterCache
from slicewise.controller.runtime.writer import Writer
from slicewise.controller.service.apply import ApplyResult, PlanApplier
from slicewise.controller.service.observe import ServiceObserver
from slicewise.controller.service.recommenders import Recommenders
from slicewise.controller.service.revision_store import RevisionStore
from slicewise.crds.validation import explain
from slicewise.kube.client import INFERENCE_SERVICES, PODS, WORKLOADS
from slicewise.policy import checkpoint, revision_records
from slicewise.policy.observed import Problem
from slicewise.policy.plan import plan
from slicewise.policy.status import conditions
from slicewise.shared.pods import is_terminating


@dataclass(frozen=True)
class ServiceReconciler:
    cache: ClusterCache
    writer: Writer
    observer: ServiceObserver
    applier: PlanApplier
    revisions: RevisionStore
    recommenders: Recommenders
    requeue: Callable[[Key], None]
    _last_applied: dict[Key, ApplyResult] = field(default_factory=dict)

    async def reconcile(self, key: Key) -> None:
        body = self.cache.get(INFERENCE_SERVICES, key)
        if body and not is_terminating(body):
            await self._reconcile(body, datetime.now(UTC).replace(microsecond=0))
        else:
            self._last_applied.pop(key, None)
            self.revisions.forget(key)
            self.recommenders.forget(key)
        await Budgets(self.cache, self.writer).sweep(key)
        await labels.copy_zones(self.cache, self.writer, key)

    async def _reconcile(self, body: Json, now: datetime) -> None:
        key = Key.of(body)
        try:
            stored = self.cache.service(key) or InferenceService.model_validate(body)
        except ValidationError as error:
            return await self._suspend(body, Problem("InvalidSpec", "; ".join(map(str, explain(error)))), now)
        stored = checkpoint.restored(stored)
        service = self.revisions.restore(stored)
        if isinstance(service, Problem):
            return await self._suspend(body, service, now)

        last = self._last_applied.get(key, ApplyResult())
        observed = await self.observer.observe(service, last, now)
        planned = plan(service, replace(observed, records=self.revisions.records(key)), now)

        if await self._recover_pods(key):
            return self.requeue(key)
        self.recommenders.track(service, observed.workloads, observed.scaling, now)
        records = await self.revisions.save(service.metadata, planned.status.revisions)
        result = await self.applier.apply(service, planned, last, now)
        if result.has_news(since=last):
            # The planned status does not tell of it. Refusals add up until a status is written, so this cannot loop.
            self._last_applied[key] = result.with_refusals_of(last)
            return self.requeue(key)
        self._last_applied[key] = result
        if result.refusals.keys() != last.refusals.keys():
            self.requeue(key)

        reported = revision_records.report(planned.status, records)
        # This write fails if the spec has changed meanwhile, perhaps back to a revision that is about to be deleted.
        await self.writer.write_status(body, stored.status, reported, now)
        await self.revisions.write_checkpoint(service.metadata, checkpoint.text_of(service, planned.status, reported))
        for name in planned.delete:
            for kind in WORKLOADS:
                await self.writer.delete(kind, Key(key.namespace, name))
        return await self.revisions.prune(service.metadata, reported)

    async def _recover_pods(self, key: Key) -> bool:
        """Restores the pods' labels, and returns whether that brought back pods that the observation missed."""
        known = len(self.cache.concerning(PODS, key))
        await labels.restore(self.cache, self.writer, key)
        return len(self.cache.concerning(PODS, key)) > known

    async def _suspend(self, body: Json, problem: Problem, now: datetime) -> None:
        """Reports why no plan can be made, and leaves the service's pods as they are."""
        key = Key.of(body)
        before = Status.model_validate(body.get("status", {}))
        await self._recover_pods(key)
        after = conditions.suspended(key, before, problem, body["metadata"]["generation"], now)
        await self.writer.write_status(body, before, after, now)
        for revision in before.revisions:  # Nothing would lift a budget later, when it blocked a drain.
            await Budgets(self.cache, self.writer).lift(Key(key.namespace, revision.name))
