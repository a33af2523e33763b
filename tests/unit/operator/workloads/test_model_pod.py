from pathlib import Path

import pytest
import yaml

from slicewise.api import names
from slicewise.api.service import Metadata
from slicewise.api.status import PodDefaults, Revision, Role
from slicewise.workloads.deployment import DeploymentWorkload
from slicewise.workloads.model_pod import pod_template
from tests.support.operator.scenario import Scenario


def render(**spec):
    return DeploymentWorkload().build(Metadata(name="m", namespace="team", uid="1"), Scenario(**spec).stable)


def pod(**spec):
    return render(**spec)["spec"]["template"]["spec"]


def test_an_upgrade_renders_an_existing_revision_as_before():
    """If this fails, upgrading the operator would restart every user's models."""
    scenario = Scenario(
        model={"uri": "hf://org/name", "handler": "handler.py:Model", "secretName": "token"},
        server={"batching": {"maxSize": 8, "maxWait": "5ms"}},
        gpu={"profile": "1g.10gb"},
    )
    rendered = DeploymentWorkload().build(Metadata(name="m"), scenario.stable.model_copy(update={"pin": None}))
    assert rendered["spec"] == yaml.safe_load(Path(__file__).with_name("revision.yaml").read_text())


@pytest.mark.parametrize(
    ("gpu", "limits"),
    [
        ({"profile": "1g.10gb"}, {"nvidia.com/mig-1g.10gb": "1"}),
        ({"profile": "1g.10gb+me"}, {"nvidia.com/mig-1g.10gb.me": "1"}),
        ({"count": 2}, {"nvidia.com/gpu": "2"}),
    ],
)
def test_a_gpu_becomes_one_resource_and_a_toleration(gpu, limits):
    spec = pod(gpu=gpu, pod={"tolerations": [{"key": "spot"}]})
    (container,) = spec["containers"]
    assert container["resources"]["limits"] == limits
    assert [toleration["key"] for toleration in spec["tolerations"]] == ["spot", "nvidia.com/gpu"]
    assert not any("VISIBLE_DEVICES" in variable["name"] for variable in container["env"])


def test_a_cpu_model_keeps_off_gpus():
    spec = pod()
    assert "tolerations" not in spec
    assert "--device=cpu" in spec["containers"][0]["args"]


def test_a_low_limit_is_not_undercut_by_a_default_request():
    resources = pod(pod={"resources": {"limits": {"memory": "512Mi"}}})["containers"][0]["resources"]
    assert resources == {"requests": {"cpu": "250m"}, "limits": {"memory": "512Mi"}}


def test_users_may_override_our_environment_but_not_our_labels():
    written = {"env": [{"name": "HF_HOME", "value": "/hub"}], "labels": {"slicewise.dev/service": "other", "a": "b"}}
    template = render(pod=written)["spec"]["template"]
    assert [each["value"] for each in template["spec"]["containers"][0]["env"] if each["name"] == "HF_HOME"] == ["/hub"]
    assert template["metadata"]["labels"].items() >= {"slicewise.dev/service": "m", "a": "b"}.items()


def test_a_claim_is_mounted_once_even_if_it_is_both_source_and_cache():
    spec = pod(model={"uri": "pvc://models/my model", "cache": {"claimName": "models"}})
    (container,) = spec["containers"]
    assert [volume["persistentVolumeClaim"] for volume in spec["volumes"][1:-1]] == [
        {"claimName": "models", "readOnly": False}
    ]
    assert [mount.get("readOnly", False) for mount in container["volumeMounts"][1:-1]] == [True, False]
    assert container["args"][1] == "file:///mnt/slicewise/source/my%20model"
    assert spec["securityContext"]["fsGroup"] == spec["securityContext"]["runAsGroup"]


