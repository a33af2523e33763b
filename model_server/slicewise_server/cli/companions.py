"""This module defines the commands that the operator runs beside a model: in small pods, and in vLLM's sidecar."""

import logging
import os
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from slicewise_server.cli.options import AllowPickle, Host, TrustRemoteCode, Uri, size
from slicewise_server.cli.process import end, requiring_server_extra, start_logging, termination_message
from slicewise_server.core.errors import LoadError
from slicewise_server.core.settings import ModelSettings, Precision


def requests(
    uri: Annotated[str, typer.Argument(help="A path, or a file at hf://, s3://, gs://, https:// or file://.")],
    name: Annotated[str, typer.Option(help="The service's name in the routes.")] = "model",
    host: Host = "127.0.0.1",
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Serve the requests to routers.")] = None,
) -> None:
    """Check a file for rollout.replay.requests, and print the requests as they will be replayed."""
    start_logging()
    with requiring_server_extra():
        from slicewise_server.core import storage_pod
        from slicewise_server.request_file import server
    try:
        if port is None:
            sys.stdout.buffer.write(server.load(uri, name))
        else:
            storage_pod.run_until_signalled(server.RequestFileServer(uri, name).serve, host, port)
    except LoadError as error:
        end(f"the file of requests cannot be used: {error}")
    end()


def payload_log(
    uri: Annotated[str, typer.Argument(help="The folder to write to: s3://, gs://, file:// or a path.")],
    namespace: Annotated[str, typer.Option(help="The service's namespace.")],
    name: Annotated[str, typer.Option(help="The service's name.")],
    host: Host = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="Where routers send their records.")] = 8080,
) -> None:
    """Write the records of traffic.payloadLog for the routers. The operator runs this."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    try:
        with requiring_server_extra():
            from slicewise_server.core import storage_pod
            from slicewise_server.payload_log.server import PayloadLogServer

            storage_pod.run_until_signalled(PayloadLogServer(uri, namespace, name).serve, host, port)
    except LoadError as error:
        end(str(error))
    end()


def vllm_sidecar(
    uri: Uri,
    name: Annotated[str, typer.Option()],
    host: Annotated[str, typer.Option()],
    port: Annotated[int, typer.Option()],
    vllm_host: Annotated[str, typer.Option()],
    vllm_port: Annotated[int, typer.Option()],
    folder: Annotated[Path, typer.Option(help="Where to write vLLM's configuration.")],
    task: str | None = None,
    allow_pickle: AllowPickle = False,
    trust_remote_code: TrustRemoteCode = False,
    cache: Path | None = None,
    cache_size: Annotated[int | None, typer.Option(parser=size)] = None,
    compile_cache: Annotated[Path | None, typer.Option(help="An entry of the cache to keep from eviction.")] = None,
    pin_file: Annotated[Path | None, typer.Option(envvar="SLICEWISE_PIN_FILE")] = None,
    precision: Precision | None = None,
    gpus: int = 1,
    gpu_memory: Annotated[int | None, typer.Option(parser=size, help="What each GPU has for the weights.")] = None,
    max_num_batched_tokens: int | None = None,
    measure: bool = False,
) -> None:
    """Fetch a model for the vLLM of the same pod, load its adapters, and report its state. The operator runs this."""
    start_logging()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from slicewise_server.core import storage_pod
    from slicewise_server.vllm import server, sidecar

    model = ModelSettings(
        uri,
        name,
        task=task,
        allow_pickle=allow_pickle,
        trust_remote_code=trust_remote_code,
        cache=cache,
        cache_size=cache_size,
        pin_file=pin_file,
        precision=precision,
        gpus=gpus,
        measure=measure,
    )
    settings = sidecar.SidecarSettings(model, folder, gpu_memory, max_num_batched_tokens, compile_cache)
    vllm_url = f"http://[{vllm_host}]:{vllm_port}" if ":" in vllm_host else f"http://{vllm_host}:{vllm_port}"
    try:
        storage_pod.run_until_signalled(partial(server.serve, settings, vllm_url), host, port)
    except LoadError as error:
        end(termination_message(error))
    end()
