"""Builds vLLM's container. The settings that depend on the model's files come from the sidecar, through --config."""

import hashlib

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.policy.pods.vllm import RUNNERS, given_flags
from slicewise.workloads import base_pod, storage
from slicewise.workloads.engines.profile import LEADER_ADDRESS, WORKER_INDEX, EngineConfig
from slicewise.workloads.engines.vllm import limits
from slicewise_common import vllm_sidecar
from slicewise_common.limits import MAX_TIMEOUT_SECONDS

SHARED_FOLDER = f"{storage.SCRATCH_PATH}/vllm"
"""The sidecar writes vLLM's configuration here."""
# 0.0.0.0 would not do in an IPv6 cluster, nor :: on a node without IPv6.
POD_IP = "$(SLICEWISE_POD_IP)"
POD_IP_VARIABLE = {"name": "SLICEWISE_POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
# By default the CPU build takes nearly all of the node's memory. This holds 19,000 tokens of Qwen2.5-7B.
_CPU_KV_CACHE_BYTES = 2**30
# vLLM sets this many adapters' worth of GPU memory aside, at this rank: 4% of the weights of an 8B model.
_LORAS_PER_BATCH = 4
_MAX_LORA_RANK = 32
# These stay in the host's memory. Any further adapter is read from its files when it is asked for.
_LORAS_IN_MEMORY = 16
# vLLM fetches from any host unless it is given a list. It lowers the case of a URL's host, so this one matches none.
_NO_DOMAIN = "NONE"
# This is OpenAI's limit for `n`. vLLM's own lets one request start 16,384 sequences.
_MAX_CHOICES = 128
# vLLM would close an idle connection after 5 s, perhaps just as a router sends a request on it.
_KEEP_ALIVE_SECONDS = 3600
# vLLM waits for its engine with a 32-bit count of milliseconds.
_MAX_ENGINE_READY_SECONDS = 2**31 // 1000


def container(config: EngineConfig) -> Json:
    built = base_pod.container(names.VLLM_PORT, config.startup_seconds, readiness_path="/health")
    # Only the sidecar can tell a busy vLLM from one that hangs, or that has other weights than its revision's.
    built["livenessProbe"]["httpGet"] = {"path": vllm_sidecar.VLLM_LIVE_PATH, "port": names.MODEL_PORT}
    own = ["--config", f"{SHARED_FOLDER}/{vllm_sidecar.CONFIG_FILE}", *base_pod.options(_flags(config))]
    return built | {"command": ["vllm", "serve"], "args": [*own, *(config.server.args or ())], "env": [POD_IP_VARIABLE]}


def environment(config: EngineConfig) -> dict[str, str]:
    variables = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        # vLLM's processes talk to each other without authentication, so they stay off the pod's address.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0",
        "VLLM_MAX_N_SEQUENCES": str(_MAX_CHOICES),
        "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": str(_KEEP_ALIVE_SECONDS),
        "VLLM_ENGINE_READY_TIMEOUT_S": str(min(config.startup_seconds, _MAX_ENGINE_READY_SECONDS)),
        # Python finds the sidecar's sitecustomize.py here, which puts the cause of a crash into that file.
        "PYTHONPATH": SHARED_FOLDER,
        "SLICEWISE_TERMINATION_LOG": "/dev/termination-log",
    }
    if config.template.nodes > 1:  # A NetworkPolicy fences them instead.
        variables["VLLM_HOST_IP"] = POD_IP
        del variables["GLOO_SOCKET_IFNAME"]
    if folder := compile_cache(config):
        variables["VLLM_CACHE_ROOT"] = folder
    if config.template.gpu is None:
        # Every pod on a node would otherwise bind its threads to the same cores.
        variables["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    return variables


def compile_cache(config: EngineConfig) -> str | None:
    """Returns an entry of model.cache, which is evicted like any other once no pod uses it."""
    model = config.template.model
    if model.cache is None:
        return None
    digest = hashlib.sha256(f"{config.revision.image} {model.uri}".encode()).hexdigest()
    return f"{storage.CACHE_PATH}/converted/vllm-{digest[:16]}"


def _flags(config: EngineConfig) -> dict[str, object]:
    template = config.template
    server = config.server
    runner = RUNNERS.get(template.model.task, RUNNERS[None])
    gpus = max(template.gpus, 1)
    is_pipelined = server.parallelism == "pipeline"
    return {
        "served-model-name": config.service_name,
        "host": POD_IP,
        "port": names.VLLM_PORT,
        "runner": runner.name,
        "convert": runner.convert,
        "trust-remote-code": template.model.trust_remote_code,
        "dtype": _DTYPES.get(server.precision or ""),
        "enforce-eager": server.compile is False,
        "tensor-parallel-size": 1 if is_pipelined else gpus,
        "pipeline-parallel-size": template.nodes * (gpus if is_pipelined else 1),
        "distributed-executor-backend": "mp" if gpus * template.nodes > 1 else None,
        **_group_flags(config),
        "gpu-memory-utilization": template.gpu and limits.memory_utilization(config),
        "kv-cache-memory-bytes": None if template.gpu else _CPU_KV_CACHE_BYTES,
        "max-model-len": "auto",
        "max-num-seqs": limits.max_sequences(config),
        "max-num-queued-reqs": limits.max_queued(config),
        **_lora_flags(config),
        "shutdown-timeout": MAX_TIMEOUT_SECONDS,
        "enable-prompt-tokens-details": True,
        "allowed-media-domains": _NO_DOMAIN,
        "disable-uvicorn-access-log": True,
        "disable-fastapi-docs": True,
    }


def _group_flags(config: EngineConfig) -> dict[str, object]:
    if config.template.nodes == 1:
        return {}
    return {
        "nnodes": config.template.nodes,
        "node-rank": WORKER_INDEX,
        "master-addr": LEADER_ADDRESS,
        "headless": config.is_worker,
    }


def _lora_flags(config: EngineConfig) -> dict[str, object]:
    """The sidecar enables LoRA, for the models that are known to have it."""
    given = given_flags(config.server.args)
    is_fp32 = given.get("dtype", _DTYPES.get(config.server.precision or "")) in ("float", "float32")
    # vLLM's LoRA kernels take only 16-bit numbers, and only a group's leader would have an adapter's files.
    if (config.template.gpu and is_fp32) or config.template.nodes > 1:
        return {"no-enable-lora": True}
    return {
        "max-loras": _LORAS_PER_BATCH,
        "max-lora-rank": _MAX_LORA_RANK,
        # It must be at least --max-loras, which is its default.
        "max-cpu-loras": None if "max-loras" in given else _LORAS_IN_MEMORY,
    }
