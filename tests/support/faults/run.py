"""Takes services under load through scaling, rollouts and re-slicing, while their parts are killed."""

import json
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, cycle

from slicewise.api import names
from slicewise.controller.service.reward_config_maps import UNUSED_SINCE_ANNOTATION
from slicewise.local import chart, cluster
from slicewise.local.errors import ClusterError
from slicewise.local.kubectl import Kubectl
from tests.support.faults.injector import KINDS, FaultInjector
from tests.support.faults.load import TIMEOUT_SECONDS, load
from tests.support.operator.manifests import pool
from tests.support.operator.namespace import Namespace, condition, is_settled
from tests.support.waiting import until

HANDLERS = """
import time

class Good:
    def __init__(self, folder, device):
        pass

    def predict(self, inputs):
        time.sleep(0.02)
        return inputs

class Slow(Good):
    def predict(self, inputs):
        time.sleep(0.5)
        return inputs

class Wrong(Good):
    def predict(self, inputs):
        return {"number": -inputs["number"]}

class Failing(Good):
    def predict(self, inputs):
        raise RuntimeError("broken")
"""
_WEB = {
    "scaling": {
        "minReplicas": 2,
        "maxReplicas": 4,
        "scaleDownAfter": "20s",
        "metrics": [{"type": "RequestRate", "target": 10}],
    },
    "rollout": {
        "shadow": {"percent": 100, "minAgreement": 0.9},
        "steps": [{"percent": 50, "hold": "5s"}],
        "gates": {"maxErrorIncrease": 0.05, "maxSlowdown": 3},
    },
    "traffic": {"timeout": f"{TIMEOUT_SECONDS}s"},
}
# It may run on the nodes with GPUs too, so that losing one of those costs it a replica.
_ANY_NODE = [{"key": "nvidia.com/gpu", "operator": "Exists"}]
_OWNED = "deployments,replicasets,pods,services,serviceaccounts,rolebindings,poddisruptionbudgets"


@dataclass
class FaultRunResult:
    replies: list = field(default_factory=list)
    faults: list = field(default_factory=list)
    verdicts: dict = field(default_factory=dict)
    """By revision: its handler, and how its rollout ended."""
    stable_handlers: set = field(default_factory=set)
    """The handlers that were ever stable."""
    replicas: list = field(default_factory=list)
    layouts: set = field(default_factory=set)
    seconds_to_converge: float = 0
    orphans: list = field(default_factory=list)

    def split(self):
        """Returns the replies that count, and those that are excused because a fault had left no replica."""
        gaps = [
            (name, fault.at, self._recovery(name, fault.finished_at))
            for fault in self.faults
            for name in fault.left_empty
        ]
        counted = []
        excused = []
        for reply in self.replies:
            is_excused = any(
                reply.service == name and reply.ended >= start and reply.sent <= end for name, start, end in gaps
            )
            (excused if is_excused else counted).append(reply)
        return counted, excused

    def failures_after_node_loss(self):
        """Returns the requests that failed from the loss of a node until the next fault. Nothing excuses them."""
        ends = [*(fault.at for fault in self.faults[1:]), float("inf")]
        return [
            reply
            for fault, end in zip(self.faults, ends, strict=True)
            if fault.kind == "node"
            for reply in self.replies
            if reply.outcome != 200 and reply.ended >= fault.at and reply.ended < end
        ]

    def timeline(self):
        """Lists the faults and, second by second, the failures that no fault excuses."""
        failed = Counter(
            (round(each.sent), each.service, each.outcome) for each in self.split()[0] if each.outcome != 200
        )
        lines = [(each.at, f"{each.kind} {each.victim} {' '.join(each.left_empty)}") for each in self.faults]
        lines += [(at, f"  {number} to {name}: {outcome}") for (at, name, outcome), number in failed.items()]
        return "\n".join(f"{at - self.replies[0].sent:5.0f} s  {text}" for at, text in sorted(lines))

    def _recovery(self, service, since):
        answered = (
            each.ended
            for each in self.replies
            if (each.service, each.outcome) == (service, 200) and each.sent > since + 1
        )
        return min(answered, default=float("inf"))


class _UserActions:
    """Rolls out versions and asks for slices during the run. Each change begins once the one before has ended."""

    def __init__(self, namespace, result):
        self._namespace = namespace
        self._result = result
        self._numbers = count()
        self._handlers = cycle(["Failing", "Good", "Slow", "Good", "Wrong", "Good"])
        self._profiles = cycle(["4g.40gb", "1g.20gb", "7g.80gb"])
        self._good = next(self._numbers)

    def begin(self):
        self._namespace.kubectl.apply(pool(mode="Apply"))
        self.restore()
        self._namespace.apply("sliced", gpu={"profile": "1g.10gb"}, replicas=2, traffic=_WEB["traffic"])

    def restore(self):
        self._web("Good", self._good)

    def step(self, *, makes_changes=True, leaves_room=False):
        """`wide` can fill one of the two nodes with GPUs. With `leaves_room` it goes, so that others can spread."""
        found = {each["metadata"]["name"]: each for each in self._namespace.kubectl.get("infsvc,nodes")["items"]}
        self._result.layouts |= {
            each["metadata"]["labels"].get("nvidia.com/mig.config") for each in found.values() if each["kind"] == "Node"
        }
        web = found["web"]
        status = found["web"]["status"]
        record = self._namespace.kubectl.get("controllerrevision", status["revisions"][0]["controllerRevision"])
        stable = record["data"]["template"]
        self._result.stable_handlers.add(_handler(stable))
        self._good = stable["pod"]["env"][0]["value"]
        if [status["scaling"]["replicas"]] != self._result.replicas[-1:]:
            self._result.replicas.append(status["scaling"]["replicas"])
        rollout = status.get("rollout")
        is_current = status["observedGeneration"] == web["metadata"]["generation"]
        if is_current and (not rollout or rollout["phase"] in ("Promoted", "RolledBack")):
            if rollout:
                self._result.verdicts.setdefault(
                    rollout["revision"], (_handler(web["spec"]), rollout["phase"], rollout["message"])
                )
            if makes_changes:
                self._web(next(self._handlers), next(self._numbers))
        if leaves_room:
            if "wide" in found:
                self._namespace.kubectl.run("delete", "infsvc", "wide")
        elif makes_changes and "wide" not in found:
            pinned = {"nodeSelector": {names.HOST_LABEL: "h100-2"}}
            self._namespace.apply("wide", gpu={"profile": next(self._profiles)}, replicas=1, pod=pinned)
        elif makes_changes and is_settled(found["wide"]) and time.time() % 60 < 4:
            self._namespace.kubectl.run("delete", "infsvc", "wide")

    def _web(self, handler, number):
        pod = {"env": [{"name": "BUILD", "value": str(number)}], "tolerations": _ANY_NODE}
        self._namespace.apply("web", handler, pod=pod, **_WEB)


