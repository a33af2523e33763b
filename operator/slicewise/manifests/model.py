"""The Deployment of one revision.

Its pod template depends on the revision alone. Changing what is rendered for an existing revision restarts
every such model when the operator is upgraded; a snapshot test guards against that.
"""

import math
from contextlib import suppress

from slicewise.api import names
from slicewise.api.device import Device
from slicewise.api.schema import Json, duration
from slicewise.api.service import Metadata, reference
from slicewise.api.status import Revision
from slicewise.api.template import Batching, Pod, Resources, Server, Template
from slicewise.manifests import storage, workload
from slicewise.policy.slicing import offers

_SCRATCH = "/var/cache/slicewise"
_ENVIRONMENT = {
    "HOME": _SCRATCH,
    "TMPDIR": _SCRATCH,
    "HF_HOME": f"{_SCRATCH}/huggingface",
    # torch asks for the user's name, and the pod's user id is in no password file.
    "USER": "slicewise",
}
_DEFAULT_STARTUP = "30m"
_DEFAULT_REQUESTS = {"cpu": "250m", "memory": "1Gi"}
_PASSED_ON = (
    "nodeSelector",
    "tolerations",
    "affinity",
    "serviceAccountName",
    "imagePullSecrets",
    "priorityClassName",
    "runtimeClassName",
)


def deployment(service: Metadata, revision: Revision, moving: int = 0) -> Json:
    """`moving` is how many of its pods are to be replaced before they go."""
    template = Template.model_validate(revision.template)
    pod = template.pod or Pod()
    selector = {names.SERVICE_LABEL: service.name, names.REVISION_LABEL: revision.name}
    labels = selector | {names.MANAGED_BY_LABEL: names.MANAGER, names.COMPONENT_LABEL: names.MODEL_COMPONENT}
    spec = workload.pod_spec() | {name: value for name, value in pod.wire().items() if name in _PASSED_ON}
    spec |= {
        "automountServiceAccountToken": pod.service_account_name is not None,
        "containers": [_container(service.name, revision, template, pod)],
        "volumes": [{"name": "slicewise-scratch", "emptyDir": {}}, *storage.volumes(template.model), *pod.volumes],
    }
    if template.model.cache:
        spec["securityContext"] |= workload.SHARED_VOLUMES
    if revision.device:
        with suppress(TypeError, AttributeError):  # The API server will say what is wrong with the user's affinity.
            spec |= offers.placement(pod.wire(), revision.device)
    metadata = {
        "name": revision.name,
        "namespace": service.namespace,
        "labels": labels,
        "ownerReferences": [reference(service.name, service.uid) | {"controller": True}],
    }
    annotations = workload.scrape_annotations(names.MODEL_PORT) | pod.annotations
    pod_template = {"metadata": {"labels": pod.labels | labels, "annotations": annotations}, "spec": spec}
    return workload.deployment(metadata, revision.replicas + min(moving, revision.replicas), selector, pod_template)


def _container(name: str, revision: Revision, template: Template, pod: Pod) -> Json:
    overridden = [variable.get("name") for variable in pod.env]
    ours = _ENVIRONMENT | workload.tracing_environment(revision.tracing_endpoint, ratio=0)  # The router decides.
    defaults = [{"name": key, "value": value} for key, value in ours.items() if key not in overridden]
    secret = [{"secretRef": {"name": template.model.secret_name}}] if template.model.secret_name else []
    startup = duration((template.server and template.server.startup_timeout) or _DEFAULT_STARTUP)
    startup_seconds = min(max(1, math.ceil(startup.total_seconds())), 2**31 - 1)
    container = workload.container(names.MODEL_PORT, startup_seconds) | {
        "name": names.MODEL_CONTAINER,
        "image": revision.image,
        "command": ["slicewise-server"],
        "args": _arguments(name, template),
        "env": [*defaults, *pod.env],
        "resources": _resources(revision.device, pod.resources or Resources()),
        "volumeMounts": [
            {"name": "slicewise-scratch", "mountPath": _SCRATCH},
            *storage.mounts(template.model),
            *pod.volume_mounts,
        ],
    }
    if sources := [*pod.env_from, *secret]:
        container["envFrom"] = sources
    return container


def _arguments(name: str, template: Template) -> list[str]:
    model, server = template.model, template.server or Server()
    batching = server.batching or Batching()
    flags = {
        "name": name,
        "host": "0.0.0.0",
        "port": names.MODEL_PORT,
        "device": "cuda" if template.gpu else "cpu",
        "task": model.task,
        "handler": model.handler,
        "max-batch-size": batching.max_size,
        "max-batch-wait": batching.max_wait,
        "precision": server.precision,
        "compile": server.compile,
        "measure": template.gpu and template.gpu.is_auto,
        "allow-pickle": model.allow_pickle,
        "trust-remote-code": model.trust_remote_code,
        "cache": model.cache and storage.CACHE_PATH,
    }
    options = [f"--{flag}" if value is True else f"--{flag}={value}" for flag, value in flags.items() if value]
    return ["serve", storage.uri_in_pod(model), *options]


def _resources(device: Device | None, written: Resources) -> Json:
    limits = dict(written.limits)
    if device:
        limits[device.resource] = str(device.count)
    # Kubernetes takes a limit for the request where none is given; a default above that limit would be refused.
    requests = {name: amount for name, amount in _DEFAULT_REQUESTS.items() if name not in limits} | written.requests
    return {name: amounts for name, amounts in (("requests", requests), ("limits", limits)) if amounts}
