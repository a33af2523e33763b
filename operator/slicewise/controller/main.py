"""Wires the four controllers together, and runs them while this replica holds the Lease.

Two things queue work for them: a change to a watched object, and the tick, which reads Prometheus and the pods.
"""

import asyncio
import gc
import logging
import os
import signal
import socket
import time
from contextlib import AsyncExitStack, closing
from datetime import UTC, datetime

import aiohttp
from aiohttp import web
from prometheus_client import generate_latest

from slicewise.api.service import Key
from slicewise.clients.pods import PodClient
from slicewise.clients.prometheus import Prometheus
from slicewise.controller.gpu_pool.mig_manager import MigManager
from slicewise.controller.gpu_pool.observe import PoolObserver
from slicewise.controller.gpu_pool.reconcile import PoolReconciler
from slicewise.controller.metrics.gpu_usage_collector import GpuUsageCollector
from slicewise.controller.metrics.measurements import Measurements, MetricsRequest
from slicewise.controller.metrics.model_pool_pods import ModelPoolPoller
from slicewise.controller.metrics.state_collector import StateCollector
from slicewise.controller.model_pool.observe import ModelPoolObserver
from slicewise.controller.model_pool.reconcile import ModelPoolReconciler
from slicewise.controller.resync import ResyncSchedule
from slicewise.controller.router.member_lists import MemberListPublisher
from slicewise.controller.router.reconcile import RouterReconciler
from slicewise.controller.runtime import telemetry
from slicewise.controller.runtime.available_gpus import AvailableGpus
from slicewise.controller.runtime.cache import CLUSTER_SCOPED, ClusterCache, ModelPoolScope, Scope
from slicewise.controller.runtime.deployments import DeploymentObserver
from slicewise.controller.runtime.environments import PodEnvironments
from slicewise.controller.runtime.namespaces import NamespaceReader
from slicewise.controller.runtime.queue import WorkQueue
from slicewise.controller.runtime.watches import Watches
from slicewise.controller.runtime.webhook import VerdictWebhooks
from slicewise.controller.runtime.writer import Writer
from slicewise.controller.service.apply import PlanApplier
from slicewise.controller.service.backlogs import BacklogListener
from slicewise.controller.service.observe import ServiceObserver
from slicewise.controller.service.observe_adapters import AdapterObserver
from slicewise.controller.service.observe_members import MemberObserver
from slicewise.controller.service.observe_workloads import WorkloadObserver
from slicewise.controller.service.payload_logs import PayloadLogPoller
from slicewise.controller.service.recommenders import Recommenders
from slicewise.controller.service.reconcile import ServiceReconciler
from slicewise.controller.service.replays import ReplayReader
from slicewise.controller.service.revision_store import RevisionStore
from slicewise.controller.service.reward_stores import RewardStores
from slicewise.controller.service.server_states import ServerStatePoller
from slicewise.controller.settings import OperatorSettings
from slicewise.kube.client import (
    CONFIG_MAPS,
    GPU_POOLS,
    INFERENCE_SERVICES,
    MODEL_POOLS,
    NODES,
    PODS,
    RESOURCE_SLICES,
    Kind,
    Kubernetes,
)
from slicewise.kube.lease import Lease
from slicewise.policy.gpu.devices.inventory import GpuSupply

log = logging.getLogger(__name__)

# With a longer scrape interval the tick still comes this often, since deadlines are checked on ticks.
_MAX_TICK_SECONDS = 15
# A sleep can end a moment early, which would run one tick twice.
_TIMER_SLACK_SECONDS = 0.01
# A tick or a reconcile waits out several timeouts of 30 s in an outage. One that takes longer than this has hung.
_STALE_SECONDS = 180


