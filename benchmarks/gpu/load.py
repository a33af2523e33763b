"""Load over HTTP, from several processes so that the clients do not limit the server.

Times are from the monotonic clock, which all processes of a machine share.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import get_context

import aiohttp
import orjson
import uvloop

from benchmarks.gpu.payloads import Payload
from benchmarks.gpu.server import COMPLETIONS, INFER

# 256 streams on an H100 are about 15,000 events a second, which would keep one process nearly busy.
_PROCESSES = 4
# Six full batches keep the model busy, and stay within the backlog that the server allows for images.
_CONNECTIONS = 6


@dataclass
class Trace:
    """What one client saw."""

    times: list[float] = field(default_factory=list)
    """When each token of a stream, or each reply, arrived."""
    errors: list[str] = field(default_factory=list)


@dataclass
class Load:
    traces: list[Trace]
    client_busy: float
    """The share of a core that the busiest process of clients used. Near 1, the clients may be the limit."""

    @property
    def errors(self) -> list[str]:
        return [error for trace in self.traces for error in trace.errors]


Client = Callable[[aiohttp.ClientSession, Trace], Awaitable[None]]


def generate(url: str, streams: int, context: int, tokens: int, vocabulary: int, seed: int) -> Load:
    """Streams completions at once. Their prompts are random, so they share no prefix in the cache."""
    generator = random.Random(seed)
    prompts = [generator.choices(range(vocabulary), k=context) for _ in range(streams)]
    return _run(url, [partial(_stream, prompt, tokens) for prompt in prompts])


def infer(url: str, payload: Payload, seconds: float) -> Load:
    """Each connection sends its next request when its last is answered."""
    return _run(url, [partial(_repeat, payload, seconds)] * _CONNECTIONS)


async def _stream(prompt: list[int], tokens: int, session: aiohttp.ClientSession, trace: Trace) -> None:
    body = {"model": "model", "prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True}
    async with session.post(COMPLETIONS, data=orjson.dumps(body)) as response:
        await _require_success(response)
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            event = orjson.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise aiohttp.ClientError(event["error"])
            # An event may hold several tokens. Each token's word has one "w".
            trace.times += [time.monotonic()] * event["choices"][0]["text"].count("w")
    if len(trace.times) != tokens:
        raise aiohttp.ClientError(f"the stream had {len(trace.times)} tokens of {tokens}")


async def _repeat(payload: Payload, seconds: float, session: aiohttp.ClientSession, trace: Trace) -> None:
    end = time.monotonic() + seconds
    # However slow the server is, a rate needs a few replies.
    while time.monotonic() < end or len(trace.times) < 4:
        async with session.post(INFER, data=payload.body, headers=payload.headers) as response:
            await _require_success(response)
            await response.read()
        trace.times.append(time.monotonic())


async def _require_success(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise aiohttp.ClientError(f"{response.status} {await response.text()}")


def _run(url: str, clients: Sequence[Client]) -> Load:
    count = min(_PROCESSES, len(clients))
    context = get_context("fork")
    # The processes wait for each other, so that all clients start together.
    with ProcessPoolExecutor(count, context, initializer=context.Barrier(count).wait) as pool:
        parts = list(pool.map(partial(_run_in_process, url), [clients[first::count] for first in range(count)]))
    return Load([trace for part in parts for trace in part.traces], max(part.client_busy for part in parts))


def _run_in_process(url: str, clients: Sequence[Client]) -> Load:
    async def follow(client: Client, session: aiohttp.ClientSession) -> Trace:
        trace = Trace()
        try:
            await client(session, trace)
        except (aiohttp.ClientError, TimeoutError) as error:
            trace.errors.append(f"{type(error).__name__}: {error}"[:200])
        return trace

    async def follow_all() -> list[Trace]:
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
            return await asyncio.gather(*(follow(client, session) for client in clients))

    started = time.monotonic()
    cpu_started = time.process_time()
    traces = uvloop.run(follow_all())
    return Load(traces, (time.process_time() - cpu_started) / (time.monotonic() - started))
