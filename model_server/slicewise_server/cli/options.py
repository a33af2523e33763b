"""This module defines the options and the parsers that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import durationpy
import typer

from slicewise_server.core.settings import DeviceKind


def seconds(text: str) -> float:
    try:
        return durationpy.from_str(text).total_seconds()
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a duration such as 500ms or 2s") from None


def size(text: str) -> int:
    from kubernetes.utils.quantity import parse_quantity

    try:
        count = int(parse_quantity(text))
    except (ValueError, OverflowError):
        count = 0
    if count <= 0:
        raise typer.BadParameter(f"{text!r} is not a size such as 500Mi or 50Gi")
    return count


def duration(meaning: str) -> Any:
    return typer.Option(parser=seconds, metavar="DURATION", help=meaning)


def switch(flag: str, meaning: str) -> Any:
    return typer.Option(flag, help=meaning)


Uri = Annotated[str, typer.Argument(help="hf://org/name[@revision], s3://, gs://, https://, file:// or a path.")]
AllowPickle = Annotated[bool, switch("--allow-pickle", "Load pickled weights, which can run code.")]
TrustRemoteCode = Annotated[bool, switch("--trust-remote-code", "Run the model repository's code.")]
Device = Annotated[DeviceKind, typer.Option(help="auto takes a GPU if there is one; cuda insists.")]
Host = Annotated[str, typer.Option(help="0.0.0.0 listens on every address, IPv6 too.")]
CacheFolder = Annotated[Path | None, typer.Option(help="A folder for downloads, which servers may share.")]
CacheSize = Annotated[
    int | None,
    typer.Option(parser=size, metavar="SIZE", help="As in 50Gi. By default 80% of --cache's volume, or 20Gi."),
]
