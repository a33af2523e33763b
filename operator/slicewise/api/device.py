"""How a revision's GPU is asked for on this cluster, and how `profile: auto` came to choose it."""

from datetime import datetime

from pydantic import Field

from slicewise.api.schema import Opaque, Struct


class Device(Struct):
    """What each pod requests. It is fixed for as long as the cluster offers it."""

    kind: str
    """A MIG profile, or whole."""
    resource: str
    """The resource's name."""
    count: int = 1
    """How many of it."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """The labels that say what the resource stands for on a node."""
    node_requirements: list[Opaque] = Field(default_factory=list)
    """The same, where that takes an expression."""


class Measurement(Struct):
    """What is known of the model on one size of GPU."""

    kind: str
    """A MIG profile, or whole."""
    seconds: float | None = None
    """How long a sample request took alone, at start-up."""
    rate: float | None = None
    """Sample requests per second, in full batches."""
    memory_mib: int | None = None
    """The GPU memory in use after that."""
    unfit: str | None = None
    """Why it will not be chosen."""


class Probe(Struct):
    """A pod that is started only to be measured."""

    kind: str
    """Its size."""
    since: datetime
    """When it was asked for."""


class Sizing(Struct):
    """The choice that `profile: auto` has made, and its evidence."""

    subject: str
    """A hash of the model and its settings. When it changes, measuring starts anew."""
    kind: str
    """The chosen MIG profile, or whole."""
    reason: str
    """Why."""
    least_memory_mib: int = 0
    """What the model is known to need."""
    measurements: list[Measurement] = Field(default_factory=list)
    """One for each size that has been tried."""
    probe: Probe | None = None
    better: str | None = None
    """A size that would do better, if that lasts."""
    better_since: datetime | None = None
    """Since when."""
    resting_until: datetime | None = None
    """Until then nothing is tried, unless memory runs out."""
