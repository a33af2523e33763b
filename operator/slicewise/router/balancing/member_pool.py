"""Chooses among a ModelPool's pods for one member, so that its requests go to pods that hold it.

All routers rank the pods alike for a revision, by rendezvous hashing. So the first pod loads it, and the others do only
if it is busy enough to need them. A pod that comes or goes moves only its own share of the members.
"""

from collections.abc import Collection

from slicewise.router.balancing.affinity import ranked
from slicewise.router.balancing.pool import EndpointPool
from slicewise.router.core.endpoint import Endpoint
from slicewise.router.core.prefix import PromptPrefix

# A member spreads to one more pod while each of its pods has this many of its requests from this router. With fewer,
# a batch still has room, and a load elsewhere would cost more than the wait.
_BUSY_REQUESTS = 4


class MemberEndpointPool(EndpointPool):
    def __init__(self, revision: str, pods_key: str) -> None:
        super().__init__(revision)
        self.pods_key = pods_key
        self.replicas = 1
        """Over how many pods it is always spread."""
        self._ranked: list[Endpoint] = []

    def regroup(self) -> None:
        """A canary is compared with all of stable's pods, since other members' load differs from pod to pod anyway."""
        self.canary = None
        super().regroup()
        if {*self._ranked} != {*self.endpoints}:
            self._ranked = ranked(self.endpoints, self.revision.encode())

    def pick(self, tried: Collection[Endpoint] = (), prefix: PromptPrefix | None = None) -> Endpoint | None:
        untried = [each for each in self._ranked if each not in tried] if tried else self._ranked
        candidates = [each for each in untried if not each.ejected_until] or untried
        width = max(self.replicas, 1)
        while width < len(candidates) and all(each.in_flight >= _BUSY_REQUESTS for each in candidates[:width]):
            width += 1
        return min(candidates[:width], key=_cost, default=None)


def _cost(endpoint: Endpoint) -> tuple[float, int]:
    load = endpoint.pod.pool_load
    return ((load.in_flight if load else 0) + 1) * endpoint.penalty, endpoint.successes
