"""The served model: loaded once, then asked by any protocol."""

import asyncio
import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from slicewise_server import storage, tensors
from slicewise_server.errors import BadRequestError, LoadError, RequestError, UnavailableError, one_line
from slicewise_server.metrics import Metrics
from slicewise_server.scheduling.batcher import Batcher
from slicewise_server.settings import Settings
from slicewise_server.tasks.task import Task
from slicewise_server.tensors import Tensors

log = logging.getLogger(__name__)

MAX_ROWS_PER_REQUEST = 1024


class Model:
    def __init__(self, settings: Settings) -> None:
        self.name = settings.name
        self.metrics = Metrics(settings.name)
        self.ready = False
        self._settings = settings
        self._task: Task | None = None
        self._helper = ThreadPoolExecutor(1, thread_name_prefix="prepare")
        self._batcher = Batcher(
            lambda payloads: self.task.run(payloads), settings.max_batch_size, settings.max_batch_wait, self.metrics
        )

    @property
    def task(self) -> Task:
        if self._task is None:
            raise UnavailableError(f"model {self.name!r} is still loading")
        return self._task

    async def serve(self) -> None:
        """Loads and warms up, then runs batches until cancelled. Raises LoadError if it never gets ready."""
        batches = asyncio.create_task(self._batcher.serve())
        try:
            await self._start()
            await batches
        finally:
            batches.cancel()

    async def infer(self, inputs: Tensors) -> Tensors:
        task, loop = self.task, asyncio.get_running_loop()
        tensors.check(inputs, task.inputs)
        if (rows := tensors.count_rows(inputs)) > MAX_ROWS_PER_REQUEST:
            raise BadRequestError(f"a request may have {MAX_ROWS_PER_REQUEST} rows, not {rows}")
        with self._batcher.reserve(rows):
            pieces = await loop.run_in_executor(self._helper, task.prepare, inputs, self._settings.max_batch_size)
            results = await self._batcher.submit(pieces)
            outputs = await loop.run_in_executor(self._helper, task.finish, results)
        for name, array in outputs.items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise RequestError(f"the model's output {name!r} holds NaN or infinity")
        return outputs

    async def _start(self) -> None:
        loaded: Future[Task] = Future()
        loaded.set_running_or_notify_cancel()
        # A daemon thread, so that SIGTERM need not wait for a download.
        threading.Thread(target=self._load, args=(loaded,), daemon=True).start()
        try:
            self._task = await asyncio.wrap_future(loaded)
            if example := self.task.example():
                await self.infer(example)
        except LoadError:
            raise
        except Exception as error:
            log.exception("loading failed")
            raise LoadError(f"cannot load {self._settings.uri}: {one_line(error)}") from error
        self.ready = True
        log.info("model %r is ready", self.name)

    def _load(self, loaded: Future[Task]) -> None:
        try:
            # Imported here, so that the server answers its probes while torch loads.
            from slicewise_server.engines.device import select
            from slicewise_server.tasks.loading import load_task

            device = select(self._settings.device)
            folder = storage.fetch(self._settings.uri, everything=self._settings.handler is not None)
            log.info("loading %s on %s", folder, device)
            loaded.set_result(load_task(folder, self._settings, device))
        except SystemExit as stop:
            loaded.set_exception(LoadError(f"the handler called exit({stop.code!r})"))
        except Exception as error:
            loaded.set_exception(error)
