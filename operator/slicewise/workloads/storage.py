"""Mounts a model's volumes: the claim or the image that its URI names, and the download cache."""

from typing import NamedTuple
from urllib.parse import quote

from slicewise.api.schema import Json
from slicewise.api.template import Model

SCRATCH_PATH = "/var/cache/slicewise"
CACHE_PATH = "/mnt/slicewise/cache"
_SOURCE_PATH = "/mnt/slicewise/source"
_SOURCE_VOLUME = "slicewise-source"
# KServe's model images have their files here.
_FOLDER_IN_IMAGE = "models"


class ClaimPath(NamedTuple):
    claim: str
    path: str


def uri_in_pod(model: Model, *, escape_variables: bool) -> str:
    """The kubelet expands $(NAME) unless the dollar is doubled. That would restart an unpinned revision."""
    if model.image:
        return f"file://{_SOURCE_PATH}/{_FOLDER_IN_IMAGE}"
    return mounted_uri(model.uri, _SOURCE_PATH, escape_variables=escape_variables)


def mounted_uri(uri: str, claim_folder: str, *, escape_variables: bool) -> str:
    """Returns a URI as the argument of a container that mounts its claim, if it names one, at that folder."""
    if source := claim_path(uri):
        return f"file://{claim_folder}/{quote(source.path)}"
    return uri.replace("$", "$$") if escape_variables else uri


def mounts(model: Model) -> list[Json]:
    volume_of = _volume_names(model)
    found: list[Json] = []
    if source := claim_path(model.uri):
        found.append({"name": volume_of[source.claim], "mountPath": _SOURCE_PATH, "readOnly": True})
    if model.image:
        found.append({"name": _SOURCE_VOLUME, "mountPath": _SOURCE_PATH, "readOnly": True})
    if model.cache:
        found.append({"name": volume_of[model.cache.claim_name], "mountPath": CACHE_PATH})
    return found


def volumes(model: Model) -> list[Json]:
    cache = model.cache and model.cache.claim_name
    claims = [
        {"name": name, "persistentVolumeClaim": {"claimName": claim, "readOnly": claim != cache}}
        for claim, name in _volume_names(model).items()
    ]
    # A node that has the image must not look for a newer one, since the revision is pinned to the files that it had.
    image = {"name": _SOURCE_VOLUME, "image": {"reference": model.image, "pullPolicy": "IfNotPresent"}}
    return [image, *claims] if model.image else claims


def _volume_names(model: Model) -> dict[str, str]:
    """Gives each claim one volume, because a claim in two volumes would keep the pod from starting."""
    source = claim_path(model.uri)
    names = {source.claim: _SOURCE_VOLUME} if source else {}
    return names | ({model.cache.claim_name: "slicewise-cache"} if model.cache else {})


def claim_path(uri: str) -> ClaimPath | None:
    claim, _, path = uri.removeprefix("pvc://").partition("/")
    return ClaimPath(claim, path) if uri.startswith("pvc://") else None
