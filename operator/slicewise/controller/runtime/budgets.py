"""Creates and deletes each workload's PodDisruptionBudget.

Only the operator deletes a budget that would block a drain for good, so no budget may outlive the operator. Each is
owned by one of the chart's ClusterRoles, so that Kubernetes deletes it however the chart is uninstalled.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from slicewise.api.schema import Json
from slicewise.api.service import Key
from slicewise.controller.runtime.cache import ClusterCache, Scope
from slicewise.controller.runtime.writer import Writer
from slicewise.kube.client import CLUSTER_ROLES, DEPLOYMENTS, DISRUPTION_BUDGETS, ApiError
from slicewise.policy.pods import availability, spreading
from slicewise.shared.pods import is_present
from slicewise.workloads.kinds import disruption_budget, kind_of

log = logging.getLogger(__name__)

_CHART_ROLE = Key("", "slicewise-operator-cluster")


@dataclass(frozen=True)
class Budgets:
    cache: ClusterCache
    writer: Writer

    def needs_stand_in(self, pod: Json) -> bool:
        """Returns whether the pod is about to go, so that its Deployment should run one more pod meanwhile."""
        is_going = spreading.is_moving(pod) or availability.is_node_terminating(self.cache.node_of(pod))
        return is_present(pod) and is_going

    async def keep(self, workload: Json, pods: Sequence[Json], now: datetime) -> None:
        try:
            await self._keep(workload, pods, now)
        except ApiError as error:  # A quota on budgets must not keep a model or a router from running.
            log.warning("cannot keep the disruption budget of %s: %s", Key.of(workload), error)

    async def _keep(self, workload: Json, pods: Sequence[Json], now: datetime) -> None:
        key = Key.of(workload)
        present = list(filter(is_present, pods))
        existing = self.cache.concerning(DISRUPTION_BUDGETS, key.namespace)
        label_sets = [kind_of(workload).pod_labels(workload), *(pod["metadata"]["labels"] for pod in present)]
        has_users_budget = any(availability.is_covered(labels, existing) for labels in label_sets)
        hosts = filter(None, map(self.cache.node_of, present))
        if has_users_budget or not availability.should_have_budget(workload, present, hosts, now):
            await self.lift(key)
        elif self._may_write(key):
            await self.writer.ensure(disruption_budget(workload, await self._owner(workload)))

    async def lift(self, key: Key) -> None:
        if self._may_write(key):
            await self.writer.delete(DISRUPTION_BUDGETS, key)

    async def sweep(self, scope: Scope) -> None:
        """Deletes the budgets whose workloads have gone."""
        for budget in filter(availability.is_ours, self.cache.concerning(DISRUPTION_BUDGETS, scope)):
            if self.cache.workload(Key.of(budget)) is None:
                await self.lift(Key.of(budget))

    async def _owner(self, workload: Json) -> Json:
        """The role is read anew for each new budget, since it may have been made again while the operator ran."""
        live = self.cache.get(DISRUPTION_BUDGETS, Key.of(workload))
        owners: list[Json] = live["metadata"].get("ownerReferences", []) if live else []
        for owner in owners:
            if owner["kind"] == "ClusterRole":
                return owner
        with suppress(ApiError):
            role = await self.writer.kubernetes.get(CLUSTER_ROLES, _CHART_ROLE)
            if role:
                return _reference(CLUSTER_ROLES.api_version, "ClusterRole", role)
        return _reference(
            workload.get("apiVersion", DEPLOYMENTS.api_version), workload.get("kind", "Deployment"), workload
        )

    def _may_write(self, key: Key) -> bool:
        live = self.cache.get(DISRUPTION_BUDGETS, key)
        return live is None or availability.is_ours(live)


def _reference(api_version: str, kind: str, body: Json) -> Json:
    return {"apiVersion": api_version, "kind": kind, "name": body["metadata"]["name"], "uid": body["metadata"]["uid"]}
