"""Builds a ModelPool's Deployment, and the ConfigMaps that list its members.

A pod mounts its pool's key, which may not exist yet. So the list changes no pod template, and reaches a new pod while
the operator is away.
"""

import json
import zlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from slicewise.api import names
from slicewise.api.model_pool import ModelPool, ModelPoolPods, ModelPoolSpec
from slicewise.api.schema import Json
from slicewise.api.service import reference
from slicewise.policy.model_pools.pods import as_revision
from slicewise.workloads import adapters, base_pod, model_pod, pins, storage
from slicewise.workloads.deployment import build_deployment
from slicewise.workloads.engines import bundled
from slicewise.workloads.engines.profile import EngineConfig
from slicewise_common.adapters import CLAIMS_VARIABLE

_VOLUME = "slicewise-members"
_FOLDER = "/mnt/slicewise/members"
_FILE = "members.json"
# These are named as those of the adapters are, and for the same reasons.
CONFIG_MAPS = tuple(f"slicewise-members-{number}" for number in range(16))


def config_map_name(pool_name: str) -> str:
    return CONFIG_MAPS[zlib.crc32(pool_name.encode()) % len(CONFIG_MAPS)]


def config_map(account: Json, name: str, lists: Mapping[str, str]) -> Json:
    return pins.shared_config_map(account, name, names.MEMBERS_COMPONENT, lists)


def deployment(pool: ModelPool, pods: ModelPoolPods, replicas: int) -> Json:
    name = pool.metadata.name
    revision = as_revision(pool, pods)
    # The revision's label lets a GPUPool move these pods as it does any others of ours.
    selector = {names.MODEL_POOL_LABEL: name, names.REVISION_LABEL: revision.name}
    engine = replace(bundled.PROFILE, container=partial(_container, pool.spec), environment=_environment)
    template = model_pod.on_engine(engine, name, revision, selector)
    source = {"name": config_map_name(name), "optional": True, "items": [{"key": name, "path": _FILE}]}
    template["spec"]["volumes"].append({"name": _VOLUME, "configMap": source})
    template["spec"]["containers"][0]["volumeMounts"].append({"name": _VOLUME, "mountPath": _FOLDER, "readOnly": True})
    metadata = {
        "name": revision.name,
        "namespace": pool.metadata.namespace,
        "labels": selector | model_pod.MANAGED_LABELS,
        "ownerReferences": [reference(name, pool.metadata.uid, names.MODEL_POOL_KIND) | {"controller": True}],
    }
    manifest = build_deployment(metadata, replicas=replicas, selector=selector, template=template)
    # On a full cluster, an old pod must give up its GPU first. The only pod never does.
    update = {"maxSurge": 1, "maxUnavailable": int(replicas > 1)}
    manifest["spec"]["strategy"] = {"type": "RollingUpdate", "rollingUpdate": update}
    return manifest


def _container(spec: ModelPoolSpec, config: EngineConfig) -> Json:
    flags = {
        "name": config.service_name,
        "host": "0.0.0.0",
        "port": names.MODEL_PORT,
        "device": "cuda" if spec.gpu else "cpu",
        "memory": spec.memory,
        "host-memory": spec.host_memory,
        "allow-code": spec.allow_code,
        "cache": spec.cache and storage.CACHE_PATH,
        "cache-size": spec.cache and spec.cache.max_size,
        "folder": f"{storage.SCRATCH_PATH}/pool",
    }
    command = {"command": ["slicewise-server"], "args": ["pool", f"{_FOLDER}/{_FILE}", *base_pod.options(flags)]}
    return base_pod.container(names.MODEL_PORT, config.startup_seconds) | command


def _environment(config: EngineConfig) -> dict[str, str]:
    claims = adapters.mounted_claims(config.template)
    return bundled.PROFILE.environment(config) | ({CLAIMS_VARIABLE: json.dumps(claims)} if claims else {})
