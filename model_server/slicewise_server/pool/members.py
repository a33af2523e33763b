"""This module admits each request to its member, and has that member loaded first if it is not."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterable
from time import monotonic

from slicewise_common.members import FailureKind, MemberEntry
from slicewise_server.core.errors import (
    DeviceLostError,
    FastPathCrashError,
    LoadError,
    UnavailableError,
    one_line,
)
from slicewise_server.pool.failures import MemberFailures
from slicewise_server.pool.footprint import Footprint
from slicewise_server.pool.loader import LoadHangsError, MemberLoader
from slicewise_server.pool.member import Member, Tier
from slicewise_server.pool.memory import PoolMemory
from slicewise_server.pool.model import PooledModel, SharedResources
from slicewise_server.pool.settings import PoolSettings

log = logging.getLogger(__name__)


class PoolMembers:
    def __init__(
        self,
        settings: PoolSettings,
        shared: SharedResources,
        failures: MemberFailures,
        capacity: Footprint,
        device_type: str,
    ) -> None:
        self.by_revision: dict[str, Member] = {}
        self.failures = failures
        self.memory = PoolMemory(capacity, device_type, self._attend_to)
        self.needs_restart = asyncio.Event()
        """It is set when a member has left the process with a thread that hangs, or without its GPU."""
        self.requests = Counter(dict.fromkeys(Tier, 0))
        """By where each found its member."""
        self.loads = Counter(dict.fromkeys((Tier.HOST, Tier.DISK), 0))
        self.reload_seconds = 0.0
        self._loader = MemberLoader(settings, shared, self.memory, device_type, self._give_up)
        self._tasks: set[asyncio.Task[None]] = set()

    def update(self, entries: Iterable[MemberEntry]) -> None:
        before = self.by_revision
        self.by_revision = {}
        for entry in entries:
            member = before.get(entry.revision)
            if member and member.entry.id == entry.id and member.version in (None, entry.version or member.version):
                del before[entry.revision]
                member.entry = entry
            else:
                member = Member(entry)
            self.by_revision[entry.revision] = member
        for revision, member in before.items():
            self.failures.forget(revision)
            member.is_open = False
            self._attend_to(member)

    async def enter(self, member: Member) -> PooledModel:
        """Returns the member's model, which stays loaded until `leave`. Raises UnavailableError."""
        member.count_request()
        self.requests[member.tier] += 1
        if member.is_open and member.model:
            member.running += 1
            return member.model
        if self.failures.is_set_aside(member.entry.revision):
            raise _set_aside(member)
        admitted: asyncio.Future[PooledModel] = asyncio.get_running_loop().create_future()
        member.waiting.append(admitted)
        self._attend_to(member)
        try:
            return await admitted
        except asyncio.CancelledError:
            if admitted in member.waiting:
                member.waiting.remove(admitted)
            elif not (admitted.cancelled() or admitted.exception()):
                self.leave(member)
            raise

    def leave(self, member: Member) -> None:
        member.running -= 1

    def needs_check(self, member: Member) -> bool:
        """Whether only loading it, without a request, can tell the operator that it works."""
        revision = member.entry.revision
        is_unproven = (member.entry.needs_check and not member.version) or self.failures.has_failed_to_load(revision)
        is_idle = self._is_listed(member) and member.transition is None
        return is_unproven and is_idle and not self.failures.is_set_aside(revision)

    def start_transition(self, member: Member) -> asyncio.Task[None]:
        """Loads the member or, if it has left the list, unloads it. It must not be in a transition already."""
        task = member.transition = asyncio.create_task(self._transition(member))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)
        return task

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for member in self.memory.members:
            if member.model:
                member.model.stop()
        self._loader.close()
        self.memory.close()

    def _is_listed(self, member: Member) -> bool:
        return self.by_revision.get(member.entry.revision) is member

    def _attend_to(self, member: Member) -> None:
        """Starts to load a member that requests are waiting for, or to unload one that has left the list."""
        has_work = member.is_wanted or (member.model and not self._is_listed(member))
        if has_work and member.transition is None:
            self.start_transition(member)

    async def _transition(self, member: Member) -> None:
        try:
            if self._is_listed(member):
                await self._bring_in(member)
        except Exception as error:
            self._record_failure(member, error)
        if member.model and member.tier is Tier.DEVICE and self._is_listed(member):
            _admit(member, member.model)
        else:
            await self.memory.unload(member)
            _refuse(member, _set_aside(member) if self._is_listed(member) else _replaced(member))
        member.transition = None

    async def _bring_in(self, member: Member) -> None:
        origin = member.tier
        is_reload = member.footprint is not None
        if origin is Tier.HOST:
            started = monotonic()
            await self.memory.restore(member)
            seconds = monotonic() - started
        else:
            await self._loader.load(member)
            seconds = member.load_seconds
        member.tier = Tier.DEVICE
        self.loads[origin] += 1
        self.reload_seconds += seconds if is_reload else 0
        if self.failures.has_failed_to_load(member.entry.revision):
            self.failures.forget(member.entry.revision)
        if not is_reload:
            log.info("loaded %s, with the weights %s, in %.3f s", member.entry.revision, member.version, seconds)

    def _record_failure(self, member: Member, error: Exception) -> None:
        if isinstance(error, LoadHangsError | FastPathCrashError) or _has_lost_device(error):
            self._give_up(member, error)
        elif self._is_listed(member):
            message = str(error) if isinstance(error, LoadError) else f"loading the model failed: {one_line(error)}"
            self.failures.add(member.entry.revision, FailureKind.LOAD_FAILED, message)

    def _give_up(self, member: Member, error: BaseException) -> None:
        """Once the GPU is lost every member fails, so only the first is blamed."""
        member.is_open = False
        if not self.needs_restart.is_set():
            is_crash = isinstance(error, FastPathCrashError) or _has_lost_device(error)
            self.failures.add(member.entry.revision, FailureKind.CRASHED if is_crash else FailureKind.HUNG, str(error))
            self.needs_restart.set()


def _has_lost_device(error: BaseException) -> bool:
    return isinstance(error.__cause__, DeviceLostError)


def _admit(member: Member, model: PooledModel) -> None:
    """The requests that have waited count as running at once, so that the member is not evicted before they run."""
    admitted = [each for each in member.waiting if not each.done()]
    member.waiting = []
    member.running += len(admitted)
    member.is_open = True
    member.opened_at = monotonic()
    model.cold_requests = len(admitted)
    for each in admitted:
        each.set_result(model)


def _refuse(member: Member, error: UnavailableError) -> None:
    for each in member.waiting:
        if not each.done():
            each.set_exception(error)
    member.waiting = []


def _set_aside(member: Member) -> UnavailableError:
    return UnavailableError(f"model {member.entry.service!r} has failed, and is set aside; its status says why")


def _replaced(member: Member) -> UnavailableError:
    return UnavailableError(f"revision {member.entry.revision!r} has been replaced while the request waited")
