"""A served model goes through its start-up phases once, and then hands each request to its predictor."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from slicewise_common.server_state import TCP_TRANSPORT, StartupPhase
from slicewise_server.adapters.sync import AdapterSync
from slicewise_server.batching.selection import BatchLimits
from slicewise_server.batching.usage import RequestCost
from slicewise_server.core import nccl_log
from slicewise_server.core.deferred_imports import paused_collection
from slicewise_server.core.errors import (
    BadRequestError,
    DeviceLostError,
    LoadError,
    ModelTooLargeError,
    NotFoundError,
    UnavailableError,
    is_out_of_memory,
    one_line,
)
from slicewise_server.core.metrics import Metrics
from slicewise_server.core.settings import EngineName, FastPath, ModelSettings
from slicewise_server.core.tensors import Tensors
from slicewise_server.fairness.context import RequestContext
from slicewise_server.generation.generator import TextGenerator
from slicewise_server.serving.batch_predictor import BatchPredictor
from slicewise_server.serving.feature_cache import FeatureCache
from slicewise_server.serving.generation_predictor import GenerationPredictor
from slicewise_server.serving.process import ServerProcess
from slicewise_server.serving.result import InferenceResult
from slicewise_server.serving.status import StartupClock, StartupStatus
from slicewise_server.serving.supervisor import Supervisor
from slicewise_server.serving.threads import ModelThreads
from slicewise_server.serving.watchdog import Watchdog
from slicewise_server.serving.weights import ServedWeights
from slicewise_server.tasks.task import Parameters, Task, TaskInterface

if TYPE_CHECKING:
    from slicewise_server.generation.vision import VisionGenerator
    from slicewise_server.serving.loading import LoadedModel

log = logging.getLogger(__name__)

T = TypeVar("T")

VERSION = "1"
"""The one version that protocol v2 sees. Other weights are another revision, in other pods."""


class ServedModel:
    _loaded: "LoadedModel"
    _predictor: BatchPredictor | GenerationPredictor
    _vision: "VisionGenerator | None" = None
    _warms_up = True

    def __init__(
        self,
        settings: ModelSettings,
        process: ServerProcess | None = None,
        threads: ModelThreads | None = None,
        metrics: Metrics | None = None,
    ) -> None:
        self.name = settings.name
        self.process = process or ServerProcess()
        self.metrics = metrics or Metrics(settings.name)
        self.status = StartupStatus(settings.engine or EngineName.TORCH, clock=StartupClock(self.process.launched_at))
        self.weights = ServedWeights(settings, self._set_note)
        self.adapters = AdapterSync(settings.adapters_file, self._load_adapter, self._unload_adapter, settings)
        self._settings = settings
        self._threads = threads or ModelThreads()
        self._supervisor = Supervisor()
        self._batch_limits = BatchLimits(settings.max_batch_rows, objective_seconds=settings.latency_objective)
        self.watchdog = Watchdog(sets_alarm=self.process.is_standalone)

    @property
    def ready(self) -> bool:
        return self.status.phase is StartupPhase.READY and not self.watchdog.is_stalled

    @property
    def task(self) -> TaskInterface:
        """Raises UnavailableError until the model has started."""
        if self.status.phase is not StartupPhase.READY:
            raise UnavailableError(f"model {self.name!r} is still {self.status.phase.lower()}")
        return self._loaded.task

    @property
    def generator(self) -> TextGenerator:
        """Raises UnavailableError until the model has started, and BadRequestError if it is no language model."""
        if self.task and isinstance(self._predictor, GenerationPredictor):
            return self._predictor.generator
        raise BadRequestError(f"model {self.name!r} generates no text" + " but in a chat" * bool(self._vision))

    @property
    def chat_generator(self) -> "TextGenerator | VisionGenerator":
        return self._vision if self.task and self._vision else self.generator

    def adapter_of(self, name: str) -> str | None:
        """Reads a name of the form MODEL or MODEL:ADAPTER. Raises NotFoundError."""
        base, separator, adapter = name.partition(":")
        if name == self.name or not separator:
            self.require(name)
            return None
        self.require(base)
        if self.task and not isinstance(self._predictor, GenerationPredictor):
            raise NotFoundError(f"model {self.name!r} has no adapters")
        return adapter

    def require(self, name: str, version: str = "") -> None:
        """Raises NotFoundError if a request names another model or version."""
        if name != self.name:
            raise NotFoundError(f"there is no model {name!r}; this server has {self.name!r}")
        if version and version != VERSION:
            raise NotFoundError(f"model {name!r} has only version {VERSION}")

    def set_latency_objective(self, seconds: float | None) -> None:
        """The router states the objective with each request, so that changing it restarts no pod."""
        self._batch_limits.objective_seconds = seconds or self._settings.latency_objective

    async def infer(
        self, inputs: Tensors, parameters: Parameters, context: RequestContext | None = None
    ) -> InferenceResult:
        task = self.task
        rows = task.check(inputs)
        if rows > task.max_request_rows:
            raise BadRequestError(f"input {next(iter(inputs))!r} may have {task.max_request_rows} rows, not {rows}")
        try:
            return await self._predictor.predict(inputs, rows, parameters, context or RequestContext())
        except RuntimeError:
            await self._fail_if_device_is_lost()
            raise

    async def run_alone(self, compute: Callable[[], T], context: RequestContext, usage: RequestCost) -> T:
        """Only a pipeline can. It calls the function on the model's thread, in the request's fair turn."""
        assert isinstance(self._predictor, BatchPredictor)
        return await self._predictor.run_alone(compute, context, usage)

    async def serve(self) -> None:
        """Starts the model, then runs it until cancelled. Raises LoadError if it cannot start, or cannot go on."""
        try:
            with self._supervisor:
                self._supervisor.monitor(self.weights.watch_pin)
                await self._start()
                self.watchdog.workers = [*self._threads.all, self.process.codec]
                self._supervisor.monitor(self.watchdog.watch)
                self._supervisor.monitor(self.adapters.run)
                self._supervisor.monitor(self._become_ready)
                await self._predictor.serve()
        except LoadError:
            raise
        except Exception as error:
            phase = self.status.phase.lower()
            log.exception("%s failed", phase)
            raise LoadError(f"{phase} the model failed: {one_line(error)}") from error
        finally:
            self._release()

    def _release(self) -> None:
        self.weights.release()
        self._threads.close()
        if self._vision:
            self._vision.grammars.close()

    async def _start(self) -> None:
        try:
            self._loaded = await self._load_on_thread()
            self.status.clock.count_as("load")
            self.status.phase = StartupPhase.WARMING
            self._threads.model.slowest_seconds = 0  # The watchdog must not take loading for a normal call.
            self._predictor = await self._warm_up()
        except Exception as error:
            if is_out_of_memory(error):
                raise ModelTooLargeError(self.status.weights_mib) from error
            raise
        fast_paths = self._loaded.engine.fast_paths
        self.status.fast_paths = sorted(fast_paths.in_use)
        self.status.fallbacks |= {path.value: reason for path, reason in fast_paths.fallbacks.items()}
        self.status.gives_embeddings = any(spec.name == "embedding" for spec in self._loaded.task.outputs)
        if self._settings.nodes > 1:
            self.status.transport = nccl_log.transport() if self._loaded.engine.device.type == "cuda" else TCP_TRANSPORT
        self.process.freeze_loaded_objects()

    async def _become_ready(self) -> None:
        """The adapters come first, or a new pod would take the place of one that serves them."""
        await self.adapters.wait_until_tried()
        self.weights.check_pin()
        self.status.clock.count_as("warm_up")
        self.status.phase = StartupPhase.READY
        log.info("model %r is ready, with the weights %s", self.name, self.weights.version)

    async def _load_adapter(self, name: str, folder: Path) -> None:
        if not isinstance(self._predictor, GenerationPredictor):
            raise LoadError(
                "adapters are for the task text-generation, which this model does not have; "
                "for any other, put the adapter's files beside the model's, and it is merged into them"
            )
        await self._predictor.generator.load_adapter(name, folder)

    async def _unload_adapter(self, name: str) -> None:
        if isinstance(self._predictor, GenerationPredictor):
            await self._predictor.generator.unload_adapter(name)

    async def _load_on_thread(self) -> "LoadedModel":
        return await self._threads.model.call(self._load)

    @property
    def _may_run_inline(self) -> bool:
        return self._loaded.engine.device.type == "cpu" and not self._loaded.engine.compiles

    def _load(self) -> "LoadedModel":
        is_standalone = self.process.is_standalone
        with paused_collection() if is_standalone else nullcontext():
            from slicewise_server.serving.loading import load_model

        fail = self._supervisor.fail
        return load_model(self._settings, self.weights, self.status, self.metrics, fail, is_standalone=is_standalone)

    async def _warm_up(self) -> BatchPredictor | GenerationPredictor:
        task = self._loaded.task
        engine = self._loaded.engine
        threads = self._threads
        feature_cache = self._feature_cache()
        if not isinstance(task, Task):
            return GenerationPredictor(TextGenerator(task, threads.model, threads.preparer, self.metrics))
        await threads.model.call(task.enable_fast_paths)
        if task.compile_failure:
            self.status.fallbacks["compile"] = task.compile_failure
        predictor = BatchPredictor(
            task,
            threads,
            self._batch_limits,
            self.process.held_memory,
            self.metrics,
            max_wait_seconds=self._settings.max_batch_wait,
            may_run_inline=self._may_run_inline,
            feature_cache=feature_cache,
        )
        if self._warms_up:
            await predictor.warm_up(records_graphs=engine.fast_paths.allows(FastPath.CUDA_GRAPHS))
        if task.vision_pipeline:
            self._vision = await threads.model.call(self._vision_generator, task.vision_pipeline)
        if self._settings.measure:
            seconds, rate = await predictor.measure()
            memory_mib = await threads.model.call(engine.used_mib)
            self.status.measured = {"seconds": seconds, "rate": rate, "memory_mib": memory_mib}
        return predictor

    def _feature_cache(self) -> FeatureCache | None:
        max_bytes = self._settings.feature_cache_bytes
        if max_bytes is None:
            return None
        if reason := self._loaded.task.why_rows_cannot_be_cached:
            raise LoadError(f"leave out server.featureCache, since {reason}")
        cache = FeatureCache(max_bytes)
        self.metrics.feature_cache_rows.update(hit=0, miss=0)
        self.metrics.feature_cache_bytes = lambda: {"used": cache.used_bytes, "limit": max_bytes}
        return cache

    def _vision_generator(self, pipeline: object) -> "VisionGenerator | None":
        from slicewise_server.generation.vision import VisionGenerator

        try:
            return VisionGenerator(pipeline, self.run_alone, self._threads.model)
        except LoadError as error:
            log.warning("the model is served without chat, since %s", str(error))
            return None

    async def _fail_if_device_is_lost(self) -> None:
        """A handler may use the GPU in `prepare` or `finish`, and so meet the loss before any batch does."""
        engine = self._loaded.engine
        if engine.device.type == "cuda":
            try:
                await self._threads.model.call(engine.check_device)
            except DeviceLostError as error:
                self._supervisor.fail(error)
                raise

    def _set_note(self, note: str) -> None:
        log.warning("%s", note)
        self.status.note = note
