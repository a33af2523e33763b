"""`slicewise operator` and `slicewise router`. The Helm chart starts the operator, which starts the routers."""

import json
import logging
import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any

import typer

from slicewise.api import names
from slicewise.cli import options

Host = Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 is every address, IPv6 too.")]


def _json(meaning: str) -> Any:
    return typer.Option(parser=json.loads, metavar="JSON", help=meaning)


def _bind_address(host: str) -> str | None:
    return None if host == "0.0.0.0" else host


def _run(program: Coroutine[Any, Any, None]) -> None:
    import uvloop

    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s %(message)s")
    logging.getLogger("slicewise").setLevel(logging.INFO)
    try:
        uvloop.run(program)
    except Exception as error:
        logging.getLogger(__name__).exception("stopping")
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        sys.exit(f"{type(error).__name__}: {error}")


def operator(
    server_image: Annotated[str, typer.Option(help="The model server's image, for new revisions.")],
    router_image: Annotated[str, typer.Option(help="The routers' image.")],
    prometheus_url: Annotated[str, typer.Option(help="The Prometheus that scrapes the routers.")],
    prometheus_token_file: Annotated[Path | None, typer.Option(help="A bearer token for Prometheus.")] = None,
    prometheus_ca_file: Annotated[Path | None, typer.Option(help="The CA bundle for Prometheus.")] = None,
    prometheus_tenant: Annotated[str | None, typer.Option(help="The tenant, for Mimir or Thanos.")] = None,
    prometheus_tenant_header: Annotated[str, typer.Option(help="The tenant's header.")] = "X-Scope-OrgID",
    scrape_interval: Annotated[float, options.duration("How often Prometheus scrapes the routers.")] = "30s",  # type: ignore[assignment]
    namespace: Annotated[str, typer.Option(help="The namespace of the leader Lease.")] = "slicewise-system",
    router_replicas: Annotated[int, typer.Option(min=1, help="The minimum router pods per namespace.")] = 2,
    router_max_replicas: Annotated[int, typer.Option(min=1, help="The maximum router pods per namespace.")] = 10,
    router_port: Annotated[int, typer.Option(min=1, max=65533, help="The port of each router's Service.")] = 80,
    router_resources: Annotated[Any, _json("The routers' requests and limits.")] = None,
    router_access_log: Annotated[bool, typer.Option(help="Have routers log each request.")] = True,
    network_policy: Annotated[Any, _json("Create NetworkPolicies that admit only these peers.")] = None,
    public_metrics: Annotated[bool, typer.Option("--public-metrics", help="Exempt metrics from the policies.")] = False,
    dcgm_namespace: Annotated[list[str] | None, typer.Option(help="Namespaces of DCGM exporters to trust.")] = None,
    tracing_endpoint: Annotated[str | None, typer.Option(help="An OTLP/HTTP collector for traces.")] = None,
    tracing_ratio: Annotated[float, typer.Option(min=0, max=1, help="The share of requests to trace.")] = 0.01,
    router_pull_secret: Annotated[list[str] | None, typer.Option(help="An imagePullSecret for the routers.")] = None,
    mig_config_map: Annotated[
        str | None, typer.Option(help="NAMESPACE/NAME of MIG Manager's ConfigMap, which GPUPools in mode Apply need.")
    ] = None,
    url_by_ip: Annotated[bool, typer.Option("--url-by-ip", help="Put an IP address in status.url.")] = False,
    host: Host = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port of /healthz and /metrics.")] = 8402,
    watch_namespace: Annotated[list[str] | None, typer.Option(help="Watch only these. May be repeated.")] = None,
    server_env: Annotated[Any, _json("Environment variables for new revisions.")] = None,
    server_pull_secret: Annotated[list[str] | None, typer.Option(help="An imagePullSecret for model pods.")] = None,
    vllm_image: Annotated[str | None, typer.Option(help="vLLM's image, for new revisions with a GPU.")] = None,
    vllm_cpu_image: Annotated[str | None, typer.Option(help="vLLM's image, for those without one.")] = None,
    webhook_folder: Annotated[Path | None, typer.Option(help="Where the webhooks' Secret is mounted.")] = None,
) -> None:
    """Run the operator."""
    from slicewise.api.service import Key
    from slicewise.api.status import PodDefaults
    from slicewise.clients.prometheus import PrometheusAccess
    from slicewise.controller import main
    from slicewise.controller.settings import OperatorSettings
    from slicewise.policy.pods.vllm import VllmImages
    from slicewise.workloads.network import NetworkSettings
    from slicewise.workloads.router import RouterSettings

    options.require("--scrape-interval", scrape_interval > 0, "must be above 0")
    options.require("--mig-config-map", not mig_config_map or mig_config_map.count("/") == 1, "must be NAMESPACE/NAME")
    routers = RouterSettings(
        router_image,
        replicas=router_replicas,
        max_replicas=router_max_replicas,
        service_port=router_port,
        url_by_ip=url_by_ip,
        pull_secrets=router_pull_secret or [],
        resources=router_resources,
        access_log=router_access_log,
        tracing_endpoint=tracing_endpoint,
        tracing_ratio=tracing_ratio,
        network=None if network_policy is None else NetworkSettings(network_policy, public_metrics),
    )
    access = PrometheusAccess(prometheus_token_file, prometheus_ca_file, prometheus_tenant, prometheus_tenant_header)
    config_map = Key(*mig_config_map.split("/")) if mig_config_map else None
    pinned = VllmImages()
    settings = OperatorSettings(
        namespace=namespace,
        host=_bind_address(host),
        port=port,
        server_image=server_image,
        prometheus_url=prometheus_url,
        prometheus_access=access,
        scrape_seconds=scrape_interval,
        router=routers,
        mig_config_map=config_map,
        watched=watch_namespace or (),
        dcgm_namespaces=dcgm_namespace or (),
        pod_defaults=PodDefaults(anti_affinity=True, env=server_env or {}, image_pull_secrets=server_pull_secret or []),
        vllm_images=VllmImages(vllm_image or pinned.gpu, vllm_cpu_image or pinned.cpu),
        webhook_folder=webhook_folder,
    )
    _run(main.run(settings))


