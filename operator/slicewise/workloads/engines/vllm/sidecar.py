"""Builds the container of Slicewise's own image that fetches the weights for vLLM, and speaks for it to the operator.

It is an init container that keeps running. So vLLM starts once the weights are there, and stops before the sidecar.
"""

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.policy.pods.vllm import given_flags
from slicewise.workloads import base_pod, storage
from slicewise.workloads.engines.profile import EngineConfig
from slicewise.workloads.engines.vllm import limits, server
from slicewise_common import vllm_sidecar

# With one of these flags, the weights may take less of the GPU's memory than their files' size says.
_SHRINKING_FLAGS = ("quantization", "cpu-offload-gb", "offload-", "dtype", "load-format", "language-model-only")


def container(config: EngineConfig) -> Json:
    model = config.template.model
    flags = {
        "name": config.service_name,
        "host": "0.0.0.0",
        "port": names.MODEL_PORT,
        "vllm-host": server.POD_IP,
        "vllm-port": names.VLLM_PORT,
        "folder": server.SHARED_FOLDER,
        "task": model.task,
        "allow-pickle": model.allow_pickle,
        "trust-remote-code": model.trust_remote_code,
        "cache": model.cache and storage.CACHE_PATH,
        "cache-size": model.cache and model.cache.max_size,
        "compile-cache": server.compile_cache(config),
        "precision": config.server.precision,
        "gpus": config.template.gpus * config.template.nodes,
        "gpu-memory": _memory_to_fit(config),
        "max-num-batched-tokens": limits.max_batched_tokens(config),
        "measure": config.template.gpu and config.template.gpu.is_auto,
    }
    built = base_pod.container(names.MODEL_PORT, config.startup_seconds, vllm_sidecar.READY_PATH)
    del built["lifecycle"]
    # Prometheus scrapes every port that is named http.
    built["ports"] = [{"name": "state", "containerPort": names.MODEL_PORT}]
    for probe, path in (
        ("startupProbe", vllm_sidecar.PREPARED_PATH),
        ("readinessProbe", vllm_sidecar.READY_PATH),
        ("livenessProbe", vllm_sidecar.PREPARED_PATH),
    ):
        built[probe]["httpGet"] = {"path": path, "port": "state"}
    return built | {
        "command": ["slicewise-server"],
        "args": ["vllm-sidecar", config.model_uri, *base_pod.options(flags)],
        "env": [server.POD_IP_VARIABLE],
    }


def _memory_to_fit(config: EngineConfig) -> str | None:
    """The sidecar has no GPU to ask. Of the GPUs that the pod may get, the largest counts."""
    size = config.defaults.gpu_size
    given = given_flags(config.server.args)
    may_shrink = any(name.startswith(_SHRINKING_FLAGS) for name in given) or "-q" in (config.server.args or ())
    return f"{size.most_mib}Mi" if size and size.most_mib and not may_shrink else None
