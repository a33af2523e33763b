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
    return [each["spec"] for each in documents.read(result.stdout)], result.stderr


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


def test_a_slice_with_media_engines_gets_its_profiles_own_name():
    model = hugging_face(resources={"limits": {"nvidia.com/mig-1g.10gb.me": 1}})
    assert imported(theirs(predictor={"model": model}))[0][0]["gpu"] == {"profile": "1g.10gb+me"}


def test_a_runtime_in_the_input_is_kept_on_its_own_image():
    container = {"image": "tgi", "args": ["--model=/mnt/models", "--name={{.Name}}"], "ports": [{"containerPort": 81}]}
    model = {"modelFormat": {"name": "x"}, "runtime": "s", "storageUri": "pvc://claim/a", "args": ["--more"]}
    runtime = theirs(kind="ServingRuntime", containers=[container], hostIPC=True)
    model["readinessProbe"] = {"httpGet": {"path": "/ready"}}
    (spec,), notes = imported(runtime, theirs(predictor={"model": model, "maxReplicas": 2}))
    assert (spec["server"]["args"], spec["server"]["port"]) == (["--model=$(MODEL)", "--name=s", "--more"], 81)
    assert notes == "s: left out: spec.predictor.model.(runtime).hostIPC: true\n"


def on_runtime(**fields):
    model = {"modelFormat": {"name": "x"}, "runtime": "s", "storageUri": "pvc://claim/a"}
    return theirs(predictor={"model": model | fields, "maxReplicas": 2})


def placed(document, **metadata):
    return document | {"metadata": document["metadata"] | metadata}


def variables(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def test_a_runtimes_resources_and_variables_are_merged_and_filled_in():
    container = {"image": "i", "resources": {"limits": {"nvidia.com/gpu": 1, "memory": "8Gi"}}}
    container["env"] = variables(A="1", B="/mnt/models/b", C="{{.Name}}", D="/mnt/models-2", E="{{.Labels.a}}")
    runtime = theirs(kind="ServingRuntime", containers=[container], protocolVersions=["grpc-v2", "v2"])
    (spec,), notes = imported(runtime, on_runtime(resources={"limits": {"memory": "16Gi"}}, env=variables(A="2")))
    assert (spec["gpu"], spec["pod"]["resources"]) == ({"count": 1}, {"limits": {"memory": "16Gi"}})
    assert spec["pod"]["env"] == variables(A="2", B="$(MODEL)/b", C="s", D="/mnt/models-2", E="{{.Labels.a}}")
    assert spec["server"]["readinessPath"] == "/v2/health/ready"
    assert "write out {{.Labels.a}}" in notes


def test_a_runtime_comes_from_the_services_namespace_and_else_from_the_cluster():
    local = [placed(theirs(kind="ServingRuntime", containers=[{"image": each}]), namespace=each) for each in "ab"]
    cluster = theirs(kind="ClusterServingRuntime", containers=[{"image": "all"}])
    specs, _ = imported(*local, cluster, *(placed(on_runtime(), namespace=each) for each in "abc"))
    assert [each["server"]["image"] for each in specs] == ["a", "b", "all"]


def test_a_runtime_that_selects_itself_is_used_unless_our_server_runs_the_format():
    def runtime(name, kind, priority):
        formats = [{"name": kind, "autoSelect": True, "priority": priority}]
        return placed(
            theirs(kind="ServingRuntime", containers=[{"image": name}], supportedModelFormats=formats), name=name
        )

    runtimes = [runtime("a", "x", 1), runtime("b", "x", 2), runtime("c", "huggingface", 1)]
    specs, notes = imported(*runtimes, on_runtime(runtime=None), theirs(predictor={"model": hugging_face()}))
    assert [each.get("server", {}).get("image") for each in specs] == ["b", None]
    assert [f"{each}: passed over" in notes for each in "abc"] == [True, False, True]
    assert "the Slicewise server replaces the runtime c" in notes


def test_a_runtime_without_containers_needs_an_image():
    assert "names no image" in imported(theirs(kind="ServingRuntime", containers=None), on_runtime())[1]


@pytest.mark.parametrize(
    ("marks", "words"),
    [
        ({"annotations": {"security.opendatahub.io/enable-auth": "true"}}, "needs work: security.opendatahub.io"),
        ({"annotations": {"serving.kserve.io/stop": "true"}}, "needs work: it was stopped"),
        ({"labels": {"networking.kserve.io/visibility": "exposed"}}, "needs work: its visibility was exposed"),
        ({"annotations": {"serving.kserve.io/deploymentMode": "RawDeployment"}}, "needs work: its scaling by cpu"),
        ({"annotations": {"argocd.argoproj.io/tracking-id": "a"}}, "left out: metadata.annotations.argocd"),
        ({"annotations": {"meta.helm.sh/release-name": "a"}}, "left out: metadata.annotations.meta.helm.sh"),
    ],
)
def test_marks_that_mean_nothing_here_are_named_and_not_copied(marks, words):
    (spec,), notes = imported(placed(theirs(predictor={"model": hugging_face(), "maxReplicas": 3}), **marks))
    assert words in notes
    assert "pod" not in spec


def test_the_predictors_knative_annotations_go_before_the_services():
    outer, inner = ({"autoscaling.knative.dev/max-scale": each} for each in "93")
    (spec,), _ = imported(theirs(outer, predictor={"model": hugging_face(), "annotations": inner}))
    assert spec["scaling"] == {"maxReplicas": 3}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"args": ["--model_id", "/mnt/m"]}, {"uri": "file:///mnt/m"}),
        ({"storage": {"key": "localMinIO", "path": "p"}}, {"uri": "s3://BUCKET/p", "secretName": "localminio"}),
    ],
)
def test_what_kserve_spells_more_freely_is_made_valid(fields, expected):
    model = hugging_face(storageUri=None, resources={"limits": {"cpu": 0.5}}, **fields)
    (spec,), _ = imported(theirs(predictor={"model": model}))
    assert (spec["model"], spec["pod"]["resources"]) == (expected, {"limits": {"cpu": "0.5"}})


