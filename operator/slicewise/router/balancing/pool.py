"""Chooses among the pods of one revision. The module `health` sets their penalties, and ejects them."""

from collections.abc import Collection, Iterable
from random import random
from typing import NamedTuple

from slicewise.router.balancing.affinity import PrefixAffinity
from slicewise.router.core.endpoint import Endpoint, ModelPod
from slicewise.router.core.prefix import PromptPrefix
from slicewise.shared.trial import baseline


class CanaryLoad(NamedTuple):
    pods: int
    share: float
    """The canary's part of the requests that go to it and to stable."""


class EndpointPool:
    def __init__(self, revision: str) -> None:
        self.revision = revision
        self.pods_key = revision
        """Where the directory lists its pods."""
        self.endpoints: list[Endpoint] = []
        self.serving: list[Endpoint] = []
        """The endpoints that are not ejected or, if all are, every endpoint."""
        self.median_log_latency: float | None = None
        self.canary: CanaryLoad | None = None
        """Stable's pool has this during a canary, to give some of its pods the same load as the canary's have."""
        self.affinity = PrefixAffinity()
        self._same_zone: list[Endpoint] = []
        self._baseline: list[Endpoint] = []
        self._non_baseline: list[Endpoint] = []
        self._baseline_share = 1.0

    def update(self, pods: Iterable[ModelPod], now: float) -> None:
        known = {endpoint.pod.name: endpoint for endpoint in self.endpoints}
        self.endpoints = []
        for pod in pods:
            endpoint = known.get(pod.name) or Endpoint(pod, self.revision, joined_at=now)
            if (pod.restarts, pod.address) != (endpoint.pod.restarts, endpoint.pod.address):
                endpoint.prefixes.clear()
            endpoint.pod = pod
            self.endpoints.append(endpoint)
        self.regroup()

    def regroup(self) -> None:
        """Recomputes the lists that `pick` draws from, after a pod has come, gone or been ejected."""
        self.serving = [each for each in self.endpoints if not each.ejected_until] or self.endpoints
        self._same_zone = [each for each in self.serving if not each.pod.is_in_other_zone] or self.serving
        size = len(self.serving)
        if self.canary:
            size, self._baseline_share, _ = baseline(size, self.canary.pods, self.canary.share)
        # Sorting by name makes all routers choose the same pods.
        ranked = sorted(self.serving, key=lambda each: each.pod.name)
        self._baseline = ranked[:size]
        self._non_baseline = ranked[size:]
        for index, endpoint in enumerate(ranked):
            endpoint.is_compared = index < size

    def lacking(self, adapter: str | None) -> list[Endpoint]:
        """Returns the endpoints that cannot answer a call for the adapter."""
        return [each for each in self.endpoints if adapter not in each.pod.adapters] if adapter else []

    def holding(self, adapter: str | None) -> list[Endpoint]:
        """Returns the endpoints that can answer a call for the adapter, which are all if it is None."""
        return [each for each in self.endpoints if adapter in each.pod.adapters] if adapter else self.endpoints

    def pick(self, tried: Collection[Endpoint] = (), prefix: PromptPrefix | None = None) -> Endpoint | None:
        """Returns the best pod for a prompt or else the cheaper of two random pods, one of them in the router's zone.

        That is the "power of two choices". If every router took the cheapest pod, they would all overload the same one.
        """
        preferred = self._same_zone
        candidates = self.serving
        if tried:
            untried = [each for each in candidates if each not in tried]
            preferred = candidates = untried or [each for each in self.endpoints if each not in tried]
        elif self._non_baseline:
            preferred = candidates = self._baseline if random() < self._baseline_share else self._non_baseline
        if not candidates:
            return None
        if prefix:
            return self.affinity.choose(prefix, candidates)
        first = preferred[int(random() * len(preferred))]
        second = candidates[int(random() * (len(candidates) - 1))]
        if second is first:
            second = candidates[-1]
        return second if second.cost < first.cost else first

    def pick_away_from(self, broken: ModelPod, tried: Collection[Endpoint], *, may_share_node: bool) -> Endpoint | None:
        """Returns another pod, if possible on another node, since the whole node may have failed."""
        same_pod = [each for each in self.endpoints if each.pod.name == broken.name]
        same_node = [each for each in self.endpoints if broken.node and each.pod.node == broken.node]
        elsewhere = self.pick([*tried, *same_pod, *same_node])
        return elsewhere or (self.pick([*tried, *same_pod]) if may_share_node else None)
