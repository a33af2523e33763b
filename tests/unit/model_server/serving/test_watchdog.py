"""A model that makes no progress ends the server, and one that is only slow does not."""

import asyncio
import subprocess
import sys
import threading
from contextlib import suppress
from unittest import mock

import aiohttp
import pytest

from slicewise.policy.status import restarts
from slicewise_server.core import limits
from slicewise_server.core.errors import LoadError
from slicewise_server.fairness.context import RequestContext
from slicewise_server.fairness.worker import Worker
from slicewise_server.serving import watchdog
from slicewise_server.serving.watchdog import Watchdog
from tests.support.http import tensor
from tests.support.servers.model_server import served, write_handler
from tests.support.waiting import eventually

HANDLER = """
def prepare(self, inputs): return self.wait("prepare", inputs)
def predict(self, inputs): return self.wait("predict", inputs)
def finish(self, inputs): return self.wait("finish", inputs)

def wait(self, method, inputs):
    if method == stuck_in:
        stuck.set()
        released.wait()
    return inputs
"""
# The regular expression takes for ever, and never lets go of the interpreter's lock.
FROZEN = """
import asyncio, re
from slicewise_server.core import limits
from slicewise_server.fairness.worker import Worker
from slicewise_server.serving.watchdog import Watchdog

async def main():
    limits.FROZEN_SECONDS = 1
    worker = Worker("model")
    watchdog = Watchdog([worker], sets_alarm=True)
    watching = asyncio.create_task(watchdog.watch())
    await asyncio.sleep(0)
    await worker.call(re.fullmatch, "(a+)+b", "a" * 100)

asyncio.run(main())
"""


@pytest.mark.parametrize(("method", "thread"), [("predict", "model"), ("prepare", "prepare"), ("finish", "prepare")])
async def test_a_stuck_handler_is_unready_and_ends_the_server_once_its_client_has_left(
    tmp_path, monkeypatch, method, thread
):
    monkeypatch.setattr(watchdog, "_CHECK_SECONDS", 0.02)
    monkeypatch.setattr(watchdog, "_SLOWDOWN", 0)
    stuck = threading.Event()
    released = threading.Event()

    async def ask():
        async with served(**write_handler(tmp_path, HANDLER)) as server:
            vars(sys.modules["slicewise_handler"]).update(stuck_in=method, stuck=stuck, released=released)
            server.session.headers["slicewise-timeout"] = "600"
            request = asyncio.create_task(server.post({"inputs": [tensor("x", "INT64", [1], [1])]}))
            await eventually(stuck.is_set)
            # On a busy machine, a healthy call before this one could also take that long.
            monkeypatch.setattr(limits, "STALL_SECONDS", 0.1)
            await eventually(lambda: not server.model.ready)
            with suppress(aiohttp.ClientError):
                assert (await server.get("/v2/health/ready"))[0] == 503
            request.cancel()
            await eventually(lambda: server.model._supervisor.main_task.done())

    with pytest.raises(LoadError, match=f"the model hangs: its {thread} thread made no progress"):
        await ask()
    released.set()


@pytest.mark.parametrize(
    ("slowest", "client", "is_computing", "ends_after"),
    [
        (0.1, None, True, 60),
        (40, None, True, 200),
        (300, None, True, 600),
        (900, None, True, 1800),
        (0.1, RequestContext(timeout=30), False, 60),
        (0.1, RequestContext(timeout=500), False, 499),
        (0.1, RequestContext(timeout=10**6), True, 600),
        (0.1, RequestContext(), True, 600),
        (0.1, RequestContext(), False, 120),
    ],
)
def test_how_long_a_call_may_take(slowest, client, is_computing, ends_after):
    worker = Worker("model", threads=0)
    worker.slowest_seconds = slowest
    worker.busy_since[0] = 0
    dog = Watchdog([worker])
    dog.requests = {RequestContext(timeout=600): 1} | ({client: 0} if client else {})  # The first came too late.
    dog._computed_at = ends_after * is_computing
    dog.check(ends_after)
    with pytest.raises(LoadError):
        dog.check(ends_after + 1)


def test_a_hang_that_holds_the_interpreters_lock_ends_the_process_and_status_says_why():
    ended = subprocess.run([sys.executable, "-c", FROZEN], capture_output=True, text=True, timeout=120, check=False)
    assert "in fullmatch" in ended.stderr
    assert "the model hangs" in restarts.explain({}, {"exitCode": ended.returncode}, kills=()).message


async def test_an_idle_model_does_not_read_the_cpu_time_of_all_threads(monkeypatch):
    monkeypatch.setattr(watchdog, "_CHECK_SECONDS", 0.001)
    monkeypatch.setattr(watchdog, "process_time", mock.Mock(return_value=0.0))
    worker = Worker("model", threads=0)
    dog = Watchdog([worker])
    dog.check = mock.Mock()
    watching = asyncio.create_task(dog.watch())
    await eventually(lambda: dog.check.call_count > 2)
    assert not watchdog.process_time.called
    worker.busy_since[1] = 0.0
    await eventually(lambda: watchdog.process_time.called)
    watching.cancel()
