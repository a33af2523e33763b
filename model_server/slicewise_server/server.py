"""The server's life: listen, load, serve, and when told to stop, answer what has been accepted."""

import asyncio
import gc
import logging
import secrets
import signal
import sys
import tempfile

from slicewise_server import limits
from slicewise_server.model import Model
from slicewise_server.protocols import v2_grpc
from slicewise_server.protocols.http.listener import listening
from slicewise_server.protocols.rest import Routes

log = logging.getLogger(__name__)


async def serve_until_signalled(model: Model, host: str | None, port: int) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    # Otherwise every full collection walks the millions of objects that torch and transformers are made of.
    model.when_ready = gc.freeze
    await serve(model, host, port, stop)


async def serve(model: Model, host: str | None, port: int, stop: asyncio.Event) -> None:
    name = f"slicewise-{secrets.token_hex(8)}"
    # Linux's abstract sockets need no writable folder, and leave nothing behind.
    grpc_socket = f"\0{name}" if sys.platform == "linux" else f"{tempfile.gettempdir()}/{name}"
    grpc_server = v2_grpc.create_server(model, grpc_socket)
    await grpc_server.start()
    serving = asyncio.create_task(model.serve())
    serving.add_done_callback(lambda _: stop.set())
    try:
        async with listening(Routes(model).handle, grpc_socket, host, port) as listener:
            log.info("listening on %s:%d", host or "*", port)
            await stop.wait()
            if serving.done():
                serving.result()
            await asyncio.gather(listener.drain(), grpc_server.stop(limits.DRAIN_SECONDS))
    finally:
        serving.cancel()
        await grpc_server.stop(None)
