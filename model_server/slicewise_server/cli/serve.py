"""This module defines the command that serves one model."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from slicewise_common.adapters import FILE_VARIABLE, AdapterEntry
from slicewise_common.variables import GROUP_PORT
from slicewise_server.cli.options import (
    AllowPickle,
    CacheFolder,
    CacheSize,
    Device,
    Host,
    TrustRemoteCode,
    Uri,
    duration,
    size,
    switch,
)
from slicewise_server.cli.process import end, requiring_server_extra, start_logging, termination_message
from slicewise_server.core.errors import FastPathCrashError, LoadError
from slicewise_server.core.settings import DeviceKind, EngineName, FastPath, ModelSettings, Parallelism, Precision
from slicewise_server.tasks.registry import TaskName

_CRASHED_FAST_PATHS = "SLICEWISE_CRASHED_FAST_PATHS"


def serve(
    uri: Uri,
    name: Annotated[str, typer.Option(help="The model's name in the routes.")] = "model",
    host: Host = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="For both HTTP and gRPC.")] = 8080,
    task: Annotated[
        str | None, typer.Option(help=f"{', '.join(TaskName)}, or a pipeline's name. By default, read from the model.")
    ] = None,
    handler: Annotated[str | None, typer.Option(help="Your own class, as in handler.py:Model.")] = None,
    requirements: Annotated[
        str | None, typer.Option(help="A pip requirements file beside the handler, installed into the cache.")
    ] = None,
    allow_pickle: AllowPickle = False,
    trust_remote_code: TrustRemoteCode = False,
    cache: CacheFolder = None,
    cache_size: CacheSize = None,
    pin_file: Annotated[
        Path | None,
        typer.Option(envvar="SLICEWISE_PIN_FILE", help="If this file exists, it names the only weights to serve."),
    ] = None,
    adapter: Annotated[
        list[str] | None, typer.Option(metavar="NAME=URI", help="A LoRA adapter, as MODEL:NAME. May be repeated.")
    ] = None,
    adapters_file: Annotated[
        Path | None,
        typer.Option(envvar=FILE_VARIABLE, help="A JSON list of adapters, with name and uri, that may change."),
    ] = None,
    stall_timeout: Annotated[float | None, duration("How long a download may be silent. Default 30s.")] = None,
    device: Device = DeviceKind.AUTO,
    precision: Annotated[Precision | None, typer.Option(help="By default, as the weights are stored.")] = None,
    compiles: Annotated[bool, switch("--compile", "Use torch.compile, and CUDA graphs on a GPU.")] = False,
    gpus: Annotated[int, typer.Option(min=1, help="For a language model; on the CPU, processes.")] = 1,
    nodes: Annotated[int, typer.Option(min=1, help="The servers that hold it together, each with --gpus.")] = 1,
    node_rank: Annotated[int, typer.Option(min=0, help="Which of them this is. Only 0, the leader, is called.")] = 0,
    leader: Annotated[str | None, typer.Option(help="For the others, the leader's --host or its name.")] = None,
    group_port: Annotated[int, typer.Option(min=1, max=65535, help="Where the leader listens for them.")] = GROUP_PORT,
    parallelism: Annotated[Parallelism, typer.Option(help="How it is spread over them.")] = Parallelism.TENSOR,
    cache_tokens: Annotated[int | None, typer.Option(min=32, help="A smaller KV cache than memory allows.")] = None,
    measure: Annotated[bool, switch("--measure", "Time a sample request at start-up, to choose a GPU by.")] = False,
    max_batch_size: Annotated[
        int | None, typer.Option(min=1, help="The most rows in a batch. By default 32, or what the KV cache holds.")
    ] = None,
    max_batch_wait: Annotated[float | None, duration("The longest wait for a batch to fill. Default 2ms.")] = None,
    feature_cache: Annotated[
        int | None, typer.Option(parser=size, metavar="SIZE", help="Keep this much of finished rows, as in 256Mi.")
    ] = None,
    slo_latency: Annotated[float | None, duration("The latency objective, which bounds a batch's time.")] = None,
    engine: Annotated[EngineName | None, typer.Option(help="By default torch, or what the files need.")] = None,
    disable_fast_path: Annotated[
        list[FastPath] | None,
        typer.Option(envvar="SLICEWISE_DISABLE_FAST_PATHS", help="Use the plain way on a GPU. May be repeated."),
    ] = None,
) -> None:
    """Serve one model over the Open Inference Protocol, KServe v1 and OpenAI's API."""
    if task and handler:
        raise typer.BadParameter("give --task or --handler, not both")
    if requirements and not handler:
        raise typer.BadParameter("--requirements is for a --handler")
    if node_rank >= nodes or bool(node_rank) != bool(leader):
        raise typer.BadParameter("--node-rank must be below --nodes, and needs --leader unless it is 0")
    if nodes > 1 and handler:
        raise typer.BadParameter("a handler cannot be split over --nodes")
    start_logging()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with requiring_server_extra("torch", "transformers"):
        import uvloop

        from slicewise_server.server import serve_until_signalled, start_tracing
        from slicewise_server.serving.model import ServedModel
        from slicewise_server.serving.process import ServerProcess
    settings = ModelSettings(
        uri,
        name,
        task=task,
        handler=handler,
        allow_pickle=allow_pickle,
        trust_remote_code=trust_remote_code,
        requirements=requirements,
        cache=cache,
        cache_size=cache_size,
        feature_cache_bytes=feature_cache,
        pin_file=pin_file,
        adapters=_adapters(adapter or []),
        adapters_file=adapters_file,
        stall_timeout=stall_timeout or ModelSettings.stall_timeout,
        device=device,
        precision=precision,
        compile=compiles,
        gpus=gpus,
        nodes=nodes,
        node_rank=node_rank,
        leader_host=leader or host,
        group_port=group_port,
        parallelism=parallelism,
        cache_tokens=cache_tokens,
        measure=measure,
        max_batch_size=max_batch_size,
        max_batch_wait=ModelSettings.max_batch_wait if max_batch_wait is None else max_batch_wait,
        latency_objective=slo_latency,
        engine=engine,
        disabled_fast_paths=frozenset(disable_fast_path or ()),
        crashed_fast_paths=frozenset(map(FastPath, os.environ.get(_CRASHED_FAST_PATHS, "").split())),
    )
    if node_rank:
        _work_for_leader(settings)
    try:
        tracing = start_tracing()
        model = ServedModel(settings, ServerProcess(is_standalone=True))
        try:
            uvloop.run(serve_until_signalled(model, None if host == "0.0.0.0" else host, port, tracing))
        finally:
            if tracing:
                tracing.close()
    except FastPathCrashError as error:
        _start_again_without(error, settings)
    except LoadError as error:
        end(termination_message(error))
    end()


def _work_for_leader(settings: ModelSettings) -> NoReturn:
    from slicewise_server.serving.group_worker import follow_leader

    try:
        follow_leader(settings, lost=lambda error: end(str(error)))
    except LoadError as error:
        end(termination_message(error))
    end()


def _adapters(written: list[str]) -> tuple[AdapterEntry, ...]:
    entries = {}
    for text in written:
        name, _, uri = text.partition("=")
        if not (uri and re.fullmatch(r"[a-z0-9][-a-z0-9]*", name)) or name in entries:
            raise typer.BadParameter("write --adapter NAME=URI, with a name of its own in a-z, 0-9 and -")
        entries[name] = AdapterEntry(name, uri)
    return tuple(entries.values())


def _start_again_without(crash: FastPathCrashError, settings: ModelSettings) -> NoReturn:
    """Replaces the process, since only a new one gets a working CUDA context, and tells it what to leave out."""
    print(f"{crash}; starting again without it", file=sys.stderr, flush=True)
    os.environ[_CRASHED_FAST_PATHS] = " ".join([*settings.crashed_fast_paths, crash.path])
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
