"""This module defines the resources that belong to the server's process, and that every model in it would share."""

import gc

import psutil

from slicewise_server.fairness.fair_worker import FairWorker
from slicewise_server.serving.held_memory import HeldMemory

# Python 3.13's default. With the 700 of earlier releases, the requests of each full batch set off a collection.
_OBJECTS_BETWEEN_COLLECTIONS = 2000


class ServerProcess:
    def __init__(self, *, is_standalone: bool = False) -> None:
        self.is_standalone = is_standalone
        """Whether the server has the process to itself, and so may use its alarm signal and its garbage collector."""
        self.launched_at = psutil.Process().create_time() if is_standalone else None
        self.codec = FairWorker("codec")
        """Decodes large requests and encodes large replies."""
        self.held_memory = HeldMemory()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)

    def freeze_loaded_objects(self) -> None:
        """Keeps each full garbage collection from walking the millions of objects in torch and transformers."""
        if self.is_standalone:
            gc.freeze()

    def close(self) -> None:
        self.codec.close()
