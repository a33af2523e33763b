"""This module defines the resources that belong to the server's process, and that every model in it would share."""

import gc

import psutil

from slicewise_server.fairness.fair_worker import FairWorker
from slicewise_server.serving.held_memory import HeldMemory


class ServerProcess:
    def __init__(self, *, is_standalone: bool = False) -> None:
        self.is_standalone = is_standalone
        """Whether the server has the process to itself, and so may use its alarm signal and its garbage collector."""
        self.launched_at = psutil.Process().create_time() if is_standalone else None
        self.codec = FairWorker("codec")
        """Decodes large requests and encodes large replies."""
        self.held_memory = HeldMemory()

    def freeze_loaded_objects(self) -> None:
        """Keeps each full garbage collection from walking the millions of objects in torch and transformers."""
        if self.is_standalone:
            gc.freeze()

    def close(self) -> None:
        self.codec.close()
