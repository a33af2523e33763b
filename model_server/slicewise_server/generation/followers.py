"""The first rank tells the others, its followers, of every call: over a pipe or, in another pod, over a connection.

So a rank that is idle waits on that, and not in a collective that would time out.
"""

import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

import torch

from slicewise_server.core.errors import DeviceLostError, LoadError
from slicewise_server.core.settings import ModelSettings
from slicewise_server.generation import group_links, ranks
from slicewise_server.generation.group_links import WorkerLink
from slicewise_server.generation.ranks import Rendezvous

OnLost = Callable[[DeviceLostError], None]
"""Is called, from any thread, if a process that the model needs has ended."""


class Followers:
    def __init__(self, folder: Path, settings: ModelSettings, device: torch.device, lost: OnLost) -> None:
        """Waits until the group's other pods have their weights, and have connected."""
        require_gpus(settings, device)
        workers = group_links.accept_workers(settings) if settings.nodes > 1 else []
        address = workers[0].own_address if workers else "127.0.0.1"
        self._store = ranks.open_store(address)
        self.rendezvous = Rendezvous(address, self._store.port, address)
        self._inputs = start_ranks(range(1, settings.gpus), self.rendezvous, folder, settings, lost)
        for worker in workers:
            self._inputs.append(worker.start(self._store.port))
            threading.Thread(target=_watch_worker, args=(worker, lost), daemon=True).start()

    def broadcast(self, method: str, *arguments: object) -> None:
        send(self._inputs, pickle.dumps((method, arguments)))


def require_gpus(settings: ModelSettings, device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.device_count() < settings.gpus:
        raise LoadError(f"{settings.gpus} GPUs were asked for, but CUDA sees {torch.cuda.device_count()}")


def start_ranks(
    numbers: range, rendezvous: Rendezvous, folder: Path, settings: ModelSettings, lost: OnLost
) -> list[IO[bytes]]:
    """Starts these ranks in this pod, and returns their inputs."""
    inputs = []
    for rank in numbers:
        command = [sys.executable, "-m", "slicewise_server.generation.follower"]
        # In a session of its own, so that a signal to stop the server lets it finish the last requests.
        process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        assert process.stdin
        send([process.stdin], pickle.dumps((rank, rendezvous, folder, settings)))
        threading.Thread(target=_watch_rank, args=(rank, process, lost), daemon=True).start()
        inputs.append(process.stdin)
    return inputs


def send(inputs: Iterable[IO[bytes]], data: bytes) -> None:
    for each in inputs:
        each.write(data)
        each.flush()


def _watch_rank(rank: int, process: subprocess.Popen[bytes], lost: OnLost) -> None:
    """Reports a rank's end from this thread, since the model's thread may be stuck in a collective."""
    lost(DeviceLostError(f"rank {rank} has ended with code {process.wait()}, and the model needs them all"))


def _watch_worker(worker: WorkerLink, lost: OnLost) -> None:
    worker.wait_until_closed()
    lost(DeviceLostError(f"worker {worker.node_rank} of the group is gone, and the model needs them all"))
