"""Simulates NVIDIA's GPU Operator. Its pods are only mirror pods, and the agent does their work itself."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from time import monotonic

import yaml
from aiohttp import web

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.service import Key
from slicewise.kube.client import CONFIG_MAPS, NODES, PODS, ApiError, Kubernetes
from slicewise.kube.informer import Informer, MemoryStore
from slicewise.local import chart
from slicewise.local.agent import nodes
from slicewise.local.agent.nvidia import dra_driver, exporter
from slicewise.local.agent.nvidia.cards import SimulatedGpus, Slot
from slicewise.local.agent.nvidia.exporter import GpuProcess
from slicewise.local.agent.nvidia.manager import FAULT_PREFIX, SimulatedMigManager
from slicewise.local.host.network import Network
from slicewise.policy.gpu.devices.hardware import counts_of
from slicewise.policy.gpu.devices.nodes import annotations, kind_of, labels
from slicewise.policy.gpu.mig import cluster_state, mig_config
from slicewise.policy.gpu.mig.eviction import MIRROR
from slicewise.shared import nvidia

log = logging.getLogger(__name__)

_EXPORTER_PORT = 9400
_STEP_SECONDS = 0.25
# A kubelet reports this often.
_HEARTBEAT_SECONDS = 10


def _config_file() -> str:
    """Returns MIG Manager's config, with NVIDIA's usual layouts and those that the nodes start with."""
    family = nodes.FAMILY
    configs = {nvidia.ALL_DISABLED: [{"devices": "all", "mig-enabled": False}]}
    uniform = {kind: max(n for n in range(8) if family.allows([kind] * n)) for kind in family.profiles}
    wanted = {f"all-{kind.replace('+', '.')}": {kind: count} for kind, count in uniform.items()}
    wanted |= {"all-balanced": {"1g.10gb": 2, "2g.20gb": 1, "3g.40gb": 1}, "all-1g.5gb": {"1g.5gb": 7}}
    configs |= {name: [{"devices": "all", "mig-enabled": True, "mig-devices": each}] for name, each in wanted.items()}
    configs |= {node.config: mig_config.entry(node.gpus) for node in nodes.FLEET if node.config not in configs}
    return yaml.safe_dump({"version": "v1", "mig-configs": configs}, sort_keys=False, default_flow_style=None)


class SimulatedGpuOperator:
    def __init__(self, kubernetes: Kubernetes, network: Network, users: Callable[[], Mapping[str, GpuProcess]]) -> None:
        self._kubernetes = kubernetes
        self._network = network
        self._users = users
        self._key = chart.mig_config_map()
        self._file = _config_file()
        self._managers = {
            node.name: SimulatedMigManager(
                SimulatedGpus(nodes.FAMILY, list(node.gpus)), node.config, self._file, monotonic()
            )
            for node in nodes.FLEET
            if node.has_mig_manager
        }
        self._unmanaged = {
            node.name: SimulatedGpus(node.family, [layout * node.sharers for layout in node.gpus])
            for node in nodes.FLEET
            if node.gpus and not (node.has_mig_manager or node.uses_dra)
        }
        self._cards = self._unmanaged | {name: manager.cards for name, manager in self._managers.items()}
        self._nodes = MemoryStore()
        self._config_maps = MemoryStore()
        self._nudges: dict[str, object] = {}
        self.power = {node.name: asyncio.Event() for node in nodes.FLEET}
        self.on_power_cut: Callable[[], None] = lambda: None

    def admit(self, pod: Json) -> list[Slot] | None:
        """Gives a pod its GPUs. Returns None if the node does not have them free."""
        if pod["spec"].get("resourceClaims"):  # The scheduler has already allocated its claim.
            return [Slot(0, 0, "claimed")]
        request = cluster_state.request(pod)
        if request is None:
            return []
        resource, count = request
        cards = self._cards.get(pod["spec"]["nodeName"])
        granted = cards.grant(pod["metadata"]["uid"], kind_of(resource, None), count) if cards else []
        return granted or None

    def release(self, uid: str) -> None:
        for cards in self._cards.values():
            cards.release(uid)

    def notice(self, pod: Json) -> None:
        """Refreshes MIG Manager's config when a mirror pod's annotations change, as a kubelet would."""
        name = pod["metadata"]["name"]
        pod_annotations = pod["metadata"]["annotations"]
        if self._nudges.setdefault(name, pod_annotations) != pod_annotations:
            self._nudges[name] = pod_annotations
            if manager := self._managers.get(pod["spec"]["nodeName"]):
                manager.nudge(monotonic())

    async def run(self) -> None:
        await self._install()
        async with asyncio.TaskGroup() as group:
            group.create_task(Informer(self._kubernetes, NODES, self._nodes).run())
            group.create_task(Informer(self._kubernetes, CONFIG_MAPS, self._config_maps, self._key.namespace).run())
            for node in nodes.FLEET:
                group.create_task(self._run_node(node))

    async def _install(self) -> None:
        create = self._kubernetes.create
        namespace = self._key.namespace
        privileged = dict.fromkeys((f"pod-security.kubernetes.io/{mode}" for mode in ("enforce", "warn")), "privileged")
        await create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace, "labels": privileged}})
        for node in nodes.FLEET:
            await create(node.manifest())
        for body in (
            *dra_driver.device_classes(),
            *(dra_driver.resource_slice(each) for each in nodes.FLEET if each.uses_dra),
        ):
            await create(body)
        for name in self._managers:
            await self._create_mirror_pod(name, nvidia.MANAGER_PODS.removeprefix("app="))
        # DCGM cannot tell the pods on a time-sliced card apart.
        for name in (node.name for node in nodes.FLEET if node.name in self._cards and node.sharers == 1):
            address = await self._create_mirror_pod(name, "nvidia-dcgm-exporter")
            runner = web.ServerRunner(web.Server(partial(self._export, name), access_log=None))
            await runner.setup()
            try:
                await web.TCPSite(runner, address, _EXPORTER_PORT).start()
            except OSError as error:
                log.warning("%s has no DCGM exporter: %s", name, error)
        data = {nvidia.CONFIG_KEY: self._file}
        await create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": self._key._asdict(), "data": data})

    async def _create_mirror_pod(self, node: str, app: str) -> str:
        key = Key(self._key.namespace, f"{app}-{node}")
        address = next(self._network.pod_addresses)
        metadata = key._asdict() | {"labels": {"app": app}, "annotations": {MIRROR: names.MANAGER}}
        container = {"name": app, "image": "simulated", "ports": [{"containerPort": _EXPORTER_PORT}]}
        spec = {"nodeName": node, "containers": [container], "tolerations": [{"operator": "Exists"}]}
        await self._kubernetes.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        status = {"phase": "Running", "podIP": address, "conditions": [{"type": "Ready", "status": "True"}]}
        await self._kubernetes.merge(f"{PODS.path(*key)}/status", {"status": status})
        return address

    def _body(self, node: str) -> Json | None:
        return next((each for each in self._nodes.objects.values() if each["metadata"]["name"] == node), None)

    async def _export(self, node: str, _: web.BaseRequest) -> web.Response:
        manager = self._managers.get(node)
        body = self._body(node)
        if (manager and manager.is_paused) or body is None or not self.power[node].is_set():
            return web.Response(status=503)
        return web.Response(text="".join(exporter.series(node, self._cards[node], self._users(), annotations(body))))

    def _has_power(self, node: str) -> bool:
        body = self._body(node)
        power = self.power[node]
        # MIG Manager says that it is rebooting before it does.
        has_said_so = body is not None and labels(body).get(nvidia.CONFIG_STATE) == "rebooting"
        is_rebooting = has_said_so and self._managers[node].is_down(monotonic())
        if not is_rebooting and (body is None or f"{FAULT_PREFIX}lost" not in annotations(body)):
            power.set()
        elif power.is_set():
            power.clear()
            self.on_power_cut()
        return power.is_set()

    async def _run_node(self, node: nodes.SimulatedNode) -> None:
        manager = self._managers.get(node.name)
        cards = self._unmanaged.get(node.name)
        always_offered = counts_of(cards.layouts if cards else ())
        since = nodes.now()
        path = NODES.path(name=node.name)
        unsent: dict[str, str | None] = {}
        reported = None
        next_heartbeat = 0.0
        known = set[str]()
        while True:
            if not self._has_power(node.name):
                next_heartbeat = 0
                await asyncio.sleep(_STEP_SECONDS)
                continue
            body = self._body(node.name)
            if manager and body:
                stored = [each for each in self._config_maps.objects.values() if Key.of(each) == self._key]
                file = stored[0].get("data", {}).get(nvidia.CONFIG_KEY, "") if stored else self._file
                unsent |= manager.step(labels(body), annotations(body), file, monotonic())
            offered = manager.offered() if manager else always_offered
            known |= offered.keys()
            with suppress(ApiError):
                if offered and offered != reported:
                    unsent |= nodes.slice_labels(offered, known)
                if unsent:
                    await self._kubernetes.merge(path, {"metadata": {"labels": unsent}})
                    unsent = {}
                if offered != reported or monotonic() >= next_heartbeat:
                    status = nodes.status({kind: offered.get(kind, 0) for kind in known}, self._network, since)
                    await self._kubernetes.merge(f"{path}/status", {"status": status})
                    reported = offered
                    next_heartbeat = monotonic() + _HEARTBEAT_SECONDS
            await asyncio.sleep(_STEP_SECONDS)
