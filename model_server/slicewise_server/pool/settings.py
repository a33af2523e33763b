"""This module defines the settings of a pool's server, and derives each member's own from its entry."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from slicewise_common.adapters import UnmountedClaimError, resolve_claim
from slicewise_common.members import MemberEntry
from slicewise_server.core.errors import LoadError
from slicewise_server.core.settings import DeviceKind, EngineName, FastPath, ModelSettings, Precision

# A CUDA graph holds its weights' addresses, and TF32 is one switch for the whole process. With overlap, a member would
# still be using the device during the next one's turn.
_UNSHARABLE_FAST_PATHS = frozenset({FastPath.CUDA_GRAPHS, FastPath.TF32, FastPath.OVERLAP})


@dataclass(frozen=True, kw_only=True)
class PoolSettings:
    members_file: Path
    folder: Path
    """Where the server notes what must outlive a crash."""
    cache: Path
    cache_size: int | None = None
    name: str = "pool"
    device: DeviceKind = DeviceKind.AUTO
    memory_bytes: int | None = None
    """For loaded members: on the GPU or, without one, on the host."""
    host_memory_bytes: int | None = None
    """With a GPU, for members that have been evicted from it."""
    allow_code: bool = False
    claims: Mapping[str, str] = field(default_factory=dict)

    def of_member(self, entry: MemberEntry, version: str | None) -> ModelSettings:
        """Raises LoadError for a member that this pool cannot serve."""
        if entry.runs_code and not self.allow_code:
            raise LoadError(
                "a handler, allowPickle and trustRemoteCode run code that could read other members' requests and the "
                "pool's credentials; if that is acceptable, set allowCode in the ModelPool (--allow-code)"
            )
        try:
            uri = resolve_claim(entry.uri, self.claims)
        except UnmountedClaimError:
            advice = "add the claim to pod.volumes and pod.volumeMounts in the ModelPool"
            raise LoadError(f"the pool's pods do not mount {entry.uri}; {advice}") from None
        return ModelSettings(
            uri,
            entry.service,
            task=entry.task,
            handler=entry.handler,
            allow_pickle=entry.allow_pickle,
            trust_remote_code=entry.trust_remote_code,
            cache=self.cache,
            cache_size=self.cache_size,
            is_pooled=True,
            pinned_version=version,
            device=self.device,
            engine=EngineName(entry.engine) if entry.engine else None,
            precision=Precision(entry.precision) if entry.precision else None,
            max_batch_size=entry.max_batch_size,
            max_batch_wait=ModelSettings.max_batch_wait if entry.max_batch_wait is None else entry.max_batch_wait,
            feature_cache_bytes=entry.feature_cache_bytes,
            disabled_fast_paths=_UNSHARABLE_FAST_PATHS,
        )