class Operator:
    def __init__(
        self, settings: OperatorSettings, kubernetes: Kubernetes, prometheus: Prometheus, pods: PodClient
    ) -> None:
        self._settings = settings
        self._kubernetes = kubernetes
        self._pods = pods
        self._servers = ServerStatePoller(pods)
        # Workers mostly wait for the API server, so their number bounds the writes in flight.
        self._services = WorkQueue[Key](workers=16, namespace_of=lambda key: key.namespace)
        self._routers = WorkQueue[str](workers=4)
        # All GPUPools are planned together, so this queue's one key is the collection itself.
        self._gpu_pools = WorkQueue[Kind](workers=1)
        self._model_pools = WorkQueue[Key](workers=4, namespace_of=lambda key: key.namespace)
        self._queues = (self._services, self._routers, self._gpu_pools, self._model_pools)
        self._cache = ClusterCache(self._on_change)
        self._watches = Watches(kubernetes, self._cache, settings.watched)
        self._measurements = Measurements(prometheus, settings.scrape_seconds, settings.dcgm_namespaces)
        self._backlogs = BacklogListener(pods, self._services.add)
        self._recommenders = Recommenders()
        self._reward_stores = RewardStores(kubernetes, pods, self._cache, settings.namespace)
        self._replays = ReplayReader(pods, self._cache)
        self._payload_logs = PayloadLogPoller(pods, self._cache)
        self._writer = Writer(kubernetes, self._cache, VerdictWebhooks(settings.webhook_folder))
        self._offers = AvailableGpus(self._cache, self._gpu_supply)
        self._pools = PoolReconciler(
            self._cache,
            self._writer,
            PoolObserver(kubernetes, self._cache, self._measurements, may_change_nodes=bool(settings.mig_config_map)),
            MigManager(kubernetes, settings.mig_config_map) if settings.mig_config_map else None,
        )
        member_lists = MemberListPublisher(self._cache, self._writer)
        self._router_reconciler = RouterReconciler(
            self._cache, self._writer, self._measurements, settings.router, member_lists
        )
        self._pool_pods = ModelPoolPoller(pods, self._cache)
        self._members = MemberObserver(self._cache, self._pool_pods, member_lists.refusals)
        self._resync = ResyncSchedule(
            cache=self._cache,
            pods=pods,
            measurements=self._measurements,
            recommenders=self._recommenders,
            servers=self._servers,
            members=self._members,
            backlogs=self._backlogs,
            payload_logs=self._payload_logs,
            router_refusals=self._router_reconciler.refusals,
        )
        self._gpu_usage_metrics = GpuUsageCollector(self._cache, self._measurements, self._offers)
        self._state_metrics = StateCollector(self._cache)
        self._last_tick: float | None = None
        # In a pod this is the same after a restart, so a restarted container need not wait out its own Lease.
        identity = os.environ.get("POD_UID") or f"{socket.gethostname()}-{os.getpid()}"
        self.lease = Lease(kubernetes, Key(settings.namespace, "slicewise-operator"), identity)
        kubernetes.on_write = telemetry.WRITES.inc
        telemetry.QUEUE_DEPTH.set_function(lambda: sum(queue.depth() for queue in self._queues))

    async def health(self, _: web.Request) -> web.Response:
        """Fails when reconciling has stopped, not just when the process has. A standby must be asking for the Lease."""
        idle = time.monotonic() - (self._last_tick or self.lease.last_try)
        stale = max(idle, *(queue.longest_run() for queue in self._queues)) > _STALE_SECONDS
        return web.Response(status=503 if stale else 200, text="stale" if stale else "ok")

    async def metrics(self, _: web.Request) -> web.Response:
        body = generate_latest(telemetry.REGISTRY)
        body += generate_latest(self._gpu_usage_metrics)
        body += self._state_metrics.exposition()
        return web.Response(body=body, content_type="text/plain")

    async def lead(self) -> None:
        self._last_tick = time.monotonic()
        telemetry.LEADER.set(1)
        namespaces = NamespaceReader(self._kubernetes, self._cache)
        environments = PodEnvironments(self._settings.pod_environment, namespaces, self._offers)
        deployments = DeploymentObserver(self._kubernetes, self._offers)
        pool_observer = ModelPoolObserver(self._cache, environments, deployments, self._measurements, self._pool_pods)
        model_pools = ModelPoolReconciler(self._cache, self._writer, pool_observer, self._model_pools.add)
        observer = ServiceObserver(
            settings=self._settings,
            cache=self._cache,
            pods=self._pods,
            workloads=WorkloadObserver(deployments, self._cache, self._servers, self._measurements),
            members=self._members,
            adapters=AdapterObserver(self._cache, self._servers, self._router_reconciler.adapter_list_refusals),
            measurements=self._measurements,
            backlogs=self._backlogs,
            recommenders=self._recommenders,
            reward_stores=self._reward_stores,
            replays=self._replays,
            payload_logs=self._payload_logs,
            environments=environments,
            router_refusals=self._router_reconciler.refusals,
            started=datetime.now(UTC),
        )
        services = ServiceReconciler(
            cache=self._cache,
            writer=self._writer,
            observer=observer,
            applier=PlanApplier(self._cache, self._writer, self._pods, self._offers, self._settings.router),
            revisions=RevisionStore(self._cache, self._writer),
            recommenders=self._recommenders,
            requeue=self._services.add,
        )
        # Planning from half a cache, or with no metrics, would report faults that are not there.
        await self._watches.sync()
        await self._tick()
        with closing(self._backlogs):
            async with asyncio.TaskGroup() as group:
                group.create_task(self._watches.run())
                group.create_task(self._services.run(services.reconcile))
                group.create_task(self._routers.run(self._router_reconciler.reconcile))
                group.create_task(self._gpu_pools.run(self._reconcile_gpu_pools))
                group.create_task(self._model_pools.run(model_pools.reconcile))
                group.create_task(self._tick_for_ever())

    async def _reconcile_gpu_pools(self, _: Kind) -> None:
        await self._pools.reconcile(_whole_second())

    def _on_change(self, kind: Kind, scope: Scope) -> None:
        """Queues the keys whose reconciles read an object that has changed."""
        if kind in CLUSTER_SCOPED:
            # Any service may depend on a node or a pool. Nodes change often, and the next tick is soon enough.
            self._resync.invalidate()
            self._offers.invalidate()
            if kind == GPU_POOLS:
                self._gpu_pools.add(GPU_POOLS)
        elif isinstance(scope, ModelPoolScope):
            self._model_pools.add(scope.key)
        elif isinstance(scope, Key):
            self._services.add(scope)
            if kind == INFERENCE_SERVICES:
                self._routers.add(scope.namespace)
        else:
            self._routers.add(scope)
            self._backlogs.follow(scope, self._cache.routers(scope))
            for key in self._cache.keys(INFERENCE_SERVICES, scope):
                service = self._cache.service(key)
                # A pool's list changes with each of its members. Only a service with adapters reads a ConfigMap.
                if kind != CONFIG_MAPS or (service and (service.spec.adapters or service.status.adapters)):
                    self._services.add(key, is_routine=True)

    async def _tick_for_ever(self) -> None:
        period = min(self._settings.scrape_seconds, _MAX_TICK_SECONDS)
        while True:
            # Ticks keep to the clock, however long each takes, so that none misses a scrape.
            elapsed = (time.monotonic() + _TIMER_SLACK_SECONDS) % period
            await asyncio.sleep(period - elapsed + _TIMER_SLACK_SECONDS)
            await self._tick()

    async def _tick(self) -> None:
        services = self._cache.keys(INFERENCE_SERVICES)
        wanted = MetricsRequest.of(self._cache.services(), lambda key: self._cache.concerning(PODS, key))
        await asyncio.gather(
            self._measurements.refresh(wanted, datetime.now(UTC)),
            self._reward_stores.refresh(self._cache.services(), datetime.now(UTC)),
            self._replays.refresh(self._cache.services(), datetime.now(UTC)),
            self._servers.refresh(pod for key in services for pod in self._cache.concerning(PODS, key)),
            self._pool_pods.refresh(),
            self._payload_logs.refresh(),
            self._resync.poll_secrets(),
        )
        self._recommenders.learn(self._measurements.load, self._measurements.measured_at)
        await self._watches.poll_routes()
        self._offers.refresh()
        self._gpu_usage_metrics.update()
        self._gpu_pools.add(GPU_POOLS, is_routine=True)
        for key in self._cache.keys(MODEL_POOLS):
            self._model_pools.add(key, is_routine=True)
        for namespace in {key.namespace for key in services}:
            self._routers.add(namespace, is_routine=True)
        for key in self._resync.due(_whole_second()):
            self._services.add(key, is_routine=True)
        self._last_tick = time.monotonic()
        telemetry.LAST_TICK.set_to_current_time()

    def _gpu_supply(self) -> GpuSupply:
        prices = {
            node: pool.resource.spec.price_per_hour for pool in self._pools.observer.pools() for node in pool.nodes
        }
        return GpuSupply(
            self._cache.all(NODES), self._pools.resliceable_nodes(), self._cache.all(RESOURCE_SLICES), prices
        )


