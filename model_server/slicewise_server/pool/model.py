"""A pooled model is a served model that shares its process, and the thread that runs its batches."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from slicewise_common.members import MemberEntry
from slicewise_server.core.errors import LoadError
from slicewise_server.core.metrics import Metrics
from slicewise_server.core.settings import ModelSettings, Precision
from slicewise_server.core.tensors import Tensors
from slicewise_server.engines.gpu.offloading import OffloadedWeights
from slicewise_server.fairness.context import RequestContext
from slicewise_server.fairness.shared_worker import SharedWorker
from slicewise_server.pool.activity import ActivityLog
from slicewise_server.pool.cpu_threads import OwnThreadCount, on_a_new_thread
from slicewise_server.protocols.kserve.v2_grpc import GrpcInferenceService
from slicewise_server.protocols.rest import RestRoutes
from slicewise_server.serving.loading import LoadedModel
from slicewise_server.serving.model import ServedModel
from slicewise_server.serving.process import ServerProcess
from slicewise_server.serving.result import InferenceResult
from slicewise_server.serving.threads import ModelThreads
from slicewise_server.tasks.checkpoints.json_files import read_json
from slicewise_server.tasks.detection import task_name
from slicewise_server.tasks.registry import TaskName
from slicewise_server.tasks.task import Parameters, Task

if TYPE_CHECKING:
    from slicewise_server.protocols.tracing import ServerTracing

_HALF_PRECISIONS = ("float16", "bfloat16", Precision.FP16, Precision.BF16)


@dataclass(frozen=True)
class SharedResources:
    """What all members of a pod use."""

    process: ServerProcess
    batches: SharedWorker
    """One thread runs all batches, since CUDA's libraries keep a workspace for each thread, and torch a thread pool."""
    loads: SharedWorker
    cpu_threads: int
    """How many threads torch may use for a batch."""
    activity: ActivityLog
    metrics: Metrics
    tracing: "ServerTracing | None"


class PooledModel(ServedModel):
    def __init__(self, entry: MemberEntry, settings: ModelSettings, shared: SharedResources, *, warms_up: bool) -> None:
        threads = ModelThreads(shared.batches.share(entry.revision))
        super().__init__(settings, shared.process, threads, shared.metrics.sharing_totals())
        self.rest = RestRoutes(self, shared.tracing)
        self.grpc = GrpcInferenceService(self, shared.tracing)
        self.has_started = asyncio.Event()
        self.cold_requests = 0
        """How many of the next requests have waited for it to load."""
        self.offloaded: OffloadedWeights | None = None
        self._entry = entry
        self._shared = shared
        self._warms_up = warms_up
        self._thread_count = OwnThreadCount(shared.cpu_threads)
        self._is_checkpoint = False
        self._serving: asyncio.Task[None] | None = None

    def start(self) -> asyncio.Task[None]:
        self._serving = asyncio.create_task(self.serve())
        return self._serving

    def stop(self) -> None:
        if self._serving:
            self._serving.cancel()
        else:
            self._release()

    async def infer(
        self, inputs: Tensors, parameters: Parameters, context: RequestContext | None = None
    ) -> InferenceResult:
        if not self.cold_requests:
            return await super().infer(inputs, parameters, context)
        self.cold_requests -= 1
        answer = await super().infer(inputs, parameters, context)
        answer.untimed_because = b"cold"
        return answer

    async def _become_ready(self) -> None:
        await super()._become_ready()
        self.has_started.set()

    async def _load_on_thread(self) -> LoadedModel:
        """While transformers builds a model in half precision, that is torch's default type for the whole process.

        No other member may compute meanwhile, so such a load takes a turn on the thread of the batches.
        """
        config = read_json(self.weights.fetch().path / "config.json")
        self._is_checkpoint = bool(config)
        precision = self._settings.precision or config.get("dtype") or config.get("torch_dtype")
        load = self._shared.activity.noting(self._entry.revision, self._thread_count.restoring(self._load))
        if self._is_checkpoint and precision in _HALF_PRECISIONS:
            return await self._threads.model.call(load)
        return await self._shared.loads.share(self._entry.revision).call(on_a_new_thread, load)

    def _load(self) -> LoadedModel:
        path = self.weights.fetch().path
        if not self._settings.handler and task_name(path, self._settings) == TaskName.TEXT_GENERATION:
            raise LoadError(
                "a language model keeps a KV cache in all the memory that is free, and so needs pods of its own; "
                "remove modelPool, or set model.task: pipeline to answer one request at a time"
            )
        with _own_modules(path if path.is_dir() else path.parent) if self._entry.runs_code else nullcontext():
            loaded = super()._load()
        assert isinstance(loaded.task, Task)
        self._watch(loaded.task)
        return loaded

    def _watch(self, task: Task) -> None:
        """Notes the calls that may end the process. A quick step only cuts or joins arrays, with our own code."""
        noting = partial(self._shared.activity.noting, self._entry.revision)
        task.run = self._thread_count.restoring(noting(task.run))  # type: ignore[method-assign]
        if task.prepares_slowly:
            task.prepare = noting(task.prepare)  # type: ignore[method-assign]
        if task.finishes_slowly:
            task.finish = noting(task.finish)  # type: ignore[method-assign]

    @property
    def _may_run_inline(self) -> bool:
        """A handler that hung on the event loop would stop every member. A checkpoint must wait for a load's turn."""
        return super()._may_run_inline and not (self._settings.handler or self._is_checkpoint)


@contextmanager
def _own_modules(folder: Path) -> Iterator[None]:
    """Hides the modules that a member has imported from its folder, since another's may have the same names."""
    known = set(sys.modules)
    try:
        yield
    finally:
        for name in sys.modules.keys() - known:
            spec = getattr(sys.modules[name], "__spec__", None)
            places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
            if any(Path(place).is_relative_to(folder) for place in places):
                del sys.modules[name]
        sys.path[:] = [place for place in sys.path if not Path(place).is_relative_to(folder)]
