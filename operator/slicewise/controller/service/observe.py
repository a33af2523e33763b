"""Gathers the facts about one service. It writes nothing to the cluster, and teaches the autoscaler nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime

from slicewise.api import names
from slicewise.api.service import InferenceService, Key
from slicewise.api.status import Role
from slicewise.api.traffic import Tls
from slicewise.clients.pods import PodClient
from slicewise.controller.metrics.measurements import Measurements
from slicewise.controller.runtime.cache import ClusterCache
from slicewise.controller.runtime.environments import PodEnvironments
from slicewise.controller.service.apply import ApplyResult
from slicewise.controller.service.backlogs import BacklogListener
from slicewise.controller.service.observe_adapters import AdapterObserver
from slicewise.controller.service.observe_members import MemberObserver
from slicewise.controller.service.observe_workloads import WorkloadObserver
from slicewise.controller.service.payload_logs import PayloadLogPoller
from slicewise.controller.service.recommenders import Recommenders
from slicewise.controller.service.replays import ReplayReader
from slicewise.controller.service.reward_stores import RewardStores
from slicewise.controller.settings import OperatorSettings
from slicewise.kube.client import HTTP_ROUTES, PODS, SERVICES
from slicewise.policy.autoscaling.signals import ScalingSignals
from slicewise.policy.observed import Problem, Unknown, Workloads
from slicewise.policy.plan import EnginePod, Observation
from slicewise.policy.pods import availability
from slicewise.policy.rollout.evidence import StepEvidence
from slicewise.policy.status import routing
from slicewise.policy.status.routing import RoutingState
from slicewise.shared.pods import (
    condition,
    internal_port,
    is_custom_engine,
    is_present,
    is_serving,
    is_terminating,
    pod_url,
)
from slicewise.workloads import gateway, router


@dataclass(frozen=True)
class ServiceObserver:
    settings: OperatorSettings
    cache: ClusterCache
    pods: PodClient
    workloads: WorkloadObserver
    members: MemberObserver
    adapters: AdapterObserver
    measurements: Measurements
    backlogs: BacklogListener
    recommenders: Recommenders
    reward_stores: RewardStores
    replays: ReplayReader
    payload_logs: PayloadLogPoller
    environments: PodEnvironments
    router_refusals: Mapping[str, Problem]
    """By namespace, why its router cannot be created."""
    started: datetime

    async def observe(self, service: InferenceService, last: ApplyResult, now: datetime) -> Observation:
        own = await self.workloads.of_service(service, last, now)
        by_revision = {**own.by_revision, **self.members.workloads(service, now)}
        workloads = replace(own, by_revision=by_revision, pool_replica_limit=self.members.replica_limit(service))
        experiment = service.status.experiment
        return Observation(
            environment=await self.environments.of(service),
            scaling=self._scaling(service, workloads, now),
            workloads=workloads,
            routing=await self._routing(service, last, now),
            evidence=self._evidence(service),
            replay=self.replays.evidence(service),
            ledger=self.reward_stores.get(service.key, experiment.ledger) if experiment else None,
            engine_pods=await self._engine_pods(service.key),
            # These come last, so that every pod that counts as ready has been checked for them.
            adapters=await self.adapters.observe(service),
        )

    def _scaling(self, service: InferenceService, workloads: Workloads, now: datetime) -> ScalingSignals:
        key = service.key
        idle = {each.name for each in service.status.revisions if each.role is Role.PREVIOUS}
        pods = filter(is_serving, self.cache.concerning(PODS, key))
        ready_pods = [Key.of(pod) for pod in pods if pod["metadata"]["labels"].get(names.REVISION_LABEL) not in idle]
        signals = ScalingSignals(
            watching_since=self.started,
            ready=workloads.ready(service.status),
            load=self.measurements.load(key),
            readings=self.measurements.readings(key, ready_pods) if service.spec.scaling.metrics else {},
            backlog=self.backlogs.of(key),
        )
        return replace(signals, recommendation=self.recommenders.recommend(service, workloads, signals, now))

    async def _routing(self, service: InferenceService, last: ApplyResult, now: datetime) -> RoutingState:
        key = service.key
        routers = await self.workloads.of_router(key.namespace, now)
        if problem := self.router_refusals.get(key.namespace):
            routers = replace(routers, problem=problem)
        address = self.cache.get(SERVICES, Key(key.namespace, names.ROUTER_NAME))
        route_problem, route_has_timeouts = self._route(service, last)
        return RoutingState(
            router=routers,
            url=router.url(address, self.settings.router, has_tls=bool(service.spec.traffic.tls)) if address else None,
            routed=await self._routed(key) if service.status.draining else Unknown("not asked"),
            key_problem=await self._key_problem(key, service.spec.traffic.api_key_secret_name),
            payload_log_failure=self.payload_logs.failure(key),
            certificate_problem=await self._certificate_problem(key, service.spec.traffic.tls),
            route_problem=route_problem,
            route_has_timeouts=route_has_timeouts,
        )

    def _route(self, service: InferenceService, last: ApplyResult) -> tuple[Problem | None, bool]:
        """Returns what is wrong with the HTTPRoute, and whether it may have timeouts."""
        wanted = service.spec.traffic.gateway
        if wanted is None:
            return None, True
        if last.route and last.route.route.gateway == wanted:
            return last.route.problem, last.route.route.has_timeouts
        live = self.cache.get(HTTP_ROUTES, Key(service.metadata.namespace, gateway.route_name(service.metadata.name)))
        return routing.ROUTE_PENDING, not (live and gateway.lacks_timeouts(live, wanted))

    async def _key_problem(self, key: Key, secret: str | None) -> Problem | None:
        """The operator cannot read Secrets, so it asks the routers, which mount them."""
        if secret is None:
            return None
        answers = await self.pods.has_keys(self.cache.routers(key.namespace), key.name, secret)
        return routing.key_problem(secret, answers)

    async def _certificate_problem(self, key: Key, tls: Tls | None) -> Problem | None:
        if tls is None:
            return None
        answers = await self.pods.certificates(self.cache.routers(key.namespace), key.name, tls.secret_name)
        return routing.certificate_problem(tls.secret_name, answers)

    async def _routed(self, key: Key) -> frozenset[str] | Unknown:
        # A router that is shutting down is not Ready, but may still have requests in flight.
        routers = self.cache.concerning(PODS, key.namespace)
        reachable = [pod for pod in routers if not availability.is_lost(self.cache.node_of(pod))]
        active = [pod for pod in reachable if condition(pod, "Ready").get("status") == "True" or is_terminating(pod)]
        urls = filter(None, (pod_url(pod, internal_port(pod)) for pod in active))
        in_use = await self.pods.revisions_in_use(urls, key.name)
        return Unknown("a router did not answer") if in_use is None else in_use

    def _evidence(self, service: InferenceService) -> StepEvidence | Unknown:
        rollout = service.status.rollout
        stable = service.status.revision(Role.STABLE)
        evidence = self.measurements.evidence(service.key, rollout)
        store = self.reward_stores.get(service.key, rollout.ledger) if rollout else None
        if isinstance(evidence, StepEvidence) and rollout and stable and store:
            return replace(evidence, rewards=(store.rewards(stable.name), store.rewards(rollout.revision)))
        return evidence

    async def _engine_pods(self, key: Key) -> list[EnginePod]:
        pods = [pod for pod in self.cache.concerning(PODS, key) if is_custom_engine(pod) and is_present(pod)]
        reports = await self.pods.progress(self.cache.routers(key.namespace), key.name) if pods else {}
        return [EnginePod(pod, reports.get(pod["metadata"]["name"], ())) for pod in pods]
