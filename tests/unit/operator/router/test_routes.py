"""The router over real sockets, before pods that are stand-ins so that they can misbehave."""

import asyncio
import gzip
import io
import random
from collections import Counter
from contextlib import AsyncExitStack

import aiohttp
import pytest
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from slicewise.api import names
from slicewise.router.admission import MAX_BODY_BYTES, Admission
from slicewise.router.meter import Meter
from slicewise.router.proxy import Proxy, open_session
from slicewise.router.routes import Routes
from slicewise.router.table import Table
from tests.support.http import free_port, serving
from tests.support.waiting import eventually


async def echo(request):
    return web.Response(
        body=await request.read(), headers={"Pod": request.host, "Told": request.headers[names.OBJECTIVE_HEADER]}
    )


class Rig:
    def __init__(self, stack):
        self.stack, self.table, self.meter, self.pods = stack, Table(), Meter("team"), []

    async def start(self, **options):
        proxy = Proxy(await self.stack.enter_async_context(open_session()), self.meter, **options)
        app = Routes(self.table, self.meter, proxy, lambda: True).application()
        url = await self.stack.enter_async_context(serving(app, auto_decompress=False))
        self.client = await self.stack.enter_async_context(aiohttp.ClientSession(url))

    async def add_pod(self, revision, handler=echo, **metadata):
        address = f"127.1.0.{len(self.pods) + 1}"
        if handler:
            await self.stack.enter_async_context(serving(handler, address, names.MODEL_PORT))
        status = {"podIP": address, "conditions": [{"type": "Ready", "status": "True"}]}
        self.pods.append({"metadata": {"labels": {names.REVISION_LABEL: revision}, **metadata}, "status": status})

    def route(self, *revisions):
        listed = [{"name": name, "role": role, "percent": share, "variant": name} for name, role, share in revisions]
        spec = {"experiment": {"stickyHeader": "x-user-id"}, "slo": {"latency": "200ms"}}
        self.table.rebuild([{"metadata": {"name": "m"}, "spec": spec, "status": {"revisions": listed}}], self.pods)
        self.meter.follow(self.table.routes.values())

    async def post(self, model="m", **options):
        async with self.client.post(f"/v2/models/{model}/infer", **options) as response:
            await response.read()
            return response

    async def revisions_in_use(self):
        async with self.client.get(f"{names.STATE_PATH}/m") as response:
            return (await response.json())["revisions"]

    def counts(self):
        families = text_string_to_metric_families(self.meter.exposition().decode())
        samples = [each for family in families for each in family.samples if each.name.endswith("requests_total")]
        return {(each.labels["revision"], each.labels["outcome"]): each.value for each in samples}


@pytest.fixture
async def rig(monkeypatch):
    random.seed(1)
    monkeypatch.setattr(names, "MODEL_PORT", free_port())
    async with AsyncExitStack() as stack:
        rig = Rig(stack)
        await rig.start()
        yield rig


class Hanging:
    def __init__(self):
        self.requests, self.release = 0, asyncio.Event()

    async def handle(self, _):
        self.requests += 1
        try:
            await self.release.wait()
        finally:
            self.requests -= 1
        return web.Response()


async def test_one_connection_is_split_by_request(rig):
    await rig.add_pod("old")
    await rig.add_pod("new")
    rig.route(("old", "Stable", 90), ("new", "Canary", 10))
    served = Counter([(await rig.post()).headers["Slicewise-Revision"] for _ in range(2000)])
    assert served["new"] == pytest.approx(200, abs=45)
    assert rig.counts()["new", "ok"] == served["new"]


async def test_a_user_always_gets_the_same_variant(rig):
    await rig.add_pod("control")
    await rig.add_pod("small")
    rig.route(("control", "Stable", 50), ("small", "Variant", 50))
    seen = {
        (user, (await rig.post(headers={"X-User-Id": user})).headers["Slicewise-Revision"])
        for user in list("abcdefghijklmnop") * 5
    }
    assert len(seen) == 16
    assert {revision for _, revision in seen} == {"control", "small"}


async def test_a_stuck_pod_is_avoided(rig):
    stuck = Hanging()
    await rig.add_pod("r", stuck.handle)
    rig.route(("r", "Stable", 100))
    pending = asyncio.create_task(rig.post())
    await eventually(lambda: stuck.requests)
    await rig.add_pod("r")
    rig.route(("r", "Stable", 100))
    assert {(await rig.post()).status for _ in range(20)} == {200}
    pending.cancel()


async def test_dead_and_leaving_pods_cost_no_request(rig):
    await rig.add_pod("r", handler=None)
    await rig.add_pod("r", deletionTimestamp="now")
    await rig.add_pod("r")
    rig.route(("r", "Stable", 100))
    assert {(await rig.post()).headers["Pod"] for _ in range(20)} == {f"127.1.0.3:{names.MODEL_PORT}"}


