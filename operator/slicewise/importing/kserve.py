"""A KServe InferenceService as one of ours."""

from collections.abc import Mapping
from copy import deepcopy
from typing import NamedTuple

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.importing import kserve_scaling, kserve_serving
from slicewise.importing.source import Source, SourceError, present

GROUP = "serving.kserve.io"
_FRAMEWORKS = "model huggingface pytorch triton onnx tensorflow sklearn xgboost lightgbm pmml paddle"
_SET_BY_THE_CLUSTER = ("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "finalizers")
_THEIR_PREFIXES = ("kserve.io/", "knative.", "prometheus.io/", "kubectl.kubernetes.io/")
_POD_NAMES = ("serviceAccountName", "priorityClassName", "runtimeClassName")
_SLICE = "nvidia.com/mig-"


class Conversion(NamedTuple):
    manifest: Json
    tasks: list[str]
    left_out: list[str]


def convert(document: Json, runtimes: Mapping[str, Json]) -> Conversion:
    """`runtimes` are ServingRuntimes by name. Raises SourceError."""
    source = Source(deepcopy({key: document.get(key) for key in ("metadata", "spec")}))
    metadata, predictor = source.part("metadata"), source.part("spec").part("predictor")
    name, annotations = metadata.take("name", str) or "", metadata.part("annotations")
    framework = next((each for each in _FRAMEWORKS.split() if predictor.fields.get(each)), None)
    if not (containers := [predictor.part(framework)] if framework else predictor.parts("containers")):
        raise SourceError("spec.predictor has neither a model nor containers")
    container = next((each for each in containers if each.fields.get("name") == "kserve-container"), containers[0])
    container.take("name", str)
    spec = kserve_serving.convert(name, framework, predictor, container, runtimes)
    spec |= kserve_scaling.convert(predictor, annotations, is_ours="image" not in spec.get("server", {}))
    for part in ("transformer", "explainer"):
        if source.part("spec").fields.get(part):
            source.tasks.append(f"the {part} has no counterpart: move it into a handler, or run it as a service")
    for field in _SET_BY_THE_CLUSTER:
        metadata.fields.pop(field, None)
    annotations.fields.pop("kubectl.kubernetes.io/last-applied-configuration", None)
    marks = {each: _neutral(metadata.part(each)) for each in ("labels", "annotations")}
    resources = container.take("resources", dict) or {}
    gpu = _take_gpu(Source(resources, f"{container.path}.resources", source.tasks))
    pod = present(
        resources=present(**resources),
        **{each: container.take(each, list) for each in ("env", "envFrom", "volumeMounts")},
        **{each: predictor.take(each, dict) for each in ("nodeSelector", "affinity")},
        **{each: predictor.take(each, list) for each in ("tolerations", "volumes", "imagePullSecrets")},
        **{each: predictor.take(each, str) for each in _POD_NAMES},
        # KServe passes the service's own on to its pods.
        **{each: own | _neutral(predictor.part(each)) for each, own in marks.items()},
    )
    head = present(name=name, namespace=metadata.take("namespace", str), **deepcopy(marks))
    manifest = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": head}
    return Conversion(manifest | {"spec": spec | present(gpu=gpu, pod=pod)}, source.tasks, list(source.leftovers()))


def _neutral(marks: Source) -> Json:
    """The labels or annotations that do not steer KServe, Knative or the scraping of their servers."""
    keys = [key for key in marks.fields if not any(prefix in str(key) for prefix in _THEIR_PREFIXES)]
    return {key: marks.fields.pop(key) for key in keys}


def _take_gpu(resources: Source) -> Json:
    asked: dict[str, int] = {}
    for amounts in (resources.part("requests"), resources.part("limits")):
        for name in [each for each in map(str, amounts.fields) if each == "nvidia.com/gpu" or each.startswith(_SLICE)]:
            asked |= {name: count} if (count := amounts.take(name, int)) else {}
    if not asked:
        return {}
    name, count = next(iter(asked.items()))
    if len(asked) > 1 or (name.startswith(_SLICE) and count > 1):
        wanted = " and ".join(f"{amount} of {each}" for each, amount in asked.items())
        resources.tasks.append(f"it asked for {wanted}, but a pod can use one slice or whole GPUs: check spec.gpu")
    return {"profile": name.removeprefix(_SLICE)} if name.startswith(_SLICE) else {"count": count}
