"""Gathers what the installation, a namespace and the nodes contribute to new pods."""

from dataclasses import dataclass, replace

from slicewise.api.model_pool import ModelPool
from slicewise.api.service import InferenceService
from slicewise.controller.runtime.available_gpus import AvailableGpus
from slicewise.controller.runtime.namespaces import NamespaceReader
from slicewise.policy.pods.environment import PodEnvironment


@dataclass(frozen=True)
class PodEnvironments:
    installation: PodEnvironment
    namespaces: NamespaceReader
    gpus: AvailableGpus

    async def of(self, resource: InferenceService | ModelPool) -> PodEnvironment:
        rules = await self.namespaces.rules(resource.metadata.namespace)
        if resource.status.observed_generation != resource.metadata.generation:
            # A revision keeps the device that it is given now, so that must not go by the nodes of the last tick.
            self.gpus.refresh()
        # Whoever may write a service must not gain the host's IPC namespace by that.
        offers = [each for each in self.gpus.to(resource.spec.pod) if rules.is_privileged or not each.needs_host_ipc]
        return replace(self.installation, namespace=rules, offers=offers)
