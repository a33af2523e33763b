"""Gathers what the installation, a namespace and the nodes contribute to new pods."""

from dataclasses import dataclass, replace

from slicewise.api.template import Pod
from slicewise.controller.runtime.available_gpus import AvailableGpus
from slicewise.controller.runtime.namespaces import NamespaceReader
from slicewise.policy.pods.environment import PodEnvironment


@dataclass(frozen=True)
class PodEnvironments:
    installation: PodEnvironment
    namespaces: NamespaceReader
    gpus: AvailableGpus

    async def of(self, namespace: str, pod: Pod | None) -> PodEnvironment:
        rules = await self.namespaces.rules(namespace)
        # Whoever may write a service must not gain the host's IPC namespace by that.
        offers = [each for each in self.gpus.to(pod) if rules.is_privileged or not each.needs_host_ipc]
        return replace(self.installation, namespace=rules, offers=offers)
