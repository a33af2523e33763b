"""Asking the namespace's other routers how much they are asked for, to share out rate limits."""

import asyncio
from contextlib import suppress
from time import monotonic

import aiohttp
import msgspec

from slicewise.api import names
from slicewise.router.table import Table

DEMAND_PATH = f"{names.STATE_PATH}/-/demand"
_SECONDS = 0.25
_TIMEOUT = aiohttp.ClientTimeout(total=1)


def demands(table: Table) -> dict[str, float]:
    return {name: route.limiter.demand for name, route in table.routes.items() if route.limiter}


async def share_limits(table: Table) -> None:
    async with aiohttp.ClientSession(timeout=_TIMEOUT) as session:
        while True:
            await asyncio.sleep(_SECONDS)
            if not any(route.limiter for route in table.routes.values()):
                continue
            answers = await asyncio.gather(*(_ask(session, url) for url in table.roster.peers))
            for name, route in table.routes.items():
                if limiter := route.limiter:
                    # One that does not answer is taken to be as busy as this, so that together they keep the limit.
                    limiter.share_with([answer.get(name, limiter.demand) for answer in answers], monotonic())


async def _ask(session: aiohttp.ClientSession, url: str) -> dict[str, float]:
    with suppress(aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
        async with session.get(url + DEMAND_PATH) as response:
            return msgspec.json.decode(await response.read(), type=dict[str, float])
    return {}
