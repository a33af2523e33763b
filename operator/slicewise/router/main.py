"""Runs the router for one namespace until SIGTERM."""

import asyncio
import gc
import os
import resource
import signal
import sys
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from slicewise.api import names
from slicewise.kube.client import INFERENCE_SERVICES, PODS, Kubernetes
from slicewise.kube.informer import Informer, MemoryStore
from slicewise.router.admission.certificates import Certificates
from slicewise.router.admission.failover_targets import FailoverTargets
from slicewise.router.admission.keys import ApiKeys
from slicewise.router.admission.pipeline import RequestPipeline
from slicewise.router.admission.table import RoutingTable
from slicewise.router.listening.local_routes import InternalPort
from slicewise.router.payload_log.logs import PAYLOAD_LOG_MEMORY_BYTES
from slicewise.router.replay.sampling.sample import SAMPLE_MEMORY_BYTES
from slicewise.router.server import RouterServer
from slicewise.router.telemetry.access_log import AccessLog
from slicewise_common import cgroup, limits

# The memory budget, the caches, the samples and the payload logs are sized for this limit, which the operator asks for.
# A namespace's quota or LimitRange can lower it.
_FULL_MEMORY_BYTES = 2**30
# Changes that come within this time of a rebuild of the routing table share the next one.
_REBUILD_SECONDS = 0.02


@dataclass(frozen=True)
class RouterOptions:
    namespace: str
    host: str | None
    port: int
    pod: str
    keys: dict[str, Path]
    access_log: bool
    internal_port: InternalPort | None = None
    certificates: dict[str, Path] = field(default_factory=dict)
    tls_port: int = names.ROUTER_TLS_PORT
    failover_secrets: dict[str, Path] = field(default_factory=dict)


def build_server(options: RouterOptions, stack: AsyncExitStack, access_log: AccessLog | None) -> RouterServer:
    tracing = None
    if os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
        from slicewise.router.telemetry.tracing import RouterTracing

        tracing = RouterTracing(options.namespace)
        stack.callback(tracing.close)
    scale = min(cgroup.memory_limit() / _FULL_MEMORY_BYTES, 1)
    table = RoutingTable(
        options.namespace,
        options.pod,
        cache_bytes=int(scale * names.MAX_CACHE_BYTES),
        sample_bytes=int(scale * SAMPLE_MEMORY_BYTES),
        payload_log_bytes=int(scale * PAYLOAD_LOG_MEMORY_BYTES),
        failover_targets=FailoverTargets(options.failover_secrets, options.host),
    )
    certificates = Certificates(options.certificates) if options.certificates else None
    pipeline = RequestPipeline(table, ApiKeys(options.keys), access_log, tracing, certificates)
    return RouterServer(pipeline, options.internal_port, budget_bytes=int(scale * limits.MEMORY_BUDGET_BYTES))


async def run(options: RouterOptions) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    with suppress(ValueError, OSError):  # Each request in flight takes two sockets.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    async with AsyncExitStack() as stack:
        access_log = AccessLog(sys.stdout.buffer) if options.access_log else None
        server = build_server(options, stack, access_log)
        kubernetes = await stack.enter_async_context(Kubernetes.connect())
        gc.freeze()  # Otherwise each full collection walks all that was imported, and stalls every request.
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(_watch(kubernetes, server))]
            if access_log:
                tasks.append(group.create_task(access_log.run()))
            async with server.serving(options.host, options.port, options.tls_port):
                await stop.wait()
            for task in tasks:
                task.cancel()


async def _watch(kubernetes: Kubernetes, server: RouterServer) -> None:
    namespace = server.table.namespace
    changed = asyncio.Event()
    services = MemoryStore(changed.set)
    pods = MemoryStore(changed.set)
    async with asyncio.TaskGroup() as group:
        group.create_task(Informer(kubernetes, INFERENCE_SERVICES, services, namespace).run())
        group.create_task(Informer(kubernetes, PODS, pods, namespace, selector=names.MANAGED).run())
        while await changed.wait():
            changed.clear()
            if services.synced and pods.synced:
                server.update(services.objects.values(), pods.objects.values())
                await asyncio.sleep(_REBUILD_SECONDS)
