"""Carries out the decisions about groups: lifts scheduling gates, and evicts the pods that hold a group up."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.service import Key
from slicewise.controller.runtime.cache import ClusterCache
from slicewise.kube.client import PODS, ApiError, Kubernetes
from slicewise.policy.pods import availability
from slicewise.policy.pods.groups import GroupActions
from slicewise.shared.groups import is_in_group
from slicewise.shared.pods import is_terminating

log = logging.getLogger(__name__)

# A group that never was whole has no request to finish.
_GIVE_UP_GRACE_SECONDS = 10


@dataclass(frozen=True)
class GroupPodWriter:
    cache: ClusterCache
    kubernetes: Kubernetes

    async def apply(self, service: Key, planned: Iterable[GroupActions]) -> None:
        """A failure is only logged. The service is not settled meanwhile, and so is soon reconciled again."""
        try:
            for actions in planned:
                for leader in actions.give_up:
                    await self.kubernetes.evict(leader, gracePeriodSeconds=_GIVE_UP_GRACE_SECONDS)
                for pod in actions.admit:
                    await self._lift_gate(pod)
            for pod in filter(self._is_stranded, self.cache.with_workers(service)):
                await self.kubernetes.evict(pod, gracePeriodSeconds=0)
        except ApiError as error:
            log.warning("%s: cannot change a group's pod: %s", service, error)

    def _is_stranded(self, pod: Json) -> bool:
        """A StatefulSet replaces a pod only once it is gone, which a lost node never confirms."""
        is_waiting = is_terminating(pod) and pod["metadata"].get("deletionGracePeriodSeconds")
        return bool(is_in_group(pod) and is_waiting and availability.is_lost(self.cache.node_of(pod)))

    async def _lift_gate(self, pod: Json) -> None:
        # With the uid, the patch fails on a successor of the same name. Another controller's gate stays.
        gates = [{"$patch": "delete", "name": names.GROUP_GATE}]
        patch = {"metadata": {"uid": pod["metadata"]["uid"]}, "spec": {"schedulingGates": gates}}
        path = PODS.path(*Key.of(pod))
        written = await self.kubernetes.request(
            "PATCH", path, patch, content_type="application/strategic-merge-patch+json"
        )
        self.cache.put(PODS, written)
