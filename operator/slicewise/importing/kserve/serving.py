"""Converts a KServe predictor's storage and runtime into `spec.model`, `spec.server` and `spec.adapters`."""

import re
from collections.abc import Mapping
from copy import deepcopy

from slicewise.api.schema import Json
from slicewise.importing.kserve import custom_image, flags, gpus, hugging_face, serving_runtimes, vllm_command
from slicewise.importing.kserve.custom_image import MODEL_MOUNT
from slicewise.importing.kserve.flags import Flag
from slicewise.importing.kserve.vllm import VllmConverter
from slicewise.importing.manifest_reader import ManifestReader, non_empty

_TABULAR_FORMATS = ("sklearn", "xgboost", "lightgbm")
_BUNDLED_FORMATS = ("huggingface", "onnx", *_TABULAR_FORMATS)
_REPLACED_RUNTIMES = (
    "kserve-huggingface",
    "kserve-vllm",
    "kserve-sklearnserver",
    "kserve-xgbserver",
    "kserve-lgbserver",
)
_SCHEMES = ("hf://", "s3://", "gs://", "http://", "https://", "oci://", "pvc://", "file:///")


def runtime_name(framework: str | None, container: ManifestReader, runtimes: Mapping[str, Json]) -> str | None:
    """Returns the ServingRuntime to keep. The Slicewise server is preferred to one that KServe would auto-select."""
    if named := container.fields.get("runtime"):
        return str(named) if str(named) in runtimes else None
    kind = _format(framework, container)
    is_bundled = kind.lower() in _BUNDLED_FORMATS and not container.fields.get("image")
    return serving_runtimes.auto_select(kind, container, runtimes) if framework and not is_bundled else None


def _format(framework: str | None, container: ManifestReader) -> str:
    return str(container.part("modelFormat").fields.get("name") or framework or "custom")


def convert(
    name: str, framework: str | None, predictor: ManifestReader, container: ManifestReader, runtimes: Mapping[str, Json]
) -> Json:
    """`container` is the predictor's `model` field, or its container."""
    kind = _format(framework, container)
    kept = runtime_name(framework, container, runtimes)
    runtime = container.take("runtime", str) or serving_runtimes.auto_select(kind, container, runtimes)
    container.part("modelFormat").take("name", str)
    model = _storage(container, predictor)
    if kept:
        serving_runtimes.inherit(predictor, container, kept, runtimes)
    protocol = container.take("protocolVersion", str)
    for variable in (each.fields for each in container.parts("env") if isinstance(each.fields.get("value"), str)):
        variable["value"] = custom_image.render_template(variable["value"], name, container)
    gpu = gpus.take(ManifestReader(deepcopy(container.part("resources").fields), f"{container.path}.resources"))
    if (vllm_flags := _vllm_flags(name, kind.lower(), runtime or "", container, has_gpu=bool(gpu))) is not None:
        if runtime and not kept and not runtime.startswith(_REPLACED_RUNTIMES):
            container.todos.append(
                f"the flags of the runtime {runtime} are not converted: {_how_to_keep(runtime, runtimes)}"
            )
        return _on_vllm(VllmConverter(name, container, model, gpu.get("count", 1)), vllm_flags)
    if image := container.take("image", str):
        engine = custom_image.convert(name, image, container, model, protocol)
        return non_empty(model={"uri": f"file://{MODEL_MOUNT}"} | model, server=engine)
    _check_variables(container, model)
    server: Json = {}
    if kind.lower() in _BUNDLED_FORMATS and runtime and not runtime.startswith(_REPLACED_RUNTIMES):
        how = _how_to_keep(runtime, runtimes)
        container.todos.append(f"the Slicewise server replaces the runtime {runtime}; to keep it, {how}")
    if kind.lower() == "huggingface":
        server = hugging_face.convert(name, flags.parse(container.take("args", list) or []), container, model)
    elif kind.lower() in _TABULAR_FORMATS:
        _take_tabular(kind.lower(), container, model, protocol)
    elif kind.lower() == "onnx":
        server["engine"] = "onnxruntime"
        container.todos.append(
            "a Triton repository's config.pbtxt is not read: model.uri must name the .onnx file or its folder"
        )
    elif kind.lower() == "pytorch":
        container.todos.append(
            "the Slicewise server does not read TorchServe archives: export the model, or name a model.handler"
        )
    elif kept:
        container.todos.append(f"the ServingRuntime {kept} names no image: set server.image")
    else:
        whose = f"the ServingRuntime {runtime}" if runtime else "its ServingRuntime, named in model.runtime,"
        container.todos.append(
            f"the Slicewise server does not run the format {kind}: set server.image, or add {whose} to the input"
        )
    if "uri" not in model:
        container.todos.append("it names no storage: set model.uri")
    batcher = predictor.part("batcher")
    wait = batcher.take("maxLatency", int)
    batching = non_empty(maxSize=batcher.take("maxBatchSize", int), maxWait=wait and f"{wait}ms")
    return non_empty(model={"uri": f"file://{MODEL_MOUNT}"} | model, server=server | non_empty(batching=batching))