@pytest.mark.parametrize(("field", "more"), [("onnx", {}), ("model", {"modelFormat": {"name": "onnx"}})])
def test_onnx_runs_on_our_server_unless_it_has_an_image(field, more):
    plain, own = ({field: {"storageUri": "gs://b/m"} | more | image} for image in ({}, {"image": "i"}))
    (ours, kept), notes = imported(theirs(predictor=plain), theirs(predictor=own))
    assert ours["server"] == {"engine": "onnxruntime"}
    assert "engine" not in kept["server"]
    assert notes.count("needs work: a Triton repository's config.pbtxt is not read") == 1


def test_a_canary_waits_for_approval_and_knative_annotations_become_fields():
    annotations = {"autoscaling.knative.dev/target": "2.5", "autoscaling.knative.dev/max-scale": "3", "team": "a"}
    (spec,), _ = imported(theirs(annotations, predictor={"model": hugging_face(), "canaryTrafficPercent": 15}))
    assert spec["rollout"] == {"steps": [{"percent": 15, "approval": True}]}
    assert spec["scaling"] == {"maxReplicas": 3, "metrics": [{"type": "Concurrency", "target": 2.5}]}
    assert spec["pod"] == {"annotations": {"team": "a"}}


@pytest.mark.parametrize(
    ("predictor", "words"),
    [
        ({"model": hugging_face(args=["--workers", "1"])}, 'left out: spec.predictor.model.args: "--workers 1"'),
        ({"model": hugging_face(), "logger": {"mode": "all"}}, "left out: spec.predictor.logger.mode"),
        ({"model": hugging_face(storageUri="hdfs://a/b")}, "needs work: hdfs://a/b cannot be read"),
        ({"model": hugging_face(storageUri=None, storage={"key": "k", "path": "p"})}, "replace BUCKET"),
        ({"model": hugging_face(resources={"limits": {"nvidia.com/mig-1g.5gb": 2}})}, "a pod can use one slice"),
        ({"model": hugging_face(), "scaleMetric": "cpu", "scaleTarget": 60}, "scaling by cpu at 60 is not kept"),
        ({"model": hugging_face(resources={"limits": {"amd.com/gpu": 1}})}, "does not cover amd.com/gpu"),
        ({"model": hugging_face(storageUri="s3://b/m"), "serviceAccountName": "a"}, "needs work: the Secrets of"),
        ({"model": hugging_face(), "workerSpec": {}}, "needs work: workerSpec"),
        ({"containers": [{"image": "a"}]}, "needs work: server.readinessPath is a guess"),
        ({"containers": [{"image": "a", "args": ["--served-model-name", "b"]}]}, "it serves the model as b"),
        ({"pmml": {"storageUri": "gs://b/m"}}, "does not run the format pmml"),
        ({"sklearn": {"storageUri": "gs://b/m"}}, "set model.allowPickle"),
        ({"sklearn": {"env": [{"name": "PREDICT_PROBA", "value": "True"}]}}, "needs work: PREDICT_PROBA"),
        ({"lightgbm": {"protocolVersion": "v2"}}, "output-0 is called predict"),
        ({"containers": [{"image": "a"}, {"image": "b"}]}, 'left out: spec.predictor.containers[1].image: "b"'),
    ],
)
def test_nothing_is_dropped_silently(predictor, words):
    assert words in imported(theirs(predictor=predictor))[1]


