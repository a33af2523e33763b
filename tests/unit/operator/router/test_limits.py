"""Rate limits, bounds, and keeping one model's flood from its neighbours."""

import asyncio
import io
import random
from time import monotonic

import pytest

from slicewise.api.traffic import RateLimit
from slicewise.router.lobby import Lobby
from slicewise.router.rate_limit import Limiter
from slicewise.router.turnstile import Turnstile
from tests.support.router import Hanging
from tests.support.waiting import eventually


def passed(limit, offered, seconds=60):
    """What routers let through each second, when each is offered random arrivals at its rate in `offered(now)`."""
    generator, count = random.Random(1), 0
    limiters = [Limiter(RateLimit(requests_per_second=limit), len(offered(0)), 0) for _ in offered(0)]
    for step in range(1, seconds * 4000):
        now = step / 4000
        for place, (limiter, rate) in enumerate(zip(limiters, offered(now), strict=True)):
            count += generator.random() < rate / 4000 and not limiter.take(now)
            if step % 1000 == place * 300:
                limiter.share_with([other.demand for other in limiters if other is not limiter], now)
    return count / seconds


@pytest.mark.parametrize(
    "offered",
    [lambda _: (500, 500, 500), lambda _: (900, 30, 0), lambda now: (400, 0) if now % 10 < 5 else (0, 400)],
    ids=["even", "uneven", "moving"],
)
def test_routers_keep_one_limit_together(offered):
    assert 88 < passed(100, offered) < 104


def test_traffic_under_the_limit_passes_though_it_all_comes_to_one_router():
    assert passed(100, lambda _: (80, 0, 0)) == pytest.approx(80, rel=0.03)


def test_a_limit_below_one_request_per_router_holds():
    assert 0.3 < passed(0.5, lambda _: (10, 10, 10), seconds=120) < 0.55


async def test_over_the_limit_is_429_and_is_neither_load_nor_failure(rig):
    await rig.add_pod()
    rig.route(traffic={"rateLimit": {"requestsPerSecond": 0.01, "burst": 3}})
    replies = [await rig.post() for _ in range(5)]
    assert [reply.status for reply in replies] == [200, 200, 200, 429, 429]
    assert 50 < int(replies[-1].headers["Retry-After"]) <= 100
    assert (await rig.metric("requests_total"), await rig.metric("spared_requests_total", reason="rate_limited")) == (
        3,
        2,
    )
    rig.route(traffic={"rateLimit": {"requestsPerSecond": 0.01, "burst": 3}, "timeout": "5s"})
    assert (await rig.post()).status == 429


async def test_two_real_routers_keep_the_limit_and_hand_it_to_the_busy_one(rig):
    await rig.add_pod()
    clients = [rig.client]
    await rig.start()
    clients.append(rig.client)
    busy, started = rig.route(traffic={"rateLimit": {"requestsPerSecond": 40, "burst": 10}}).limiter, monotonic()
    count = 0
    while count < 80:
        rig.client = clients[0] if rig.client is clients[1] else clients[1]
        count += (await rig.post()).status == 200
    assert count <= 1.3 * (10 + 40 * (monotonic() - started))
    rig.client = clients[1]
    while busy._rate < 38:
        await rig.post()


async def test_one_models_backlog_is_refused_and_leaves_its_neighbour_room(rig):
    slow = Hanging()
    await rig.add_pod(handler=slow.handle)
    await rig.add_pod("other")
    rig.route(("other", "Stable", 100), name="neighbour")
    admission = rig.route().admission
    admission.max_requests, admission.max_bytes = 2, 100
    assert (await rig.post(data=b"x" * 101)).status == 503
    pending = [asyncio.create_task(rig.post(data=b"x" * 50)) for _ in range(2)]
    await eventually(lambda: slow.requests == 2)
    rig.server.table.memory.free = 0
    assert ((await rig.post()).status, (await rig.post("neighbour", data=b"x" * 200)).status) == (503, 200)
    slow.release.set()
    await asyncio.gather(*pending)
    assert (await rig.post(data=b"x" * 100)).status == 200
    assert await rig.metric("requests_total", model="m", revision="", outcome="failed") == 2


async def test_unfinished_bodies_of_unknown_models_make_way_for_new_ones(rig):
    await rig.add_pod()
    rig.route()
    lobby = rig.proxy._lobby = Lobby(max_requests=3, max_bytes=1000)
    readers = []
    for size in (1, 900, 2):
        head = b"POST /v1/embeddings HTTP/1.1\r\nContent-Length: 5000\r\n\r\n"
        readers.append((await rig.connect(head + bytes(size)))[0])
        await eventually(lambda size=size: size in lobby._sizes.values())
    body = io.BytesIO(b'{"model": "m"}'.ljust(200))
    assert (await rig.post(path="/v1/embeddings", data=body, expect100=True)).status == 200
    assert [b" 503 " in await reader.readline() for reader in readers[:2]] == [True, True]
    assert list(lobby._sizes.values()) == [2]


async def test_a_flood_starts_a_few_at_a_time_and_its_neighbour_goes_between():
    order, flood, neighbour = [], Turnstile(), Turnstile()

    async def start(turnstile, name):
        if turn := turnstile.enter():
            await turn
        order.append(name)

    tasks = [asyncio.create_task(start(flood, number)) for number in range(1000)]
    await asyncio.sleep(0)
    tasks.pop(500).cancel()
    await asyncio.gather(*tasks, start(neighbour, "neighbour"))
    assert order.index("neighbour") < 50
    assert [each for each in order if each != "neighbour"] == [number for number in range(1000) if number != 500]