def _how_to_keep(runtime: str, runtimes: Mapping[str, Json]) -> str:
    return "name it in model.runtime" if runtime in runtimes else "add its ServingRuntime to the input"


def _check_variables(container: ManifestReader, model: Json) -> None:
    for variable in custom_image.variables_naming_mount(container) if model else []:
        container.todos.append(f"the variable {variable.get('name')} names {MODEL_MOUNT}, where the model no longer is")


def _vllm_flags(name: str, kind: str, runtime: str, container: ManifestReader, *, has_gpu: bool) -> list[Flag] | None:
    """Returns None unless the predictor runs vLLM, and the pinned image could do so in its place."""
    image = container.peek("image", str)
    if gpus.of_other_makers(container.part("resources")) and image:
        return None
    given = container.peek("args", list) or []
    words = vllm_command.arguments(container)
    if words is None and not image and (kind == "vllm" or "vllm" in runtime):
        words = given
    if words is None and ("huggingfaceserver" in image if image else kind == "huggingface"):
        if not hugging_face.uses_vllm(flags.parse(given), container, has_gpu=has_gpu):
            return None
        container.todos.append("OpenAI's routes are now under /v1, and not under /openai/v1: check its clients")
        words = given
    if words is None:
        return None
    return flags.parse(custom_image.render_template(str(word), name, container) for word in words)


def _on_vllm(converter: VllmConverter, vllm_flags: list[Flag]) -> Json:
    container = converter.container
    for field in ("command", "args"):
        container.take(field, list)
    if container.fields.get("image"):
        container.todos.append("Slicewise's pinned vLLM replaces its image: for a build of your own, set server.image")
    spec = converter.convert(vllm_flags)
    _check_variables(container, converter.storage)
    if "uri" not in spec["model"]:
        container.todos.append("it names no storage: set model.uri")
    return spec | {"model": {"uri": f"file://{MODEL_MOUNT}"} | spec["model"]}


def _storage(container: ManifestReader, predictor: ManifestReader) -> Json:
    uri = container.take("storageUri", str)
    storage = container.part("storage")
    variables = {each.fields.get("name"): each.fields.get("value") for each in container.parts("env")}
    if not uri and storage.fields:
        key = storage.take("key", str)
        bucket = storage.part("parameters").take("bucket", str)
        where = f"the entry {key or 'default'} of KServe's storage-config"
        secret = re.sub(r"[^a-z0-9]+", "-", (key or "").lower()).strip("-") or "storage"
        container.todos.append(
            f"put the credentials and endpoint of {where} into the Secret {secret}, as AWS_* variables"
        )
        if not bucket:
            container.todos.append(f"replace BUCKET in model.uri with the bucket of {where}")
        path = (storage.take("path", str) or "").lstrip("/")
        return {"uri": f"s3://{bucket or 'BUCKET'}/{path}", "secretName": secret}
    uri = uri or str(variables.get("STORAGE_URI") or "")
    if not uri:
        return {}
    if not uri.startswith(_SCHEMES):
        container.todos.append(
            f"{uri} cannot be read by Slicewise: copy the model to a bucket or PVC, and set model.uri"
        )
        container.leave_out("storageUri", uri)
        return {"uri": f"file://{MODEL_MOUNT}"}
    account = predictor.fields.get("serviceAccountName")
    if account and uri.startswith(("s3://", "gs://")):
        container.todos.append(
            f"the Secrets of the service account {account} are not read: "
            "unless it has a cloud identity, put the bucket's credentials and endpoint into model.secretName"
        )
    if ".core.windows.net/" in uri:
        container.todos.append("an https:// URI must be one file or archive that needs no Azure credentials")
    return {"uri": re.sub(r"^(hf://[^:]+):", r"\1@", uri)}


def _take_tabular(kind: str, container: ManifestReader, model: Json, protocol: str | None) -> None:
    model["task"] = "tabular"
    if kind == "sklearn":
        container.todos.append(
            "KServe loads it as a pickle, which can run code: set model.allowPickle, or save it with skops"
        )
    if kind == "xgboost":
        container.todos.append(
            "check its clients: a file that XGBClassifier saved now returns classes, not probabilities"
        )
    if any(each.fields.get("name") == "PREDICT_PROBA" for each in container.parts("env")):
        container.todos.append(
            "PREDICT_PROBA is not read: clients must send the parameter probabilities, for predict_proba"
        )
    if protocol and protocol != "v1":
        container.todos.append("the output that KServe calls output-0 is called predict now: check its clients")
