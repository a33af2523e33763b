"""Renders the pod of `server.engine: vllm`, on nodes of each kind."""

import re

from slicewise.api.service import Metadata
from slicewise.policy.gpu.devices.inventory import AvailableDevice
from slicewise.workloads.kinds import kind_for
from tests.support.operator.scenario import Scenario

H100 = AvailableDevice("whole", "nvidia.com/gpu", None, 81559, 1, 8)
SHARE_OF_AN_L4 = AvailableDevice("whole", "nvidia.com/gpu", None, 23034 // 4, 0.25, 4, sharers=4)


def mig_slice(kind, mib):
    return AvailableDevice(kind, f"nvidia.com/mig-{kind}", None, mib, 1 / 7, 7)


OFFERS = (H100, mig_slice("1g.5gb", 4864), mig_slice("1g.10gb", 9984), mig_slice("2g.35gb", 33280))


def workload_of(revision):
    return kind_for(revision).build(Metadata(name="m", namespace="team", uid="1"), revision)


def pod_of(revision):
    return workload_of(revision)["spec"]["template"]


def group_pods(revision):
    group = workload_of(revision)["spec"]["leaderWorkerTemplate"]
    return group["leaderTemplate"], group["workerTemplate"]


def vllm_pod(offers=OFFERS, server=None, **spec):
    return pod_of(Scenario(offers, server={"engine": "vllm"} | (server or {}), **spec).stable)


def flags_of(container):
    return dict(re.findall(r"^--([^=\n]+)=?(.*)$", "\n".join(container["args"]), re.MULTILINE))


def variables_of(container):
    return {each["name"]: each.get("value") for each in container["env"]}
