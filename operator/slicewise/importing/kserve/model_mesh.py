"""Converts a service of KServe's ModelMesh into a member of a ModelPool, one pool for each namespace."""

from collections.abc import Iterable

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.importing.manifest_reader import ManifestReader, non_empty

POOL = "modelmesh"
_MODE = "serving.kserve.io/deploymentMode"
_SECRET_KEY = "serving.kserve.io/secretKey"
# ModelMesh runs two pods of each runtime by default.
_PODS = 2


def as_service(document: Json) -> Json:
    """Rewrites ModelMesh's own kind, Predictor, as the InferenceService that means the same."""
    if document["kind"] != "Predictor":
        return document
    source = ManifestReader(document)
    spec = dict(source.part("spec").fields)
    storage = dict(source.part("spec").part("storage").fields)
    s3 = ManifestReader(storage.pop("s3", None), "spec.storage.s3").fields
    storage |= non_empty(
        path=spec.pop("path", None), key=s3.get("secretKey"), parameters=non_empty(bucket=s3.get("bucket"))
    )
    runtime = source.part("spec").part("runtime").fields.get("name")
    model = {key: value for key, value in spec.items() if key not in ("modelType", "runtime", "storage")}
    model |= non_empty(modelFormat=spec.get("modelType"), runtime=runtime, storage=storage)
    metadata = source.part("metadata")
    annotated = metadata.fields | {"annotations": metadata.part("annotations").fields | {_MODE: "ModelMesh"}}
    return document | {"kind": "InferenceService", "metadata": annotated, "spec": {"predictor": {"model": model}}}


def take_mode(annotations: ManifestReader, container: ManifestReader) -> bool:
    """Returns whether ModelMesh serves it. If so, its runtime is dropped, since the pool's server replaces all."""
    if annotations.fields.get(_MODE) != "ModelMesh":
        return False
    annotations.take(_MODE, str)
    container.take("runtime", str)
    key = annotations.take(_SECRET_KEY, str)
    uri = container.peek("storageUri", str) or ""
    if key and uri.startswith("s3://"):
        bucket, _, path = uri.removeprefix("s3://").partition("/")
        container.take("storageUri", str)
        container.fields["storage"] = {"key": key, "path": path, "parameters": {"bucket": bucket}}
    return True


def pools(manifests: Iterable[Json]) -> list[Json]:
    """Returns the pools that these services are members of, with the Secrets and the claims that their models need."""
    by_namespace: dict[str | None, list[Json]] = {}
    for manifest in manifests:
        if manifest["spec"].get("modelPool"):
            by_namespace.setdefault(manifest["metadata"].get("namespace"), []).append(manifest["spec"]["model"])
    return [_pool(namespace, models) for namespace, models in by_namespace.items()]


def todos(pool: Json) -> list[str]:
    found = [
        "set gpu and memory to what ModelMesh's runtimes had",
        "if a member needs allowPickle, set allowCode here; its code can then read all that the pool's pods have",
    ]
    if len(pool["spec"].get("pod", {}).get("envFrom", ())) > 1:
        found.append("a pool has one set of credentials: make one that reads every bucket, or one pool for each Secret")
    return found


def _pool(namespace: str | None, models: list[Json]) -> Json:
    secrets = sorted({model["secretName"] for model in models if "secretName" in model})
    claims = sorted({model["uri"].split("/")[2] for model in models if model["uri"].startswith("pvc://")})
    volumes = {f"models-{number}": claim for number, claim in enumerate(claims)}
    pod = non_empty(
        envFrom=[{"secretRef": {"name": name}} for name in secrets],
        volumes=[{"name": name, "persistentVolumeClaim": {"claimName": claim}} for name, claim in volumes.items()],
        volumeMounts=[{"name": name, "mountPath": f"/mnt/{name}", "readOnly": True} for name in volumes],
    )
    return {
        "apiVersion": names.API_VERSION,
        "kind": names.MODEL_POOL_KIND,
        "metadata": non_empty(name=POOL, namespace=namespace),
        "spec": non_empty(scaling={"minReplicas": _PODS}, pod=pod),
    }
