"""The profile of an engine whose image and command the user supplies."""

from urllib.parse import unquote

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.workloads import base_pod, storage
from slicewise.workloads.engines.profile import EngineConfig, EngineProfile
from slicewise_common.limits import MAX_TIMEOUT_SECONDS

# vLLM and Triton listen on this port. vLLM, SGLang and llama.cpp answer on this path.
_DEFAULT_PORT = 8000
_DEFAULT_READINESS_PATH = "/health"
# A busy engine may fail its readiness probe. It then gets no new request, and none that it has can take this long.
# The operator ends most hangs sooner, since it knows the service's own timeout; see policy/pods/hangs.py.
_LIVENESS_SECONDS = MAX_TIMEOUT_SECONDS + 30


def _container(config: EngineConfig) -> Json:
    server = config.server
    container = base_pod.container(
        port=server.port or _DEFAULT_PORT,
        startup_seconds=config.startup_seconds,
        readiness_path=server.readiness_path or _DEFAULT_READINESS_PATH,
    )
    del container["securityContext"]["readOnlyRootFilesystem"]
    liveness = container.pop("livenessProbe")
    if config.defaults.engine_liveness:
        container["livenessProbe"] = liveness | {
            "httpGet": container["readinessProbe"]["httpGet"],
            "failureThreshold": _LIVENESS_SECONDS // liveness["periodSeconds"],
        }
    if server.command:
        container["command"] = server.command
    if server.args:
        container["args"] = server.args
    return container


def _environment(config: EngineConfig) -> dict[str, str]:
    """Names the model as other engines expect it, for $(MODEL) and the like in their arguments."""
    model = config.model_uri
    revision = ""
    if model.startswith("hf://"):
        model, _, revision = model.removeprefix("hf://").partition("@")
    elif model.startswith("file://"):
        model = unquote(model.removeprefix("file://"))
    cache = {"HF_HUB_CACHE": f"{storage.CACHE_PATH}/huggingface"} if config.template.model.cache else {}
    named = {"MODEL": model, "MODEL_REVISION": revision or "main", "MODEL_NAME": config.service_name}
    return named | cache | config.share_environment


PROFILE = EngineProfile(
    matches=lambda server: server.is_custom,
    container=_container,
    environment=_environment,
    pod_labels={names.CUSTOM_ENGINE_LABEL: "true"},
    pod_annotations=lambda _: {},
    reads_pin_file=False,
    needs_shared_memory=True,
    # vLLM's image, like those made for OpenShift, lets any user write who is in group 0.
    needs_root_group=True,
)
