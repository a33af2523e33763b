"""Defines how the operator tells a ModelPool's pods which models to serve, and what those pods say about each.

Pods outlive an upgrade of the operator, so fields may only be added.
"""

from enum import StrEnum

import msgspec


class MemberEntry(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """One revision of a member. Only `version` and `needs_check` change while `revision` and `id` stay the same."""

    revision: str
    id: str = ""
    """It tells a revision from an earlier one of the same name, as of a service that was deleted and made again."""
    service: str
    uri: str
    version: str | None = None
    """The only weights that may be loaded, once some pod has loaded them."""
    needs_check: bool = False
    """Whether pods are to load it once without waiting for a request, since none has yet shown that it loads."""
    task: str | None = None
    handler: str | None = None
    allow_pickle: bool = False
    trust_remote_code: bool = False
    engine: str | None = None
    precision: str | None = None
    max_batch_size: int | None = None
    max_batch_wait: float | None = None
    feature_cache_bytes: int | None = None
    load_timeout: float | None = None

    @property
    def runs_code(self) -> bool:
        return bool(self.handler or self.allow_pickle or self.trust_remote_code)


class FailureKind(StrEnum):
    LOAD_FAILED = "LoadFailed"
    HUNG = "Hung"
    CRASHED = "Crashed"


class MemberFailure(msgspec.Struct, frozen=True):
    """Why a pod has set a member aside."""

    kind: FailureKind
    message: str
    count: int
    """How often it has failed in a row."""
    at: float
    """When it last failed, in seconds since the epoch."""


class MemberState(msgspec.Struct, frozen=True, omit_defaults=True):
    id: str = ""
    weights: str | None = None
    """The version that the pod has loaded at some time. It may have evicted it since."""
    source: str | None = None
    """The version that the member's URI named when the pod last looked."""
    gives_embeddings: bool = False
    failure: MemberFailure | None = None


class PoolPodState(msgspec.Struct, frozen=True):
    """The answer of the state route of a pool's pod."""

    members: dict[str, MemberState]
    """By revision, every entry that the pod has read."""
    reload_seconds: float = 0
    """The time that it has spent on bringing back members that it had evicted, since its server started."""
