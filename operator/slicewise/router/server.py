"""Assembles the router's stages behind its ports, and runs the background tasks that keep the routing table fresh."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, nullcontext
from itertools import count
from time import monotonic

import aiohttp

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.router.admission import rate_limit
from slicewise.router.admission.pipeline import RequestPipeline
from slicewise.router.balancing import health
from slicewise.router.core import prefix
from slicewise.router.discovery import readiness_probe
from slicewise.router.listening.grpc_methods import GrpcMethods
from slicewise.router.listening.http_routes import ModelRoutes
from slicewise.router.listening.local_routes import InternalPort, LocalRoutes
from slicewise.router.replay.replayer import Replayer
from slicewise.router.replay.sender import Upstreams
from slicewise.router.upstream.channels import ChannelPool
from slicewise.router.upstream.connections import ConnectionPool
from slicewise_common.budget import Budget
from slicewise_common.errors import RefusalError
from slicewise_common.limits import MAX_TIMEOUT_SECONDS, MEMORY_BUDGET_BYTES
from slicewise_common.transport.connection import Connections, Timeouts
from slicewise_common.transport.grpc_request import GrpcRequest, GrpcResponse
from slicewise_common.transport.listener import POLL_SOCKETS_SECONDS, Listener, TlsPort

# Clients that never reconnect would never find a router that was added for their load.
_CONNECTION_LIFETIME_SECONDS = 60
# Mounted Secrets are read again once a second.
_REVIEWS_PER_KEY_LOAD = round(1 / health.REVIEW_SECONDS)
# The reply to the last scrape has this long to reach Prometheus.
_LAST_REPLY_SECONDS = 2


async def _refuse_grpc(_: GrpcRequest) -> GrpcResponse:
    return GrpcResponse.refusal(RefusalError(503, "this router is stopping"), [])


class RouterServer:
    def __init__(
        self, pipeline: RequestPipeline, internal: InternalPort | None = None, budget_bytes: int = MEMORY_BUDGET_BYTES
    ) -> None:
        self.table = pipeline.table
        self.drain_seconds: float = MAX_TIMEOUT_SECONDS
        self.max_indexed_blocks = int(prefix.MAX_INDEXED_BLOCKS * budget_bytes / MEMORY_BUDGET_BYTES)
        self._pipeline = pipeline
        self._services: list[Json] = []
        self._pods: list[Json] = []
        self._connections = ConnectionPool()
        self._channels = ChannelPool()
        self._replayer = Replayer(Upstreams(self._connections, self._channels), self.table.pods)
        local = self._local = LocalRoutes(pipeline, internal)
        http = ModelRoutes(pipeline, self._connections, local)
        grpc = GrpcMethods(pipeline, self._channels)
        timeouts = Timeouts(lifetime=_CONNECTION_LIFETIME_SECONDS)
        self.listener = Listener(http.handle, grpc.handle, Connections(timeouts, Budget(budget_bytes)))
        self._internal = internal
        # This port has limits of its own, so that callers who use up theirs do not hold up scrapes and wake-ups.
        self._internal_listener = Listener(local.handle, grpc.handle, Connections(budget=Budget(budget_bytes)))

    def update(self, services: Iterable[Json], pods: Iterable[Json]) -> None:
        self._services = list(services)
        self._pods = list(pods)
        self._rebuild()

    def _rebuild(self) -> None:
        self.table.rebuild(self._services, self._pods)
        self._pipeline.track_keys()
        addresses = self.table.addresses()
        self._connections.keep_only(addresses)
        self._channels.keep_only(addresses)
        self._replayer.update(route.replay for route in self.table.routes.values())

    @asynccontextmanager
    async def serving(self, host: str | None, port: int, tls_port: int = names.ROUTER_TLS_PORT) -> AsyncIterator[None]:
        """On exit, it first answers all the requests that it has accepted, and waits until their tokens are scraped."""
        internal = self._internal_listener.listening(host, self._internal.number) if self._internal else nullcontext()
        certificates = self._pipeline.certificates
        public = self.listener.listening(host, port, TlsPort(tls_port, certificates.context) if certificates else None)
        async with self._pipeline.peers.connected(), internal, public, asyncio.TaskGroup() as group:
            jobs = (
                self._review_routes(),
                self._rebalance_rate_limits(),
                self._exchange_key_loads(),
                self._probe_starting_pods(),
            )
            tasks = [group.create_task(job) for job in jobs]
            try:
                yield
            finally:
                deadline = monotonic() + self.drain_seconds
                await self.listener.drain(self.drain_seconds)
                await self._pipeline.accounting.finish()
                await self.table.payload_logs.close(deadline - monotonic())
                for route in self.table.routes.values():
                    route.mirror.close()
                self._replayer.update(())
                await self._channels.close()
                self._connections.keep_only(())
                for task in tasks:
                    task.cancel()
                if self._local.scrapes.is_behind and monotonic() < deadline:
                    await self._await_last_scrape(host, port, deadline - monotonic())

    async def _await_last_scrape(self, host: str | None, port: int, max_seconds: float) -> None:
        """Draining has closed the public port, which Prometheus may be using. So it is opened again for /metrics."""
        listener = Listener(self._local.handle_after_drain, _refuse_grpc)
        async with listener.listening(host, port):
            await self._local.scrapes.caught_up(max_seconds)
            await listener.drain(_LAST_REPLY_SECONDS)
        if self._internal:
            await self._internal_listener.drain(_LAST_REPLY_SECONDS)

    async def _review_routes(self) -> None:
        for review in count():
            await asyncio.sleep(health.REVIEW_SECONDS)
            await asyncio.sleep(POLL_SOCKETS_SECONDS)
            self.table.review(monotonic())
            if review % _REVIEWS_PER_KEY_LOAD == 0:
                self._pipeline.keys.load()
                self._pipeline.track_keys()
                if self.table.failover_targets.update(self.table.routes.values()):
                    self._rebuild()
                if self._pipeline.certificates:
                    self._pipeline.certificates.load()
            endpoints = (endpoint for route in self.table.routes.values() for endpoint in route.backend.endpoints)
            prefix.share_blocks((endpoint.prefixes for endpoint in endpoints), self.max_indexed_blocks)

    async def _rebalance_rate_limits(self) -> None:
        while True:
            await asyncio.sleep(rate_limit.REBALANCE_SECONDS)
            if not self.table.rate_limiters():
                continue
            peers = await self._pipeline.peers.request_rates()
            for model, limiter in self.table.rate_limiters().items():
                # A router that does not answer is assumed to be as busy as this one, so that the limit still holds.
                limiter.rebalance([rates.get(model, limiter.request_rate) for rates in peers], monotonic())

    async def _exchange_key_loads(self) -> None:
        while True:
            await asyncio.sleep(rate_limit.REBALANCE_SECONDS)
            if not self.table.key_limits():
                continue
            peers = await self._pipeline.peers.key_loads()
            for model, limits in self.table.key_limits().items():
                limits.exchange([None if loads is None else loads.get(model, {}) for loads in peers], monotonic())

    async def _probe_starting_pods(self) -> None:
        async with aiohttp.ClientSession(timeout=readiness_probe.TIMEOUT) as session:
            while True:
                if not any(route.meter.demand.held for route in self.table.routes.values()):
                    await self.table.request_held.wait()
                ready = await readiness_probe.find_ready(session, self.table.pods, self.table.awaited_revisions())
                if ready:
                    self.table.pods.assume_ready(ready, monotonic())
                    self._rebuild()
                await asyncio.sleep(readiness_probe.INTERVAL_SECONDS)
