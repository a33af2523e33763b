"""The sidecar fetches the weights and writes vLLM's configuration. Then it follows vLLM through each of its starts.

Either container may be restarted without the other. So the sidecar asks vLLM what it has loaded, and never assumes it.
"""

import asyncio
import json
import logging
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from slicewise_common.adapters import FILE_VARIABLE
from slicewise_common.limits import MAX_TIMEOUT_SECONDS
from slicewise_common.server_state import SampleMeasurement, ServerState, StartupPhase
from slicewise_server.adapters.sync import AdapterSync
from slicewise_server.core import nccl_log
from slicewise_server.core.errors import LoadError
from slicewise_server.core.settings import ModelSettings, Precision
from slicewise_server.serving.supervisor import Supervisor
from slicewise_server.serving.weights import ServedWeights
from slicewise_server.storage.cache import ModelCache
from slicewise_server.storage.fit import GpuMemory
from slicewise_server.storage.source import Weights
from slicewise_server.vllm import configuration
from slicewise_server.vllm.checkpoint import ModelCheckpoint
from slicewise_server.vllm.client import Health, VllmClient

log = logging.getLogger(__name__)

# vLLM takes many seconds to start, so no restart can fall between two looks.
_POLL_SECONDS = 0.5
# A busy vLLM may fail its health check. It then gets no new request, and none that it has can take this long.
_HUNG_AFTER_SECONDS = MAX_TIMEOUT_SECONDS


@dataclass(frozen=True)
class SidecarSettings:
    model: ModelSettings
    folder: Path
    """vLLM reads its configuration from here."""
    gpu_bytes: int | None = None
    """The memory of each GPU, if the weights are to be checked against it."""
    max_batched_tokens: int | None = None
    compile_cache: Path | None = None


class VllmSidecar:
    def __init__(self, settings: SidecarSettings, vllm: VllmClient) -> None:
        self.phase = StartupPhase.DOWNLOADING
        self._settings = settings
        self._vllm = vllm
        self._weights = ServedWeights(settings.model, self._set_note)
        self._cache = ModelCache.of(settings.model)
        self._note = ""
        self._loaded_mib = 0
        self._adapters: AdapterSync | None = None
        self._measured: SampleMeasurement | None = None
        self._gives_embeddings = False
        self._transport: str | None = None
        self._has_other_weights = False
        self._failing_since: float | None = None

    @property
    def must_restart_vllm(self) -> bool:
        hangs = self._failing_since is not None and time.monotonic() - self._failing_since > _HUNG_AFTER_SECONDS
        return hangs or self._has_other_weights

    def state(self) -> ServerState:
        return ServerState(
            phase=self.phase,
            note=self._note,
            retrying=self._weights.is_retrying,
            weights=self._weights.version,
            source=self._weights.poll_source(),
            measured=self._measured,
            gives_embeddings=self._gives_embeddings,
            adapters=self._adapters.states if self._adapters else (),
            transport=self._transport,
        )

    async def run(self) -> None:
        """Runs until it is cancelled. Raises LoadError if the model cannot be served."""
        supervisor = Supervisor()
        try:
            with supervisor:
                supervisor.monitor(self._weights.watch_pin)
                weights = await asyncio.to_thread(self._prepare)
                while True:
                    self.phase = StartupPhase.LOADING
                    await self._wait_for_start(weights.path)
                    await asyncio.to_thread(weights.check_unchanged)
                    await self._serve_until_vllm_ends()
        finally:
            self._weights.release()
            self._cache.release()

    def _prepare(self) -> Weights:
        settings = self._settings
        model = settings.model
        if settings.compile_cache:
            self._cache.hold(settings.compile_cache)
        gpu_memory = None
        if settings.gpu_bytes:
            gpu_memory = GpuMemory(settings.gpu_bytes, model.gpus, model.precision or Precision.BF16, is_for_vllm=True)
        with self._weights.loading(gpu_memory) as weights:
            checkpoint = ModelCheckpoint.read(weights.path, model)
            self._loaded_mib = checkpoint.loaded_mib(weights.mebibytes(), model.precision)
            if gpu_memory:
                gpu_memory._replace(precision=None).check({}, self._loaded_mib << 20)
            chosen = configuration.options(checkpoint, model.task, settings.max_batched_tokens)
            configuration.write(settings.folder, chosen)
        log.info("vLLM gets the weights %s, with %s", weights.version, json.dumps(chosen))
        self._note = ""
        return weights

    async def _wait_for_start(self, folder: Path) -> None:
        while True:
            if await self._check_health() is Health.HEALTHY:
                with suppress(LoadError):
                    loaded = (await self._vllm.folders()).get(self._settings.model.name)
                    if loaded == str(folder):
                        return
                    self._note_other_weights()
            await asyncio.sleep(_POLL_SECONDS)

    async def _serve_until_vllm_ends(self) -> None:
        """A vLLM that restarts has no adapters, so each of its runs gets an AdapterSync of its own."""
        self.phase = StartupPhase.WARMING
        listed = os.environ.get(FILE_VARIABLE)
        vllm = self._vllm
        adapters = AdapterSync(
            Path(listed) if listed else None, vllm.load_adapter, vllm.unload_adapter, self._settings.model
        )
        self._adapters = adapters
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(adapters.run()), group.create_task(self._warm_up(adapters))]
            while await self._check_health() is not Health.ABSENT:  # noqa: ASYNC110 - vLLM can only be polled.
                await asyncio.sleep(_POLL_SECONDS)
            for task in tasks:
                task.cancel()
        self._adapters = None
        log.info("vLLM has ended")

    async def _warm_up(self, adapters: AdapterSync) -> None:
        self._gives_embeddings = await self._vllm.gives_embeddings()
        await adapters.wait_until_tried()
        if self._settings.model.measure and self._measured is None:
            self._measured = await self._measure()
        self._transport = await asyncio.to_thread(nccl_log.transport)
        self.phase = StartupPhase.READY
        log.info("vLLM is ready")

    async def _measure(self) -> SampleMeasurement:
        """vLLM fills whatever memory it has, so the weights stand for what the model needs."""
        try:
            seconds, rate = await self._vllm.measure(embeds=self._gives_embeddings)
        except LoadError as error:
            log.warning("the model takes no sample request, so it is not timed: %s", error)
            return SampleMeasurement(seconds=None, rate=None, memory_mib=self._loaded_mib)
        return SampleMeasurement(seconds=seconds, rate=rate, memory_mib=self._loaded_mib)

    async def _check_health(self) -> Health:
        health = await self._vllm.health()
        self._failing_since = (self._failing_since or time.monotonic()) if health is Health.FAILING else None
        if health is Health.ABSENT and self._has_other_weights:
            self._has_other_weights = False
            self._note = ""
        return health

    def _note_other_weights(self) -> None:
        if not self._has_other_weights:
            self._has_other_weights = True
            self._set_note("vLLM has loaded other weights than the revision's, and will be restarted")

    def _set_note(self, note: str) -> None:
        log.warning("%s", note)
        self._note = note
