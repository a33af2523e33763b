"""This package defines the `slicewise-server` command."""

import typer

from slicewise_server.cli import companions, optimize, pool, serve

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(serve.serve)
app.command()(pool.pool)
app.command()(optimize.optimize)
app.command()(companions.requests)
app.command()(companions.payload_log)
app.command(hidden=True)(companions.vllm_sidecar)


@app.callback()
def main() -> None:
    """The Slicewise model server."""
