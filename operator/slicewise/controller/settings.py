"""The operator's settings, which the chart passes as flags."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from slicewise.api.service import Key
from slicewise.api.status import PodDefaults
from slicewise.clients.prometheus import PrometheusAccess
from slicewise.policy.pods.environment import PodEnvironment
from slicewise.policy.pods.vllm import VllmImages
from slicewise.workloads.router import RouterSettings


@dataclass(frozen=True)
class OperatorSettings:
    namespace: str
    host: str | None
    port: int
    server_image: str
    prometheus_url: str
    prometheus_access: PrometheusAccess
    scrape_seconds: float
    router: RouterSettings
    mig_config_map: Key | None
    """MIG Manager's ConfigMap. It is set only if the operator may change nodes."""
    watched: Sequence[str] = ()
    """The namespaces to serve. If it is empty, all are served."""
    dcgm_namespaces: Sequence[str] = ()
    """The namespaces in which a DCGM exporter is trusted. If it is empty, every exporter is."""
    pod_defaults: PodDefaults | None = None
    vllm_images: VllmImages = field(default_factory=VllmImages)
    webhook_folder: Path | None = None
    """Where the Secret with the URLs of the webhooks for verdicts is mounted."""

    @property
    def pod_environment(self) -> PodEnvironment:
        return PodEnvironment(
            self.server_image, self.router.tracing_endpoint, self.pod_defaults, vllm_images=self.vllm_images
        )
