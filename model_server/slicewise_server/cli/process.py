"""This module starts a command's log, and ends its process."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import NoReturn

from slicewise_common.server_state import FailureReport
from slicewise_server.core.errors import LoadError, ModelTooLargeError


def start_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("slicewise_server").setLevel(logging.INFO)


@contextmanager
def requiring_server_extra(*imported_later: str) -> Iterator[None]:
    try:
        yield
        for name in imported_later:
            if not find_spec(name):
                raise ModuleNotFoundError(name=name)
    except ModuleNotFoundError as error:
        end(f"{error.name} is not installed; install Slicewise with its server extra")


def termination_message(error: LoadError) -> str:
    if isinstance(error, ModelTooLargeError):
        return f"{FailureReport(weights_mib_at_oom=error.weights_mib).to_log_line()}\n{error}"
    return str(error)


def end(error: str | None = None) -> NoReturn:
    """Ends at once: a download or a stuck batch may still hold a thread, and the error must end the log."""
    logging.disable()
    if error:
        print(error, file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1 if error else 0)
