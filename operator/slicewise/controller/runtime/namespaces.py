"""Reads the rules that each namespace has for its pods: quotas, LimitRanges and OpenShift's range of user ids."""

import logging
from collections.abc import MutableMapping
from dataclasses import replace

from cachetools import TTLCache

from slicewise.api.service import Key
from slicewise.controller.runtime.cache import ClusterCache
from slicewise.kube.client import NAMESPACES, ApiError, Kubernetes
from slicewise.policy.pods.quotas import NamespaceRules

log = logging.getLogger(__name__)

_OPENSHIFT_IDS = "openshift.io/sa.scc.uid-range"
# OpenShift annotates a namespace once, just after it is made, so an answer can be kept for a while.
_REREAD_SECONDS = 60
_MAX_CACHED_NAMESPACES = 10_000


class NamespaceReader:
    """Namespaces are read one by one, since watching them would take a right over the whole cluster."""

    def __init__(self, kubernetes: Kubernetes, cache: ClusterCache) -> None:
        self._kubernetes = kubernetes
        self._cache = cache
        self._assigns_ids: MutableMapping[str, bool] = TTLCache(_MAX_CACHED_NAMESPACES, _REREAD_SECONDS)

    async def rules(self, namespace: str) -> NamespaceRules:
        assigns_ids = self._assigns_ids.get(namespace)
        if assigns_ids is None:
            assigns_ids = self._assigns_ids[namespace] = await self._has_id_range(namespace)
        return replace(self._cache.quotas(namespace), assigns_ids=assigns_ids)

    async def _has_id_range(self, namespace: str) -> bool:
        try:
            body = await self._kubernetes.get(NAMESPACES, Key("", namespace))
        except ApiError as error:
            log.warning("cannot read the namespace %s: %s", namespace, error)
            return False
        return body is not None and _OPENSHIFT_IDS in body["metadata"].get("annotations", {})
