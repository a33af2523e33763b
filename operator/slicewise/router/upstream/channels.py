"""Keeps one gRPC channel for each pod, made when it is first needed."""

import asyncio
from collections.abc import Collection
from time import monotonic

import grpc
from grpc import ChannelConnectivity

from slicewise.router.core.call import CONNECT_SECONDS
from slicewise.router.core.endpoint import Address
from slicewise.router.core.errors import PodUnreachableError
from slicewise_common.limits import MAX_REPLY_BYTES, MAX_TIMEOUT_SECONDS

_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
    ("grpc.http2.bdp_probe", 0),  # Probing widens the flow-control window until whole replies arrive unasked.
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # The timeout also becomes the kernel's, which is what notices a lost node. Servers refuse more frequent pings.
    ("grpc.keepalive_time_ms", 360_000),
    ("grpc.keepalive_timeout_ms", 8000),
]


class ChannelPool:
    def __init__(self) -> None:
        self._channels: dict[Address, grpc.aio.Channel] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def keep_only(self, addresses: Collection[Address]) -> None:
        for address in self._channels.keys() - addresses:
            closing = asyncio.create_task(self._channels.pop(address).close(grace=MAX_TIMEOUT_SECONDS))
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)

    async def close(self) -> None:
        self.keep_only(())
        await asyncio.gather(*self._closing)

    async def connected(self, address: Address, deadline: float) -> grpc.aio.Channel:
        """Connecting before a call is what tells an unreachable pod from one that broke off the call."""
        if address not in self._channels:
            host = await _resolved(address)
            if address not in self._channels:
                self._channels[address] = _open(address, host)
        channel = self._channels[address]
        give_up_at = monotonic() + CONNECT_SECONDS
        while self._channels.get(address) is channel and monotonic() < give_up_at:
            state = channel.get_state(try_to_connect=True)
            if state is ChannelConnectivity.READY:
                return channel
            if state is ChannelConnectivity.TRANSIENT_FAILURE:
                break
            if monotonic() > deadline:
                raise TimeoutError
            await asyncio.sleep(0.002)  # grpcio's own wait cannot be cancelled, and outlives a closed channel.
        if address.remote and self._channels.get(address) is channel:  # Its name may lead elsewhere by now.
            self.keep_only(self._channels.keys() - {address})
        raise PodUnreachableError


async def _resolved(address: Address) -> str:
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            hosts = await address.remote.resolve() if address.remote else [address.host]
    except OSError as error:
        raise PodUnreachableError from error
    return hosts[0]


def _open(address: Address, host: str) -> grpc.aio.Channel:
    target = f"ipv6:[{host}]:{address.port}" if ":" in host else f"ipv4:{host}:{address.port}"
    remote = address.remote
    if remote is None:
        return grpc.aio.insecure_channel(target, _OPTIONS)
    # The certificate is checked against this name, and not against the address.
    options = [*_OPTIONS, ("grpc.default_authority", remote.url.host_port_subcomponent)]
    if remote.url.scheme == "http":
        return grpc.aio.insecure_channel(target, options)
    return grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(remote.authority), options)
