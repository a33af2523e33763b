"""The served model: loaded once, then asked by any protocol."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

from slicewise_server import fit, tensors
from slicewise_server.errors import (
    BadRequestError,
    DeviceLostError,
    LoadError,
    NotFoundError,
    OutOfMemoryError,
    RequestError,
    UnavailableError,
    is_out_of_memory,
    one_line,
)
from slicewise_server.generator import Generator, Tally
from slicewise_server.metrics import Metrics
from slicewise_server.scheduling.admission import Admission
from slicewise_server.scheduling.batcher import Batcher, Watcher
from slicewise_server.scheduling.overlap import OverlappedPlacement
from slicewise_server.scheduling.placement import Placement
from slicewise_server.scheduling.selection import Ceilings
from slicewise_server.scheduling.usage import Stopwatch, Usage
from slicewise_server.scheduling.worker import Worker
from slicewise_server.settings import EngineName, FastPath, Settings
from slicewise_server.tasks.task import Interface, Parameters, Task
from slicewise_server.tensors import Tensors
from slicewise_server.weights import ServedWeights

if TYPE_CHECKING:
    from slicewise_server.engines.fast_paths import FastPaths
    from slicewise_server.tasks.generation.text_generation import TextGeneration

log = logging.getLogger(__name__)

VERSION = "1"
_Done = TypeVar("_Done")
_LARGEST_REQUESTS_QUEUED = 4
_PIN_POLL_SECONDS = 0.5


class Phase(StrEnum):
    DOWNLOADING = "Downloading"
    LOADING = "Loading"
    WARMING = "Warming"
    READY = "Ready"


@dataclass(slots=True)
class Answer:
    outputs: Tensors
    size: int
    """The request's size as the model saw it; for text, its tokens."""
    is_cacheable: bool = True
    usage: Usage = field(default_factory=Usage)
    truncated_rows: Sequence[int] = ()
    """The rows of the request that were cut to fit the model."""


