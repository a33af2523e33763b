"""Where a KServe predictor's model is, and what serves it."""

import re
from collections.abc import Mapping

from slicewise.api.schema import Json
from slicewise.importing import kserve_engine, kserve_runtimes
from slicewise.importing.kserve_engine import MOUNT
from slicewise.importing.source import Source, present

_TABULAR_FORMATS = ("sklearn", "xgboost", "lightgbm")
_OUR_FORMATS = ("huggingface", "vllm", "onnx", *_TABULAR_FORMATS)
_REPLACED_RUNTIMES = ("kserve-huggingface", "kserve-sklearnserver", "kserve-xgbserver", "kserve-lgbserver")
_SCHEMES = ("hf://", "s3://", "gs://", "http://", "https://", "pvc://", "file:///")
_TASKS = {
    "sequence_classification": "text-classification",
    "token_classification": "token-classification",
    "fill_mask": "fill-mask",
    "text_embedding": "embedding",
    "text_generation": "text-generation",
    "text2text_generation": "text2text-generation",
}
_PRECISIONS = {"float32": "fp32", "float": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"}


def runtime_name(framework: str | None, own: Source, runtimes: Mapping[str, Json]) -> str | None:
    """Of the one that the service stays on. Our server goes before one that KServe would choose by itself."""
    if named := own.fields.get("runtime"):
        return str(named) if str(named) in runtimes else None
    kind = _format(framework, own)
    is_ours = kind.lower() in _OUR_FORMATS and not own.fields.get("image")
    return kserve_runtimes.selected(kind, own, runtimes) if framework and not is_ours else None


def _format(framework: str | None, own: Source) -> str:
    return str(own.part("modelFormat").fields.get("name") or framework or "custom")


def convert(name: str, framework: str | None, predictor: Source, own: Source, runtimes: Mapping[str, Json]) -> Json:
    """`own` is the predictor's model, or its container."""
    kind, kept = _format(framework, own), runtime_name(framework, own, runtimes)
    runtime = own.take("runtime", str) or kserve_runtimes.selected(kind, own, runtimes)
    own.part("modelFormat").take("name", str)
    model = _storage(own, predictor)
    if kept:
        kserve_runtimes.inherit(own, kept, runtimes)
    protocol = own.take("protocolVersion", str)
    for variable in (each.fields for each in own.parts("env") if isinstance(each.fields.get("value"), str)):
        variable["value"] = kserve_engine.filled(variable["value"], name, own)
    if image := own.take("image", str):
        engine = kserve_engine.convert(name, image, own, model, protocol)
        return present(model={"uri": f"file://{MOUNT}"} | model, server=engine)
    for variable in kserve_engine.variables_in_the_mount(own) if model else []:
        own.tasks.append(f"the variable {variable.get('name')} names {MOUNT}, where the model no longer is")
    server: Json = {}
    if kind.lower() in _OUR_FORMATS and runtime and not runtime.startswith(_REPLACED_RUNTIMES):
        how = "name it in model.runtime" if runtime in runtimes else "add its ServingRuntime to the input"
        own.tasks.append(f"our server replaces the runtime {runtime}; to keep it, {how}")
    if kind.lower() in ("huggingface", "vllm"):
        _take_arguments(name, own, model, server)
    elif kind.lower() in _TABULAR_FORMATS:
        _take_tabular(kind.lower(), own, model, protocol)
    elif kind.lower() == "onnx":
        server["engine"] = "onnxruntime"
        own.tasks.append(
            "a Triton repository's config.pbtxt is not read: model.uri must name the .onnx file or its folder"
        )
    elif kind.lower() == "pytorch":
        own.tasks.append("our server does not read TorchServe archives: export the model, or name a model.handler")
    elif kept:
        own.tasks.append(f"the ServingRuntime {kept} names no image: set server.image")
    else:
        whose = f"the ServingRuntime {runtime}" if runtime else "its ServingRuntime, named in model.runtime,"
        own.tasks.append(f"our server does not run the format {kind}: set server.image, or add {whose} to the input")
    if "uri" not in model:
        own.tasks.append("it names no storage: set model.uri")
    batcher = predictor.part("batcher")
    wait = batcher.take("maxLatency", int)
    batching = present(maxSize=batcher.take("maxBatchSize", int), maxWait=wait and f"{wait}ms")
    return present(model={"uri": f"file://{MOUNT}"} | model, server=server | present(batching=batching))


def _storage(own: Source, predictor: Source) -> Json:
    uri, storage = own.take("storageUri", str), own.part("storage")
    variables = {each.fields.get("name"): each.fields.get("value") for each in own.parts("env")}
    if not uri and storage.fields:
        key, bucket = storage.take("key", str), storage.part("parameters").take("bucket", str)
        where = f"the entry {key or 'default'} of KServe's storage-config"
        secret = re.sub(r"[^a-z0-9]+", "-", (key or "").lower()).strip("-") or "storage"
        own.tasks.append(f"put the credentials and endpoint of {where} into the Secret {secret}, as AWS_* variables")
        if not bucket:
            own.tasks.append(f"replace BUCKET in model.uri with the bucket of {where}")
        path = (storage.take("path", str) or "").lstrip("/")
        return {"uri": f"s3://{bucket or 'BUCKET'}/{path}", "secretName": secret}
    if not (uri := uri or str(variables.get("STORAGE_URI") or "")):
        return {}
    if not uri.startswith(_SCHEMES):
        own.tasks.append(f"{uri} cannot be read from here: copy the model to a bucket or claim, and set model.uri")
        return {"uri": f"file://{MOUNT}"}
    if uri.startswith(("s3://", "gs://")) and (account := predictor.fields.get("serviceAccountName")):
        own.tasks.append(
            f"the Secrets of the service account {account} are not read here: "
            "unless it has a cloud identity, put the bucket's credentials and endpoint into model.secretName"
        )
    if ".core.windows.net/" in uri:
        own.tasks.append("an https:// URI must be one file or archive that needs no Azure credentials")
    return {"uri": re.sub(r"^(hf://[^:]+):", r"\1@", uri)}


def _take_tabular(kind: str, own: Source, model: Json, protocol: str | None) -> None:
    model["task"] = "tabular"
    if kind == "sklearn":
        own.tasks.append(
            "KServe loads it as a pickle, which can run code: set model.allowPickle, or save it with skops"
        )
    if kind == "xgboost":
        own.tasks.append("check its clients: a file that XGBClassifier saved gives classes here, not probabilities")
    if any(each.fields.get("name") == "PREDICT_PROBA" for each in own.parts("env")):
        own.tasks.append("PREDICT_PROBA is not read: clients must send the parameter probabilities, for predict_proba")
    if protocol and protocol != "v1":
        own.tasks.append("the output that KServe calls output-0 is called predict here: check its clients")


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
                model["uri"] = f"file://{value}" if value.startswith("/") else f"hf://{value}"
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
