"""Servers that start in a second, since they are forked from a process that has done their imports.

This is only for the CPU: an import may start CUDA, which does not survive a fork.
"""

import multiprocessing
import os

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["slicewise_server.server", "slicewise_server.tasks.loading", "transformers.modeling_utils"]
)


def _serve(arguments, log):
    from slicewise_server.cli import app

    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    app(arguments)


class ForkedServer:
    """It has the methods of `subprocess.Popen` that the tests use."""

    def __init__(self, arguments, log):
        self._process = _CONTEXT.Process(target=_serve, args=(arguments, log))
        self._process.start()

    def poll(self):
        return self._process.exitcode

    def kill(self):
        self._process.kill()

    def wait(self):
        self._process.join()
        return self.poll()
