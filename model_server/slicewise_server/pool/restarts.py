"""This module runs a pool's server in a child process, and starts another when a member has ended it.

The parent has imported the libraries and never touches the GPU. So a new child serves within a fraction of a second,
where a restarted container would take many seconds, and longer with each crash.
"""

import gc
import logging
import multiprocessing
import signal
from collections.abc import Callable
from pathlib import Path

from slicewise_common.server_state import HUNG_EXIT_CODE
from slicewise_server.pool import activity

log = logging.getLogger(__name__)

RESTART_EXIT_CODE = 75
"""With this the child asks for a successor, since it has a thread that hangs or has lost its GPU."""


def keep_running(serve: Callable[[], object], folder: Path) -> int:
    """Returns the exit code of a child that was told to stop, or whose end no member explains."""
    is_stopping = False
    child: multiprocessing.process.BaseProcess | None = None

    def stop(*_: object) -> None:
        nonlocal is_stopping
        is_stopping = True
        if child and child.pid:
            child.terminate()

    def run_child() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        serve()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    gc.freeze()  # The child's collections then walk only its members.
    while not is_stopping:
        child = multiprocessing.get_context("fork").Process(target=run_child)
        child.start()
        if is_stopping:  # The signal came before the child had an id.
            child.terminate()
        child.join()
        code = child.exitcode or 0
        if is_stopping:
            return max(code, 0)
        if code != RESTART_EXIT_CODE and not activity.running_members(folder):
            return code if code >= 0 else 128 - code
        if code != -signal.SIGKILL:
            activity.record_ending(folder, _describe(code))
        log.warning("starting the pool's server again")
    return 0


def _describe(code: int) -> str:
    if code == HUNG_EXIT_CODE:
        return "froze"
    return f"crashed with {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
