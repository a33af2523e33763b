"""The entry point of `slicewise`, which registers every command."""

from importlib.metadata import version
from typing import Annotated

import typer

from slicewise.cli.commands import (
    batch,
    bench,
    history,
    imports,
    local,
    plan,
    programs,
    rollout,
    simulate,
    status,
    validate,
)
from slicewise.cli.demo import command as demo

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo.demo)
app.command()(validate.validate)
app.command()(status.status)
app.command()(rollout.promote)
app.command()(rollout.abort)
app.command()(rollout.retry)
app.command()(history.rollback)
app.command()(history.history)
app.command()(plan.plan)
app.command()(simulate.simulate)
app.command()(bench.bench)
app.command()(batch.batch)
app.command()(programs.operator)
app.command()(programs.router)
app.add_typer(imports.app, name="import")
app.add_typer(local.app, name="local")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(version("slicewise"))
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Serve, scale and roll out models on Kubernetes."""
