"""The ModelPool resource, whose pods serve many models and load each on demand."""

from datetime import datetime
from typing import Annotated, ClassVar

from pydantic import Field

from slicewise.api.device import Device
from slicewise.api.schema import Count, Duration, Quantity, Struct, Switch, ValidationRule, keyed_by
from slicewise.api.service import Key, Metadata
from slicewise.api.spec import DEFAULT_MAX_REPLICAS, ORDERED_BOUNDS
from slicewise.api.status import Condition, PodDefaults
from slicewise.api.template import Cache, Gpu, Pod, size_rule

# With its prefix, the name of the pool's Deployment must fit in a label.
MAX_NAME_LENGTH = 48


class ModelPoolScaling(Struct):
    """The pool scales on the load of all its members, and on the time that it spends on loading them again."""

    min_replicas: Annotated[Count, Field(ge=1, le=1000)] = 1
    """The minimum number of pods."""
    max_replicas: Annotated[Count, Field(ge=1, le=1000)] | None = None
    """The maximum number of pods. By default 10, or minReplicas if that is higher."""
    scale_down_after: Duration = "5m"
    """How long fewer pods must have been enough before any is removed."""

    rules: ClassVar[tuple[ValidationRule, ...]] = (ORDERED_BOUNDS,)

    @property
    def replica_limit(self) -> int:
        return self.max_replicas or max(DEFAULT_MAX_REPLICAS, self.min_replicas)


class ModelPoolSpec(Struct):
    """The pool's pods. Changing anything but scaling replaces them, one at a time."""

    gpu: Gpu | None = None
    scaling: ModelPoolScaling = ModelPoolScaling()
    memory: Quantity | None = None
    """The memory for loaded models in each pod. By default 80% of what the GPU has free or, without a GPU, 1Gi."""
    host_memory: Quantity | None = None
    """With a GPU, the pod's own memory for tokenizers, and for models that are evicted from the GPU. Default 1Gi."""
    allow_code: Switch | None = None
    """Allow members with a handler, allowPickle or trustRemoteCode. Their code can read all that the pod has."""
    cache: Cache | None = None
    pod: Pod | None = None

    rules: ClassVar[tuple[ValidationRule, ...]] = (
        size_rule("memory", example="2Gi"),
        size_rule("hostMemory", example="8Gi"),
        ValidationRule(
            "!has(self.hostMemory) || has(self.gpu)",
            lambda self: self.host_memory is None or self.gpu is not None,
            "needs spec.gpu; without a GPU, set memory",
            field="hostMemory",
        ),
        ValidationRule(
            "!has(self.gpu) || (!has(self.gpu.count) || self.gpu.count == 1) && "
            "(!has(self.gpu.profile) || self.gpu.profile != 'auto')",
            lambda self: not self.gpu or (self.gpu.count in (None, 1) and not self.gpu.is_auto),
            "each pod of a pool has one GPU or slice, of a size that you name; for more, raise scaling.minReplicas",
            field="gpu",
        ),
        ValidationRule(
            "!has(self.gpu) || !has(self.gpu.nodes)",
            lambda self: not self.gpu or self.gpu.nodes is None,
            "a pool's models do not span nodes; remove gpu.nodes",
            field="gpu",
        ),
    )


class ModelPoolPods(Struct):
    """What the operator chose for the pool's pods. It is fixed until the spec changes, so an upgrade restarts none."""

    subject: str
    """A hash of the settings that it was chosen for."""
    image: str
    """The server's image."""
    tracing_endpoint: str | None = None
    """Where the pods send traces."""
    device: Device | None = None
    pod_defaults: PodDefaults | None = None


class Thrashing(Struct):
    """The last time that the pods were too few to hold the members in demand."""

    replicas: int
    """How many pods there were."""
    request_rate: float
    """The requests per second. The pool goes back to so few pods only once this has fallen."""


class ModelPoolScalingStatus(Struct):
    """The latest scaling decision."""

    replicas: int
    """How many pods the pool should have."""
    reason: str
    """Why it should have that many."""
    changed_at: datetime
    """When that number last changed."""
    low_since: datetime | None = None
    """Since when fewer pods would have done."""
    low_peak: int | None = None
    """The most pods needed since then."""
    is_capped: bool = False
    """Whether more than maxReplicas are needed."""
    thrashing: Thrashing | None = None


class ModelPoolStatus(Struct):
    """What the pool is doing, and why."""

    observed_generation: int = -1
    """The generation of the spec that this status describes."""
    conditions: list[Condition] = Field(default_factory=list, json_schema_extra=keyed_by("type"))
    """Ready while a pod is; Reconciling while pods start; Stalled when they cannot; and ScalingLimited."""
    replicas: int = 0
    """How many pods it has."""
    ready_replicas: int = 0
    """How many of them are ready."""
    members: int = 0
    """How many services have a revision in it."""
    cards: list[str] | None = None
    """The models of GPU that its pods have."""
    pods: ModelPoolPods | None = None
    scaling: ModelPoolScalingStatus | None = None


class ModelPool(Struct):
    """Pods that serve many small models. An InferenceService joins it with spec.modelPool."""

    metadata: Metadata
    spec: ModelPoolSpec = ModelPoolSpec()
    status: ModelPoolStatus = ModelPoolStatus()

    rules: ClassVar[tuple[ValidationRule, ...]] = (
        ValidationRule(
            f"size(self.metadata.name) <= {MAX_NAME_LENGTH}",
            lambda self: len(self.metadata.name) <= MAX_NAME_LENGTH,
            f"metadata.name must be at most {MAX_NAME_LENGTH} characters, since it becomes part of a label",
        ),
    )

    @property
    def key(self) -> Key:
        return Key(self.metadata.namespace, self.metadata.name)