def router(
    namespace: Annotated[str, typer.Option(help="The namespace whose models it routes to.")],
    host: Host = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port for both HTTP and gRPC.")] = names.ROUTER_PORT,
    pod: Annotated[str, typer.Option(envvar="POD_NAME", help="Its pod's name, to find its zone and peers.")] = "",
    keys: Annotated[list[str] | None, typer.Option(help="SECRET=FOLDER: where API keys are mounted.")] = None,
    tls: Annotated[list[str] | None, typer.Option(help="SECRET=FOLDER: where a certificate is mounted.")] = None,
    failover: Annotated[list[str] | None, typer.Option(help="SECRET=FOLDER: where another cluster's key is.")] = None,
    tls_port: Annotated[
        int, typer.Option(help="The port for TLS, which is open only with --tls.")
    ] = names.ROUTER_TLS_PORT,
    access_log: Annotated[bool, typer.Option(help="Print a line of JSON for each request.")] = True,
    internal_port: Annotated[int | None, typer.Option(help="Serve metrics and state only on this port.")] = None,
    public_metrics: Annotated[bool, typer.Option("--public-metrics", help="Serve metrics on both ports.")] = False,
) -> None:
    """Run one namespace's router."""
    from slicewise.router import main
    from slicewise.router.listening.local_routes import InternalPort

    folders = _mounted_secrets("--keys", keys or [])
    certificates = _mounted_secrets("--tls", tls or [])
    internal = InternalPort(internal_port, public_metrics) if internal_port else None
    address = _bind_address(host)
    remote_keys = _mounted_secrets("--failover", failover or [])
    settings = main.RouterOptions(
        namespace, address, port, pod, folders, access_log, internal, certificates, tls_port, remote_keys
    )
    _run(main.run(settings))


def _mounted_secrets(flag: str, values: list[str]) -> dict[str, Path]:
    options.require(flag, all("=" in each for each in values), "must be SECRET=FOLDER")
    return {secret: Path(folder) for secret, folder in (each.split("=", 1) for each in values)}
