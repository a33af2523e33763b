"""Starts a local cluster for the demo, runs its chapters, and cleans up."""

import importlib.util
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from slicewise.cli.commands.local import Folder, home_in, next_steps, orderly_exit
from slicewise.local.errors import ClusterError

_DESCRIBE = "kubectl describe infsvc sentiment"


def demo(
    keep: Annotated[bool, typer.Option("--keep", help="Leave the cluster up afterwards.")] = False,
    folder: Folder = None,
) -> None:
    """Serve, scale and roll out a real model on a local cluster. Exits 0 only if all of it worked."""
    with orderly_exit(), ExitStack() as cleanup:
        if importlib.util.find_spec("transformers") is None:
            raise ClusterError("the demo runs a model, so install Slicewise with its server extra")
        from slicewise.cli.demo import models
        from slicewise.cli.demo.chapters import DemoChapters
        from slicewise.cli.demo.narrator import Narrator
        from slicewise.local import cluster
        from slicewise.local.kubectl import Kubectl

        if not keep and folder is None:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="slicewise-demo-")))
        home = home_in(folder)
        if cluster.is_up(home):
            raise ClusterError(f"a cluster is running in {home.folder}; stop it, or choose another --dir")

        narrator = Narrator()
        started = time.monotonic()
        narrator.chapter("A real Kubernetes on this machine")
        narrator.note(f"Fetching {models.URI}, unless it is cached")
        weights = models.download()
        cluster.up(home, narrator.note, outlive_caller=keep)
        if keep:
            cleanup.callback(lambda: typer.echo(f"\nThe cluster is still up:\n\n{next_steps(home, _DESCRIBE)}"))
        else:
            cleanup.callback(cluster.down, home)
        narrator.success("The cluster is up. Its GPUs are simulated, so the model will run on the CPU.")

        DemoChapters(Kubectl(home.kubeconfig), narrator, weights, home.state / "models").run()
        narrator.chapter(f"All of it worked, in {time.monotonic() - started:.0f} s")
