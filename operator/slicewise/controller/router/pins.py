"""Copies each revision's pinned version of the weights from the statuses to the ConfigMap that model pods mount."""

from collections.abc import Sequence

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.service import Key
from slicewise.controller.router.routed_service import RoutedService
from slicewise.controller.runtime.cache import ClusterCache
from slicewise.controller.runtime.writer import Writer
from slicewise.kube.client import CONFIG_MAPS, PODS
from slicewise.workloads import pins


async def publish(cache: ClusterCache, writer: Writer, account: Json, services: Sequence[RoutedService]) -> None:
    with_own_pods = (revision for each in services for revision in each.revisions if not revision.model_pool)
    versions = {revision.name: revision.pinned for revision in with_own_pods if revision.pinned}
    live = cache.get(CONFIG_MAPS, Key(account["metadata"]["namespace"], names.PINS_NAME)) or {}
    await writer.ensure(pins.config_map(account, versions))
    changed = dict(versions.items() - live.get("data", {}).items())
    if not changed:
        return
    # A kubelet refreshes a pod's volumes about once a minute, but at once when the pod changes.
    for service in services:
        for pod in cache.concerning(PODS, Key(service.namespace, service.name)):
            version = changed.get(pod["metadata"]["labels"].get(names.REVISION_LABEL, ""))
            if version:
                await writer.set_pod_metadata(pod, "annotations", names.PIN_ANNOTATION, version)
