import asyncio
import time
from contextlib import asynccontextmanager


def until(check, seconds=120, describe=str):
    """Returns the first truthy result of `check`."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still false after {seconds} s. {describe()}"
        time.sleep(0.1)
    return result


async def eventually(check, seconds=30):
    async with asyncio.timeout(seconds):
        while not check():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


@asynccontextmanager
async def running(job):
    task = asyncio.create_task(job)
    try:
        yield
    finally:
        task.cancel()