class Model:
    _interface: Interface
    _task: Task
    _generator: Generator | None = None
    _batcher: Batcher
    _admission: Admission
    _used_mib: Callable[[], int | None]
    _checked_paths: "FastPaths"
    _weights_mib = 0
    _serving: asyncio.Task[None] | None = None
    _check_device: Callable[[], None] | None = None
    _loss: DeviceLostError | LoadError | None = None

    def __init__(self, settings: Settings) -> None:
        self.name = settings.name
        self.metrics = Metrics(settings.name)
        self.phase = Phase.DOWNLOADING
        self.note = ""
        self.engine = settings.engine or EngineName.TORCH
        self.served_weights = ServedWeights(settings, self._remark)
        self.measured: dict[str, float | None] | None = None
        self.fast_paths: list[FastPath] = []
        self.fallbacks: dict[str, str] = {}
        """Why each fast path that failed its check is not used. torch.compile is listed as `compile`."""
        self.when_ready: Callable[[], None] = lambda: None
        self._settings = settings
        # The model is loaded on the thread that will run it, since CUDA graphs belong to a thread.
        self._runner = Worker("model")
        self._helper = Worker("prepare")
        self._workers = [self._runner, self._helper]
        self._ceilings = Ceilings(settings.max_batch_rows, objective=settings.latency_objective)

    @property
    def ready(self) -> bool:
        return self.phase is Phase.READY

    @property
    def weights(self) -> str | None:
        return self.served_weights.version

    @property
    def task(self) -> Interface:
        if self.phase is not Phase.READY:
            raise UnavailableError(f"model {self.name!r} is still {self.phase.lower()}")
        return self._interface

    @property
    def generator(self) -> Generator:
        if self.task and self._generator:
            return self._generator
        raise BadRequestError(f"model {self.name!r} generates no text")

    async def aside(self, work: Callable[[], _Done]) -> _Done:
        """Off the event loop, and off the model's thread."""
        return await self._helper.call(work)

    def require(self, name: str, version: str = "") -> None:
        if name != self.name:
            raise NotFoundError(f"there is no model {name!r}; this server has {self.name!r}")
        if version and version != VERSION:
            raise NotFoundError(f"model {name!r} has only version {VERSION}")

    def aim_for(self, objective: float | None) -> None:
        """The router states the objective with each request, so that changing it restarts no pod."""
        self._ceilings.objective = objective or self._settings.latency_objective

    async def serve(self) -> None:
        """Loads and warms up, then runs batches until cancelled. Raises LoadError if it cannot, or can no longer."""
        self._serving = asyncio.current_task()
        following = asyncio.create_task(self._follow_pin())
        try:
            await self._start()
            await (self._generator or self._batcher).serve()
        except asyncio.CancelledError:
            if self._loss:
                raise LoadError(str(self._loss)) from self._loss
            raise
        except LoadError:
            raise
        except DeviceLostError as error:
            raise LoadError(str(error)) from error
        except Exception as error:
            log.exception("%s failed", self.phase.lower())
            raise LoadError(f"{self.phase.lower()} the model failed: {one_line(error)}") from error
        finally:
            following.cancel()
            self.served_weights.release()
            for worker in self._workers:
                worker.close()

    async def infer(
        self,
        inputs: Tensors,
        parameters: Parameters,
        timeout_seconds: float | None = None,
        watcher: Watcher | None = None,
    ) -> Answer:
        task, entered, abandoned = self.task, monotonic(), False
        if (rows := task.check(inputs)) > task.max_request_rows:
            raise BadRequestError(f"input {next(iter(inputs))!r} may have {task.max_request_rows} rows, not {rows}")
        if self._generator:
            return await self._generate(inputs, parameters)
        parameters = task.read_parameters(parameters)
        self._admission.enter(rows, self._batcher.seconds_per_row, entered, timeout_seconds)
        try:
            answer = await self._compute(inputs, parameters, self._ceilings.rows, watcher)
        except asyncio.CancelledError:
            abandoned = True
            raise
        except RuntimeError:
            await self._end_if_device_is_lost()
            raise
        finally:
            self._admission.leave(rows, entered, monotonic(), abandoned=abandoned)
        if broken := tensors.first_not_finite(answer.outputs):
            if cause := tensors.first_not_finite(inputs):
                raise BadRequestError(f"input {cause!r} holds NaN or infinity, and so would the answer")
            if cause := tensors.first_enormous(inputs):
                raise BadRequestError(f"input {cause!r} holds values so large that the answer overflows")
            raise RequestError(f"the model's output {broken!r} holds NaN or infinity")
        return answer

    async def _generate(self, inputs: Tensors, parameters: Parameters) -> Answer:
        generator = self.generator
        options = generator.task.read_options(parameters)
        tally = Tally()
        prompts = await self.aside(lambda: list(map(generator.task.encode, tensors.texts(inputs, "text"))))
        texts = [""] * (len(prompts) * options.n)
        async for delta in generator.generate(prompts, options, tally):
            texts[delta.choice] += delta.text
        return Answer({"text": tensors.strings(texts)}, tally.prompt_tokens, options.is_greedy, tally.usage)

    async def _follow_pin(self) -> None:
        try:
            while self._settings.pin_file:
                self.served_weights.check_pin()
                await asyncio.sleep(_PIN_POLL_SECONDS)
        except LoadError as error:
            self._lose(error)

    def _lose(self, error: DeviceLostError | LoadError) -> None:
        """From any thread."""
        if self._serving:
            self._loss = error
            with suppress(RuntimeError):  # The loop has closed.
                self._serving.get_loop().call_soon_threadsafe(self._serving.cancel)

    async def _end_if_device_is_lost(self) -> None:
        """A handler may use the GPU in `prepare` or `finish`, and so meet the loss before any batch does."""
        if self._check_device and self._serving:
            try:
                await self._runner.call(self._check_device)
            except DeviceLostError as error:
                self._loss = error
                self._serving.cancel()
                raise

    async def _compute(self, inputs: Tensors, parameters: Parameters, max_rows: int, watcher: Watcher | None) -> Answer:
        task, started = self._task, monotonic()
        usage, aside = Usage(), Stopwatch()
        if task.prepares_slowly:
            pieces = await self._helper.call(aside.time, task.prepare, inputs, parameters, max_rows)
        else:
            pieces = aside.time(task.prepare, inputs, parameters, max_rows)
        self.metrics.prepare.observe(monotonic() - started)
        try:
            results = await self._batcher.submit(pieces, watcher, usage)
        except OutOfMemoryError:
            # The batcher splits batches, but only the task can split a piece.
            if min(max_rows, largest := max(piece.rows for piece in pieces)) == 1:
                raise
            return await self._compute(inputs, parameters, largest // 2, watcher)
        started = monotonic()
        if task.finishes_slowly:
            outputs = await self._helper.call(aside.time, task.finish, results)
        else:
            outputs = aside.time(task.finish, results)
        # Preparing and finishing overlap with the model, so whichever takes longer limits the replica.
        usage.alone += aside.seconds
        usage.work = max(usage.work, aside.seconds / task.prepare_threads)
        self.metrics.finish.observe(monotonic() - started)
        size = sum([piece.length for piece in pieces])
        truncated_rows = [row for row, piece in enumerate(pieces) if piece.is_truncated]
        return Answer(outputs, size, task.is_cacheable(parameters), usage, truncated_rows)

    async def _start(self) -> None:
        try:
            await self._load_and_warm_up()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise fit.too_large(self._weights_mib) from error

    async def _load_and_warm_up(self) -> None:
        task, is_bound_to_thread = await self._runner.call(self._load)
        self._interface, self.phase = task, Phase.WARMING
        if isinstance(task, Task):
            await self._warm_up(task, is_bound_to_thread)
        else:
            self._generator = Generator(task, self._runner, self.metrics)
        self.fast_paths = sorted(self._checked_paths.in_use)
        self.fallbacks |= {path.value: reason for path, reason in self._checked_paths.fallbacks.items()}
        self.served_weights.check_pin()
        self.when_ready()
        self.phase = Phase.READY
        log.info("model %r is ready, with the weights %s", self.name, self.weights)

    async def _warm_up(self, task: Task, is_bound_to_thread: bool) -> None:
        self._task = task
        self._ceilings.rows = min(self._ceilings.rows, task.max_batch_rows or self._ceilings.rows)
        self._admission = Admission(_LARGEST_REQUESTS_QUEUED * task.max_request_rows)
        await self._runner.call(task.enable_fast_paths)
        if task.compile_failure:
            self.fallbacks["compile"] = task.compile_failure
        if task.prepare_threads > 1:
            self._helper = self._start_worker("prepare", task.prepare_threads)
        placement: Placement | OverlappedPlacement
        if task.overlaps:
            placement = OverlappedPlacement(task.launch, self._runner, self._start_worker("results"))
        else:
            placement = Placement(task.run, self._runner, may_move=not is_bound_to_thread)
        self._batcher = Batcher(placement, self._ceilings, self._settings.max_batch_wait, self.metrics)
        await self._batcher.warm_up(await self._helper.call(list, task.examples()))
        if self._settings.measure:
            sample = await self._helper.call(task.sample)
            seconds, rate = await self._batcher.measure(sample) if sample else (None, None)
            self.measured = {"seconds": seconds, "rate": rate, "memory_mib": await self._runner.call(self._used_mib)}

    def _start_worker(self, name: str, threads: int = 1) -> Worker:
        worker = Worker(name, threads)
        self._workers.append(worker)
        return worker

    def _load(self) -> tuple["Task | TextGeneration", bool]:
        # Imported here, so that the server answers its probes while torch loads.
        from slicewise_server.engines.torch_engine import Engine
        from slicewise_server.tasks.loading import load_task, settled

        engine = Engine.create(self._settings)
        self.metrics.gpu_memory, self._used_mib = engine.memory, engine.used_mib
        self._check_device = engine.check_device if engine.device.type == "cuda" else None
        settings = self._settings
        memory = None if settings.handler else engine.memory().get("total")  # A handler may load only some files.
        room = fit.Room(memory, settings.gpus, settings.precision) if memory else None
        with self.served_weights.loading(room) as weights:
            if room:
                room.check({}, weights.mebibytes() << 20)
            settings = settled(weights.path, settings)
            engine = Engine.create(settings)
            self._checked_paths = engine.fast_paths
            self.engine = settings.engine or EngineName.TORCH
            self.phase = Phase.LOADING
            self.note = ""
            self._weights_mib = weights.mebibytes()
            log.info("loading %s on %s, with %s", weights.path, engine.device, self.engine)
            task = load_task(weights.path, settings, engine, self._lose)
        return task, engine.device.type != "cpu" or engine.compiles

    def _remark(self, note: str) -> None:
        log.warning("%s", note)
        self.note = note
