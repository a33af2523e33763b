"""The pool's server listens and serves its members until it is told to stop, or needs a new process."""

import asyncio
import logging
import multiprocessing
import os
import resource
import signal
from contextlib import AsyncExitStack, closing, suppress
from importlib import import_module
from typing import TYPE_CHECKING

import torch

from slicewise_common.transport.listener import Listener
from slicewise_server.core.deferred_imports import paused_collection
from slicewise_server.core.errors import LoadError
from slicewise_server.core.metrics import Metrics
from slicewise_server.engines.gpu import device
from slicewise_server.fairness.shared_worker import SharedWorker
from slicewise_server.pool import activity, footprint, loader
from slicewise_server.pool.failures import MemberFailures
from slicewise_server.pool.member_list import MemberList
from slicewise_server.pool.members import PoolMembers
from slicewise_server.pool.model import SharedResources
from slicewise_server.pool.reports import PoolReports
from slicewise_server.pool.routes import PoolRoutes
from slicewise_server.pool.settings import PoolSettings
from slicewise_server.serving.process import ServerProcess
from slicewise_server.serving.watchdog import Watchdog
from slicewise_server.storage.cache import ModelCache

if TYPE_CHECKING:
    from slicewise_server.protocols.tracing import ServerTracing

log = logging.getLogger(__name__)

# A batch that takes longer no longer holds up the other members.
_LONGEST_BATCH_SECONDS = 1
# Before a restart, the other members have this long to answer what they have accepted. Routers retry the rest.
_RESTART_DRAIN_SECONDS = 1
_CACHE_TRIM_SECONDS = 30
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
# These take seconds to import, which a member's first request should not wait for.
_LIBRARIES = (
    "slicewise_server.tasks.graphs.task",
    "slicewise_server.tasks.sentences.embedding",
    "slicewise_server.tasks.text.text_classification",
    "sentence_transformers",
    "transformers.models.bert.modeling_bert",
)


def import_libraries() -> None:
    """A process that has asked CUDA whether there is a GPU cannot fork one that uses it. So torch asks NVML instead."""
    os.environ[_ASK_NVML] = "1"
    with paused_collection():
        for name in _LIBRARIES:
            with suppress(ModuleNotFoundError):  # A member that needs it will say so.
                import_module(name)
    del os.environ[_ASK_NVML]


async def serve(settings: PoolSettings, host: str | None, port: int, tracing: "ServerTracing | None") -> bool:
    """Returns whether another process must take over. Raises LoadError if the pool itself cannot start."""
    with suppress(ValueError, OSError):  # Each member that is loaded holds a lock file of the cache open.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    stop = _stop_event()
    failures = MemberFailures(settings.folder)
    if crash := activity.last_crash(settings.folder):
        failures.blame(crash)
    chosen = device.select(settings.device)
    async with AsyncExitStack() as stack:
        shared = SharedResources(
            process=stack.enter_context(closing(ServerProcess())),
            batches=SharedWorker("model", _LONGEST_BATCH_SECONDS),
            loads=SharedWorker("load", loader.LONGEST_TURN_SECONDS),
            cpu_threads=torch.get_num_threads(),
            activity=stack.enter_context(closing(activity.ActivityLog(settings.folder))),
            metrics=Metrics(settings.name),
            tracing=tracing,
        )
        shared.metrics.gpu_memory = lambda: device.memory(chosen)
        capacity = footprint.capacity(settings, chosen)
        members = stack.enter_context(closing(PoolMembers(settings, shared, failures, capacity, chosen.type)))
        member_list = MemberList(settings.members_file, members)
        member_list.read()
        routes = PoolRoutes(members, member_list, PoolReports(settings.name, members, shared.metrics))
        listener = Listener(routes.handle_http, routes.handle_grpc)
        try:
            await stack.enter_async_context(listener.listening(host, port))
        except OSError as error:
            raise LoadError(f"cannot listen on port {port}: {error.strerror}") from error
        log.info("listening on %s:%d, with %d MiB for members", host or "*", port, sum(capacity) >> 20)
        jobs = (
            member_list.follow(),
            member_list.check_members(),
            shared.batches.replace_held_threads(),
            shared.loads.replace_held_threads(),
            Watchdog([shared.process.codec], sets_alarm=True).watch(),
            _trim_cache(ModelCache(settings.cache, settings.cache_size)),
            members.needs_restart.wait(),
            _drain_when_told(stop, listener),
        )
        tasks = [asyncio.create_task(job) for job in jobs]
        for task in tasks:
            stack.callback(task.cancel)
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()
        await listener.drain(_RESTART_DRAIN_SECONDS)
    return not stop.is_set()


def _stop_event() -> asyncio.Event:
    """Returns an event that is set by a signal, or when the parent process has gone."""
    stop = asyncio.Event()
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    if parent := multiprocessing.parent_process():
        loop.add_reader(parent.sentinel, stop.set)
    return stop


async def _drain_when_told(stop: asyncio.Event, listener: Listener) -> None:
    await stop.wait()
    await listener.drain()


async def _trim_cache(cache: ModelCache) -> None:
    while True:
        await asyncio.sleep(_CACHE_TRIM_SECONDS)
        await asyncio.to_thread(cache.make_room)
