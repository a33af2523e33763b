"""Status types for the GPU that a revision requests, and for the size that `gpu.profile: auto` chose."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from slicewise.api.schema import Opaque, Struct


class GpuShare(Struct):
    """A card that several pods use at once."""

    method: Literal["time-slicing", "mps"]
    """How the card is shared."""
    memory_mib: int | None = None
    """The pod's part of the memory, within which the server keeps."""


class ClaimAlternative(Struct):
    """One kind of device that a ResourceClaim accepts."""

    kind: str
    """A MIG profile, or `whole` for whole GPUs."""
    product: str | None = None
    """The driver's name for the card. Without it, any card will do."""
    least_mib: int | None = None
    """The memory that the device must have."""


class Device(Struct):
    """The GPU resource that each pod of a revision requests. It stays fixed while the cluster offers it."""

    kind: str
    """A MIG profile such as 1g.10gb, `whole` for whole GPUs, or `shared` for a share of a card."""
    resource: str
    """The name of the extended resource, such as nvidia.com/mig-1g.10gb, or of the DeviceClass."""
    count: int = 1
    """How many units of that resource each pod requests."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """The node labels that select nodes on which the resource is this kind of GPU."""
    node_requirements: list[Opaque] = Field(default_factory=list)
    """Node affinity expressions, for conditions that a nodeSelector cannot express."""
    node_preferences: list[Opaque] | None = None
    """Preferred node affinity terms, which put the cards in order."""
    products: list[str] | None = None
    """The cards to which the spec limits it."""
    share: GpuShare | None = None
    alternatives: list[ClaimAlternative] | None = None
    """Under Dynamic Resource Allocation, the devices that its claim asks for. The first that is free is taken."""


class Measurement(Struct):
    """The model's speed and memory use on one GPU size, measured when a pod started."""

    kind: str
    """A MIG profile, or `whole` for a whole GPU."""
    seconds: float | None = None
    """The latency of one sample request on an idle pod."""
    rate: float | None = None
    """The throughput in sample requests per second, with full batches."""
    memory_mib: int | None = None
    """The GPU memory in use after those requests, in MiB."""
    unfit: str | None = None
    """Why this size will not be chosen, if it has been ruled out."""


class Probe(Struct):
    """A temporary pod that gets no traffic, and only measures the model on one GPU size."""

    kind: str
    """The MIG profile that is being measured, or `whole` for a whole GPU."""
    since: datetime
    """When the pod was requested."""


class Sizing(Struct):
    """The GPU size that `gpu.profile: auto` has chosen, and the measurements behind the choice."""

    subject: str
    """A hash of the model and its settings. When it changes, all sizes are measured again."""
    kind: str
    """The chosen MIG profile, or `whole` for a whole GPU."""
    reason: str
    """Why this size was chosen."""
    is_guess: bool | None = None
    """Whether the size has yet to be compared with the others under traffic."""
    is_reverted: bool | None = None
    """Whether the size was taken again because a rollout to another one failed."""
    least_memory_mib: int = 0
    """The GPU memory that the model is known to need, in MiB."""
    measurements: list[Measurement] = Field(default_factory=list)
    """One measurement for each size that has been tried."""
    probe: Probe | None = None
    better: str | None = None
    """A size that suits the current demand better. It is adopted if it stays better for long enough."""
    better_since: datetime | None = None
    """When that size first became the better one."""
    resting_until: datetime | None = None
    """No other size is tried before this time, unless the model runs out of GPU memory."""
