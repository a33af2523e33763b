"""This module follows the file that lists a pool's members, and tries out those that are new."""

import asyncio
import logging
import random
from collections import defaultdict
from pathlib import Path

import msgspec

from slicewise_common.members import MemberEntry
from slicewise_server.pool.members import PoolMembers

log = logging.getLogger(__name__)

# Asking for the file's size and time costs nothing.
_POLL_SECONDS = 0.25
# Several checks run at once, so that one slow download does not hold up the rest. They still load one at a time.
_CONCURRENT_CHECKS = 4


class MemberList:
    def __init__(self, file: Path, members: PoolMembers) -> None:
        self.revisions_by_service: dict[str, list[str]] = {}
        self._file = file
        self._members = members
        self._stamp: object = None
        self._changed = asyncio.Event()

    async def next_change(self) -> None:
        await self._changed.wait()

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            self.read()

    def read(self) -> None:
        """A file that cannot be read changes nothing. The kubelet makes none while the pool has never had a member."""
        try:
            facts = self._file.stat()
            stamp = facts.st_ino, facts.st_size, facts.st_mtime_ns
            if stamp == self._stamp:
                return
            self._stamp = stamp
            entries = msgspec.json.decode(self._file.read_text(encoding="utf-8-sig"), type=list[MemberEntry])
        except FileNotFoundError:
            return
        except (OSError, ValueError, msgspec.DecodeError) as error:
            log.error("cannot read the list of members, %s: %s", self._file, error)
            return
        self._members.update(entries)
        self.revisions_by_service = defaultdict(list)
        for revision, member in self._members.by_revision.items():
            self.revisions_by_service[member.entry.service].append(revision)
        self._changed.set()
        self._changed.clear()

    async def check_members(self) -> None:
        """Runs until cancelled. Each pod has an order of its own, and so skips what another has checked meanwhile."""
        slots = asyncio.Semaphore(_CONCURRENT_CHECKS)
        while True:
            due = list(filter(self._members.needs_check, self._members.by_revision.values()))
            random.shuffle(due)
            for member in due:
                await slots.acquire()
                if self._members.needs_check(member):
                    self._members.start_transition(member).add_done_callback(lambda _: slots.release())
                else:
                    slots.release()
            await asyncio.sleep(_POLL_SECONDS)
