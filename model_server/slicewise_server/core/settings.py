"""This module defines the settings of one served model, as the command line gives them."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TypeVar, cast
from urllib.parse import urlsplit

from slicewise_common.adapters import AdapterEntry
from slicewise_common.variables import GROUP_PORT

T = TypeVar("T")

# Most encoders gain little throughput beyond this, and a larger batch only makes requests wait.
_DEFAULT_BATCH_ROWS = 32
TENSOR_TASK = "tensor"
"""The one task that a download must know of: it loads a saved graph in place of a checkpoint."""


class DeviceKind(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


class Precision(StrEnum):
    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"


class EngineName(StrEnum):
    TORCH = "torch"
    ONNXRUNTIME = "onnxruntime"
    OPENVINO = "openvino"
    TENSORRT = "tensorrt"


class Parallelism(StrEnum):
    TENSOR = "tensor"
    PIPELINE = "pipeline"


class FastPath(StrEnum):
    """Quicker ways to the same answer on a GPU. Each is checked against the plain way at start-up."""

    TF32 = "tf32"
    CUDA_GRAPHS = "cuda-graphs"
    OVERLAP = "overlap"
    PAGED_ATTENTION = "paged-attention"
    FUSED_NORM = "fused-norm"
    INT8_KERNEL = "int8-kernel"


@dataclass(frozen=True)
class ModelSettings:
    uri: str
    name: str
    task: str | None = None
    handler: str | None = None
    allow_pickle: bool = False
    trust_remote_code: bool = False
    cache: Path | None = None
    stall_timeout: float = 30
    device: DeviceKind = DeviceKind.AUTO
    precision: Precision | None = None
    compile: bool = False
    gpus: int = 1
    """In each pod."""
    nodes: int = 1
    """The pods of the group that holds the model. The first is the leader, and the others are workers."""
    node_rank: int = 0
    leader_host: str = "127.0.0.1"
    """Where the leader listens for its workers."""
    group_port: int = GROUP_PORT
    parallelism: Parallelism = Parallelism.TENSOR
    cache_tokens: int | None = None
    measure: bool = False
    max_batch_size: int | None = None
    max_batch_wait: float = 0.002
    latency_objective: float | None = None
    engine: EngineName | None = None
    disabled_fast_paths: frozenset[FastPath] = frozenset()
    crashed_fast_paths: frozenset[FastPath] = frozenset()
    requirements: str | None = None
    cache_size: int | None = None
    """In bytes."""
    feature_cache_bytes: int | None = None
    pin_file: Path | None = None
    """Where the version of the weights to load is written, once the revision has one."""
    pinned_version: str | None = None
    """The same for a member of a pool, which has no such file. While loading, it is the version that was fetched."""
    is_pooled: bool = False
    findings: dict[str, object] | None = field(default=None, compare=False)
    """What slow checks have found out about these weights. A pool keeps it for the member's next load."""
    adapters: tuple[AdapterEntry, ...] = ()
    adapters_file: Path | None = None
    """A list of more adapters, which is followed while the server runs."""

    def remembered(self, subject: str, check: Callable[[], T]) -> T:
        """Runs a slow check of the weights, unless `findings` has its result from an earlier load."""
        if self.findings is None:
            return check()
        if subject not in self.findings:
            self.findings[subject] = check()
        return cast("T", self.findings[subject])

    @property
    def ranks(self) -> int:
        return self.gpus * self.nodes

    @property
    def max_batch_rows(self) -> int:
        """Language models do not use this, since their default follows from their KV cache."""
        return self.max_batch_size or _DEFAULT_BATCH_ROWS

    @property
    def shown_uri(self) -> str:
        return without_secrets(self.uri)

    @property
    def cache_folder(self) -> Path:
        return self.cache or default_cache_folder()


def default_cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slicewise/models"


def without_secrets(uri: str) -> str:
    """Returns a URI that is safe for messages. A URL's query may be a signature, and it may hold a password."""
    if not uri.startswith(("http://", "https://")):
        return uri
    parts = urlsplit(uri)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
