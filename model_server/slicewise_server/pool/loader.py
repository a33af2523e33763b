"""This module brings a member from its store or the disk into memory."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from time import monotonic

from slicewise_server.core.errors import LoadError
from slicewise_server.fairness.worker import Worker
from slicewise_server.pool.footprint import HeapMeter, ModelFiles
from slicewise_server.pool.member import Member
from slicewise_server.pool.memory import PoolMemory
from slicewise_server.pool.model import PooledModel, SharedResources
from slicewise_server.pool.settings import PoolSettings

LONGEST_TURN_SECONDS = 10
"""A load that takes longer no longer holds up the next."""
# This is for loading alone. A download has its own limit on silence.
_DEFAULT_TIMEOUT_SECONDS = 120
# Slow downloads must leave threads for the members whose files are already on disk.
_DOWNLOAD_THREADS = 4


class LoadHangsError(LoadError):
    """The thread that loads the member cannot be stopped."""


class MemberLoader:
    def __init__(
        self,
        settings: PoolSettings,
        shared: SharedResources,
        memory: PoolMemory,
        device_type: str,
        on_failure: Callable[[Member, BaseException], None],
    ) -> None:
        """`on_failure` is told of a model that cannot go on after it had loaded."""
        self._settings = settings
        self._shared = shared
        self._memory = memory
        self._device_type = device_type
        self._on_failure = on_failure
        self._downloads = Worker("download", _DOWNLOAD_THREADS)
        self._cached_files = Worker("files", _DOWNLOAD_THREADS)
        self._turns = asyncio.Lock()
        self._imports = asyncio.Lock()

    async def load(self, member: Member) -> None:
        """Sets the member's model. Raises LoadError, and then leaves the member to be unloaded."""
        entry = member.entry
        is_known = member.footprint is not None
        settings = replace(self._settings.of_member(entry, entry.version or member.version), findings=member.findings)
        model = member.model = PooledModel(entry, settings, self._shared, warms_up=not is_known)
        weights = await (self._cached_files if is_known else self._downloads).call(model.weights.fetch)
        files = None if is_known else await self._cached_files.call(ModelFiles.at, weights.path)
        expected = files.at_least(settings, self._device_type) if files else member.footprint
        assert expected
        # A member's own modules are in sys.modules while it loads, where no other's code may find them.
        async with self._imports if entry.runs_code else nullcontext(), self._turn():
            await self._memory.reserve(member, expected)
            started = monotonic()
            heap = HeapMeter() if files else None
            await self._start(member, model)
            member.load_seconds = monotonic() - started
            if files and heap:
                measured = await self._cached_files.call(
                    files.measure, model.task, settings, self._device_type, heap.growth()
                )
                await self._memory.correct(member, measured)
                member.footprint = measured
        member.version = model.weights.version
        member.gives_embeddings = model.status.gives_embeddings

    def close(self) -> None:
        self._downloads.close()
        self._cached_files.close()

    async def _start(self, member: Member, model: PooledModel) -> None:
        def report(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self._on_failure(member, error)

        timeout = member.entry.load_timeout or _DEFAULT_TIMEOUT_SECONDS
        serving = model.start()
        started = asyncio.create_task(model.has_started.wait())
        await asyncio.wait([serving, started], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        started.cancel()
        if serving.done():
            serving.result()
        if not model.has_started.is_set():
            raise LoadHangsError(f"the model did not load within {timeout:g} s; server.startupTimeout sets this limit")
        serving.add_done_callback(report)

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """Members load one at a time, since transformers changes settings of the whole process as a load begins."""
        is_held = True

        def release() -> None:
            nonlocal is_held
            if is_held:
                is_held = False
                self._turns.release()

        await self._turns.acquire()
        timer = asyncio.get_running_loop().call_later(LONGEST_TURN_SECONDS, release)
        try:
            yield
        finally:
            timer.cancel()
            release()
