"""Connects the pods of a group: each worker calls the leader, and from then on only listens to it.

The leader reads nothing from a caller but one short line, and stops listening once it has all its workers.
"""

import logging
import socket
import time
from contextlib import suppress
from typing import IO, NamedTuple

import msgspec

from slicewise_server.core.errors import LoadError
from slicewise_server.core.settings import ModelSettings

log = logging.getLogger(__name__)

_MAX_LINE_BYTES = 4096
_GREETING_SECONDS = 5
_RETRY_SECONDS = 0.25
# A lost node closes no connection. With these options the kernel notices within 8 s, if the connection is idle.
_KEEPALIVE = {"TCP_KEEPIDLE": 3, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 5}


class _Greeting(msgspec.Struct):
    node_rank: int
    weights: str | None


class WorkerLink(NamedTuple):
    node_rank: int
    connection: socket.socket

    @property
    def own_address(self) -> str:
        """A socket for both families shows an IPv4 address with a prefix."""
        return str(self.connection.getsockname()[0]).removeprefix("::ffff:")

    def start(self, store_port: int) -> IO[bytes]:
        """Tells the worker where to join, and returns the input of its ranks."""
        self.connection.sendall(b"%d\n" % store_port)
        return self.connection.makefile("wb")

    def wait_until_closed(self) -> None:
        with suppress(OSError):
            self.connection.recv(1)


def accept_workers(settings: ModelSettings) -> list[WorkerLink]:
    """Raises LoadError if one has other weights, as when the source changed between two pods' downloads."""
    workers: dict[int, WorkerLink] = {}
    with _listen(settings.leader_host, settings.group_port) as listener:
        while missing := set(range(1, settings.nodes)) - workers.keys():
            log.info("waiting for %d of the group's workers", len(missing))
            connection, _ = listener.accept()
            greeting = _read_greeting(connection)
            if greeting is None or greeting.node_rank not in missing:
                connection.close()
                continue
            if greeting.weights != settings.pinned_version:
                versions = f"the weights {greeting.weights}, and the leader {settings.pinned_version}"
                raise LoadError(f"worker {greeting.node_rank} of the group has {versions}")
            workers[greeting.node_rank] = WorkerLink(greeting.node_rank, _tuned(connection))
    return list(workers.values())


def call_leader(settings: ModelSettings, weights: str | None) -> socket.socket:
    """The leader's name may not resolve yet, and it listens only once it has the weights itself."""
    log.info("waiting for the leader at %s", settings.leader_host)
    while True:
        with suppress(OSError):
            connection = socket.create_connection((settings.leader_host, settings.group_port), _GREETING_SECONDS)
            connection.sendall(msgspec.json.encode(_Greeting(settings.node_rank, weights)) + b"\n")
            return _tuned(connection)
        time.sleep(_RETRY_SECONDS)


def _listen(host: str, port: int) -> socket.socket:
    try:
        if host == "0.0.0.0" and socket.has_dualstack_ipv6():
            return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise LoadError(f"cannot listen for the group's workers on port {port}: {error.strerror}") from error


def _read_greeting(connection: socket.socket) -> _Greeting | None:
    connection.settimeout(_GREETING_SECONDS)
    with suppress(OSError, msgspec.DecodeError), connection.makefile("rb") as incoming:
        return msgspec.json.decode(incoming.readline(_MAX_LINE_BYTES), type=_Greeting)
    return None


def _tuned(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return connection
