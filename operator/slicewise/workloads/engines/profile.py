"""What the builder of a model's pod needs to know about an engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from slicewise.api.schema import Json
from slicewise.api.status import PodDefaults, Revision
from slicewise.api.template import Server, Template
from slicewise_common.variables import GPU_MEMORY_VARIABLE

# LeaderWorkerSet gives these variables to each container of a group.
LEADER_ADDRESS = "$(LWS_LEADER_ADDRESS)"
WORKER_INDEX = "$(LWS_WORKER_INDEX)"


class EngineConfig(NamedTuple):
    """The settings from which an engine's container is built."""

    service_name: str
    revision: Revision
    template: Template
    server: Server
    defaults: PodDefaults
    model_uri: str
    """The model's URI as the pod sees it: a PVC has become a local path."""
    startup_seconds: int
    is_worker: bool = False
    """Whether the pod is in a group, and is not its leader."""

    @property
    def share_environment(self) -> dict[str, str]:
        """Tells an engine on a shared card how much of the memory is its own."""
        share = self.revision.device and self.revision.device.share
        return {GPU_MEMORY_VARIABLE: str(share.memory_mib)} if share and share.memory_mib else {}


@dataclass(frozen=True, kw_only=True)
class EngineProfile:
    """How one engine is run. Policy cannot import this, and reads `Template.runs_bundled_server` instead."""

    matches: Callable[[Server], bool]
    container: Callable[[EngineConfig], Json]
    """Builds the container's command, port, probes and security context."""
    environment: Callable[[EngineConfig], dict[str, str]]
    sidecar: Callable[[EngineConfig], Json] | None = None
    """Builds a container of Slicewise's own image that downloads the weights and the adapters for the engine."""
    pod_labels: Mapping[str, str]
    pod_annotations: Callable[[EngineConfig], Mapping[str, str]]
    reads_pin_file: bool
    """Whether the engine loads the version of the weights that the mounted pin file names."""
    needs_shared_memory: bool
    """Whether the engine needs a large /dev/shm even on one GPU."""
    needs_root_group: bool
    """Whether the engine writes to folders of its image that only group 0 may write."""
