"""This module defines the threads that belong to one model."""

from slicewise_server.fairness.fair_worker import FairWorker
from slicewise_server.fairness.worker import Worker


class ModelThreads:
    def __init__(self, model: Worker | None = None) -> None:
        self.model = model or Worker("model")
        """Loads the model and runs it. It must be the same thread for both, since CUDA graphs belong to a thread."""
        self.preparer = FairWorker("prepare")
        """Runs a task's work before and after the model, such as tokenising."""
        self.all: list[Worker] = [self.model, self.preparer]

    def widen_preparer(self, threads: int) -> None:
        """Replaces the preparer, for a task that can prepare several requests at once."""
        self.preparer = FairWorker("prepare", threads)
        self.all.append(self.preparer)

    def add_collector(self) -> Worker:
        """Starts a thread that waits for one batch's results while the model's thread launches the next."""
        self.all.append(Worker("results"))
        return self.all[-1]

    def close(self) -> None:
        for worker in self.all:
            worker.close()
