import json

import pytest
import yaml
from typer.testing import CliRunner

from slicewise.cli.main import app
from slicewise.crds.validation import field_errors
from tests.support.operator.manifests import manifest
from tests.support.paths import ROOT

GOOD = yaml.safe_dump(manifest())


def validate(content):
    return CliRunner().invoke(app, ["validate", "-"], input=content)


def test_the_examples_are_valid():
    result = CliRunner().invoke(app, ["validate", str(ROOT / "examples"), str(ROOT / "examples/nodes")])
    assert (result.exit_code, result.stderr) == (0, "")
    files = [*ROOT.glob("examples/*.yaml"), *ROOT.glob("examples/nodes/*.yaml")]
    manifests = [each for file in files for each in yaml.safe_load_all(file.read_text())]
    ours = [each for each in manifests if each["apiVersion"].startswith("slicewise.dev/")]
    assert result.stdout.count(": valid\n") == len(ours)


@pytest.mark.parametrize(
    "content",
    [
        GOOD.replace("\n", "\r\n").encode("utf-8-sig"),
        GOOD.encode("utf-16"),
        GOOD.replace("\n", " \t\n"),
        f"---\n# nothing\n---\n{GOOD}---\napiVersion: serving.kserve.io/v1beta1\nkind: InferenceService\n",
        json.dumps(manifest(), indent="\t"),
        yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [manifest()]}),
        GOOD + "  pod: {labels: {built: 2030-01-01}, annotations: {at: 10:30}}\n",
        GOOD + "  rollout: {gates: {maxErrorIncrease: 1e-3}}\n",
    ],
)
def test_files_are_read_as_kubectl_reads_them(content):
    result = validate(content)
    assert (result.exit_code, result.stdout) == (0, "-: m: valid\n")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (GOOD + "  scaling: {minReplicas: 5, maxReplicas: 2}\n", "-: m: spec.scaling.minReplicas: minReplicas must"),
        (GOOD + "  pod: {labels: {a: y}}\n", "spec.pod.labels.a"),
        (GOOD.replace("v1alpha1", "v1"), "apiVersion: must be slicewise.dev/v1alpha1"),
        (GOOD.replace("InferenceService", "InferenceServices"), "kind: must be InferenceService"),
        (GOOD + "\treplicas: 1\n", "line 8: not valid YAML"),
        (GOOD.replace("kind: ", "kind:\xa0"), "non-breaking spaces"),
        (GOOD.replace("name: m", "name: Émile"), "metadata.name: must be a name of lower-case letters"),
        ("just words", "not a Kubernetes object"),
        ("", "no InferenceService"),
        (f"# Café\n{GOOD}".encode("cp1252"), "-: line 1 is not UTF-8 text; save it as UTF-8"),
    ],
)
def test_a_fault_exits_1_and_says_where(content, complaint):
    result = validate(content)
    assert result.exit_code == 1
    assert complaint in result.stderr


def test_a_missing_file_does_not_hide_the_others(tmp_path):
    result = CliRunner().invoke(app, ["validate", str(tmp_path / "gone.yaml"), "-"], input=GOOD)
    assert (result.exit_code, result.stdout) == (1, "-: m: valid\n")
    assert "gone.yaml: No such file" in result.stderr


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ("pod: {resources: {limits: {memory: 128m}}}", "limits.memory: 128m is 0.128 bytes"),
        ("pod: {resources: {requests: {ephemeral-storage: 20}}}", "20 is 20 bytes"),
        ("pod: {resources: {requests: {cpu: 500M}}}", "500000000 cores"),
        ("pod: {resources: {requests: {cpu: 2}, limits: {cpu: 1}}}", "above its limit"),
        ("pod: {resources: {limits: {memroy: 1Gi}}}", "did you mean memory?"),
        ("pod: {resources: {limits: {nvidia.com/gpu: 1}}}", "spec.gpu"),
        ("pod: {env: [{name: THREADS, value: 4}]}", "env[0].value: must be a string"),
        ("pod: {volumeMounts: [{name: data, mountPath: /data}]}", "no volume data"),
        ("pod: {nodeSelector: {gpu: NVIDIA H100}}", "nodeSelector.gpu"),
        ("pod: {env: [{name: A, valu: b}]}", "env[0].valu: unknown field"),
        ("pod: {volumes: [{name: a, persistentVolumeClaim: {}}]}", "persistentVolumeClaim.claimName: is required"),
        ("gpu: {profile: 1g.10g}", "did you mean 1g.10gb?"),
        ("gpu: {profile: 5g.50gb}", "not the name of a MIG profile"),
        ("server: {image: example.com/Engine}", "server.image"),
        ("experiment: {variants: [{name: b, percent: 5, model: {uri: 'hf://a/b/c'}}]}", "variants[0].model.uri"),
    ],
)
def test_what_the_api_server_takes_but_cannot_run_is_a_fault(spec, complaint):
    content = f"{GOOD}  {spec}\n"
    result = validate(content)
    assert (field_errors(yaml.safe_load(content)), result.exit_code) == ([], 1)
    assert complaint in result.stderr


@pytest.mark.parametrize(
    ("spec", "warning"),
    [
        ("server: {image: org/engine}", "CRI-O"),
        ("server: {image: docker.io/vllm/vllm-openai, port: 8000}", "--shutdown-timeout"),
        ("gpu: {profile: 3g.10gb}", "no GPU that Slicewise knows"),
    ],
)
def test_what_works_only_on_some_clusters_is_a_warning(spec, warning):
    result = validate(f"{GOOD}  {spec}\n")
    assert (result.exit_code, result.stdout) == (0, "-: m: valid\n")
    assert warning in result.stderr
