"""This module keeps a pod's members within its memory. It evicts from the device to the host, and then to disk."""

import asyncio
from collections import Counter
from collections.abc import Callable
from time import monotonic

from slicewise_server.core.errors import LoadError
from slicewise_server.engines.gpu import offloading, unloading
from slicewise_server.fairness.worker import Worker
from slicewise_server.pool.eviction import choose_victim
from slicewise_server.pool.footprint import Footprint
from slicewise_server.pool.member import Member, Tier

# Requests end all the time, so a member that waits for room looks this often.
_POLL_SECONDS = 0.005
# A model's objects refer to each other, so only a collection frees them. That takes a while, and so is done when this
# part of the memory is garbage.
_GARBAGE_SHARE = 0.1


class PoolMemory:
    def __init__(self, capacity: Footprint, device_type: str, on_evicted: Callable[[Member], None]) -> None:
        """`on_evicted` is told of each member that has left its tier, since requests may have come meanwhile."""
        self.capacity = capacity
        self.used = Footprint()
        self.evictions = Counter(dict.fromkeys((Tier.HOST, Tier.DISK), 0))
        """By the tier that they went to."""
        self._device_type = device_type
        self._on_evicted = on_evicted
        self._held: dict[Member, Footprint] = {}
        self._garbage = Footprint()
        self._lock = asyncio.Lock()
        self._transfers = Worker("transfers")

    @property
    def members(self) -> list[Member]:
        return list(self._held)

    async def reserve(self, member: Member, wanted: Footprint) -> None:
        """Evicts others until the member can hold that much. Raises LoadError if it is more than the pool has."""
        self._check_fits(wanted)
        while not await self._make_room(member, wanted):  # noqa: ASYNC110 - see _drain.
            await asyncio.sleep(_POLL_SECONDS)

    async def correct(self, member: Member, measured: Footprint) -> None:
        """Records what a member has turned out to take. It waits for no one, since others may be waiting for it."""
        self._check_fits(measured)
        await self._make_room(member, measured)
        self._set_held(member, measured)

    def _check_fits(self, wanted: Footprint) -> None:
        if wanted.fits_in(self.capacity):
            return
        is_gpu = wanted.device > self.capacity.device
        needed, limit = (wanted.device, self.capacity.device) if is_gpu else (wanted.host, self.capacity.host)
        field = "memory" if is_gpu or self._device_type == "cpu" else "hostMemory"
        raise LoadError(
            f"the model needs {needed / 2**20:.1f} MiB, and each pod of the pool has {limit / 2**20:.1f} MiB for all "
            f"its members; raise {field} in the ModelPool, or remove modelPool"
        )

    async def restore(self, member: Member) -> None:
        """Brings a member back from the host."""
        assert member.model
        assert member.model.offloaded
        assert member.footprint
        await self.reserve(member, member.footprint)
        await self._transfers.call(member.model.offloaded.restore)
        member.model.offloaded = None

    async def unload(self, member: Member) -> None:
        """Frees all that the member holds, once its requests have ended."""
        await _drain(member)
        if member.model:
            member.model.stop()
        member.model = None
        member.tier = Tier.DISK
        self._garbage = self._garbage.plus(self._held.get(member, Footprint()))
        self._set_held(member, None)

    def close(self) -> None:
        self._transfers.close()

    async def _make_room(self, member: Member, wanted: Footprint) -> bool:
        """Returns False if there is no room, and no other member can be evicted yet."""
        async with self._lock:
            while True:
                growth = wanted.minus(self._held.get(member, Footprint()))
                free = self.capacity.minus(self.used)
                lacks_device = growth.device > max(free.device, 0)
                if not lacks_device and growth.host <= max(free.host, 0):
                    break
                if not await self._evict_one(is_for_device=lacks_device):
                    return False
            self._set_held(member, wanted)
            await self._collect_garbage()
            return True

    async def _evict_one(self, *, is_for_device: bool) -> bool:
        sizes = {member: held.device if is_for_device else held.host for member, held in self._held.items()}
        candidates = {member: size for member, size in sizes.items() if size and not member.transition}
        # For room on the host, those that have already left the device go first.
        offloaded = {member: size for member, size in candidates.items() if member.tier is Tier.HOST}
        victim = choose_victim(offloaded or candidates, monotonic())
        if victim is None:
            return False
        victim.transition = asyncio.current_task()
        try:
            await _drain(victim)
            if not (is_for_device and victim.tier is Tier.DEVICE and await self._offload(victim)):
                await self.unload(victim)
            self.evictions[victim.tier] += 1
        finally:
            victim.transition = None
            self._on_evicted(victim)
        return True

    async def _offload(self, member: Member) -> bool:
        """Returns False if the host has no room for it, or its weights are not torch's."""
        assert member.model
        held = self._held[member]
        others = [each for each in self._held if each.tier is Tier.HOST and not each.transition]
        if self.used.host - sum(self._held[each].host for each in others) + held.device > self.capacity.host:
            return False
        while self.used.host + held.device > self.capacity.host:
            if not await self._evict_one(is_for_device=False):
                return False
        weights = await self._transfers.call(offloading.OffloadedWeights, member.model.task, self._device_type)
        if 2 * weights.size < held.device:
            return False
        member.model.offloaded = weights
        member.tier = Tier.HOST
        self._set_held(member, Footprint(max(held.device - weights.size, 0), held.host + weights.size))
        return True

    def _set_held(self, member: Member, held: Footprint | None) -> None:
        self.used = self.used.minus(self._held.pop(member, Footprint()))
        if held:
            self._held[member] = held
            self.used = self.used.plus(held)

    async def _collect_garbage(self) -> None:
        allowed = Footprint(*(int(_GARBAGE_SHARE * limit) for limit in self.capacity))
        if not self._garbage.fits_in(allowed):
            self._garbage = Footprint()
            await asyncio.sleep(0)  # The cancelled tasks of the stopped models must end first.
            await self._transfers.call(unloading.free_dropped_models)


async def _drain(member: Member) -> None:
    member.is_open = False
    while member.running:  # noqa: ASYNC110 - an event would cost every request, and few members ever wait here.
        await asyncio.sleep(_POLL_SECONDS)
