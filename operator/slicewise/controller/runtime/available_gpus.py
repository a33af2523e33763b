"""Lists the GPUs that a service's pods could get. The list is made once per tick for each way of selecting nodes."""

from collections.abc import Collection, Sequence

from slicewise.api.schema import Json
from slicewise.api.template import Pod
from slicewise.policy import scheduling
from slicewise.policy.gpu.devices.inventory import AvailableDevice
from slicewise.policy.gpu.devices.provider import device_provider


class AvailableGpus:
    def __init__(self) -> None:
        self._nodes: Collection[Json] = ()
        self._partitionable: Collection[str] = ()
        self._known: dict[str, list[AvailableDevice]] = {}

    def follow(self, nodes: Collection[Json], partitionable: Collection[str]) -> None:
        """`partitionable` names the nodes whose MIG layout a pool may change."""
        self._nodes = nodes
        self._partitionable = partitionable
        self._known = {}

    def to(self, pod: Pod | None) -> Sequence[AvailableDevice]:
        written = (pod or Pod()).wire()
        selection = scheduling.selection_key(written)
        if selection not in self._known:
            self._known[selection] = device_provider().discover(written, self._nodes, self._partitionable)
        return self._known[selection]
