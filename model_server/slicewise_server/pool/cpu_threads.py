"""This module keeps one member's use of torch's CPU threads from slowing another."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


class OwnThreadCount(threading.local):
    """A tiny model lowers torch's thread count, which would then hold for the next member on the same thread."""

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def restoring(self, function: Callable[P, T]) -> Callable[P, T]:
        """Returns a function that starts with the count that this member's last call has left."""

        def restored(*arguments: P.args, **keywords: P.kwargs) -> T:
            if torch.get_num_threads() != self._threads:
                torch.set_num_threads(self._threads)
            try:
                return function(*arguments, **keywords)
            finally:
                self._threads = torch.get_num_threads()

        return restored


def on_a_new_thread(function: Callable[[], T]) -> T:
    """OpenMP keeps a team of threads for each thread that has used torch, until that thread ends.

    While all teams together outnumber the cores, their threads sleep after each operation, which slows every batch.
    """
    with ThreadPoolExecutor(1, "load") as thread:
        return thread.submit(function).result()
