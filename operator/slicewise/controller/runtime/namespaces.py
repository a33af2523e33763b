"""Reads the rules that each namespace has for its pods: quotas, LimitRanges, user ids and Pod Security."""

import logging
from collections.abc import MutableMapping
from dataclasses import replace

from cachetools import TTLCache

from slicewise.api.schema import Json
from slicewise.api.service import Key
from slicewise.controller.runtime.cache import ClusterCache
from slicewise.kube.client import NAMESPACES, ApiError, Kubernetes
from slicewise.policy.pods.quotas import NamespaceRules

log = logging.getLogger(__name__)

_OPENSHIFT_IDS = "openshift.io/sa.scc.uid-range"
_POD_SECURITY = "pod-security.kubernetes.io/enforce"
# OpenShift annotates a namespace once, just after it is made, so an answer can be kept for a while.
_REREAD_SECONDS = 60
_MAX_CACHED_NAMESPACES = 10_000


class NamespaceReader:
    """Namespaces are read one by one, since watching them would take a right over the whole cluster."""

    def __init__(self, kubernetes: Kubernetes, cache: ClusterCache) -> None:
        self._kubernetes = kubernetes
        self._cache = cache
        self._metadata: MutableMapping[str, Json] = TTLCache(_MAX_CACHED_NAMESPACES, _REREAD_SECONDS)

    async def rules(self, namespace: str) -> NamespaceRules:
        metadata = self._metadata.get(namespace)
        if metadata is None:
            metadata = self._metadata[namespace] = await self._read(namespace)
        return replace(
            self._cache.quotas(namespace),
            assigns_ids=_OPENSHIFT_IDS in metadata.get("annotations", {}),
            is_privileged=metadata.get("labels", {}).get(_POD_SECURITY) == "privileged",
        )

    async def _read(self, namespace: str) -> Json:
        try:
            body = await self._kubernetes.get(NAMESPACES, Key("", namespace))
        except ApiError as error:
            log.warning("cannot read the namespace %s: %s", namespace, error)
            return {}
        return {part: body["metadata"].get(part, {}) for part in ("labels", "annotations")} if body else {}
