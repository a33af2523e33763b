"""Carries out a service's plan: evicts hung pods, and applies the HTTPRoute and the Deployments."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple, Self

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.service import InferenceService, Key, Metadata
from slicewise.api.status import Restart, Revision
from slicewise.api.template import Template
from slicewise.clients.pods import PodClient
from slicewise.controller.runtime.available_gpus import AvailableGpus
from slicewise.controller.runtime.budgets import Budgets
from slicewise.controller.runtime.cache import ClusterCache
from slicewise.controller.runtime.writer import Writer, refusal
from slicewise.controller.service.group_pods import GroupPodWriter
from slicewise.kube.client import DEPLOYMENTS, HTTP_ROUTES, ApiError
from slicewise.policy.gpu.devices import problems
from slicewise.policy.observed import Problem
from slicewise.policy.plan import HungPod, Plan, PlannedRoute
from slicewise.policy.pods import marks, spec_checks, spreading
from slicewise.policy.status import kubernetes_messages, routing
from slicewise.shared.pods import is_serving, is_terminating
from slicewise.workloads import gateway, payload_log, request_file
from slicewise.workloads.kinds import kind_for
from slicewise.workloads.router import RouterSettings

log = logging.getLogger(__name__)

_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
# An engine that hangs has no request worth waiting for, and may not react to SIGTERM.
_HUNG_POD_GRACE_SECONDS = 10
_NO_GROUPS = Problem(
    "LeaderWorkerSetMissing",
    "gpu.nodes needs LeaderWorkerSet, which an administrator can install with: kubectl apply --server-side -f "
    "https://github.com/kubernetes-sigs/lws/releases/download/v0.10.0/manifests.yaml",
)


class RouteResult(NamedTuple):
    route: PlannedRoute
    """The route to plan next: the one that was applied, or the same without timeouts if those were refused."""
    problem: Problem | None

    @property
    def state(self) -> tuple[PlannedRoute, str | None]:
        return self.route, self.problem.reason if self.problem else None


@dataclass(frozen=True)
class ApplyResult:
    """What applying a plan found out. The next reconcile observes it."""

    refusals: Mapping[str, Problem] = field(default_factory=dict)
    """By revision, why its Deployment could not be applied."""
    route: RouteResult | None = None
    evictions: Mapping[str, Restart] = field(default_factory=dict)
    """By revision, the latest eviction of a hung pod."""
    request_file_refusal: Problem | None = None
    payload_log_refusal: Problem | None = None

    def has_news(self, since: Self) -> bool:
        """Returns whether a revision's Deployment has newly been refused, or the route's state has changed."""
        is_route_changed = self.route is not None and (since.route is None or since.route.state != self.route.state)
        return is_route_changed or not self.refusals.keys() <= since.refusals.keys()

    def with_refusals_of(self, earlier: Self) -> Self:
        return replace(self, refusals={**earlier.refusals, **self.refusals})


@dataclass(frozen=True)
class PlanApplier:
    cache: ClusterCache
    writer: Writer
    pods: PodClient
    gpus: AvailableGpus
    router: RouterSettings

    async def apply(self, service: InferenceService, plan: Plan, last: ApplyResult, now: datetime) -> ApplyResult:
        evictions = {each.name: last.evictions[each.name] for each in plan.deployments if each.name in last.evictions}
        for hung in plan.evictions:
            evictions |= await self._evict(hung, now)
        for pod, key, value in plan.pod_annotations:
            await self.writer.set_pod_metadata(pod, "annotations", key, value)
        route = await self._apply_route(service.metadata, plan.route)
        refusals = {}
        for revision in plan.deployments:
            if problem := await self._apply_workload(service, revision, now):
                refusals[revision.name] = problem
        await GroupPodWriter(self.cache, self.writer.kubernetes).apply(service.key, plan.group_actions)
        reader = request_file.deployment(service.metadata, plan.request_file) if plan.request_file else None
        writer = payload_log.deployment(service.metadata, plan.payload_log) if plan.payload_log else None
        return ApplyResult(
            refusals,
            route,
            evictions,
            request_file_refusal=await self._apply_storage_pod(request_file.key(service.key), reader),
            payload_log_refusal=await self._apply_storage_pod(payload_log.key(service.key), writer),
        )

    async def _evict(self, hung: HungPod, now: datetime) -> dict[str, Restart]:
        key = Key.of(hung.pod)
        try:
            await self.writer.kubernetes.evict(hung.pod, gracePeriodSeconds=_HUNG_POD_GRACE_SECONDS)
        except ApiError as error:  # A disruption budget lets hung pods go one at a time.
            log.warning("cannot yet replace the hung pod %s: %s", key, error)
            return {}
        revision = hung.pod["metadata"]["labels"].get(names.REVISION_LABEL, "")
        return {revision: Restart(pod=key.name, at=now, reason="EngineHung", message=hung.why)}

    async def _apply_route(self, service: Metadata, route: PlannedRoute | None) -> RouteResult | None:
        if route is None:
            await self.writer.delete(HTTP_ROUTES, Key(service.namespace, gateway.route_name(service.name)))
            return None
        manifest = gateway.route(
            service,
            route.gateway,
            self.router,
            has_timeouts=route.has_timeouts,
            has_adapters=route.has_adapters,
            has_tls=route.has_tls,
        )
        try:
            problem = routing.route_problem(await self.writer.ensure(manifest))
        except ApiError as error:
            if error.status == 404:
                problem = Problem("GatewayAPIMissing", "this cluster does not have the Gateway API's CRDs")
            else:
                problem = Problem("RouteRefused", refusal(error, "the HTTPRoute").message)
        if route.has_timeouts and problem and kubernetes_messages.may_refuse_timeouts(problem):
            return RouteResult(route._replace(has_timeouts=False), routing.ROUTE_PENDING)
        return RouteResult(route, problem)

    async def _apply_storage_pod(self, key: Key, deployment: Json | None) -> Problem | None:
        if deployment is None:
            await self.writer.delete(DEPLOYMENTS, key)
            return None
        try:
            await self.writer.ensure(deployment)
        except ApiError as error:
            return refusal(error, "its Deployment")
        return None

    async def _apply_workload(self, service: InferenceService, revision: Revision, now: datetime) -> Problem | None:
        key = Key(service.metadata.namespace, revision.name)
        live = self.cache.workload(key)
        if not live and (problem := self._check(revision)):
            return problem
        pods = [
            pod
            for pod in self.cache.with_workers(service.key)
            if pod["metadata"]["labels"].get(names.REVISION_LABEL) == revision.name and not is_terminating(pod)
        ]
        budgets = Budgets(self.cache, self.writer)
        kind = kind_for(revision)
        wanted = kind.build(service.metadata, revision, sum(map(budgets.needs_stand_in, pods)))
        if live and not revision.nodes and 0 < kind.replicas(wanted) < kind.replicas(live):
            await self._set_deletion_costs(service.key, pods)
        try:
            applied = await self.writer.ensure_workload(wanted, revision.device)
        except ApiError as error:
            problem = _NO_GROUPS if revision.nodes and error.status == 404 else refusal(error, f"its {wanted['kind']}")
            await budgets.lift(key)
            return problem
        await budgets.keep(applied, pods, now)
        return None

    def _check(self, revision: Revision) -> Problem | None:
        """Returns why a new Deployment's pods could not work. A revision that has served is only checked for GPUs."""
        template = Template.model_validate(revision.template)
        mistake = None if revision.has_served else marks.refusal(template) or spec_checks.refusal(template)
        return mistake or problems.refusal(template, self.gpus.to(template.pod))

    async def _set_deletion_costs(self, service: Key, pods: list[Json]) -> None:
        """A ReplicaSet that shrinks deletes the pods with the lowest cost, so the busy ones get a high one."""
        in_flight = await self.pods.work_in_flight(self.cache.routers(service.namespace), service.name)
        costs = spreading.deletion_costs(pods, in_flight)
        for pod in filter(is_serving, pods):
            await self.writer.set_pod_metadata(pod, "annotations", _DELETION_COST, str(costs[pod["metadata"]["name"]]))
