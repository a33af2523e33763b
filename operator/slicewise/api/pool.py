"""The GPUPool resource."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from slicewise.api.schema import Count, Duration, Number, Struct, Switch, Text, keyed_by
from slicewise.api.service import Metadata
from slicewise.api.status import Condition


class PoolSpec(Struct):
    """The nodes, and what may be done to them."""

    node_selector: dict[str, Text] = Field(default_factory=dict)
    """Labels that a node must have. By default, all nodes with GPUs. No node may be in two pools."""
    mode: Literal["Plan", "Apply"] = "Plan"
    """Plan only reports in status. Apply re-slices nodes, and quarantines those with a sick GPU."""
    max_unavailable: Annotated[Count, Field(ge=1, le=100)] = 1
    """How many nodes may be closed for re-slicing at once."""
    consolidate: Switch = True
    """Whether replicas are gathered when demand has fallen, so that GPUs come free."""
    consolidate_after: Duration = "10m"
    """For how long that must have been possible first."""
    price_per_hour: Annotated[Number, Field(ge=0)] | None = None
    """What one whole GPU costs, in any currency. It gives each service's cost metrics."""


class NodeStatus(Struct):
    """One node of the pool."""

    name: str
    """The node's name."""
    state: str
    """Ready, Draining, Reslicing, Stuck, Resting, Quarantined, Unsettled or LeftAlone."""
    message: str | None = None
    """Why."""
    gpus: list[str]
    """Each GPU's slices."""
    planned: list[str] | None = None
    """What they are to be, if that differs."""
    disturbed_pods: int | None = None
    """How many pods that would move."""
    faults: list[str] | None = None
    """What is wrong with its GPUs."""


class PoolStatus(Struct):
    """What the pool has, and what is planned for it."""

    observed_generation: int = -1
    """The generation of the spec that this status describes."""
    conditions: list[Condition] = Field(default_factory=list, json_schema_extra=keyed_by("type"))
    """Ready unless it is Stalled; Reconciling while a node is being changed; Stalled when it needs you."""
    gpus: int = 0
    """How many GPUs its nodes have."""
    nodes: list[NodeStatus] = Field(default_factory=list)
    """Its nodes."""
    unmet: list[str] = Field(default_factory=list)
    """Demand that no layout could meet."""


class PoolMetadata(Metadata):
    creation_timestamp: datetime | None = None


class GpuPool(Struct):
    """Nodes whose GPUs Slicewise plans and, if asked, cuts into the slices that services want."""

    metadata: PoolMetadata
    spec: PoolSpec = PoolSpec()
    status: PoolStatus = PoolStatus()
