"""Chooses the pod for a prompt, by weighing the prefill that each pod's cache would save against that pod's load.

A router sees only some of a conversation's turns. So besides its own index it uses rendezvous hashing, on which all
routers agree, to guess where the other turns went. docs/design/prefix-routing.md explains the design.
"""

import math
from array import array
from collections.abc import Sequence
from hashlib import blake2b
from random import random

from slicewise.router.core.endpoint import Endpoint
from slicewise.router.core.prefix import PromptPrefix

# Work is counted in bytes of prompt to prefill. This much stands for the rest of a request's work, so a pod that saves
# as much again may have twice the load of another.
_BASE_WORK_BYTES = 4096
# This is added to every pod's load. A router sees only its own requests, and one or two more of those are chance.
_BASE_LOAD = 4
# A request waits for the prefills that were sent just before it, of which about this part is still to be done.
_BACKLOG_WEIGHT = 0.5
# A typical reply is this long. It is cached too, and is part of the next turn's prompt.
_REPLY_BYTES = 1024
# A pod that has not served an adapter lately may have to load it, and to wait for a free slot in its batch.
_ADAPTER_SWAP_BYTES = 8192
# An adapter counts as served lately while it is among this many that the pod was last sent.
_RECENT_ADAPTERS = 4
# A shared prefix is spread over this many times the pods that its share of the requests would fill.
_SPREAD = 2
# The moving average of reuse spans about the last 100 requests.
_REUSE_GAIN = 0.01
# Popularity is counted in this many buckets, which are halved after as many requests.
_BUCKETS = 1024
# Counting starts as if after this many requests, so that the first few do not make their prefixes look popular.
_PRIOR_REQUESTS = 32


class PrefixAffinity:
    """Holds what one revision's recent prompts have in common. Each endpoint holds what it was sent."""

    def __init__(self) -> None:
        self._reuse = 1.0
        """The part of a prompt that this router has usually seen before."""
        self._counts = array("H", [0]) * _BUCKETS
        self._total_count = _PRIOR_REQUESTS

    def choose(self, prefix: PromptPrefix, candidates: Sequence[Endpoint]) -> Endpoint:
        group = self._group(prefix, candidates)
        # These are the bytes that a pod holds, or will be asked for again, if all routers follow the hashes.
        hashed_bytes = dict.fromkeys(group, prefix.ends[prefix.shared_block])
        if prefix.conversation or len(group) == 1:
            home = ranked(group, prefix.conversation or b"")[0]
            hashed_bytes[home] = prefix.size + _REPLY_BYTES

        def cost(endpoint: Endpoint) -> tuple[float, float]:
            matched = endpoint.prefixes.matched_bytes(prefix)
            saved = matched + self._reuse * max(hashed_bytes.get(endpoint, 0) - matched, 0)
            work = _BASE_WORK_BYTES + prefix.size - saved
            if endpoint.in_flight:
                work += _BACKLOG_WEIGHT * endpoint.recent_prefill_bytes
            if prefix.adapter and prefix.adapter not in endpoint.recent_adapters:
                work += _ADAPTER_SWAP_BYTES / 2 if endpoint in hashed_bytes else _ADAPTER_SWAP_BYTES
            return work * (endpoint.cost + _BASE_LOAD * endpoint.penalty), random()

        return min(candidates, key=cost)

    def record(self, prefix: PromptPrefix, chosen: Endpoint, endpoints: Sequence[Endpoint]) -> None:
        """Notes that the prompt is being sent to `chosen`, which is one of the revision's `endpoints`."""
        longest_match = max(each.prefixes.matched_bytes(prefix) for each in (chosen, *endpoints))
        self._reuse += _REUSE_GAIN * (longest_match / prefix.size - self._reuse)
        self._count(_group_key(prefix))
        # The router does not know how fast a pod is, so a prefill fades as the other pods get their turns.
        for endpoint in endpoints:
            endpoint.recent_prefill_bytes *= 1 - 1 / len(endpoints)
        chosen.recent_prefill_bytes += prefix.size - chosen.prefixes.matched_bytes(prefix)
        chosen.prefixes.add(prefix)
        if prefix.adapter:
            others = [each for each in chosen.recent_adapters if each != prefix.adapter]
            chosen.recent_adapters = (prefix.adapter, *others[: _RECENT_ADAPTERS - 1])

    def _group(self, prefix: PromptPrefix, candidates: Sequence[Endpoint]) -> list[Endpoint]:
        """Returns the pods that should hold the shared prefix or the adapter: one if it is rare, all if it is common.

        Routers see about the same shares. Where they differ, the smaller group is a part of the larger.
        """
        key = _group_key(prefix)
        share = self._counts[_bucket(key)] / self._total_count
        return ranked(candidates, key)[: max(math.ceil(_SPREAD * share * len(candidates)), 1)]

    def _count(self, key: bytes) -> None:
        self._counts[_bucket(key)] += 1
        self._total_count += 1
        if self._total_count == 2 * _BUCKETS:
            self._counts = array("H", (count // 2 for count in self._counts))
            self._total_count //= 2


def _group_key(prefix: PromptPrefix) -> bytes:
    if prefix.adapter:
        return blake2b(prefix.adapter.encode(), digest_size=8).digest()
    return prefix.keys[prefix.shared_block]


def _bucket(key: bytes) -> int:
    return int.from_bytes(key) % _BUCKETS


def ranked(endpoints: Sequence[Endpoint], key: bytes) -> list[Endpoint]:
    """This is rendezvous hashing: a pod that comes or goes leaves the order of the others as it is."""
    return sorted(endpoints, key=lambda each: blake2b(key + each.pod.name.encode(), digest_size=8).digest())