def test_a_slow_start_is_covered_by_the_services_own_deadline():
    probe = pod(server={"startupTimeout": "2h"})["containers"][0]["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] == 7200


def test_several_gpus_get_ranks_and_shared_memory_unless_the_user_brings_that():
    spec = pod(gpu={"count": 2}, server={"parallelism": "pipeline"})
    assert spec["containers"][0]["args"][-2:] == ["--gpus=2", "--parallelism=pipeline"]
    assert spec["volumes"][-1]["emptyDir"] == {"medium": "Memory"}
    own = pod(gpu={"count": 2}, pod={"volumeMounts": [{"name": "own", "mountPath": "/dev/shm"}]})
    assert [each["name"] for each in own["containers"][0]["volumeMounts"]] == [
        "slicewise-scratch",
        "own",
        "slicewise-pin",
    ]


@pytest.mark.parametrize(
    ("uri", "named"),
    [
        ("hf://org/name@v2", ("org/name", "v2")),
        ("pvc://claim/a b", ("/mnt/slicewise/source/a b", "main")),
        ("s3://bucket/key", ("s3://bucket/key", "main")),
    ],
)
def test_another_engine_gets_its_own_port_and_probe_and_is_told_the_model(uri, named):
    server = {"image": "engine", "args": ["$(MODEL)"], "port": 9000, "readinessPath": "/up"}
    (container,) = pod(model={"uri": uri}, server=server)["containers"]
    environment = {each["name"]: each["value"] for each in container["env"]}
    assert (environment["MODEL"], environment["MODEL_REVISION"]) == named
    assert (container["args"], "command" in container) == (["$(MODEL)"], False)
    assert (container["ports"][0]["containerPort"], container["readinessProbe"]["httpGet"]["path"]) == (9000, "/up")


@pytest.mark.parametrize("spec", [{}, {"gpu": {"count": 1}}, {"gpu": {"profile": "1g.10gb"}}])
def test_new_replicas_prefer_nodes_of_their_own_beside_the_users_rules(spec):
    theirs = {"weight": 1, "podAffinityTerm": {"topologyKey": "rack"}}
    when = "preferredDuringSchedulingIgnoredDuringExecution"
    stable = Scenario(pod={"affinity": {"podAntiAffinity": {when: [theirs]}}}, **spec).stable
    revision = stable.model_copy(update={"pod_defaults": PodDefaults(anti_affinity=True)})
    affinity = DeploymentWorkload().build(Metadata(name="m"), revision)["spec"]["template"]["spec"]["affinity"]
    keys = [each["podAffinityTerm"]["topologyKey"] for each in affinity["podAntiAffinity"][when]]
    assert (keys, "nodeAffinity" in affinity) == (["rack", names.HOST_LABEL], "gpu" in spec)


@pytest.mark.parametrize(("spec", "keys"), [({}, 2), ({"gpu": {"count": 1}}, 2), ({"gpu": {"profile": "1g.10gb"}}, 1)])
def test_replicas_spread_over_zones_and_only_those_without_a_slice_over_nodes(spec, keys):
    revision = Scenario(**spec).stable.model_copy(update={"pod_defaults": PodDefaults()})
    rules = DeploymentWorkload().build(Metadata(name="m"), revision)["spec"]["template"]["spec"][
        "topologySpreadConstraints"
    ]
    assert [each["topologyKey"] for each in rules] == [names.ZONE_LABEL, names.HOST_LABEL][:keys]


def test_weights_in_an_image_are_mounted_as_a_volume_and_not_copied():
    template = {"model": {"uri": "oci://registry.example.com/org/model:v1"}}
    spec = pod_template("m", Revision(name="m-1", role=Role.STABLE, image="i", template=template))["spec"]
    (container,) = spec["containers"]
    image = {"reference": "registry.example.com/org/model:v1", "pullPolicy": "IfNotPresent"}
    assert {"name": "slicewise-source", "image": image} in spec["volumes"]
    assert {"name": "slicewise-source", "mountPath": "/mnt/slicewise/source", "readOnly": True} in container[
        "volumeMounts"
    ]
    assert container["args"][1] == "file:///mnt/slicewise/source/models"
    assert {"name": "SLICEWISE_IMMUTABLE_SOURCE", "value": "1"} in container["env"]
