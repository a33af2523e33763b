"""Upgrades the previous release with Helm, under load, while four kinds of work are half done.

The `upgraded` fixture starts the work and upgrades, once. Each test then follows one service to its end.
"""

import json
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

from slicewise.api import names
from slicewise.local import chart, cluster
from slicewise.local.agent.images import EXTRA_IMAGES_VARIABLE
from slicewise.local.agent.pod import HOLLOW
from slicewise.local.host.home import Home
from slicewise.local.kubectl import Kubectl
from slicewise.shared.pods import is_serving
from tests.support.faults.injector import process_of
from tests.support.operator.manifests import pool
from tests.support.operator.namespace import OPERATOR, ROUTERS, Namespace, condition, handler, is_settled
from tests.support.waiting import until

OLD_OPERATOR_IMAGE = "slicewise-operator:previous"
OLD_SERVER_IMAGE = "slicewise-server:previous"
MODEL_PODS = "--selector=slicewise.dev/component=model"
SERVICES = ("canary", "experiment", "rolled-back", "moved")
RESLICED_NODE = "h100-2"

# These import nothing of ours, so that both releases can run them.
HANDLERS = """
import os
import time

class Good:
    def __init__(self, folder, device):
        while os.path.exists(os.environ.get("WAIT_WHILE_EXISTS", "")):
            time.sleep(0.2)

    def predict(self, inputs):
        time.sleep(float(inputs["x"].max()))
        return {"y": inputs["x"]}

class Better(Good):
    pass
"""
CANARY = {
    "replicas": 1,
    "rollout": {
        "steps": [{"percent": 40, "hold": "1s"}, {"percent": 60, "hold": "1s", "approval": True}],
        # Wide gates need few requests to pass.
        "gates": {"maxErrorIncrease": 0.3, "maxSlowdown": 10},
    },
    "slo": {"latency": "10s", "percentile": 50},
}
EXPERIMENT = {"replicas": 1, "experiment": {"variants": [{"name": "b", "percent": 50, "model": handler("Better")}]}}
USERS = range(100)


@dataclass
class Upgrade:
    """The upgraded cluster, and what was true of it just before the upgrade."""

    home: Home
    namespace: Namespace
    old_programs: Path
    start_blocker: Path
    """While this file exists, no new pod of the service `moved` becomes ready."""
    statuses: dict
    pods: dict
    pod_templates: dict
    assignments: dict
    node_change: dict
    replies: dict
    """Each service's replies during the upgrade, counted by revision and status."""


def rollout_of(service):
    return service["status"].get("rollout", {})


def stable_of(service):
    return service["status"]["revisions"][0]["name"]


def restarts_by_pod(namespace):
    pods = namespace.kubectl.get("pods", MODEL_PODS)["items"]
    started = [pod for pod in pods if pod["status"].get("containerStatuses")]
    return {pod["metadata"]["uid"]: pod["status"]["containerStatuses"][0]["restartCount"] for pod in started}


def pod_templates(namespace):
    deployments = namespace.kubectl.get("deployments", MODEL_PODS)["items"]
    return {each["metadata"]["name"]: each["spec"]["template"] for each in deployments}


def node_change(namespace):
    annotations = namespace.kubectl.get("node", RESLICED_NODE)["metadata"].get("annotations", {})
    return json.loads(annotations.get(names.CHANGE_ANNOTATION, "{}"))


def runs_from(programs, home, pod):
    return any(Path(argument).parent == programs for argument in process_of(home, pod).cmdline())


def visit(namespace, users):
    """Sends one request and one reward for each user, and returns the revision that answered each."""
    assignments = {}
    for user in users:
        revision, status = namespace.infer(name="experiment", headers={"x-user-id": str(user)})
        assert status == 200
        feedback = namespace.post("/v2/models/experiment/feedback", {"user": user, "reward": user % 3 == 0})
        assert feedback.json() == {"recorded": True}
        assignments[user] = revision
    return assignments


