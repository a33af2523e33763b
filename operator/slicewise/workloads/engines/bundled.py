"""The profile of Slicewise's own model server, which is the default engine."""

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.template import DEFAULT_FEATURE_CACHE_SIZE, Batching
from slicewise.workloads import base_pod, pins, storage
from slicewise.workloads.engines.profile import LEADER_ADDRESS, WORKER_INDEX, EngineConfig, EngineProfile


def _container(config: EngineConfig) -> Json:
    template = config.template
    model = template.model
    server = config.server
    batching = server.batching or Batching()
    flags = {
        "name": config.service_name,
        "host": "0.0.0.0",
        "port": names.MODEL_PORT,
        "device": "cuda" if template.gpu else "cpu",
        "task": model.task,
        "handler": model.handler,
        "requirements": model.requirements,
        "max-batch-size": batching.max_size,
        "max-batch-wait": batching.max_wait,
        "feature-cache": server.feature_cache and (server.feature_cache.max_size or DEFAULT_FEATURE_CACHE_SIZE),
        "engine": server.engine,
        "precision": server.precision,
        "compile": server.compile,
        "measure": template.gpu and template.gpu.is_auto,
        "allow-pickle": model.allow_pickle,
        "trust-remote-code": model.trust_remote_code,
        "cache": model.cache and storage.CACHE_PATH,
        "cache-size": model.cache and model.cache.max_size,
        "gpus": template.gpus if template.gpus > 1 and not model.handler else None,
        "nodes": template.nodes if template.nodes > 1 else None,
        "node-rank": config.is_worker and WORKER_INDEX,
        "leader": config.is_worker and LEADER_ADDRESS,
        "parallelism": server.parallelism,
    }
    command = {"command": ["slicewise-server"], "args": ["serve", config.model_uri, *base_pod.options(flags)]}
    return base_pod.container(names.MODEL_PORT, config.startup_seconds) | command


def _environment(config: EngineConfig) -> dict[str, str]:
    # The router decides which requests are traced, so the server starts no trace of its own.
    tracing = base_pod.tracing_environment(config.revision.tracing_endpoint, ratio=0)
    return tracing | config.share_environment | (pins.ENVIRONMENT if config.revision.pin else {})


PROFILE = EngineProfile(
    matches=lambda _: True,
    container=_container,
    environment=_environment,
    pod_labels={},
    pod_annotations=lambda _: base_pod.scrape_annotations(names.MODEL_PORT),
    reads_pin_file=True,
    needs_shared_memory=False,
    needs_root_group=False,
)
