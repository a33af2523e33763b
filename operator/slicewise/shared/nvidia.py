"""Names the labels with which NVIDIA's GPU Operator and GKE describe a node's GPUs, and those that configure MIG."""

PRODUCT = "nvidia.com/gpu.product"
COUNT = "nvidia.com/gpu.count"
MEMORY = "nvidia.com/gpu.memory"
DRIVER = "nvidia.com/cuda.driver-version.full"
STRATEGY = "nvidia.com/mig.strategy"
SHARING = "nvidia.com/gpu.sharing-strategy"
SHARING_STRATEGIES = "mps", "time-slicing"
SHARED_SUFFIX = "-SHARED"
# Feature discovery sets this only where nvidia.com/gpu stands for a slice.
SLICE_SIZE = "nvidia.com/gpu.slices.gi"
GKE_SHARING = "cloud.google.com/gke-gpu-sharing-strategy"
GKE_CLIENTS = "cloud.google.com/gke-max-shared-clients-per-gpu"
GKE_ACCELERATOR = "cloud.google.com/gke-accelerator"
GKE_PARTITION = "cloud.google.com/gke-gpu-partition-size"
GKE_POOL = "cloud.google.com/gke-nodepool"

CONFIG = "nvidia.com/mig.config"
CONFIG_STATE = "nvidia.com/mig.config.state"
CONFIG_KEY = "config.yaml"
ALL_DISABLED = "all-disabled"
MANAGER_PODS = "app=nvidia-mig-manager"
DEPLOY_PREFIX = "nvidia.com/gpu.deploy."
PAUSED = "paused-for-mig-change"

WHOLE_RESOURCE = "nvidia.com/gpu"
# The device plugin offers shares under this name if it is told to rename them.
SHARED_RESOURCE = "nvidia.com/gpu.shared"
REPLICAS = "nvidia.com/gpu.replicas"
SLICE_PREFIX = "nvidia.com/mig-"

DRA_DRIVER = "gpu.nvidia.com"
DRA_WHOLE_CLASS = "gpu.nvidia.com"
DRA_SLICE_CLASS = "mig.nvidia.com"


def slice_resource(profile: str) -> str:
    """Returns the resource under which the device plugin offers a MIG profile, with its `mixed` strategy."""
    return SLICE_PREFIX + profile.replace("+", ".")


def profile_named(text: str) -> str:
    """Returns the MIG profile in a resource's name or a part of a label, where a dot stands for a plus sign."""
    return text.removeprefix(SLICE_PREFIX).replace("gb.", "gb+")


def is_gpu(resource: str) -> bool:
    return resource == WHOLE_RESOURCE or resource.startswith(SLICE_PREFIX)
