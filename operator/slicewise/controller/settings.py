"""What the chart tells the operator."""

from dataclasses import dataclass

from slicewise.manifests.router import RouterSettings


@dataclass(frozen=True)
class Settings:
    namespace: str
    host: str | None
    port: int
    server_image: str
    prometheus_url: str
    scrape_seconds: float
    router: RouterSettings
