"""A worker of a group takes no requests. It fetches the weights, starts its ranks, and passes on the leader's calls."""

import logging
import signal
from contextlib import suppress
from functools import partial

from slicewise_server.core.settings import ModelSettings
from slicewise_server.engines.engine import Engine
from slicewise_server.generation import followers, group_links
from slicewise_server.generation.followers import OnLost
from slicewise_server.generation.ranks import Rendezvous
from slicewise_server.serving.weights import ServedWeights

log = logging.getLogger(__name__)

_RELAY_BYTES = 2**20


def follow_leader(settings: ModelSettings, lost: OnLost) -> None:
    """Returns when the leader has gone. Raises LoadError."""
    followers.require_gpus(settings, Engine.create(settings).device)
    served = ServedWeights(settings, log.warning)
    weights = served.fetch()
    with (
        group_links.call_leader(settings, weights.version) as leader,
        leader.makefile("rb") as calls,
        suppress(OSError),
    ):
        if store_port := calls.readline():
            # The leader may be finishing its last requests, which need these ranks.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            rendezvous = Rendezvous(leader.getpeername()[0], int(store_port), leader.getsockname()[0])
            own = range(settings.node_rank * settings.gpus, (settings.node_rank + 1) * settings.gpus)
            inputs = followers.start_ranks(own, rendezvous, weights.path, settings, lost)
            for number, data in enumerate(iter(partial(calls.read1, _RELAY_BYTES), b"")):
                if number == 1:  # The first call needs every rank, so by now all have read their files.
                    weights.check_unchanged()
                followers.send(inputs, data)
    log.info("the leader has gone")
    served.release()
