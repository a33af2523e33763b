"""Well-known labels, annotations, ports, headers, paths and object names."""

GROUP = "slicewise.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "InferenceService"
PLURAL = "inferenceservices"
POOL_KIND = "GPUPool"
POOL_PLURAL = "gpupools"
MODEL_POOL_KIND = "ModelPool"
MODEL_POOL_PLURAL = "modelpools"

MANAGER = "slicewise"
MANAGED_BY_LABEL = "app.kubernetes.io/managed-by"
MANAGED = f"{MANAGED_BY_LABEL}={MANAGER}"
COMPONENT_LABEL = f"{GROUP}/component"
SERVICE_LABEL = f"{GROUP}/service"
REVISION_LABEL = f"{GROUP}/revision"
MODEL_POOL_LABEL = f"{GROUP}/model-pool"
GROUP_SIZE_LABEL = f"{GROUP}/group-size"
GROUP_GATE = f"{GROUP}/group"
CUSTOM_ENGINE_LABEL = f"{GROUP}/foreign-engine"
ENGINE_LABEL = f"{GROUP}/engine"
COMMAND_ANNOTATION = f"{GROUP}/command"
CHECKPOINT_ANNOTATION = f"{GROUP}/checkpoint"
EXAMPLES_ANNOTATION = f"{GROUP}/examples-grant"
MOVE_ANNOTATION = f"{GROUP}/move"
LOADED_ADAPTERS_ANNOTATION = f"{GROUP}/loaded-adapters"
ADAPTER_LIST_ANNOTATION = f"{GROUP}/adapter-list"
MEMBER_LIST_ANNOTATION = f"{GROUP}/member-list"
MAX_SEQUENCES_ANNOTATION = f"{GROUP}/max-sequences"
PIN_ANNOTATION = f"{GROUP}/weights"
INTERNAL_PORT_ANNOTATION = f"{GROUP}/internal-port"
REPLAY_RUN_ANNOTATION = f"{GROUP}/replay-run"
# These are set on nodes.
QUARANTINE_LABEL = f"{GROUP}/quarantined"
HEALTH_ANNOTATION = f"{GROUP}/health"
CONFIG_ANNOTATION = f"{GROUP}/mig-config"
GPUS_ANNOTATION = f"{GROUP}/gpus"
CHANGE_ANNOTATION = f"{GROUP}/reslice"
# A node that is being repartitioned gets this key as a taint, and as a label for pods that tolerate every taint.
RESLICING_KEY = f"{GROUP}/reslicing"
HOST_LABEL = "kubernetes.io/hostname"
ZONE_LABEL = "topology.kubernetes.io/zone"

MODEL_COMPONENT = "model"
# In a group, only the leader has the component above.
WORKER_COMPONENT = "worker"
MODEL_CONTAINER = "server"
SIDECAR_CONTAINER = "sidecar"
VLLM_ENGINE = "vllm"
ROUTER_COMPONENT = "router"
ROUTER_NAME = "slicewise-router"
REQUEST_FILE_COMPONENT = "request-file"
PAYLOAD_LOG_COMPONENT = "payload-log"
# These are small pods with a service's access to storage. They have the service's label, but serve no model.
STORAGE_COMPONENTS = (REQUEST_FILE_COMPONENT, PAYLOAD_LOG_COMPONENT)
PINS_COMPONENT = "weights"
ADAPTERS_COMPONENT = "adapters"
MEMBERS_COMPONENT = "members"
PINS_NAME = "slicewise-weights"

# The ports avoid 8080, because pods of the local cluster share the host's ports with a developer's other programs.
ROUTER_PORT = 8400
# A router serves its metrics and state on this port when a NetworkPolicy must keep clients away from them.
ROUTER_INTERNAL_PORT = 8403
ROUTER_TLS_PORT = 8404
MODEL_PORT = 8410
# In a vLLM pod, the sidecar has the port above.
VLLM_PORT = 8411

REVISION_HEADER = "Slicewise-Revision"
CACHE_HEADER = "Slicewise-Cache"
GATEWAY_HEADER = "Slicewise-Gateway"
FAILOVER_HEADER = "Slicewise-Failover"
SERVED_BY_HEADER = "Slicewise-Served-By"
GRANT_HEADER = "Slicewise-Grant"
USER_HEADER = "x-user-id"
REQUEST_ID_HEADER = "X-Request-Id"
STATE_PATH = "/slicewise/state"
BACKLOG_PATH = f"{STATE_PATH}/-/backlog"
JOURNAL_PATH = f"{STATE_PATH}/-/journal"
REPLAY_PATH = f"{STATE_PATH}/-/replay"
PAYLOAD_LOGS_PATH = f"{STATE_PATH}/-/payload-logs"
REQUEST_FILE_PATH = "/requests"
STORAGE_POD_HEALTH_PATH = "/healthz"
GRPC_SERVICE = "inference.GRPCInferenceService"

# The result caches of all services in one router share this much memory.
MAX_CACHE_BYTES = 256 * 2**20
