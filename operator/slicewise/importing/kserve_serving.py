"""Where a KServe predictor's model is, and what serves it."""

import re
from collections.abc import Mapping
from copy import deepcopy

from slicewise.api.schema import Json
from slicewise.importing.source import Source, present

_MOUNT = "/mnt/models"
_SCHEMES = ("hf://", "s3://", "gs://", "http://", "https://", "pvc://", "file:///")
_TASKS = {
    "sequence_classification": "text-classification",
    "token_classification": "token-classification",
    "fill_mask": "fill-mask",
    "text_embedding": "embedding",
    "text_generation": "text-generation",
    "text2text_generation": "pipeline",
}
_PRECISIONS = {"float32": "fp32", "float": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"}


def convert(name: str, framework: str | None, predictor: Source, own: Source, runtimes: Mapping[str, Json]) -> Json:
    """`own` is the predictor's model, or its container."""
    kind, runtime = own.part("modelFormat").take("name", str) or framework or "custom", own.take("runtime", str)
    model, protocol = _storage(own), own.take("protocolVersion", str)
    if runtime in runtimes:
        _inherit(own, Source(deepcopy(runtimes[runtime or ""]), f"ServingRuntime {runtime}").part("spec"))
    if image := own.take("image", str):
        return present(model={"uri": f"file://{_MOUNT}"} | model, server=_engine(name, image, own, model, protocol))
    server: Json = {}
    if kind.lower() in ("huggingface", "vllm"):
        _take_arguments(name, own, model, server)
        if runtime and not runtime.startswith("kserve-huggingface"):
            own.tasks.append(
                f"our server replaces the runtime {runtime}; to keep it, add its ServingRuntime to the input"
            )
    elif kind.lower() == "pytorch":
        own.tasks.append("our server does not read TorchServe archives: export the model, or name a model.handler")
    else:
        whose = f"the ServingRuntime {runtime}" if runtime else "its ServingRuntime, named in model.runtime,"
        own.tasks.append(f"our server does not run the format {kind}: set server.image, or add {whose} to the input")
    if "uri" not in model:
        own.tasks.append("it names no storage: set model.uri")
    batcher = predictor.part("batcher")
    wait = batcher.take("maxLatency", int)
    batching = present(maxSize=batcher.take("maxBatchSize", int), maxWait=wait and f"{wait}ms")
    return present(model={"uri": f"file://{_MOUNT}"} | model, server=server | present(batching=batching))


def _storage(own: Source) -> Json:
    uri, storage = own.take("storageUri", str), own.part("storage")
    variables = {each.fields.get("name"): each.fields.get("value") for each in own.parts("env")}
    if not uri and storage.fields:
        key, bucket = storage.take("key", str), storage.part("parameters").take("bucket", str)
        where = f"the entry {key or 'default'} of KServe's storage-config"
        own.tasks.append(f"put the credentials and endpoint of {where} into a Secret, as AWS_* variables")
        if not bucket:
            own.tasks.append(f"replace BUCKET in model.uri with the bucket of {where}")
        path = (storage.take("path", str) or "").lstrip("/")
        return {"uri": f"s3://{bucket or 'BUCKET'}/{path}", "secretName": key or "storage"}
    if not (uri := uri or str(variables.get("STORAGE_URI") or "")):
        return {}
    if not uri.startswith(_SCHEMES):
        own.tasks.append(f"{uri} cannot be read from here: copy the model to a bucket or claim, and set model.uri")
        return {"uri": f"file://{_MOUNT}"}
    if ".core.windows.net/" in uri:
        own.tasks.append("an https:// URI must be one file or archive that needs no Azure credentials")
    return {"uri": re.sub(r"^(hf://[^:]+):", r"\1@", uri)}


def _inherit(own: Source, runtime: Source) -> None:
    """As in KServe, the service's arguments and variables follow the runtime's, and its other fields win."""
    for container in runtime.parts("containers")[:1]:
        container.take("name", str)
        for field in ("args", "env", "volumeMounts"):
            own.fields[field] = (container.take(field, list) or []) + (own.take(field, list) or [])
        own.fields.update(container.fields | present(**own.fields))
    for field in ("supportedModelFormats", "protocolVersions", "multiModel"):
        runtime.fields.pop(field, None)
    if runtime.fields.pop("volumes", None):
        own.tasks.append("copy the volumes of its ServingRuntime to pod.volumes")
    own.fields["(runtime)"] = runtime.fields | {"containers": runtime.fields.get("containers", [])[1:]}


def _engine(name: str, image: str, own: Source, model: Json, protocol: str | None) -> Json:
    words = {
        field: [re.sub(r"{{\s*\.Name\s*}}", name, str(each)) for each in own.take(field, list) or []]
        for field in ("command", "args")
    }
    is_told = any(_MOUNT in word for each in words.values() for word in each)
    if model and not (is_told and model["uri"].startswith("pvc://")):
        own.tasks.append(f"KServe put the model in {_MOUNT}; here the image must load it from $(MODEL) itself")
    if model:
        words = {field: [word.replace(_MOUNT, "$(MODEL)") for word in each] for field, each in words.items()}
    port = next((each.take("containerPort", int) for each in own.parts("ports")), None) or 8080
    path = own.part("readinessProbe").part("httpGet").take("path", str)
    usual = "/v2/health/ready" if protocol == "v2" else f"/v1/models/{name}"
    return present(image=image, **words, port=port, readinessPath=path or usual)


def _take_arguments(name: str, own: Source, model: Json, server: Json) -> None:
    """Of KServe's Hugging Face server. Those that mean nothing here stay, to be reported."""
    flags: list[list[str]] = []
    for word in map(str, own.take("args", list) or []):
        if word.startswith("--") or not flags:
            flags.append(word.split("=", 1))
        else:
            flags[-1].append(word)
    left, revision = [], None
    for flag, *values in flags:
        match flag.lstrip("-").replace("-", "_"), " ".join(values):
            case "model_id", value if "uri" not in model:
                model["uri"] = f"hf://{value}"
            case "model_revision", value:
                revision = value
            case "task", value if value in _TASKS:
                model["task"] = _TASKS[value]
            case "dtype", value if value in _PRECISIONS:
                server["precision"] = _PRECISIONS[value]
            case "trust_remote_code", "":
                model["trustRemoteCode"] = True
            case "model_name" | "served_model_name", value:
                if value != name:
                    own.tasks.append(f"clients must now ask for the model {name}, not {value}")
            case _:
                left.append(" ".join([flag, *values]))
    if revision and model.get("uri", "").startswith("hf://") and "@" not in model["uri"]:
        model["uri"] += f"@{revision}"
    own.fields["args"] = left + [f"--model_revision {revision}"] * bool(revision and "@" not in model.get("uri", ""))
