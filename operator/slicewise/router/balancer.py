"""Choosing among the pods of one revision."""

import random
from collections.abc import Collection, Iterable
from dataclasses import dataclass


@dataclass(eq=False)
class Endpoint:
    url: str
    in_flight: int = 0


class Pool:
    def __init__(self, revision: str) -> None:
        self.revision = revision
        self.endpoints: list[Endpoint] = []

    def update(self, urls: Iterable[str]) -> None:
        known = {endpoint.url: endpoint for endpoint in self.endpoints}
        self.endpoints = [known.get(url) or Endpoint(url) for url in urls]

    def pick(self, tried: Collection[Endpoint] = ()) -> Endpoint | None:
        """The less busy of two at random. Always taking the least busy would herd several routers onto it."""
        untried = [each for each in self.endpoints if each not in tried] if tried else self.endpoints
        pair = random.sample(untried, min(2, len(untried)))
        return min(pair, key=lambda endpoint: endpoint.in_flight, default=None)
