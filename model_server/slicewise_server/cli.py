"""The `slicewise-server` command."""

import logging
import os
import sys
from typing import Annotated, NoReturn

import durationpy
import typer

from slicewise_server.errors import LoadError
from slicewise_server.settings import Device, Settings, TaskName

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """The Slicewise model server."""


def _seconds(text: str) -> float:
    try:
        return durationpy.from_str(text).total_seconds()
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a duration such as 500ms or 2s") from None


@app.command()
def serve(
    uri: Annotated[str, typer.Argument(help="hf://org/name, with an optional @revision; file:///path; or a folder.")],
    name: Annotated[str, typer.Option(help="The model's name in the routes.")] = "model",
    host: Annotated[str, typer.Option(help="0.0.0.0 listens on every address, IPv6 too.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8080,
    task: Annotated[TaskName | None, typer.Option(help="By default, read from the model.")] = None,
    handler: Annotated[str | None, typer.Option(help="Your own class, as in handler.py:Model.")] = None,
    device: Annotated[Device, typer.Option(help="auto takes a GPU if there is one; cuda insists.")] = Device.AUTO,
    max_batch_size: Annotated[int, typer.Option(min=1, help="The most rows in a batch.")] = Settings.max_batch_size,
    max_batch_wait: Annotated[
        float, typer.Option(parser=_seconds, metavar="DURATION", help="The longest wait for a batch to fill.")
    ] = "2ms",  # type: ignore[assignment]
) -> None:
    """Serve one model over the Open Inference Protocol."""
    if task and handler:
        raise typer.BadParameter("give --task or --handler, not both")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("slicewise_server").setLevel(logging.INFO)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        import uvloop
        from prometheus_client import disable_created_metrics

        from slicewise_server import server
    except ModuleNotFoundError as error:
        _exit(f"{error.name} is not installed; install Slicewise with its server extra")
    disable_created_metrics()  # type: ignore[no-untyped-call]
    settings = Settings(uri, name, task, handler, device, max_batch_size, max_batch_wait)
    try:
        uvloop.run(server.serve(settings, None if host == "0.0.0.0" else host, port))
    except LoadError as error:
        _exit(str(error))
    _exit()


def _exit(error: str | None = None) -> NoReturn:
    """Ends at once: a download or a stuck batch may still hold a thread, and the error must end the log."""
    if error:
        print(error, file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1 if error else 0)