def wait_for_rewards(namespace, count):
    def has_them(service):
        return sum(arm["ratedUsers"] for arm in service["status"]["experiment"]["arms"]) >= count

    return namespace.wait(has_them, "experiment")["status"]["experiment"]


@contextmanager
def load_on_every_service(namespace):
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(namespace.load(clients=1, seconds=0.1, ask=partial(namespace.infer, name=name)))
            for name in SERVICES
        }


def statuses_of(replies):
    return {status for _, status in sum(replies.values(), Counter())}


@contextmanager
def right_to_delete_service_accounts(namespace):
    """The previous release lacks this right, which it needs for a namespace's second service on a strict API server.

    The local cluster has been strict about owner references only since that release.
    """
    kubectl = namespace.kubectl
    account = f"--serviceaccount={chart.NAMESPACE}:slicewise-operator"
    kubectl.run("create", "role", "previous", "--verb=delete", "--resource=serviceaccounts")
    kubectl.run("create", "rolebinding", "previous", "--role=previous", account)
    yield
    kubectl.run("delete", "rolebinding", "previous")


def start_services(namespace, start_blocker):
    blocked = {"env": [{"name": "WAIT_WHILE_EXISTS", "value": str(start_blocker)}]}
    namespace.apply("canary", **CANARY)
    namespace.apply("experiment", **EXPERIMENT)
    namespace.apply("rolled-back", replicas=1)
    namespace.apply(
        "moved", replicas=1, gpu={"count": 1}, pod=blocked | {"nodeSelector": {"nvidia.com/mig.capable": "true"}}
    )
    for name in SERVICES:
        namespace.wait(is_settled, name, seconds=180)
        until(partial(namespace.is_routed, name))


def start_reslicing(namespace, start_blocker):
    """Asks for a slice on the node of `moved`, whose drain then waits for a replacement pod that cannot start."""
    start_blocker.touch()
    pod = {"annotations": {HOLLOW: "true"}, "nodeSelector": {names.HOST_LABEL: RESLICED_NODE}}
    namespace.apply("sliced", replicas=1, gpu={"profile": "1g.20gb"}, pod=pod)
    namespace.kubectl.apply(pool(mode="Apply"))


def wait_until_all_is_half_done(namespace):
    def is_paused(service):
        return rollout_of(service).get("phase") == "Paused"

    def is_rolled_back(service):
        return rollout_of(service).get("phase") == "RolledBack" and not service["status"]["draining"]

    def is_draining():
        running = [pod for pod in namespace.pods("moved") if pod["status"]["phase"] == "Running"]
        return node_change(namespace).get("stage") == "Draining" and len(running) == 2

    with namespace.load(clients=2, seconds=0.05, ask=partial(namespace.infer, name="canary")):
        namespace.wait(is_paused, "canary", seconds=180)
    namespace.wait(is_rolled_back, "rolled-back")
    until(lambda: len(namespace.names("pods", "--selector=slicewise.dev/service=rolled-back")) == 1)
    until(is_draining, describe=lambda: namespace.kubectl.run("describe", "gpupools"))


def upgrade_and_wait(namespace, system):
    """Returns once the new operator has replaced the router, and every old program of the chart has ended."""

    def has_only_new(pods):
        return all(is_serving(pod) and pod["spec"]["containers"][0]["image"] != OLD_OPERATOR_IMAGE for pod in pods)

    images = {part: {"image": chart.default_values()[part]["image"]} for part in ("operator", "server")}
    arguments = ["--reset-then-reuse-values", f"--set-json={json.dumps(images)}", "--wait", "--timeout=3m"]
    system.helm("upgrade", "slicewise", str(chart.folder()), *arguments)
    until(lambda: has_only_new(system.get("pods", OPERATOR)["items"]))
    until(lambda: has_only_new(namespace.kubectl.get("pods", ROUTERS)["items"]))


