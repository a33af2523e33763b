"""The small models, and clients that call them by Zipf's law and check every answer."""

import asyncio
import json
import random
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate

import aiohttp
import numpy as np

from tests.support.servers.pool import ONES, numbered_model

MODEL_BYTES = 2**19
# A member counts as twice its ONNX file, and a quarter of a mebibyte more.
MEMBER_BYTES = 2 * MODEL_BYTES + 2**18 + 2**13


def write_models(folder, count):
    return {f"m{number}": numbered_model(folder / f"m{number}", number, MODEL_BYTES) for number in range(count)}


@dataclass
class Tally:
    outcomes: Counter = field(default_factory=Counter)
    seconds: list = field(default_factory=list)
    answers: Counter = field(default_factory=Counter)
    """By the model that was asked, the revision that answered, and its answer."""

    def percentile_ms(self, percent):
        return 1000 * np.percentile(self.seconds, percent)


async def call_by_zipf(url, count, connections, is_done):
    weights = list(accumulate(1 / rank for rank in range(1, count + 1)))
    generator = random.Random(0)
    tally = Tally()

    async def keep_calling(session):
        while not is_done():
            (number,) = generator.choices(range(count), cum_weights=weights)
            started = time.perf_counter()
            try:
                async with session.post(f"{url}/v2/models/m{number}/infer", json=ONES) as reply:
                    body = await reply.read()
            except aiohttp.ClientError:
                tally.outcomes["failed"] += 1
                continue
            if reply.status != 200:
                tally.outcomes["failed"] += 1
                continue
            tally.seconds.append(time.perf_counter() - started)
            tally.outcomes["cold" if "cold" in reply.headers.get("Server-Timing", "") else "loaded"] += 1
            tally.answers[
                number, reply.headers.get("Slicewise-Revision"), json.loads(body)["outputs"][0]["data"][0]
            ] += 1

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(keep_calling(session) for _ in range(connections)))
    return tally


def for_seconds(url, count, connections, seconds):
    end = time.monotonic() + seconds
    return asyncio.run(call_by_zipf(url, count, connections, lambda: time.monotonic() > end))
