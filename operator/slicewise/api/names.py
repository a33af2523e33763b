"""Labels, ports, headers and object names."""

GROUP = "slicewise.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "InferenceService"
PLURAL = "inferenceservices"

MANAGER = "slicewise"
MANAGED_BY_LABEL = "app.kubernetes.io/managed-by"
MANAGED = f"{MANAGED_BY_LABEL}={MANAGER}"
COMPONENT_LABEL = f"{GROUP}/component"
SERVICE_LABEL = f"{GROUP}/service"
REVISION_LABEL = f"{GROUP}/revision"
COMMAND_ANNOTATION = f"{GROUP}/command"
ZONE_LABEL = "topology.kubernetes.io/zone"

MODEL_COMPONENT = "model"
MODEL_CONTAINER = "server"
ROUTER_COMPONENT = "router"
ROUTER_NAME = "slicewise-router"

# Not 8080: on the local cluster pods share the host's ports with whatever else a developer runs.
ROUTER_PORT = 8400
MODEL_PORT = 8410

REVISION_HEADER = "Slicewise-Revision"
OBJECTIVE_HEADER = "Slicewise-Objective"
TIMEOUT_HEADER = "Slicewise-Timeout"
CACHE_HEADER = "Slicewise-Cache"
GATEWAY_HEADER = "Slicewise-Gateway"
USER_HEADER = "x-user-id"
REQUEST_ID_HEADER = "X-Request-Id"
STATE_PATH = "/slicewise/state"
BACKLOG_PATH = f"{STATE_PATH}/-/backlog"
JOURNAL_PATH = f"{STATE_PATH}/-/journal"
GRPC_SERVICE = "inference.GRPCInferenceService"

MAX_TIMEOUT_SECONDS = 600
# For all caches of one router together.
MAX_CACHE_BYTES = 256 * 2**20

WHOLE_GPU_RESOURCE = "nvidia.com/gpu"
SLICE_RESOURCE_PREFIX = "nvidia.com/mig-"


def slice_resource(profile: str) -> str:
    """The resource under which NVIDIA's device plugin offers a MIG profile, with its `mixed` strategy."""
    return SLICE_RESOURCE_PREFIX + profile.replace("+", ".")
