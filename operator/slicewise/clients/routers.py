"""Asking routers directly for what a scrape would tell too late."""

import asyncio
from collections.abc import Iterable

import aiohttp

from slicewise.api import names

_TIMEOUT = aiohttp.ClientTimeout(total=2)


class Routers:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def revisions_in_use(self, urls: Iterable[str], model: str) -> frozenset[str] | None:
        """The model's revisions that any router sends to or awaits a reply from; None unless all answer."""
        answers = await asyncio.gather(*(self._ask(url, model) for url in urls))
        return None if None in answers else frozenset().union(*filter(None, answers))

    async def _ask(self, url: str, model: str) -> frozenset[str] | None:
        address = f"{url}{names.ROUTER_STATE_PATH}/{model}"
        try:
            async with self._session.get(address, timeout=_TIMEOUT, allow_redirects=False) as response:
                return frozenset((await response.json())["revisions"]) if response.status == 200 else None
        except (aiohttp.ClientError, TimeoutError, KeyError, TypeError, ValueError):
            return None