async def test_stable_stands_in_for_a_dead_canary_and_the_canary_is_blamed(rig):
    await rig.add_pod("old")
    await rig.add_pod("new", handler=None)
    rig.route(("old", "Stable", 50), ("new", "Canary", 50))
    assert {(await rig.post()).status for _ in range(40)} == {200}
    assert rig.counts()["new", "failed"] > 0


async def test_a_canary_with_no_share_never_stands_in(rig):
    await rig.add_pod("new")
    rig.route(("old", "Stable", 100), ("new", "Canary", 0))
    response = await rig.post()
    assert (response.status, response.headers["Retry-After"]) == (503, "1")


async def test_pods_are_told_the_services_objective_and_not_the_clients(rig):
    await rig.add_pod("r")
    rig.route(("r", "Stable", 100))
    assert (await rig.post(headers={names.OBJECTIVE_HEADER: "99"})).headers["Told"] == "0.2"


async def test_v1_requests_find_their_model_by_path_or_by_body(rig):
    await rig.add_pod("r")
    rig.route(("r", "Stable", 100))

    async def ask(path, body):
        async with rig.client.post(path, json=body) as response:
            return response.status, await response.json(content_type=None)

    assert await ask("/v1/models/m:predict", {"instances": [1]}) == (200, {"instances": [1]})
    assert await ask("/v1/embeddings", {"model": "m"}) == (200, {"model": "m"})
    status, reply = await ask("/v1/embeddings", {"model": "nope"})
    assert (status, "'nope'" in reply["error"]["message"]) == (404, True)
    assert (await ask("/v1/embeddings", ["m"]))[0] == 400
    assert rig.counts()["r", "ok"] == 2


async def test_an_unknown_model_is_named(rig):
    response = await rig.post("nope")
    assert (response.status, response.headers["Content-Type"]) == (404, "application/json")
    assert "'nope'" in (await response.json())["error"]


async def test_a_compressed_body_reaches_the_pod_whole(rig):
    await rig.add_pod("r")
    rig.route(("r", "Stable", 100))
    response = await rig.post(data=gzip.compress(b"hello"), headers={"Content-Encoding": "gzip"})
    assert await response.text() == "hello"


async def test_counters_start_at_zero_and_end_with_their_revision(rig):
    rig.route(("old", "Stable", 100))
    assert rig.counts()["old", "failed"] == 0
    rig.route(("new", "Stable", 100))
    assert {revision for revision, _ in rig.counts()} == {"", "new"}


async def test_a_retired_revision_is_in_use_until_its_last_reply(rig):
    slow = Hanging()
    await rig.add_pod("old", slow.handle)
    rig.route(("old", "Stable", 100))
    pending = asyncio.create_task(rig.post())
    await eventually(lambda: slow.requests)
    rig.route(("new", "Stable", 100))
    assert await rig.revisions_in_use() == ["new", "old"]
    slow.release.set()
    assert (await pending).status == 200
    assert await rig.revisions_in_use() == ["new"]


async def test_a_client_that_leaves_frees_the_pod(rig):
    slow = Hanging()
    await rig.add_pod("r", slow.handle)
    rig.route(("r", "Stable", 100))
    pending = asyncio.create_task(rig.post())
    await eventually(lambda: slow.requests)
    pending.cancel()
    await eventually(lambda: not slow.requests)
    assert rig.counts()["r", "abandoned"] == 1


async def test_a_pod_that_never_answers_gives_504(rig):
    await rig.start(timeout=0.05)
    await rig.add_pod("r", Hanging().handle)
    rig.route(("r", "Stable", 100))
    assert (await rig.post()).status == 504


async def test_overload_is_refused_and_then_forgotten(rig):
    slow = Hanging()
    await rig.start(admission=Admission(requests_per_model=2, bytes_per_model=100))
    await rig.add_pod("r", slow.handle)
    rig.route(("r", "Stable", 100))
    assert (await rig.post(data=b"x" * 101)).status == 503
    pending = [asyncio.create_task(rig.post(data=b"x" * 50)) for _ in range(2)]
    await eventually(lambda: slow.requests == 2)
    assert (await rig.post()).status == 503
    slow.release.set()
    await asyncio.gather(*pending)
    assert (await rig.post(data=b"x" * 100)).status == 200


async def test_a_huge_body_is_refused(rig):
    await rig.add_pod("r")
    rig.route(("r", "Stable", 100))
    assert (await rig.post(data=io.BytesIO(bytes(MAX_BODY_BYTES + 1)))).status == 413
