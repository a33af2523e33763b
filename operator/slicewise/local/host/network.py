"""The loopback addresses of one cluster. Each has a 127.N.0.0/16 to itself, so several can run at once."""

import socket
from collections.abc import Iterator
from ipaddress import IPv4Network
from itertools import cycle

from slicewise.local.errors import ClusterError

_CLAIM_PORT = 8499


class Network:
    def __init__(self) -> None:
        # The listening socket is the claim, and ends with the process however that ends.
        for octet in range(96, 224):
            try:
                self._claim = socket.create_server((f"127.{octet}.255.1", _CLAIM_PORT))
                break
            except OSError:
                continue
        else:
            raise ClusterError(f"no loopback range is free; is another program listening on port {_CLAIM_PORT}?")
        self.host = f"127.{octet}.255.1"
        self.services = f"127.{octet}.0.0/20"
        self.pod_addresses: Iterator[str] = cycle(map(str, IPv4Network(f"127.{octet}.128.0/18").hosts()))
        self.api_port, self.etcd_port, self.etcd_peer_port, self.kubelet_port, self.webhook_port = self._free_ports(5)

    @property
    def api_server(self) -> str:
        return f"https://{self.host}:{self.api_port}"

    def _free_ports(self, count: int) -> list[int]:
        sockets = [socket.create_server((self.host, 0)) for _ in range(count)]
        ports = [each.getsockname()[1] for each in sockets]
        for each in sockets:
            each.close()
        return ports
