"""Checks what the API server accepts, and that status explains a manifest that cannot run."""

import pytest

from slicewise.local.errors import ClusterError
from slicewise.local.kubectl import Kubectl
from tests.support.operator.manifests import INVALID, VALID
from tests.support.operator.namespace import MOUNT, condition, handler, is_settled


@pytest.mark.parametrize("case", VALID)
@pytest.mark.smoke
def test_the_api_server_accepts_what_validate_accepts(kubeconfig, case):
    assert "created (server dry run)" in Kubectl(kubeconfig).apply(VALID[case], "--dry-run=server")


@pytest.mark.parametrize("case", INVALID)
@pytest.mark.smoke
def test_the_api_server_refuses_what_validate_refuses(kubeconfig, case):
    document, path = INVALID[case]
    with pytest.raises(ClusterError) as refusal:
        Kubectl(kubeconfig).apply(document, "--dry-run=server")
    assert path in str(refusal.value)


@pytest.mark.smoke
def test_kubectl_explains_the_fields(system):
    assert "A MIG profile such as 1g.10gb" in system.run("explain", "infsvc.spec.gpu.profile")


def test_crossed_bounds_are_refused_and_running_pods_are_untouched(namespace):
    namespace.serve()
    pods = namespace.pod_uids()
    patch = (
        "patch",
        "infsvc",
        "m",
        "--type=merge",
        '--patch={"spec": {"scaling": {"minReplicas": 5, "maxReplicas": 2}}}',
    )
    for mode in ("server", "none"):
        with pytest.raises(ClusterError, match="minReplicas must not be above maxReplicas"):
            namespace.kubectl.run(*patch, f"--dry-run={mode}")
    assert namespace.pod_uids() == pods
    assert namespace.infer()[1] == 200


def test_a_service_named_after_the_product_starts_and_no_pod_has_service_links(namespace, system):
    namespace.kubectl.run("create", "service", "clusterip", "slicewise", "--tcp=8500")
    namespace.serve("slicewise", pod={"env": [{"name": "SLICEWISE_PORT", "value": "tcp://192.0.2.1:80"}]})
    assert namespace.infer(name="slicewise")[1] == 200
    pods = namespace.kubectl.get("pods")["items"] + system.get("pods")["items"]
    assert {pod["spec"]["enableServiceLinks"] for pod in pods} == {False}


def assert_explained(namespace, name, reason, *words):
    service = namespace.wait(lambda service: condition(service, "Ready").get("reason") == reason, name)
    assert condition(service, "Ready")["status"] == "False"
    assert reason in namespace.kubectl.run("get", "infsvc", name)
    event = namespace.event(reason, name)
    assert event["type"] == "Warning"
    for word in words:
        assert word in condition(service, "Ready")["message"]
        assert word in event["message"]


FAULTS = {
    "uri": ({"model": {"uri": "file:///no/such/model"}}, "ServerFailed", "/no/such/model does not exist"),
    "secret": ({"model": handler("Good") | {"secretName": "token"}}, "ConfigError", 'secret "token" not found'),
    "image": ({"server": {"image": "localhost:1/none:1"}}, "ImagePullFailed", "localhost:1/none:1"),
    "claim": ({"model": {"uri": "pvc://modles/a"}}, "ClaimMissing", '"modles" not found'),
    "limit": ({"pod": {"resources": {"limits": {"memory": "128m"}}}}, "InvalidPodSpec", "0.128 bytes"),
    "placement": ({"pod": {"nodeSelector": {"pool": "none"}}}, "Unschedulable", "node affinity/selector"),
    "volume": (
        {"pod": MOUNT | {"volumes": [{"name": "model", "secret": {"secretName": "weights"}}]}},
        "PodNotStarting",
        'secret "weights" not found',
    ),
    "security": (
        {"pod": MOUNT | {"volumes": [{"name": "model", "hostPath": {"path": "/srv"}}]}},
        "PodsRefused",
        "violates PodSecurity",
    ),
    "mount": ({"pod": {"volumes": []}}, "InvalidPodSpec", 'Not found: "model"'),
    "field": ({"pod": {"env": [{"name": "A", "valu": "1"}]}}, "InvalidPodSpec", "valu"),
}


def test_each_fault_shows_its_cause_and_clears_when_mended(namespace):
    for name, (spec, *_) in FAULTS.items():
        namespace.apply(name, **spec)
    for name, (_, reason, words) in FAULTS.items():
        assert_explained(namespace, name, reason, words)

    namespace.kubectl.run("create", "secret", "generic", "token", "--from-literal=HF_TOKEN=none")
    namespace.apply("uri")
    for name in ("secret", "uri"):
        assert condition(namespace.wait(is_settled, name), "Stalled")["status"] == "False"


@pytest.mark.local_cluster
def test_a_gpu_that_cannot_be_had_is_named_with_those_that_can(namespace):
    offered = "This cluster offers 1g.10gb, 2g.20gb, 3g.40gb, whole GPUs,"
    cases = {
        "absent": ({"gpu": {"profile": "7g.80gb"}}, "ProfileNotOffered", "no node offers the MIG profile 7g.80gb"),
        "misspelt": ({"gpu": {"profile": "1g.10g"}}, "UnknownProfile", "did you mean 1g.10gb?"),
        "many": ({"gpu": {"count": 8}}, "GPUsNotOffered", "no node offers 8 whole GPUs"),
        "two": (
            {"pod": {"resources": {"limits": {"nvidia.com/mig-1g.10gb": 2}}}},
            "InvalidGPURequest",
            "a pod can use only one MIG slice",
        ),
    }
    for name, (spec, *_) in cases.items():
        namespace.apply(name, **spec)
    for name, (_, reason, words) in cases.items():
        assert_explained(namespace, name, reason, words, offered)
        assert condition(namespace.kubectl.get("infsvc", name), "Stalled")["status"] == "True"


@pytest.mark.local_cluster
def test_the_scheduler_places_slices_and_whole_gpus_until_they_run_out(namespace):
    namespace.apply("slice", gpu={"profile": "3g.40gb"}, replicas=2)
    namespace.serve("whole", gpu={"count": 2, "products": ["H100"]})
    service = namespace.wait(lambda service: service["status"]["readyReplicas"] == 1, "slice")
    assert condition(service, "Reconciling")["reason"] == "WaitingForGPU"

    def placed(name):
        specs = [pod["spec"] for pod in namespace.pods(name) if "nodeName" in pod["spec"]]
        return [(spec["nodeName"], spec["containers"][0]["resources"]["limits"]) for spec in specs]

    assert placed("slice") == [("h100-1", {"nvidia.com/mig-3g.40gb": "1"})]
    assert placed("whole") == [("h100-2", {"nvidia.com/gpu": "2"})]