def _whole_second() -> datetime:
    """Returns the time as reconciles see it. A later time could call a deadline passed that they still see ahead."""
    return datetime.now(UTC).replace(microsecond=0)


async def run(settings: OperatorSettings) -> None:
    async with AsyncExitStack() as stack:
        kubernetes = await stack.enter_async_context(Kubernetes.connect())
        prometheus = stack.enter_context(closing(Prometheus(settings.prometheus_url, settings.prometheus_access)))
        # A request to each router is always open, so the number of connections must not be limited.
        session = await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        operator = Operator(settings, kubernetes, prometheus, PodClient(session))

        app = web.Application()
        app.router.add_get("/healthz", operator.health)
        app.router.add_get("/metrics", operator.metrics)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, settings.host, settings.port).start()

        # This runs once the controllers have stopped, so that they never overlap with a successor's.
        stack.push_async_callback(operator.lease.release)
        leading = asyncio.create_task(_lead_when_elected(operator))
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, leading.cancel)
        await asyncio.wait([leading])
        if not leading.cancelled():
            leading.result()


async def _lead_when_elected(operator: Operator) -> None:
    log.info("waiting for the Lease")
    await operator.lease.acquire()
    log.info("leading")
    # The cache is a million small objects with no cycles. By default, each listing has them walked many times.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    async with asyncio.TaskGroup() as group:
        group.create_task(operator.lease.renew_in_thread())
        await operator.lead()
