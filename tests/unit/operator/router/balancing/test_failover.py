"""Sends requests to another cluster, which is a second router or a stand-in that can misbehave."""

import asyncio
import ssl
from ipaddress import ip_address

import pytest
from aiohttp import web

from slicewise.api import names
from slicewise.router.admission.failover_targets import FailoverTargets
from tests.support.certificates import Authority
from tests.support.http import free_port, serving
from tests.support.servers.router import HangingPod, RouterHarness, echo
from tests.support.waiting import eventually

SERVED_BY = names.SERVED_BY_HEADER


def secret(folder, **entries):
    folder.mkdir()
    for name, text in entries.items():
        (folder / name).write_text(text)
    return folder


def fail_over(harness, url, folder=None, traffic=None, **spec):
    harness.server.table.failover_targets = FailoverTargets({"far": folder} if folder else {}, harness.host)
    target = {"url": url} | ({"secretName": "far"} if folder else {})
    return harness.route(traffic={"failover": target} | (traffic or {}), **spec)


async def other_cluster(harness, handler=echo, **options):
    return await harness.stack.enter_async_context(serving(handler, "127.3.0.1", **options))


def answering(status):
    async def answer(_):
        return web.Response(status=status, headers={"Location": "/elsewhere"})

    return answer


async def test_a_request_goes_there_while_there_is_no_pod_counts_as_demand_here_and_comes_home(harness):
    url = await other_cluster(harness)
    fail_over(harness, url)
    away = await harness.post(data=b"x")
    assert (away.status, away.data, away.headers[SERVED_BY]) == (200, b"x", url.removeprefix("http://"))
    await harness.add_pod()
    home = await harness.post()
    assert (home.headers[names.REVISION_HEADER], SERVED_BY in home.headers) == ("r", False)
    assert await harness.metric("arrivals_total") == 2
    assert await harness.metric("requests_total", revision="r") == 1
    assert await harness.metric("failover_requests_total", result="served") == 1


async def test_it_gets_its_own_key_and_none_of_the_callers_whose_caches_stay_apart(harness, tmp_path):
    await harness.start(keys={"near": secret(tmp_path / "near", a="ann", b="bob")})
    folder = secret(tmp_path / "far", key="remote\n")
    fail_over(harness, await other_cluster(harness), folder, {"apiKeySecretName": "near"})
    replies = [await harness.post(headers={"x-api-key": key, "cookie": "c"}) for key in ("ann", "bob")]
    heard = [{name.lower(): value for name, value in each.headers.items()} for each in replies]
    assert [each["heard-authorization"] for each in heard] == ["Bearer remote"] * 2
    assert not heard[0].keys() & {"heard-x-api-key", "heard-cookie", "heard-slicewise-caller"}
    assert heard[0]["heard-slicewise-cache-scope"] != heard[1]["heard-slicewise-cache-scope"]
    assert (await harness.post()).status == 401


async def test_a_service_that_sleeps_is_woken_by_the_request_that_is_served_elsewhere(harness):
    remote = HangingPod()
    route = fail_over(harness, await other_cluster(harness, remote.handle), scaling={"minReplicas": 0})
    asking = asyncio.create_task(harness.post())
    await eventually(lambda: remote.requests)
    assert route.backend.backlog(0) == 1
    remote.release.set()
    assert (await asking).status == 200


@pytest.mark.parametrize("handler", [None, answering(503), answering(429)], ids=["dead", "503", "429"])
async def test_what_its_pods_cannot_take_is_served_there(harness, handler):
    fail_over(harness, await other_cluster(harness))
    await harness.add_pod(handler=handler)
    assert await harness.statuses(3) == {200}


async def test_a_request_whose_pods_both_break_is_served_there(harness):
    async def die(reader, writer):
        await reader.read(1)
        writer.transport.abort()

    fail_over(harness, await other_cluster(harness))
    for _ in range(2):
        await harness.add_raw_pod(die)
    assert (await harness.post()).status == 200