def _handler(template):
    return template["model"]["handler"].partition(":")[2]


def run(
    home, seconds, seed, *, fault_kinds=KINDS, pause=(10, 30), node_seconds=100, wave_seconds=300, report=lambda _: None
):
    """Every kind of fault comes once in each round, in a random order and after a random pause."""
    result = FaultRunResult()
    generator = random.Random(seed)
    cluster.up(home, outlive_caller=False)
    try:
        chart.install(home.kubeconfig, {"operator": {"replicas": 2}, "router": {"replicas": 2, "maxReplicas": 2}})
        kubectl = Kubectl(home.kubeconfig)
        namespace = Namespace(kubectl)
        kubectl.run("create", "configmap", "handlers", f"--from-literal=handler.py={HANDLERS}")
        user = _UserActions(namespace, result)
        injector = FaultInjector(home, kubectl, generator, node_seconds)
        user.begin()
        for name in ("web", "sliced"):
            namespace.wait(is_settled, name)
        with load(namespace.url, ("web", "sliced"), wave_seconds) as result.replies:
            started = time.monotonic()
            kinds = generator.sample(fault_kinds, len(fault_kinds))
            due = started + generator.uniform(*pause)
            while time.monotonic() < started + seconds or kinds:
                with suppress(ClusterError):  # The API server is down.
                    injector.restore_node()
                    user.step(leaves_room=injector.awaits_spreading)
                    if time.monotonic() >= due:
                        kinds = kinds or generator.sample(fault_kinds, len(fault_kinds))
                        if fault := injector.inject(kinds[-1]):
                            result.faults.append(fault)
                            kinds.pop()
                            due = time.monotonic() + generator.uniform(*pause)
                            report(
                                f"{fault.at - started:5.0f} s  {fault.kind} {fault.victim} {' '.join(fault.left_empty)}"
                            )
                time.sleep(1)  # The pace of the run itself.
            faults_ended = time.monotonic()
            until(lambda: _succeeds(lambda: _undo_faults(injector, user)))
            until(
                lambda: _succeeds(lambda: _has_converged(kubectl)),
                400,
                lambda: kubectl.run("describe", "infsvc,pods,gpupools"),
            )
            result.seconds_to_converge = time.monotonic() - faults_ended
            user.step(makes_changes=False)
        kubectl.run("delete", "infsvc,gpupools", "--all")
        with suppress(AssertionError, TimeoutError):
            until(lambda: not _left_over(namespace), 60)
        result.orphans = _left_over(namespace)
    finally:
        cluster.down(home)
    return result


def _undo_faults(injector, user):
    injector.restore_node(at_once=True)
    user.step(makes_changes=False)
    user.restore()
    return True


def _succeeds(step):
    with suppress(ClusterError):
        return step()
    return False


def _has_converged(kubectl):
    """Every service is settled on its spec, nothing else of theirs exists, and every node is open.

    After a promotion, the previous revision rightly stays warm for as long as the watch lasts.
    """
    objects = kubectl.get("infsvc,deployments,pods,nodes")["items"]
    services, deployments, pods, nodes = (
        [each for each in objects if each["kind"] == kind] for kind in (names.KIND, "Deployment", "Pod", "Node")
    )
    wanted = Counter(
        {each["name"]: each["replicas"] for service in services for each in service["status"].get("revisions", [])}
    )
    running = Counter(filter(None, (pod["metadata"]["labels"].get(names.REVISION_LABEL) for pod in pods)))
    return (
        all(each["status"]["observedGeneration"] == each["metadata"]["generation"] for each in services)
        and all(map(is_settled, services))
        and all(
            each["role"] in ("Stable", "Previous") for service in services for each in service["status"]["revisions"]
        )
        and all(condition(each, "Stalled")["status"] == "False" for each in services)
        and {each["metadata"]["name"] for each in deployments} == {*wanted, names.ROUTER_NAME}
        and running == wanted
        and not any(
            names.RESLICING_KEY in json.dumps(node["spec"]) or node["spec"].get("unschedulable") for node in nodes
        )
    )


def _left_over(namespace):
    ledgers = Kubectl(namespace.kubectl.kubeconfig, chart.NAMESPACE).get("configmaps", f"--selector={names.MANAGED}")
    # A ledger that is marked as unused is kept for a day, in case its service is restored.
    unmarked = [
        each for each in ledgers["items"] if UNUSED_SINCE_ANNOTATION not in each["metadata"].get("annotations", {})
    ]
    names_left = [*namespace.names(_OWNED), *(each["metadata"]["name"] for each in unmarked)]
    return [name for name in names_left if name not in ("default", "kubernetes")]
