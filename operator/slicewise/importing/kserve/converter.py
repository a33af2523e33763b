"""Converts one KServe InferenceService. This module handles its metadata and pod settings."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import NamedTuple

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.importing.kserve import gpus, model_mesh, scaling, serving, serving_runtimes
from slicewise.importing.manifest_reader import LeftOut, ManifestError, ManifestReader, non_empty

GROUP = "serving.kserve.io"
_FRAMEWORKS = "model huggingface pytorch triton onnx tensorflow sklearn xgboost lightgbm pmml paddle"
_SET_BY_THE_CLUSTER = ("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "finalizers")
_KSERVE_PREFIXES = ("kserve.io/", "knative.", "prometheus.io/", "kubectl.kubernetes.io/")
# With these, Argo CD or Helm would take the new object for one of their own, and might delete it.
_OWNER_PREFIXES = ("argocd.argoproj.io/tracking-id", "meta.helm.sh/")
_AUTH_ANNOTATION = "security.opendatahub.io/enable-auth"
_POD_TEXT_FIELDS = ("serviceAccountName", "priorityClassName", "runtimeClassName")


class Conversion(NamedTuple):
    manifest: Json
    todos: list[str]
    left_out: list[LeftOut]


def convert(document: Json, runtimes: Mapping[str, Json]) -> Conversion:
    """`runtimes` are ServingRuntimes by name. Raises ManifestError."""
    source = ManifestReader(deepcopy({key: document.get(key) for key in ("metadata", "spec")}))
    metadata = source.part("metadata")
    predictor = source.part("spec").part("predictor")
    name = metadata.take("name", str) or ""
    annotations = metadata.part("annotations")
    framework, container = _model_container(predictor)
    container.take("name", str)
    is_member = model_mesh.take_mode(annotations, container)
    spec = serving.convert(name, framework, predictor, container, {} if is_member else runtimes)
    spec |= (
        {"modelPool": model_mesh.POOL} if is_member else scaling.convert(predictor, annotations, spec.get("server", {}))
    )
    source.todos += _unsupported_features(source.part("spec"), metadata)
    for field in _SET_BY_THE_CLUSTER:
        metadata.fields.pop(field, None)
    annotations.fields.pop("kubectl.kubernetes.io/last-applied-configuration", None)
    labels_and_annotations = {each: _take_portable(metadata.part(each)) for each in ("labels", "annotations")}
    # ModelMesh honours no pod settings of a service, so a member's are reported as left out.
    spec |= {} if is_member else _take_pod(predictor, container, labels_and_annotations)
    head = non_empty(name=name, namespace=metadata.take("namespace", str), **deepcopy(labels_and_annotations))
    manifest = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": head, "spec": spec}
    return Conversion(manifest, list(dict.fromkeys(source.todos)), [*source.left_out, *source.leftovers()])


def _take_pod(predictor: ManifestReader, container: ManifestReader, labels_and_annotations: Mapping[str, Json]) -> Json:
    gpu = gpus.take(container.part("resources"))
    resources = container.take("resources", dict) or {}
    pod = non_empty(
        resources=non_empty(**resources),
        **{each: container.take(each, list) for each in ("env", "envFrom", "volumeMounts")},
        **{each: predictor.take(each, dict) for each in ("nodeSelector", "affinity")},
        **{each: predictor.take(each, list) for each in ("tolerations", "volumes", "imagePullSecrets")},
        **{each: predictor.take(each, str) for each in _POD_TEXT_FIELDS},
        # KServe copies the service's labels and annotations to its pods.
        **{each: own | _take_portable(predictor.part(each)) for each, own in labels_and_annotations.items()},
    )
    return non_empty(gpu=gpu, pod=pod)


def runtime_of(document: Json, runtimes: Mapping[str, Json]) -> Json | None:
    """Returns the ServingRuntime whose container `convert` merges into the service, if any. Raises ManifestError."""
    name = serving.runtime_name(*_model_container(ManifestReader(document).part("spec").part("predictor")), runtimes)
    return runtimes[name] if name else None


def _model_container(predictor: ManifestReader) -> tuple[str | None, ManifestReader]:
    """Returns the name of the predictor's field that holds the model (None for plain containers), and its content."""
    framework = next((each for each in _FRAMEWORKS.split() if predictor.fields.get(each)), None)
    containers = [predictor.part(framework)] if framework else predictor.parts("containers")
    if not containers:
        raise ManifestError("spec.predictor has neither a model nor containers")
    named = (each for each in containers if each.fields.get("name") == serving_runtimes.CONTAINER)
    return framework, next(named, containers[0])


def _unsupported_features(spec: ManifestReader, metadata: ManifestReader) -> Iterator[str]:
    for part in ("transformer", "explainer"):
        if spec.fields.get(part):
            yield f"the {part} has no equivalent in Slicewise: move it into a handler, or run it as a separate service"
    if spec.part("predictor").fields.get("workerSpec") is not None:
        yield "workerSpec is not supported, as a replica is one pod: set gpu.count to all the GPUs that it needs"
    annotations = metadata.part("annotations").fields
    labels = metadata.part("labels").fields
    if str(annotations.get(_AUTH_ANNOTATION, "")).lower() == "true":
        yield f"{_AUTH_ANNOTATION} is not converted: set traffic.apiKeySecretName, or authenticate at your Gateway"
    if str(annotations.get(f"{GROUP}/stop", "")).lower() == "true":
        yield f"it was stopped with {GROUP}/stop, but applying this manifest will start it"
    for key in ("networking.kserve.io/visibility", "networking.knative.dev/visibility"):
        if visibility := labels.get(key) or annotations.get(key):
            yield f"its visibility was {visibility}: in Slicewise, only traffic.gateway exposes a service"


def _take_portable(entries: ManifestReader) -> Json:
    """Takes the labels or annotations that neither name an owner nor configure KServe, Knative or scraping."""
    foreign = (*_KSERVE_PREFIXES, *_OWNER_PREFIXES, _AUTH_ANNOTATION)
    keys = [key for key in entries.fields if not any(prefix in str(key) for prefix in foreign)]
    return {key: entries.fields.pop(key) for key in keys}
