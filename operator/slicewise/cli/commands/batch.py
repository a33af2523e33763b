"""`slicewise batch` sends a file's rows to a model, and shows how far it has come."""

import asyncio
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.live import Live
from rich.text import Text
from yarl import URL

from slicewise.cli import options
from slicewise.cli.terminal import printable
from slicewise_common.files import ReadError

if TYPE_CHECKING:
    from slicewise.batch.runner import BatchProgress, BatchSettings

_LOG_EVERY_SECONDS = 10
_REDRAW_SECONDS = 0.25
_RESUME = "run the same command again to go on"


def batch(
    url: Annotated[str, typer.Argument(help="The service's status.url, or that of a model server.")],
    model: Annotated[str, typer.Option(help="The service's name, or SERVICE:ADAPTER.")],
    source: Annotated[str, typer.Option("--input", help="JSON Lines, CSV or Parquet: a path, s3:// or gs://.")],
    output: Annotated[str, typer.Option(help="The JSON Lines file to write. If it exists, the batch goes on.")],
    column: Annotated[
        list[str] | None, typer.Option(metavar="[INPUT=]NAME", help="The column for an input. May be repeated.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(envvar="SLICEWISE_API_KEY", help="The service's API key.")] = None,
    rows_per_request: Annotated[int, typer.Option(min=1, max=1024, help="The most rows in one request.")] = 32,
    max_in_flight: Annotated[int, typer.Option(min=1, max=1024, help="The most requests at once.")] = 64,
    give_up_after: Annotated[float, options.duration("How long the service may answer nothing.")] = "30m",  # type: ignore[assignment]
) -> None:
    """Send a file's rows to a model at low priority, and write the answers in order."""
    from slicewise.batch.errors import BatchError
    from slicewise.batch.runner import BatchSettings

    key = (api_key or "").strip()
    options.require("--api-key", key.isascii() and key.isprintable(), "must be one line of ASCII")
    options.require("--output", "://" not in output and output != "-", "must be a file on disk, or on a mounted volume")
    options.require("--model", not set(model) & set("/?#% ") and bool(model), "must be a service's name")
    columns = {name: title for name, _, title in (each.rpartition("=") for each in column or ())}
    settings = BatchSettings(
        _base_url(url), model, source, Path(output), columns, key, rows_per_request, max_in_flight, give_up_after
    )
    try:
        done = asyncio.run(_run_and_show(settings))
    except ReadError as error:
        sys.exit(printable(f"{source}: {error}"))
    except BatchError as error:
        sys.exit(printable(str(error)))
    except KeyboardInterrupt:
        print(f"stopped; {_RESUME}", file=sys.stderr)
        raise typer.Exit(130) from None
    failures = f"; {done.failed:,} failed" if done.failed else ""
    example = f", such as: {done.first_error}" if done.first_error else ""
    print(printable(f"{output} has all {done.rows:,} rows{failures}{example}"), file=sys.stderr)
    raise typer.Exit(done.failed == done.rows)


def _base_url(written: str) -> str:
    """OpenAI's base URL, which ends in /v1, and a model's own URL will do too."""
    try:
        url = URL(written if "://" in written else f"http://{written}")
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="URL") from None
    options.require("URL", url.scheme in ("http", "https") and bool(url.host), "must be http:// or https://")
    return str(url.with_path(f"{url.path}/".partition("/v1/")[0].partition("/v2/")[0].rstrip("/") + "/"))


async def _run_and_show(settings: "BatchSettings") -> "BatchProgress":
    from slicewise.batch import runner

    showing = []
    try:
        return await runner.run(settings, lambda progress: showing.append(asyncio.create_task(_show(progress))))
    finally:
        for task in showing:
            task.cancel()


async def _show(progress: Callable[[], "BatchProgress"]) -> None:
    """A terminal has one line that changes, and a log gets a new line now and then."""
    console = Console(stderr=True)
    began = monotonic()
    first = progress()
    if first.resumed:
        print(f"going on after {first.resumed:,} rows", file=sys.stderr)
    with Live(console=console, transient=True, auto_refresh=False, redirect_stderr=False) as live:
        while True:
            await asyncio.sleep(_REDRAW_SECONDS if console.is_terminal else _LOG_EVERY_SECONDS)
            line = printable(_describe(progress(), first.fraction, monotonic() - began))
            if console.is_terminal:
                live.update(Text(line), refresh=True)
            else:
                print(line, file=sys.stderr, flush=True)


def _describe(now: "BatchProgress", first_fraction: float, seconds: float) -> str:
    parts = [f"{now.fraction:.0%}", f"{now.rows:,} rows", f"{(now.rows - now.resumed) / seconds:,.0f} rows/s"]
    if first_fraction < now.fraction < 1:
        left = seconds * (1 - now.fraction) / (now.fraction - first_fraction)
        parts.append(f"{timedelta(seconds=round(left))} left")
    parts += [f"{now.failed:,} failed"] if now.failed else []
    parts += [f"waiting: {now.delay}"] if now.delay else []
    return ", ".join(parts)
