"""The `slicewise-server` command."""

import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

import durationpy
import typer

from slicewise_server.errors import LoadError
from slicewise_server.settings import Device, Parallelism, Precision, Settings, TaskName

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def main() -> None:
    """The Slicewise model server."""


def _seconds(text: str) -> float:
    try:
        return durationpy.from_str(text).total_seconds()
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a duration such as 500ms or 2s") from None


def _duration(meaning: str) -> Any:
    return typer.Option(parser=_seconds, metavar="DURATION", help=meaning)


def _switch(flag: str, meaning: str) -> Any:
    return typer.Option(flag, help=meaning)


@app.command()
def serve(
    uri: Annotated[str, typer.Argument(help="hf://org/name[@revision], s3://, gs://, https://, file:// or a path.")],
    name: Annotated[str, typer.Option(help="The model's name in the routes.")] = "model",
    host: Annotated[str, typer.Option(help="0.0.0.0 listens on every address, IPv6 too.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="For both HTTP and gRPC.")] = 8080,
    task: Annotated[
        str | None, typer.Option(help=f"{', '.join(TaskName)}, or a pipeline's name. By default, read from the model.")
    ] = None,
    handler: Annotated[str | None, typer.Option(help="Your own class, as in handler.py:Model.")] = None,
    allow_pickle: Annotated[bool, _switch("--allow-pickle", "Load pickled weights, which can run code.")] = False,
    trust_remote_code: Annotated[bool, _switch("--trust-remote-code", "Run the model repository's code.")] = False,
    cache: Annotated[Path | None, typer.Option(help="A folder for downloads, which servers may share.")] = None,
    stall_timeout: Annotated[float | None, _duration("How long a download may be silent. Default 30s.")] = None,
    device: Annotated[Device, typer.Option(help="auto takes a GPU if there is one; cuda insists.")] = Device.AUTO,
    precision: Annotated[Precision | None, typer.Option(help="By default, as the weights are stored.")] = None,
    compiles: Annotated[bool, _switch("--compile", "Use torch.compile, and CUDA graphs on a GPU.")] = False,
    gpus: Annotated[int, typer.Option(min=1, help="For a language model; on the CPU, processes.")] = 1,
    parallelism: Annotated[Parallelism, typer.Option(help="How it is spread over them.")] = Parallelism.TENSOR,
    cache_tokens: Annotated[int | None, typer.Option(min=32, help="A smaller KV cache than memory allows.")] = None,
    measure: Annotated[bool, _switch("--measure", "Time a sample request at start-up, to choose a GPU by.")] = False,
    max_batch_size: Annotated[int, typer.Option(min=1, help="The most rows in a batch.")] = Settings.max_batch_size,
    max_batch_wait: Annotated[float | None, _duration("The longest wait for a batch to fill. Default 2ms.")] = None,
    slo_latency: Annotated[float | None, _duration("The latency objective, which bounds a batch's time.")] = None,
) -> None:
    """Serve one model over the Open Inference Protocol, KServe v1 and OpenAI's API."""
    if task and handler:
        raise typer.BadParameter("give --task or --handler, not both")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("slicewise_server").setLevel(logging.INFO)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        import uvloop

        from slicewise_server.model import Model
        from slicewise_server.server import serve_until_signalled, start_tracing
    except ModuleNotFoundError as error:
        _exit(f"{error.name} is not installed; install Slicewise with its server extra")
    settings = Settings(
        uri,
        name,
        task=task,
        handler=handler,
        allow_pickle=allow_pickle,
        trust_remote_code=trust_remote_code,
        cache=cache,
        stall_timeout=stall_timeout or Settings.stall_timeout,
        device=device,
        precision=precision,
        compile=compiles,
        gpus=gpus,
        parallelism=parallelism,
        cache_tokens=cache_tokens,
        measure=measure,
        max_batch_size=max_batch_size,
        max_batch_wait=Settings.max_batch_wait if max_batch_wait is None else max_batch_wait,
        latency_objective=slo_latency,
    )
    try:
        tracing = start_tracing()
        try:
            uvloop.run(serve_until_signalled(Model(settings), None if host == "0.0.0.0" else host, port, tracing))
        finally:
            if tracing:
                tracing.close()
    except LoadError as error:
        _exit(str(error))
    _exit()


def _exit(error: str | None = None) -> NoReturn:
    """Ends at once: a download or a stuck batch may still hold a thread, and the error must end the log."""
    logging.disable()
    if error:
        print(error, file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1 if error else 0)
