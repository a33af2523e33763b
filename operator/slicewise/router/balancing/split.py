"""Chooses the revision for a request: stable, the canary, or a variant of an experiment."""

import hashlib
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from slicewise.api import names
from slicewise.api.status import Role
from slicewise.router.balancing.member_pool import MemberEndpointPool
from slicewise.router.balancing.pool import CanaryLoad, EndpointPool
from slicewise.router.core.call import PIN_HEADER
from slicewise.router.core.endpoint import ModelPod
from slicewise.router.discovery.pods import pool_key
from slicewise.router.discovery.service import RoutedRevision, RoutingConfig
from slicewise_common.errors import RefusalError
from slicewise_common.headers import Headers

# This is the arm of the users whom no variant takes. Stable and the canary share it.
CONTROL = ""


def assign(experiment: str, user: str, percents: Mapping[str, int]) -> str:
    """Returns the user's arm, by weighted rendezvous hashing.

    That needs no state, so all routers agree, and changing a weight moves few users.
    """

    def score(arm: str) -> float:
        digest = hashlib.blake2b(f"{experiment}\0{arm}\0{user}".encode(errors="surrogateescape"), digest_size=6)
        uniform = (int.from_bytes(digest.digest()) + 0.5) / 2**48
        return -percents[arm] / math.log(uniform)

    return max(percents, key=score)


def _new_pool(revision: RoutedRevision) -> EndpointPool:
    if revision.model_pool:
        return MemberEndpointPool(revision.name, pool_key(revision.model_pool))
    return EndpointPool(revision.name)


@dataclass
class TrafficSplit:
    """A variant's percent is a share of the users, and the canary's is a share of the requests."""

    model: str
    stable: EndpointPool | None = None
    canary: EndpointPool | None = None
    previous: EndpointPool | None = None
    """It has no users. It is kept warm for going back to, and answers only pinned and replayed requests."""
    canary_share: float = 0
    mirror_share: float = 0
    variants: dict[str, EndpointPool] = field(default_factory=dict)
    arm_percents: dict[str, int] = field(default_factory=dict)
    sticky_header: bytes = names.USER_HEADER.encode()
    is_switched_off: bool = False
    """Whether spec.replicas is 0. A pool's pods are there all the same."""

    def updated(self, service: RoutingConfig) -> Self:
        """Returns the split that the service now asks for. Revisions that remain keep their pools."""
        known = {pool.revision: pool for pool in self.pools}
        split = type(self)(
            self.model, sticky_header=service.sticky_header.lower().encode(), is_switched_off=service.replicas == 0
        )
        canary_percent = 0
        for revision in service.revisions:
            pool = known.get(revision.name) or _new_pool(revision)
            if isinstance(pool, MemberEndpointPool):
                pool.replicas = revision.replicas
            if revision.role == Role.STABLE:
                split.stable = pool
            elif revision.role == Role.CANARY:
                split.canary = pool
                split.mirror_share = revision.mirror_percent / 100
                canary_percent = revision.percent
            elif revision.role == Role.PREVIOUS:
                split.previous = pool
            elif revision.percent and revision.variant:
                split.variants[revision.variant] = pool
                split.arm_percents[revision.variant] = revision.percent
        control_percent = 100 - sum(split.arm_percents.values())
        split.arm_percents[CONTROL] = control_percent
        split.canary_share = canary_percent / control_percent if control_percent else 0
        return split

    @property
    def pools(self) -> list[EndpointPool]:
        return [pool for pool in (self.stable, self.canary, *self.variants.values(), self.previous) if pool]

    def pool_of(self, revision: str) -> EndpointPool | None:
        return next((pool for pool in self.pools if pool.revision == revision), None)

    def has_traffic(self, revision: str) -> bool:
        """Returns whether the revision gets a share of the users' requests, or copies of them."""
        pool = self.pool_of(revision)
        if pool is self.canary:
            return bool(self.canary_share or self.mirror_share)
        return pool is not self.previous

    @property
    def compared_revisions(self) -> list[str]:
        return [self.stable.revision, self.canary.revision] if self.stable and self.canary else []

    def update_pods(self, pods: Mapping[str | None, list[ModelPod]], now: float) -> None:
        for pool in self.pools:
            pool.canary = None
            if pool is self.stable and self.canary and 0 < self.canary_share < 1:
                pool.canary = CanaryLoad(len(pods.get(self.canary.pods_key, ())), self.canary_share)
            is_off = self.is_switched_off and isinstance(pool, MemberEndpointPool)
            pool.update([] if is_off else pods.get(pool.pods_key, []), now)

    def user(self, headers: Headers) -> bytes | None:
        return headers.get(self.sticky_header)

    def revision_for(self, user: bytes) -> str | None:
        """Returns the revision under which the user's arm is recorded. For the control arm, that is stable."""
        pool = self.variants.get(self._arm(user), self.stable)
        return pool.revision if pool else None

    def is_control(self, revision: str) -> bool:
        return any(pool and pool.revision == revision for pool in (self.stable, self.canary))

    def choose(self, headers: Headers) -> list[EndpointPool]:
        """Returns the request's revision, followed by the fallback for when none of its pods can be reached.

        Raises RefusalError if the request is pinned to a revision that cannot answer.
        """
        if headers.get(PIN_HEADER):
            return [self._pinned(headers[PIN_HEADER].decode("latin-1").strip().lower())]
        arm = self._arm(self.user(headers)) if self.variants else CONTROL
        if arm != CONTROL:
            order = [self.variants[arm], self.stable]
        elif not self.canary_share:  # A canary that has no users yet is no fallback either.
            order = [self.stable]
        elif random.random() < self.canary_share:
            order = [self.canary, self.stable]
        else:
            order = [self.stable, self.canary]
        return [pool for pool in order if pool]

    def _pinned(self, name: str) -> EndpointPool:
        roles = {"stable": self.stable, "canary": self.canary, "previous": self.previous}
        pool = roles.get(name) or self.pool_of(name)
        if pool is None:
            known = [f"{role} ({each.revision})" for role, each in roles.items() if each]
            known += [each.revision for each in self.variants.values()]
            listed = ", ".join(known) or "none yet"
            raise RefusalError(404, f"model {self.model!r} has no revision {name[:100]!r}; it has {listed}")
        # Waiting for a pod asks the operator for more of stable's, which helps only if the service is asleep.
        if not pool.endpoints and self.stable and self.stable.endpoints:
            raise RefusalError(503, f"revision {pool.revision!r} of model {self.model!r} has no ready pod")
        return pool

    def _arm(self, user: bytes | None) -> str:
        if user:
            return assign(self.model, user.decode(errors="surrogateescape"), self.arm_percents)
        return random.choices(list(self.arm_percents), list(self.arm_percents.values()))[0]
