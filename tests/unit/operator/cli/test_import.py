import json

import pytest
from typer.testing import CliRunner

from slicewise.cli import documents
from slicewise.cli.main import app


def theirs(annotations=None, kind="InferenceService", **spec):
    metadata = {"name": "s", "annotations": annotations}
    return {"apiVersion": "serving.kserve.io/v1beta1", "kind": kind, "metadata": metadata, "spec": spec}


def hugging_face(**fields):
    return {"modelFormat": {"name": "huggingface"}, "storageUri": "hf://org/name"} | fields


def imported(*given, status=0):
    result = CliRunner().invoke(app, ["import", "kserve", "-"], input="\n---\n".join(map(json.dumps, given)))
    assert result.exit_code == status, (result.output, result.exception)
    return [each["spec"] for each in documents.read(result.stdout.encode())], result.stderr


def test_a_service_that_our_server_can_run_carries_over_whole():
    arguments = ["--model_id=org/name", "--model_revision", "v2", "--dtype=half", "--task=text_embedding"]
    resources = {"limits": {"nvidia.com/mig-2g.20gb": "1", "memory": "2Gi"}, "requests": {"nvidia.com/mig-2g.20gb": 1}}
    model = hugging_face(storageUri=None, args=arguments, resources=resources, env=[{"name": "A", "value": "y"}])
    predictor = {"model": model, "minReplicas": 0, "maxReplicas": 4, "scaleMetric": "rps", "scaleTarget": 30}
    predictor |= {"timeout": 90, "batcher": {"maxBatchSize": 8}, "nodeSelector": {"pool": "1e3"}}
    assert imported(theirs(predictor=predictor)) == (
        [
            {
                "model": {"uri": "hf://org/name@v2", "task": "embedding"},
                "server": {"precision": "fp16", "batching": {"maxSize": 8}},
                "scaling": {"minReplicas": 0, "maxReplicas": 4, "metrics": [{"type": "RequestRate", "target": 30}]},
                "traffic": {"timeout": "90s"},
                "gpu": {"profile": "2g.20gb"},
                "pod": {
                    "resources": {"limits": {"memory": "2Gi"}},
                    "env": [{"name": "A", "value": "y"}],
                    "nodeSelector": {"pool": "1e3"},
                },
            }
        ],
        "",
    )


def test_a_runtime_in_the_input_is_kept_on_its_own_image():
    container = {"image": "vllm", "args": ["--model=/mnt/models", "--name={{.Name}}"], "ports": [{"containerPort": 81}]}
    model = {"modelFormat": {"name": "vLLM"}, "runtime": "s", "storageUri": "pvc://claim/a", "args": ["--more"]}
    runtime = theirs(kind="ServingRuntime", containers=[container], hostIPC=True)
    (spec,), notes = imported(runtime, theirs(predictor={"model": model, "maxReplicas": 2}))
    assert (spec["server"]["args"], spec["server"]["port"]) == (["--model=$(MODEL)", "--name=s", "--more"], 81)
    assert notes == "s: left out: spec.predictor.model.(runtime).hostIPC: true\n"


def test_a_canary_waits_for_approval_and_knative_annotations_become_fields():
    annotations = {"autoscaling.knative.dev/target": "2.5", "autoscaling.knative.dev/max-scale": "3", "team": "a"}
    (spec,), _ = imported(theirs(annotations, predictor={"model": hugging_face(), "canaryTrafficPercent": 15}))
    assert spec["rollout"] == {"steps": [{"percent": 15, "approval": True}]}
    assert spec["scaling"] == {"maxReplicas": 3, "metrics": [{"type": "Concurrency", "target": 2.5}]}
    assert spec["pod"] == {"annotations": {"team": "a"}}


@pytest.mark.parametrize(
    ("predictor", "words"),
    [
        ({"model": hugging_face(args=["--odd", "1"])}, 'left out: spec.predictor.model.args: ["--odd 1"]'),
        ({"model": hugging_face(), "logger": {"mode": "all"}}, "left out: spec.predictor.logger.mode"),
        ({"model": hugging_face(storageUri="oci://a/b")}, "needs work: oci://a/b cannot be read"),
        ({"model": hugging_face(storageUri=None, storage={"key": "k", "path": "p"})}, "replace BUCKET"),
        ({"model": hugging_face(resources={"limits": {"nvidia.com/mig-1g.5gb": 2}})}, "a pod can use one slice"),
        ({"model": hugging_face(), "scaleMetric": "cpu", "scaleTarget": 60}, "scaling by cpu at 60 is not kept"),
        ({"sklearn": {"storageUri": "gs://b/m"}}, "does not run the format sklearn"),
        ({"containers": [{"image": "a"}, {"image": "b"}]}, 'left out: spec.predictor.containers[1].image: "b"'),
    ],
)
def test_nothing_is_dropped_silently(predictor, words):
    assert words in imported(theirs(predictor=predictor))[1]


def test_a_faulty_service_is_named_and_the_others_are_still_converted():
    faulty, sound = (theirs(predictor={"model": hugging_face(), "minReplicas": each}) for each in ("many", 2))
    specs, notes = imported(faulty, sound, {"apiVersion": "v1", "kind": "Secret", "data": {"key": "hidden"}}, status=1)
    assert [each["scaling"]["minReplicas"] for each in specs] == [2]
    assert "spec.predictor.minReplicas must be a whole number" in notes
    assert ("passed over: a Secret" in notes, "hidden" in notes + json.dumps(specs)) == (True, False)
