"""Reconciles one ModelPool in four steps: observe, plan, apply, write status."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from slicewise.api.model_pool import ModelPool, ModelPoolStatus
from slicewise.api.service import Key
from slicewise.controller.model_pool.observe import ModelPoolObserver
from slicewise.controller.runtime import labels
from slicewise.controller.runtime.budgets import Budgets
from slicewise.controller.runtime.cache import ClusterCache, ModelPoolScope
from slicewise.controller.runtime.writer import Writer, refusal
from slicewise.kube.client import MODEL_POOLS, PODS, ApiError
from slicewise.policy.model_pools import plan
from slicewise.policy.observed import Problem
from slicewise.shared.pods import is_terminating
from slicewise.workloads import model_pool


@dataclass(frozen=True)
class ModelPoolReconciler:
    cache: ClusterCache
    writer: Writer
    observer: ModelPoolObserver
    requeue: Callable[[Key], None]
    _refusals: dict[Key, Problem] = field(default_factory=dict)
    """Why the API server refused a pool's Deployment. The next reconcile observes it."""

    async def reconcile(self, key: Key) -> None:
        scope = ModelPoolScope(key)
        body = self.cache.get(MODEL_POOLS, key)
        pool = self.cache.model_pool(key)
        if pool and body and not is_terminating(body):
            await labels.restore(self.cache, self.writer, scope)
            await self._reconcile(pool, datetime.now(UTC).replace(microsecond=0))
        else:
            self._refusals.pop(key, None)
        await Budgets(self.cache, self.writer).sweep(scope)
        await labels.copy_zones(self.cache, self.writer, scope)

    async def _reconcile(self, pool: ModelPool, now: datetime) -> None:
        facts = await self.observer.observe(pool, now)
        refused_before = self._refusals.pop(pool.key, None)
        if refused_before:
            facts = replace(facts, workload=replace(facts.workload, problem=refused_before))
        status = plan.next_status(pool, facts, now)
        if not plan.refusal(pool, facts.environment) and (refused := await self._apply(pool, status, now)):
            self._refusals[pool.key] = refused
        if (pool.key in self._refusals) == bool(refused_before):
            await self.writer.write_model_pool_status(pool, status, now)
        else:
            self.requeue(pool.key)

    async def _apply(self, pool: ModelPool, status: ModelPoolStatus, now: datetime) -> Problem | None:
        assert status.pods
        assert status.scaling
        budgets = Budgets(self.cache, self.writer)
        pods = self.cache.concerning(PODS, ModelPoolScope(pool.key))
        surge = min(sum(map(budgets.needs_stand_in, pods)), status.scaling.replicas)
        wanted = model_pool.deployment(pool, status.pods, status.scaling.replicas + surge)
        try:
            applied = await self.writer.ensure_workload(wanted, status.pods.device)
        except ApiError as error:
            return refusal(error, "its Deployment")
        await budgets.keep(applied, pods, now)
        return None
