"""The same service in another cluster, and the check of where its name leads."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Address, IPv6Address, ip_address

from yarl import URL

IpAddress = IPv4Address | IPv6Address


@dataclass(frozen=True, eq=False)
class RemoteCluster:
    url: URL
    authority: bytes | None
    """The PEM certificates to trust, in place of the system's."""
    is_forbidden: Callable[[IpAddress], bool]

    @cached_property
    def tls(self) -> ssl.SSLContext | None:
        """Raises OSError for an authority that cannot be read."""
        if self.url.scheme != "https":
            return None
        return ssl.create_default_context(cadata=self.authority.decode("ascii", "ignore") if self.authority else None)

    async def resolve(self) -> list[str]:
        """Raises OSError. Callers connect to these very addresses, so a name cannot change after the check."""
        found = await asyncio.get_running_loop().getaddrinfo(self.url.raw_host, self.url.port, type=socket.SOCK_STREAM)
        addresses = [ip_address(each[4][0]) for each in found]
        plain = [getattr(each, "ipv4_mapped", None) or each for each in addresses]
        if forbidden := next(filter(self.is_forbidden, plain), None):
            raise PermissionError(f"it leads to {forbidden}, which a router may not call")
        return list(map(str, plain))
