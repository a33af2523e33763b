"""The server's life: listen, load, serve, and on SIGTERM answer what has been accepted."""

import asyncio
import logging
import signal

from aiohttp import web

from slicewise_server.errors import LoadError
from slicewise_server.model import Model
from slicewise_server.protocols.rest import Routes
from slicewise_server.settings import Settings

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 60


async def serve(settings: Settings, host: str | None, port: int) -> None:
    model, stop = Model(settings), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    runner = web.AppRunner(
        Routes(model).application(), access_log=None, handler_cancellation=True, shutdown_timeout=_DRAIN_SECONDS
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=1024).start()
    except OSError as error:
        raise LoadError(f"cannot listen on port {port}: {error.strerror}") from error
    log.info("listening on %s:%d", host or "*", port)

    serving = asyncio.create_task(model.serve())
    serving.add_done_callback(lambda _: stop.set())
    await stop.wait()
    await runner.cleanup()
    if not serving.cancel():
        serving.result()
