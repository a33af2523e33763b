"""This module defines the command that searches for a faster form of a model."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from slicewise_server.cli.options import AllowPickle, Device, TrustRemoteCode, Uri, switch
from slicewise_server.cli.process import requiring_server_extra
from slicewise_server.core.errors import LoadError, RequestError
from slicewise_server.core.settings import DeviceKind, EngineName, ModelSettings, Precision

_DEFAULT_KEPT_PERCENTS = [70, 50, 35]


def optimize(
    uri: Uri,
    data: Annotated[Path, typer.Option(help="Your rows, in CSV, TSV or JSON Lines. Labels are optional.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")] = Path("optimized"),
    max_loss: Annotated[float, typer.Option(min=0, max=100, help="In points of accuracy, or of agreement.")] = 1,
    column: Annotated[list[str] | None, typer.Option(metavar="INPUT=NAME", help="As in text=Review.")] = None,
    max_rows: Annotated[int, typer.Option(min=10, help="The most to judge on, and the most to fit on.")] = 2000,
    engine: Annotated[list[EngineName] | None, typer.Option(help="Try only these. May be repeated.")] = None,
    precision: Annotated[list[Precision] | None, typer.Option(help="Try only these. May be repeated.")] = None,
    prune: Annotated[bool, switch("--prune", "Also try the model with heads and channels cut.")] = False,
    keep: Annotated[
        list[int] | None, typer.Option(min=10, max=99, help="Prune to this percent. By default 70, 50 and 35.")
    ] = None,
    distil: Annotated[bool, switch("--distil", "Also train and try a student.")] = False,
    student_layers: Annotated[int | None, typer.Option(min=1, help="By default half of the model's.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="The batches that the student is trained on.")] = 300,
    batch_size: Annotated[int, typer.Option(min=1, help="For timing and training.")] = 16,
    name: Annotated[str | None, typer.Option(help="The service's name in the manifest.")] = None,
    published_at: Annotated[str | None, typer.Option(help="Where you will put the folder, for the manifest.")] = None,
    task: Annotated[str | None, typer.Option(help="By default, read from the model.")] = None,
    device: Device = DeviceKind.AUTO,
    allow_pickle: AllowPickle = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Find the fastest engine, precision and size that keep a model's accuracy, and print its manifest."""
    if not all("=" in each for each in column or ()):
        raise typer.BadParameter("write --column INPUT=NAME, as in text=Review or label=Stars")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with requiring_server_extra():
        from slicewise_server.optimize import OptimizeError, report, search
        from slicewise_server.optimize.progress import SearchProgress
    settings = ModelSettings(
        uri,
        "model",
        task=task,
        allow_pickle=allow_pickle,
        trust_remote_code=trust_remote_code,
        device=device,
        max_batch_size=batch_size,
    )
    kept_percents = keep or (_DEFAULT_KEPT_PERCENTS if prune else [])
    job = search.OptimizeJob(
        settings,
        data,
        output,
        max_loss,
        columns=dict(each.split("=", 1) for each in column or ()),
        max_rows=max_rows,
        engines=engine or (),
        precisions=precision or (),
        kept_shares=[percent / 100 for percent in kept_percents],
        distils=distil or student_layers is not None,
        student_layers=student_layers,
        training_steps=steps,
    )
    progress = SearchProgress()
    try:
        record = search.optimize(job, progress)
    except (OptimizeError, LoadError, OSError) as error:
        sys.exit(str(error))
    except RequestError as error:
        sys.exit(f"the original cannot answer your rows in batches of {batch_size}: {error}")
    progress.console.print("", report.table(record), "")
    progress.say(report.verdict(record))
    if record.chosen is not record.findings[0]:
        place = published_at or output.resolve().as_uri()
        print(report.manifest(record, name or report.default_name(uri), place, settings), end="")
