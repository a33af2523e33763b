import asyncio

import pytest

from slicewise.api.service import Key
from slicewise.clients.lease import LeadershipLostError, Lease


class OneLease:
    """Stands in for the API server, so that it can hang."""

    def __init__(self):
        self.lease, self.version, self.hangs = None, 0, False

    async def get(self, *_):
        return await asyncio.Future() if self.hangs else self.lease

    async def create(self, body):
        self.version += 1
        self.lease = body | {"metadata": {"resourceVersion": str(self.version)}}

    replace = create


def candidate(server, name):
    return Lease(server, Key("n", "lease"), name, seconds=1)


async def test_a_leader_whose_renewal_hangs_steps_down():
    server = OneLease()
    leader = candidate(server, "a")
    await leader.acquire()
    server.hangs = True
    with pytest.raises(LeadershipLostError):
        await leader.keep()


async def test_a_standby_waits_out_a_dead_leaders_lease():
    server, clock = OneLease(), asyncio.get_running_loop().time
    await candidate(server, "a").acquire()
    started = clock()
    await candidate(server, "b").acquire()
    assert clock() - started >= 1
    assert server.lease["spec"]["holderIdentity"] == "b"


async def test_only_the_holder_can_release():
    server = OneLease()
    await candidate(server, "a").acquire()
    await candidate(server, "b").release()
    assert server.lease["spec"]["holderIdentity"] == "a"
    await candidate(server, "a").release()
    assert server.lease["spec"] == {}