@pytest.mark.parametrize("name", ["sklearn", "xgboost", "lightgbm"])
def test_the_tabular_formats_go_to_our_server_with_no_consent_to_pickles(name):
    (spec,), _ = imported(theirs(predictor={"model": {"modelFormat": {"name": name}, "storageUri": "gs://b/m"}}))
    assert spec["model"] == {"uri": "gs://b/m", "task": "tabular"}
    assert "server" not in spec


def test_a_faulty_service_is_named_and_the_others_are_still_converted():
    faulty, sound = (theirs(predictor={"model": hugging_face(), "minReplicas": each}) for each in ("many", 2))
    specs, notes = imported(faulty, sound, {"apiVersion": "v1", "kind": "Secret", "data": {"key": "hidden"}}, status=1)
    assert [each["scaling"]["minReplicas"] for each in specs] == [2]
    assert "spec.predictor.minReplicas must be a whole number" in notes
    assert "passed over: a Secret" in notes
    assert "hidden" not in notes + json.dumps(specs)


GPUS = {"limits": {"nvidia.com/gpu": 2}}
VLLM = {"modelFormat": {"name": "vLLM"}, "storageUri": "s3://b/m/"}


def on_vllm(*args, **fields):
    (spec,), notes = imported(theirs(predictor={"model": VLLM | {"args": args} | fields, "maxReplicas": 2}))
    return spec, notes


@pytest.mark.parametrize(
    ("predictor", "engine"),
    [
        ({"model": hugging_face(args=["--backend=vllm"])}, "vllm"),
        ({"model": hugging_face(args=["--gpu_memory_utilization", "0.5"])}, "vllm"),
        ({"model": hugging_face(resources=GPUS)}, "vllm"),
        ({"model": hugging_face(resources=GPUS, image="kserve/huggingfaceserver:v0.15.0-gpu")}, "vllm"),
        ({"model": hugging_face(runtime="my-vllm-runtime")}, "vllm"),
        ({"containers": [{"image": "vllm/vllm-openai:v0.9.0", "args": ["--model", "a/b"]}]}, "vllm"),
        ({"containers": [{"image": "i", "command": ["vllm", "serve", "a/b"]}]}, "vllm"),
        ({"containers": [{"image": "i", "command": ["bash", "-c"], "args": ["exec vllm serve \\\n a/b\n"]}]}, "vllm"),
        ({"containers": [{"image": "vllm", "command": ["sh", "-c", "pip install x && vllm serve a/b"]}]}, None),
        ({"containers": [{"image": "rocm/vllm", "resources": {"limits": {"amd.com/gpu": 1}}}]}, None),
        ({"model": hugging_face(args=["--backend", "huggingface"], resources=GPUS)}, None),
        ({"model": hugging_face(args=["--max_length=512"])}, None),
    ],
)
def test_a_service_that_ran_on_vllm_stays_on_it(predictor, engine):
    (spec,), _ = imported(theirs(predictor=predictor))
    assert spec.get("server", {}).get("engine") == engine


def test_vllms_flags_move_to_their_fields_or_are_kept():
    args = ["--model_id=org/name", "--model_revision=v2", "--dtype", "bfloat16", "--trust_remote_code", "-pp", "2"]
    args += ["--max_length=4096", "--max_num_seqs=16", "--enforce-eager", "--task=generate", "--seed", "-1"]
    args += ["--hf_overrides.rope_theta=5", "--enable-auto-tool-choice", "--allowed-media-domains", "a", "b"]
    (spec,), _ = imported(theirs(predictor={"model": hugging_face(storageUri=None, args=args, resources=GPUS)}))
    assert spec["model"] == {"uri": "hf://org/name@v2", "trustRemoteCode": True, "task": "text-generation"}
    kept = ["--max-model-len=4096", "--seed=-1", "--hf-overrides.rope_theta=5", "--enable-auto-tool-choice"]
    assert spec["server"] == {
        "engine": "vllm",
        "precision": "bf16",
        "batching": {"maxSize": 16},
        "compile": False,
        "parallelism": "pipeline",
        "args": [*kept, "--allowed-media-domains", "a", "b"],
    }


@pytest.mark.parametrize(
    ("args", "kept"),
    [
        (["--tensor-parallel-size=2"], None),
        (["-dp", "2"], ["--data-parallel-size=2", "--tensor-parallel-size=1", "--pipeline-parallel-size=1"]),
    ],
)
def test_parallel_sizes_are_kept_only_if_the_operator_would_write_others(args, kept):
    assert on_vllm(*args, resources=GPUS)[0]["server"].get("args") == kept