async def test_beyond_what_a_pod_answers_in_time_requests_overflow_and_the_rest_stay(harness):
    own = HangingPod()
    route = fail_over(harness, await other_cluster(harness))
    await harness.add_pod(handler=own.handle)
    route.backend.failover.learn(4, was_late=True)
    asking = [asyncio.create_task(harness.post()) for _ in range(10)]
    await eventually(lambda: sum(each.done() for each in asking) == 7)
    own.release.set()
    assert sum(SERVED_BY not in each.headers for each in await asyncio.gather(*asking)) == own.total == 3


@pytest.mark.parametrize("status", [302, 401, 404, 503])
async def test_a_request_that_is_not_served_there_waits_here_and_is_not_sent_again(harness, status):
    route = fail_over(harness, await other_cluster(harness, answering(status)))
    asking = asyncio.create_task(harness.post())
    await eventually(lambda: route.meter.failovers["failed"])
    harness.publish()
    await harness.add_pod()
    assert ((await asking).status, route.meter.failovers) == (200, {"served": 0, "failed": 1})


async def test_two_clusters_that_point_at_each_other_do_not_loop(harness):
    second = RouterHarness(harness.stack)
    second.servers = harness.servers[:]  # So it takes the next address.
    await second.start()
    second.servers = [second.server]
    routes = [fail_over(one, other.url, replicas=0) for one, other in ((harness, second), (second, harness))]
    assert (await harness.post()).status == 503
    assert (await harness.call(model_name="m")).done()
    assert [route.meter.failovers.total() for route in routes] == [2, 0]


async def test_a_stream_is_passed_on_over_tls_that_is_checked_against_the_secrets_authority(harness, tmp_path):
    async def stream(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b'data: {"choices": [{"text": "a"}]}\n\ndata: [DONE]\n\n')
        return response

    authority = Authority()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.3.0.1").configure_cert(context)
    url = await other_cluster(harness, stream, tls=context)
    asked = {
        "path": "/v1/completions",
        "json": {"model": "m", "stream": True},
        "headers": {names.REVISION_HEADER: "failover"},
    }
    fail_over(harness, url)
    refused = await harness.post(**asked)
    assert (refused.status, b"certificate verify failed" in refused.data) == (502, True)
    fail_over(harness, url, secret(tmp_path / "far", **{"ca.crt": authority.cert_pem.bytes().decode()}))
    reply = await harness.post(**asked)
    assert (reply.status, SERVED_BY in reply.headers, reply.data.endswith(b"[DONE]\n\n")) == (200, True, True)


@pytest.mark.parametrize("entries", [{}, {"tls.key": "-----BEGIN PRIVATE KEY-----\nabc\n"}])
async def test_nothing_is_sent_with_a_secret_that_holds_no_key(harness, tmp_path, entries):
    remote = HangingPod()
    fail_over(harness, await other_cluster(harness, remote.handle), secret(tmp_path / "far", **entries))
    reply = await harness.post(headers={names.REVISION_HEADER: "failover"})
    assert (reply.status, b"has no key" in reply.data, remote.total) == (502, True, 0)


async def test_the_router_does_not_call_its_namespaces_pods_for_a_tenant(harness):
    private = HangingPod()
    address = await harness.add_pod("of-another-service", private.handle)
    fail_over(harness, f"http://{address}:{names.MODEL_PORT}")
    reply = await harness.post(headers={names.REVISION_HEADER: "failover"})
    assert (reply.status, b"which a router may not call" in reply.data, private.total) == (502, True, 0)


async def test_a_cluster_that_is_down_is_named_to_whoever_asks_for_it(harness):
    fail_over(harness, f"http://127.3.0.1:{free_port()}")
    reply = await harness.post(headers={names.REVISION_HEADER: "failover"})
    assert (reply.status, b"127.3.0.1" in reply.data) == (502, True)


@pytest.mark.parametrize(
    ("address", "is_forbidden"),
    [
        ("169.254.0.9", True),
        ("fe80::1", True),
        ("127.0.0.1", True),
        ("::1", True),
        ("0.0.0.0", True),
        ("192.0.2.1", False),
    ],
)
def test_in_a_real_cluster_loopback_and_link_local_addresses_are_forbidden(address, is_forbidden):
    assert FailoverTargets({}).is_forbidden(ip_address(address)) is is_forbidden
