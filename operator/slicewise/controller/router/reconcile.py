"""Reconciles what a namespace's services share: the router, its NetworkPolicies, and the ConfigMaps that pods mount."""

import asyncio
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.service import Key
from slicewise.controller.metrics.measurements import Measurements
from slicewise.controller.router import pins
from slicewise.controller.router.adapter_lists import AdapterListPublisher
from slicewise.controller.router.member_lists import MemberListPublisher
from slicewise.controller.router.routed_service import RoutedService
from slicewise.controller.runtime import labels
from slicewise.controller.runtime.budgets import Budgets
from slicewise.controller.runtime.cache import ClusterCache
from slicewise.controller.runtime.writer import Writer, refusal
from slicewise.kube.client import DEPLOYMENTS, INFERENCE_SERVICES, NETWORK_POLICIES, PODS, ApiError
from slicewise.policy.observed import Problem
from slicewise.policy.pods import availability
from slicewise.policy.router import is_isolated, router_resources, routers_needed
from slicewise.policy.status import routing
from slicewise.shared.pods import is_terminating
from slicewise.workloads import network, router

# A pass reads every service, and any one's change asks for the next. A pause lets changes gather, so that a namespace
# of a thousand services leaves the operator time for the services themselves.
_PAUSE_SECONDS_PER_SERVICE = 0.0005


@dataclass(frozen=True)
class RouterReconciler:
    cache: ClusterCache
    writer: Writer
    measurements: Measurements
    settings: router.RouterSettings
    member_lists: MemberListPublisher
    refusals: dict[str, Problem] = field(default_factory=dict)
    """By namespace, why the API server refuses its router. Each of its services reports this."""
    adapter_list_refusals: dict[Key, Problem] = field(default_factory=dict)

    async def reconcile(self, namespace: str) -> None:
        await labels.restore(self.cache, self.writer, namespace)
        try:
            await self._apply_router(namespace, datetime.now(UTC))
        except ApiError as error:
            self.refusals[namespace] = refusal(error, "one of its objects")
            raise
        self.refusals.pop(namespace, None)
        await Budgets(self.cache, self.writer).sweep(namespace)
        await labels.copy_zones(self.cache, self.writer, namespace)
        await asyncio.sleep(_PAUSE_SECONDS_PER_SERVICE * len(self.cache.keys(INFERENCE_SERVICES, namespace)))

    async def _apply_router(self, namespace: str, now: datetime) -> None:
        bodies = (self.cache.get(INFERENCE_SERVICES, key) for key in self.cache.keys(INFERENCE_SERVICES, namespace))
        services = [RoutedService.model_validate(body) for body in bodies if body and not is_terminating(body)]
        if not services:
            return
        # One service's unusable name must not keep the whole namespace's router from being applied.
        secrets = {each.api_key_secret for each in services if routing.can_name_a_secret(each.api_key_secret)}
        wanted_tls = {each.tls_secret for each in services if routing.can_name_a_secret(each.tls_secret)}
        remote_keys = {each.failover_secret for each in services if routing.can_name_a_secret(each.failover_secret)}
        tls_secrets = router.ordered_tls_secrets(
            wanted_tls, self.cache.get(DEPLOYMENTS, Key(namespace, names.ROUTER_NAME))
        )
        resources = router_resources(self.settings.resources or router.RESOURCES, self.cache.quotas(namespace))
        settings = replace(self.settings, resources=resources)
        pods = self.cache.concerning(PODS, namespace)
        budgets = Budgets(self.cache, self.writer)
        replicas = self._replicas(namespace, surge=sum(map(budgets.needs_stand_in, pods)))
        owners = {each.name: each.uid for each in services}
        account = await self.writer.ensure(router.service_account(namespace, owners))
        await AdapterListPublisher(self.cache, self.writer, self.adapter_list_refusals).publish(account, services)
        await self.member_lists.publish(account, services)
        try:
            await self._apply_policies(account, services)
        finally:  # A cluster that refuses the policies must not also lose its routers.
            for manifest in router.dependents(account, settings, replicas, secrets, tls_secrets, remote_keys):
                applied = await self.writer.ensure(manifest)
                if manifest["kind"] == "Deployment":
                    await budgets.keep(applied, pods, now)
            await pins.publish(self.cache, self.writer, account, services)

    def _replicas(self, namespace: str, surge: int) -> int:
        """Returns the count that the routers' CPU calls for, plus one for each of `surge` pods that are about to go."""
        live = self.cache.get(DEPLOYMENTS, Key(namespace, names.ROUTER_NAME))
        current = live["spec"]["replicas"] - surge if live else 0
        cores = self.measurements.router_cores(namespace)
        needed = routers_needed(cores, current, self.settings.replicas, self.settings.max_replicas)
        return needed + min(surge, needed)

    async def _apply_policies(self, account: Json, services: list[RoutedService]) -> None:
        live = self.cache.concerning(NETWORK_POLICIES, account["metadata"]["namespace"])
        ours = [each for each in live if availability.is_ours(each) or Key.of(each).name in network.POLICIES]
        wanted = []
        if self.settings.network:
            has_own_policy = is_isolated(router.LABELS, (each for each in live if each not in ours))
            metadata = router.dependent_metadata(account)
            keyless = [each.name for each in services if not each.api_key_secret]
            wanted = network.policies(metadata, self.settings.network, keyless, admit_callers=not has_own_policy)
        for manifest in wanted:
            await self.writer.ensure(manifest)
        for key in set(map(Key.of, ours)) - set(map(Key.of, wanted)):
            await self.writer.delete(NETWORK_POLICIES, key)
