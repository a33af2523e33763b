import asyncio

import pytest

from slicewise.api.service import Key
from slicewise.controller.queue import WorkQueue
from tests.support.waiting import eventually

A, B = Key("n", "a"), Key("n", "b")


@pytest.fixture
async def start():
    workers = []

    def start(handle):
        queue = WorkQueue()
        workers.extend(asyncio.create_task(queue.work(handle)) for _ in range(3))
        return queue

    yield start
    for worker in workers:
        worker.cancel()


async def test_changes_during_a_reconcile_cause_one_more_and_hold_up_no_other_key(start):
    handled, gate = [], asyncio.Event()

    async def handle(key):
        handled.append(key)
        if key == A:
            await gate.wait()

    queue = start(handle)
    queue.add(A)
    await eventually(lambda: handled)
    for key in (A, A, A, B):
        queue.add(key)
    await eventually(lambda: B in handled)
    assert handled == [A, B]
    gate.set()
    await eventually(lambda: len(handled) > 2 and not queue.longest_run())
    assert handled == [A, B, A]


async def test_a_failure_is_retried(start):
    outcomes = [None, RuntimeError(), RuntimeError()]

    async def handle(_):
        if error := outcomes.pop():
            raise error

    start(handle).add(A)
    await eventually(lambda: not outcomes)
    assert outcomes == []
