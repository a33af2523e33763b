"""This module defines the command that serves the members of a ModelPool."""

import json
import logging
import os
import sys
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from slicewise_common.adapters import CLAIMS_VARIABLE
from slicewise_server.cli.options import CacheFolder, CacheSize, Device, Host, size, switch
from slicewise_server.cli.process import end, requiring_server_extra, start_logging
from slicewise_server.core.errors import LoadError
from slicewise_server.core.settings import DeviceKind, default_cache_folder
from slicewise_server.pool import restarts
from slicewise_server.pool.settings import PoolSettings
from slicewise_server.storage.cache import DEFAULT_BYTES


def pool(
    members: Annotated[Path, typer.Argument(help="A JSON list with revision, service and uri, which may change.")],
    name: Annotated[str, typer.Option(help="The pool's name in the metrics.")] = "pool",
    host: Host = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="For both HTTP and gRPC.")] = 8080,
    device: Device = DeviceKind.AUTO,
    memory: Annotated[
        int | None, typer.Option(parser=size, metavar="SIZE", help="For loaded models. By default what is free.")
    ] = None,
    host_memory: Annotated[
        int | None, typer.Option(parser=size, metavar="SIZE", help="For models that are evicted from the GPU.")
    ] = None,
    allow_code: Annotated[bool, switch("--allow-code", "Serve members with handlers, pickles or remote code.")] = False,
    cache: CacheFolder = None,
    cache_size: CacheSize = None,
    folder: Annotated[Path | None, typer.Option(help="Where to remember members that crash the server.")] = None,
) -> None:
    """Serve many models from one process, and load and evict them by demand."""
    start_logging()
    for name in ("serving", "engines.runtimes"):  # These would tell of every reload.
        logging.getLogger(f"slicewise_server.{name}").setLevel(logging.WARNING)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with requiring_server_extra():
        from slicewise_server.pool.server import import_libraries

        import_libraries()
    with nullcontext(folder) if folder else tempfile.TemporaryDirectory(prefix="slicewise-pool-") as place:
        settings = PoolSettings(
            members_file=members,
            folder=Path(place),
            cache=cache or default_cache_folder(),
            cache_size=cache_size or (None if cache else DEFAULT_BYTES),
            name=name,
            device=device,
            memory_bytes=memory,
            host_memory_bytes=host_memory,
            allow_code=allow_code,
            claims=json.loads(os.environ.get(CLAIMS_VARIABLE, "{}")),
        )
        settings.folder.mkdir(parents=True, exist_ok=True)
        serve = partial(_serve, settings, None if host == "0.0.0.0" else host, port)
        code = restarts.keep_running(serve, settings.folder)
    sys.exit(code)


def _serve(settings: PoolSettings, host: str | None, port: int) -> NoReturn:
    import uvloop

    from slicewise_server.pool.server import serve
    from slicewise_server.server import start_tracing

    try:
        tracing = start_tracing()
        needs_successor = uvloop.run(serve(settings, host, port, tracing))
    except LoadError as error:
        end(str(error))
    if tracing:
        tracing.close()
    os._exit(restarts.RESTART_EXIT_CODE if needs_successor else 0)
