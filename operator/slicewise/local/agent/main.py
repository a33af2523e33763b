"""The agent's loop: every pod that the scheduler has placed gets a runner."""

import asyncio

from slicewise.kube.client import PODS, SERVICES, Kubernetes
from slicewise.kube.informer import Informer, MemoryStore
from slicewise.local.agent.claims import provision
from slicewise.local.agent.groups.controller import GroupController, install_definition
from slicewise.local.agent.groups.webhook import serve_webhook
from slicewise.local.agent.logs import serve_logs
from slicewise.local.agent.nvidia.stack import SimulatedGpuOperator
from slicewise.local.agent.pod import PodRunner
from slicewise.local.agent.sandbox import Sandbox, SandboxHost
from slicewise.local.agent.services import ServiceProxy
from slicewise.local.host.home import Home
from slicewise.local.host.network import Network
from slicewise.policy.gpu.mig.eviction import MIRROR
from slicewise.shared.pods import is_terminating


async def run_agent(kubernetes: Kubernetes, home: Home, network: Network) -> None:
    changed = asyncio.Event()
    pods = MemoryStore(changed.set)
    services = MemoryStore(changed.set)
    runners: dict[str, PodRunner] = {}
    forwarder = ServiceProxy(runners.values())
    host = SandboxHost(kubernetes, home, network, forwarder.resolve, forwarder.resolve_pod)
    gpus = SimulatedGpuOperator(
        kubernetes, network, lambda: {uid: runner.as_gpu_user() for uid, runner in runners.items()}
    )
    gpus.on_power_cut = changed.set
    await serve_logs(runners.values(), home, network)
    await serve_webhook(kubernetes, home, network)
    await install_definition(kubernetes)

    async with asyncio.TaskGroup() as group:
        for job in (
            gpus.run(),
            GroupController(kubernetes).run(),
            provision(kubernetes, home),
            Informer(kubernetes, PODS, pods).run(),
            Informer(kubernetes, SERVICES, services).run(),
        ):
            group.create_task(job)
        while await changed.wait():
            changed.clear()
            await forwarder.follow(services.objects.values())
            for uid in runners.keys() - pods.objects.keys():
                runners.pop(uid).stop(grace_seconds=0)
                gpus.release(uid)
            for uid, pod in pods.objects.items():
                power = gpus.power.get(pod["spec"].get("nodeName"))
                if power is None:
                    continue
                if MIRROR in pod["metadata"].get("annotations", {}):
                    gpus.notice(pod)
                    continue
                if uid not in runners:
                    sandbox = Sandbox(host, pod, next(network.pod_addresses), gpus.admit(pod), power=power)
                    runners[uid] = PodRunner(sandbox)
                    group.create_task(runners[uid].run())
                runners[uid].follow(pod)
                if not power.is_set():
                    runners[uid].cut_power()
                if is_terminating(pod):
                    runners[uid].stop(pod["metadata"]["deletionGracePeriodSeconds"])