@pytest.fixture(scope="module")
def home(previous_release, tmp_path_factory):
    """A local cluster with the previous release's chart."""
    home = Home(tmp_path_factory.mktemp("cluster").resolve())
    programs = {
        OLD_OPERATOR_IMAGE: str(previous_release.programs / "slicewise"),
        OLD_SERVER_IMAGE: str(previous_release.programs / "slicewise-server"),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(EXTRA_IMAGES_VARIABLE, json.dumps(programs))
        cluster.up(home, outlive_caller=False, install_chart=False)
    try:
        images = {"operator": {"image": OLD_OPERATOR_IMAGE}, "server": {"image": OLD_SERVER_IMAGE}}
        chart.install(home.kubeconfig, images, source=previous_release.chart)
        yield home
    finally:
        cluster.down(home)


@pytest.fixture(scope="module")
def upgraded(previous_release, home, tmp_path_factory):
    system = Kubectl(home.kubeconfig, chart.NAMESPACE)
    namespace = Namespace.create(home.kubeconfig, HANDLERS)
    start_blocker = tmp_path_factory.mktemp("moved") / "blocker"

    with right_to_delete_service_accounts(namespace):
        start_services(namespace, start_blocker)
        start_reslicing(namespace, start_blocker)
        namespace.apply("canary", model="Better", **CANARY)
        namespace.apply("rolled-back", model="Absent", replicas=1)
        assignments = visit(namespace, USERS)
        wait_for_rewards(namespace, len(USERS))
        wait_until_all_is_half_done(namespace)
    for pod in system.get("pods", OPERATOR)["items"] + namespace.kubectl.get("pods", ROUTERS)["items"]:
        assert runs_from(previous_release.programs, home, pod)

    before = {
        "statuses": {name: namespace.kubectl.get("infsvc", name)["status"] for name in SERVICES},
        "pods": restarts_by_pod(namespace),
        "pod_templates": pod_templates(namespace),
        "node_change": node_change(namespace),
    }
    with load_on_every_service(namespace) as replies:
        upgrade_and_wait(namespace, system)
        # An edit that changes no pod shows when the new operator has reconciled each service.
        for name in SERVICES:
            namespace.kubectl.run(
                "patch", "infsvc", name, "--type=merge", '--patch={"spec": {"traffic": {"timeout": "61s"}}}'
            )
        for name in SERVICES:
            namespace.wait(lambda _: True, name)
    return Upgrade(
        home=home,
        namespace=namespace,
        old_programs=previous_release.programs,
        start_blocker=start_blocker,
        assignments=assignments,
        replies=replies,
        **before,
    )


def test_no_request_fails_and_each_revision_keeps_its_traffic(upgraded):
    for name, replies in upgraded.replies.items():
        revisions = upgraded.statuses[name]["revisions"]
        assert set(replies) == {(each["name"], 200) for each in revisions}, replies


def test_no_model_pod_restarts_and_only_the_operator_and_the_router_run_new_code(upgraded):
    namespace = upgraded.namespace
    is_old = partial(runs_from, upgraded.old_programs, upgraded.home)
    assert restarts_by_pod(namespace) == upgraded.pods
    assert pod_templates(namespace) == upgraded.pod_templates
    assert all(is_old(pod) for name in SERVICES for pod in namespace.pods(name))
    operators = Kubectl(upgraded.home.kubeconfig, chart.NAMESPACE).get("pods", OPERATOR)["items"]
    routers = namespace.kubectl.get("pods", ROUTERS)["items"]
    assert [is_old(pod) for pod in operators + routers] == [False, False]


def test_the_reslicing_goes_on_from_its_drain_and_finishes(upgraded):
    namespace = upgraded.namespace
    change = node_change(namespace)
    assert (change["stage"], change["since"]) == ("Draining", upgraded.node_change["since"])

    with load_on_every_service(namespace) as replies:
        upgraded.start_blocker.unlink()
        namespace.wait(is_settled, "sliced")
        until(lambda: not node_change(namespace))

    assert statuses_of(replies) == {200}, replies
    assert [pod["spec"]["nodeName"] for pod in namespace.pods("sliced")] == [RESLICED_NODE]
    (moved,) = namespace.pods("moved")
    assert (moved["spec"]["nodeName"], moved["metadata"]["uid"] in upgraded.pods) == ("h100-1", True)


def test_the_canary_waits_at_the_same_step_and_is_promoted_once_approved(upgraded):
    namespace = upgraded.namespace
    before = upgraded.statuses["canary"]["rollout"]
    after = rollout_of(namespace.kubectl.get("infsvc", "canary"))
    kept = ("revision", "phase", "step", "percent", "startedAt", "stepStartedAt", "stepsPassed")
    assert {field: after[field] for field in kept} == {field: before[field] for field in kept}
    assert (after["step"], after["percent"]) == (2, 60)

    with namespace.load(clients=1, seconds=0.05, ask=partial(namespace.infer, name="canary")) as replies:
        assert namespace.slicewise("promote", "canary").stdout == "step 2 is approved\n"
        service = namespace.wait(lambda each: rollout_of(each)["phase"] == "Promoted" and is_settled(each), "canary")

    assert {status for _, status in replies} == {200}
    assert stable_of(service) == before["revision"]
    assert namespace.pod_uids("canary") <= upgraded.pods.keys()


def test_the_experiment_keeps_its_users_and_rewards_and_counts_new_ones(upgraded):
    namespace = upgraded.namespace
    before = upgraded.statuses["experiment"]["experiment"]
    after = namespace.kubectl.get("infsvc", "experiment")["status"]["experiment"]
    assert (after["startedAt"], after["arms"]) == (before["startedAt"], before["arms"])

    all_users = range(len(USERS) + 20)
    assignments = visit(namespace, all_users[len(USERS) :]) | upgraded.assignments
    arms = wait_for_rewards(namespace, len(all_users))["arms"]
    for arm in arms:
        rewards = [user % 3 == 0 for user in all_users if assignments[user] == arm["revision"]]
        assert (arm["users"], arm["ratedUsers"]) == (len(rewards), len(rewards))
        assert arm["meanReward"] == pytest.approx(sum(rewards) / len(rewards), abs=0.001)
    assert visit(namespace, USERS) == upgraded.assignments


def test_the_rolled_back_service_stays_so_and_its_stable_revision_can_be_made_again(upgraded):
    namespace = upgraded.namespace
    before = upgraded.statuses["rolled-back"]
    service = namespace.kubectl.get("infsvc", "rolled-back")
    stable = stable_of(service)
    assert (rollout_of(service), service["status"]["history"]) == (before["rollout"], before["history"])
    assert condition(service, "Stalled")["reason"] == "RolledBack"
    assert [each["name"] for each in service["status"]["revisions"]] == [before["revisions"][0]["name"]]

    # The spec now describes the bad revision, so this needs what the previous release stored of the stable one.
    namespace.kubectl.run("delete", "deployment", stable)
    assert until(lambda: pod_templates(namespace).get(stable)) == upgraded.pod_templates[stable]


def test_an_edit_rolls_an_old_revision_over_to_the_new_server(upgraded):
    namespace = upgraded.namespace
    spec = {"model": "Better", "replicas": 1, "rollout": {"strategy": "Immediate"}}
    with namespace.load(clients=1, seconds=0.1, ask=partial(namespace.infer, name="rolled-back")) as replies:
        namespace.apply("rolled-back", **spec)
        service = namespace.wait(
            lambda each: rollout_of(each)["phase"] == "Promoted" and is_settled(each), "rolled-back"
        )

    assert {status for _, status in replies} == {200}
    assert namespace.infer(name="rolled-back") == (stable_of(service), 200)
    (pod,) = namespace.kubectl.get("pods", f"--selector={names.REVISION_LABEL}={stable_of(service)}")["items"]
    assert not runs_from(upgraded.old_programs, upgraded.home, pod)