def test_a_vllm_runtime_gives_its_flags_and_volumes_but_not_its_image_or_address():
    container = {"image": "quay.io/modh/vllm:1", "command": ["python", "-m", "vllm.entrypoints.openai.api_server"]}
    container["args"] = ["--port=8080", "--model=/mnt/models/base", "--served-model-name={{.Name}}", "--swap-space=4"]
    container["env"] = variables(HF_HOME="/tmp/hf", VLLM_API_KEY="hidden", A="1")
    container["volumeMounts"] = [{"name": "shm", "mountPath": "/dev/shm"}]
    volumes = [{"name": "shm", "emptyDir": {}}]
    runtime = theirs(kind="ServingRuntime", containers=[container], volumes=volumes)
    (spec,), notes = imported(runtime, on_runtime(args=["--api-key", "hidden", "--chat-template=/mnt/models/t.jinja"]))
    assert (spec["model"], spec["server"]) == ({"uri": "pvc://claim/a/base"}, {"engine": "vllm"})
    assert (spec["pod"]["env"], spec["pod"]["volumes"]) == (variables(A="1"), volumes)
    left_out = "".join(line for line in notes.splitlines() if "left out" in line)
    assert all(each in left_out for each in ("--port", "--swap-space", "HF_HOME", "modh", "--api-key", "t.jinja"))
    assert "hidden" not in notes


def test_lora_modules_become_adapters():
    modules = ["SQL_v1=/mnt/models/sql", '{"name": "law", "path": "org/law"}', "sql.v1=org/same-name"]
    spec, notes = on_vllm("--enable-lora", "--lora-modules", *modules)
    assert spec["adapters"] == [{"name": "sql-v1", "uri": "s3://b/m/sql"}, {"name": "law", "uri": "hf://org/law"}]
    assert spec["server"]["args"] == ["--enable-lora"]
    assert "ask for the model s:sql-v1, not SQL_v1" in notes
    assert "the adapter sql.v1 needs a name" in notes


def test_scaling_on_vllms_queue_needs_no_query():
    metric = {"metric": {"query": 'sum(vllm:num_requests_waiting{model_name="s"})'}, "target": {"value": "3"}}
    (spec,), _ = imported(theirs(predictor={"model": VLLM, "autoScaling": {"metrics": [{"external": metric}]}}))
    assert spec["scaling"]["metrics"] == [{"type": "QueueLength", "target": 3}]


def test_what_is_left_out_is_marked_where_it_belongs():
    model = VLLM | {"args": ["--seed=1", "--port=80"], "workingDir": "/a\u2028b: c"}
    predictor = {"model": model, "maxReplicas": 2, "containerConcurrency": 4, "batcher": {"maxLatency": 5}}
    given = json.dumps(theirs({"serving.kserve.io/x": "y"}, predictor=predictor))
    assert CliRunner().invoke(app, ["import", "kserve", "-"], input=given).stdout.splitlines()[3:] == [
        "metadata:",
        "  name: s",
        '  # Left out: metadata.annotations.serving.kserve.io/x: "y"',
        "spec:",
        "  model:",
        "    uri: s3://b/m/",
        "  server:",
        "    engine: vllm",
        "    args:",
        "    - --seed=1",
        '    # Left out: spec.predictor.model.args: "--port 80"',
        "    # Left out: spec.predictor.batcher.maxLatency: 5",
        "  scaling:",
        "    maxReplicas: 2",
        "    # Left out: spec.predictor.containerConcurrency: 4",
        '  # Left out: spec.predictor.model.workingDir: "/a\\u2028b: c"',
    ]


def test_the_services_of_modelmesh_become_members_of_one_pool():
    mesh = {"serving.kserve.io/deploymentMode": "ModelMesh"}
    forest = {"modelFormat": {"name": "sklearn"}, "runtime": "mlserver-1.x", "storageUri": "s3://b/forest.joblib"}
    on_claim = {
        "modelFormat": {"name": "xgboost"},
        "storageUri": "pvc://models/trees",
        "resources": {"limits": {"cpu": 1}},
    }
    storage = {"s3": {"secretKey": "minio", "bucket": "b"}}
    (*members, pool), notes = imported(
        theirs(mesh | {"serving.kserve.io/secretKey": "minio"}, predictor={"model": forest}),
        theirs(mesh, predictor={"model": on_claim}),
        theirs(kind="Predictor", modelType={"name": "onnx"}, path="mnist.onnx", storage=storage),
    )
    assert [(each["model"]["uri"], each["modelPool"], "pod" in each) for each in members] == [
        (uri, "modelmesh", False) for uri in ("s3://b/forest.joblib", "pvc://models/trees", "s3://b/mnist.onnx")
    ]
    assert pool["pod"]["envFrom"] == [{"secretRef": {"name": "minio"}}]
    assert pool["pod"]["volumes"] == [{"name": "models-0", "persistentVolumeClaim": {"claimName": "models"}}]
    assert "left out: spec.predictor.model.resources.limits.cpu" in notes
