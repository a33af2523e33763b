"""Gives each service with `traffic.failover` its target: the other cluster's URL, and a mounted Secret's key."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network
from pathlib import Path

from yarl import URL

from slicewise.api.schema import Json
from slicewise.router.admission.route import Route
from slicewise.router.balancing.failover import Failover
from slicewise.router.core.remote import IpAddress, RemoteCluster

_AUTHORITY_ENTRY = "ca.crt"
# These clouds have their metadata service, or a node's own agent, outside the link-local ranges.
_METADATA_NETWORKS = tuple(map(ip_network, ("fd00:ec2::/32", "fd20:ce::254", "100.100.100.200", "168.63.129.16")))


class FailoverTargets:
    def __init__(self, folders: Mapping[str, Path], own_host: str | None = None) -> None:
        """`folders` says where each Secret is mounted, and `own_host` where this router listens."""
        self._folders = folders
        self._pod_addresses: set[IpAddress] = set()
        # On the local cluster, every pod and Service has a loopback address.
        self._allows_loopback = bool(own_host and own_host.startswith("127."))

    def follow(self, pods: Collection[Json]) -> None:
        statuses = [pod.get("status", {}) for pod in pods]
        listed = [each["ip"] for status in statuses for each in status.get("podIPs", ())]
        self._pod_addresses = set(map(ip_address, filter(None, [*listed, *(each.get("podIP") for each in statuses)])))

    def is_forbidden(self, address: IpAddress) -> bool:
        """A router may reach its namespace's pods past their API keys. A tenant must not borrow that right."""
        is_special = address.is_link_local or address.is_unspecified or address.is_multicast
        is_metadata = any(address in network for network in _METADATA_NETWORKS)
        is_own = address in self._pod_addresses or (address.is_loopback and not self._allows_loopback)
        return is_special or is_metadata or is_own

    def update(self, routes: Iterable[Route]) -> bool:
        """Reads the Secrets again, and returns whether any service has another target than before."""
        has_changed = False
        for route in routes:
            before = route.backend.failover
            route.backend.failover = self._target(route, before)
            has_changed |= route.backend.failover is not before
        return has_changed

    def _target(self, route: Route, current: Failover | None) -> Failover | None:
        wanted = route.traffic.failover
        if wanted is None:
            return None
        entries = _read(self._folders.get(wanted.secret_name or ""))
        authority = entries.pop(_AUTHORITY_ENTRY, None)
        key = _first_key(entries.values()) if wanted.secret_name and (entries or not authority) else b""
        url = URL(wanted.url)
        if current and (current.remote.url, current.remote.authority, current.key) == (url, authority, key):
            return current
        return Failover(RemoteCluster(url, authority, self.is_forbidden), key, route.meter)


def _read(folder: Path | None) -> dict[str, bytes]:
    with suppress(OSError):
        return {path.name: path.read_bytes() for path in sorted(folder.iterdir()) if path.is_file()} if folder else {}
    return {}


def _first_key(values: Iterable[bytes]) -> bytes | None:
    """A line with a space or a control character is no key. So no part of a PEM file is ever sent."""
    first = next(filter(None, (line.strip() for value in values for line in value.splitlines())), b"")
    return first if first and all(0x20 < each < 0x7F for each in first) else None
