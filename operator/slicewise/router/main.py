"""Wiring the router together, and running it until SIGTERM."""

import asyncio
import signal

from aiohttp import web
from kubernetes.aio import client
from prometheus_client import disable_created_metrics

from slicewise.api import names
from slicewise.api.credentials import load_credentials
from slicewise.router.meter import Meter
from slicewise.router.proxy import Proxy, open_session
from slicewise.router.routes import Routes
from slicewise.router.table import Table
from slicewise.router.watch import Watch


async def run(namespace: str, host: str | None, port: int) -> None:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    stop, changed = asyncio.Event(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    table, meter, synced = Table(), Meter(namespace), False

    async with client.ApiClient(await load_credentials()) as api, open_session() as session:
        scope, model_pods = f"namespaces/{namespace}", f"{names.COMPONENT_LABEL}={names.MODEL_COMPONENT}"
        services = Watch(api, f"/apis/{names.API_VERSION}/{scope}/{names.PLURAL}", "", changed.set)
        pods = Watch(api, f"/api/v1/{scope}/pods", model_pods, changed.set)

        async def rebuild() -> None:
            nonlocal synced
            while await changed.wait():
                changed.clear()
                table.rebuild(services.objects.values(), pods.objects.values())
                meter.follow(table.routes.values())
                synced = services.synced and pods.synced
                await asyncio.sleep(0.02)  # A burst of changes costs one rebuild.

        runner = web.AppRunner(
            Routes(table, meter, Proxy(session, meter), lambda: synced).application(),
            access_log=None,
            auto_decompress=False,
            handler_cancellation=True,
            shutdown_timeout=names.ROUTER_TIMEOUT_SECONDS,
        )
        await runner.setup()
        await web.TCPSite(runner, host, port, backlog=1024).start()
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in (services.run(), pods.run(), rebuild())]
            await stop.wait()
            await runner.cleanup()
            for task in tasks:
                task.cancel()
