"""Open-loop load: each request goes when it is due, whatever has become of the others."""

import asyncio
import random
from collections.abc import Sequence
from itertools import cycle
from time import monotonic, process_time

import aiohttp

from slicewise.bench.target import BenchError, Target
from slicewise.bench.trial import Sample, Trial

_FEWEST_REQUESTS = 20


def at_rate(rate: float, seconds: float, chance: random.Random) -> list[float]:
    """Poisson arrivals, but exactly as many as the rate says."""
    count = max(round(rate * seconds), _FEWEST_REQUESTS)
    return sorted(chance.uniform(0, count / rate) for _ in range(count))


def of_trace(counts: Sequence[float], chance: random.Random) -> list[float]:
    """`counts` are by second. Fractions of a request carry over."""
    times, owed = list[float](), 0.0
    for second, count in enumerate(counts):
        whole, owed = divmod(owed + count, 1)
        times += sorted(second + chance.random() for _ in range(int(whole)))
    return times


class Load:
    def __init__(self, session: aiohttp.ClientSession, target: Target) -> None:
        self._session, self._url, self._bodies = session, target.url, cycle(target.bodies)
        self._last_refusal = ""

    async def lone_seconds(self) -> float:
        """Wakes and warms the server, or waits out its backlog. Raises BenchError if it takes no request."""
        spans = []
        for _ in range(3):
            sample = await self._send(began := monotonic())
            spans += [] if sample.error else [monotonic() - began]
        if not spans:
            raise BenchError(f"a lone request to {self._url} failed: {sample.error} {self._last_refusal}".strip())
        return min(spans)

    async def run(self, rate: float, times: Sequence[float]) -> Trial:
        began, used, sent = monotonic(), process_time(), []
        async with asyncio.TaskGroup() as group:
            for offset in times:
                await asyncio.sleep(began + offset - monotonic())
                sent.append(group.create_task(self._send(began + offset)))
            own_cpu = (process_time() - used) / max(monotonic() - began, 1)
        return Trial(rate, [each.result() for each in sent], own_cpu)

    async def _send(self, due: float) -> Sample:
        lateness, events, error = monotonic() - due, list[float](), None
        try:
            async with self._session.post(self._url, data=next(self._bodies), allow_redirects=False) as reply:
                if reply.status >= 300:
                    error, self._last_refusal = str(reply.status), (await reply.text(errors="replace"))[:300]
                elif reply.content_type == "text/event-stream":
                    async for line in reply.content:
                        start = line[:24].replace(b" ", b"")
                        events += [monotonic()] * start.startswith(b"data:{")
                        error = "error event" if start.startswith((b'data:{"error"', b"error:")) else error
                else:
                    await reply.read()
        except TimeoutError:
            error, events = "timeout", []
        except aiohttp.ClientError as fault:
            error, self._last_refusal = "connection", str(fault)
        per_token = (events[-1] - events[0]) / (len(events) - 1) if len(events) > 1 and not error else None
        return Sample(due, lateness, (events[0] if events else monotonic()) - due, error, len(events), per_token)
