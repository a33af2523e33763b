"""Builds the pod template of one revision, whatever its engine and its kind of workload.

The template depends on the revision alone. Changing what is rendered for an existing revision restarts every such
model when the operator is upgraded; a snapshot test guards against that.
"""

import math
from collections.abc import Mapping
from contextlib import suppress

from slicewise.api import names
from slicewise.api.schema import Json, duration
from slicewise.api.status import PodDefaults, Revision
from slicewise.api.template import Pod, Resources, Server, Template
from slicewise.policy.gpu.devices.hardware import WHOLE
from slicewise.policy.gpu.devices.provider import provider_of
from slicewise.policy.pods import requests, spreading
from slicewise.workloads import adapters, base_pod, fabric, pins, security_context, storage
from slicewise.workloads.engines import engine_for
from slicewise.workloads.engines.profile import EngineConfig, EngineProfile
from slicewise_common.variables import IMMUTABLE_SOURCE_VARIABLE

MANAGED_LABELS = {names.MANAGED_BY_LABEL: names.MANAGER, names.COMPONENT_LABEL: names.MODEL_COMPONENT}
SCRATCH_VOLUME: Json = {"name": "slicewise-scratch", "emptyDir": {}}
SCRATCH_MOUNT: Json = {"name": "slicewise-scratch", "mountPath": storage.SCRATCH_PATH}
_ENVIRONMENT = {
    "HOME": storage.SCRATCH_PATH,
    "TMPDIR": storage.SCRATCH_PATH,
    "HF_HOME": f"{storage.SCRATCH_PATH}/huggingface",
    # torch asks for the user's name, and the pod's user id is in no password file.
    "USER": "slicewise",
}
_DEFAULT_STARTUP_TIMEOUT = "30m"
# A probe's failureThreshold is a 32-bit integer, and the startup probe runs once a second.
_MAX_STARTUP_SECONDS = 2**31 - 1
# These fields of spec.pod go into the pod's spec as the user wrote them.
_COPIED_FIELDS = (
    "nodeSelector",
    "tolerations",
    "affinity",
    "serviceAccountName",
    "imagePullSecrets",
    "priorityClassName",
    "runtimeClassName",
)


def selector(service_name: str, revision: Revision) -> dict[str, str]:
    return {names.SERVICE_LABEL: service_name, names.REVISION_LABEL: revision.name}


def labels(service_name: str, revision: Revision) -> dict[str, str]:
    return selector(service_name, revision) | MANAGED_LABELS


def pod_template(service_name: str, revision: Revision, *, is_worker: bool = False) -> Json:
    server = Template.model_validate(revision.template).server or Server()
    return on_engine(engine_for(server), service_name, revision, selector(service_name, revision), is_worker=is_worker)


def on_engine(
    engine: EngineProfile, name: str, revision: Revision, siblings: dict[str, str], *, is_worker: bool = False
) -> Json:
    """Builds the pod template of a service or a ModelPool of that name. `siblings` selects its replicas."""
    template = Template.model_validate(revision.template)
    pod = template.pod or Pod()
    server = template.server or Server()
    startup = duration(server.startup_timeout or _DEFAULT_STARTUP_TIMEOUT)
    config = EngineConfig(
        service_name=name,
        revision=revision,
        template=template,
        server=server,
        defaults=revision.pod_defaults or PodDefaults(),
        model_uri=storage.uri_in_pod(template.model, escape_variables=revision.pin is not None),
        startup_seconds=min(max(1, math.ceil(startup.total_seconds())), _MAX_STARTUP_SECONDS),
        is_worker=is_worker,
    )
    metadata = {
        "labels": {**pod.labels, **siblings, **MANAGED_LABELS, **engine.pod_labels},
        "annotations": {**engine.pod_annotations(config), **pod.annotations},
    }
    spec = _pod_spec(engine, config, pod)
    _add_scheduling_rules(spec, config, siblings)
    return {"metadata": metadata, "spec": spec}


def copied_fields(pod: Pod) -> Json:
    """Returns the part of a pod's spec that says where it may run, and under which identity."""
    written = {name: value for name, value in pod.wire().items() if name in _COPIED_FIELDS}
    return written | {"automountServiceAccountToken": pod.service_account_name is not None}


def environment(template: Template, defaults: Mapping[str, str], *, with_secret: bool = True) -> Json:
    """Returns a container's env and envFrom. The user's variables replace those of the same name."""
    pod = template.pod or Pod()
    overridden = [variable.get("name") for variable in pod.env]
    ours = {**_ENVIRONMENT, **defaults}
    variables = [{"name": name, "value": value} for name, value in ours.items() if name not in overridden]
    fields = {"env": [*variables, *pod.env]}
    secret_name = template.model.secret_name
    secrets = [{"secretRef": {"name": secret_name}}] if secret_name and with_secret else []
    if pod.env_from or secrets:
        fields["envFrom"] = [*pod.env_from, *secrets]
    return fields


def _pod_spec(engine: EngineProfile, config: EngineConfig, pod: Pod) -> Json:
    container = _container(engine, config, pod)
    sidecar = _sidecar(engine, config, pod)
    mounts = container["volumeMounts"]
    mounts_of_downloader = (sidecar or container)["volumeMounts"]
    volumes = [SCRATCH_VOLUME, *storage.volumes(config.template.model), *pod.volumes]
    if config.revision.pin and engine.reads_pin_file:
        volumes.append(pins.volume(config.revision.name))
        mounts_of_downloader.append(pins.MOUNT)
    if config.defaults.adapters:
        volumes.append(adapters.volume(config.service_name))
        mounts_of_downloader.append(adapters.MOUNT)
    # The processes of a model on several GPUs talk through /dev/shm, of which a container gets only 64 MiB.
    needs_shared_memory = engine.needs_shared_memory or config.template.gpus * config.template.nodes > 1
    # Under MPS the node supplies its own.
    share = config.revision.device and config.revision.device.share
    needs_shared_memory &= not (share and share.method == "mps")
    if needs_shared_memory and all(mount.get("mountPath") != "/dev/shm" for mount in mounts):
        volumes.append({"name": "slicewise-shm", "emptyDir": {"medium": "Memory"}})
        mounts.append({"name": "slicewise-shm", "mountPath": "/dev/shm"})
    spec = base_pod.pod_spec() | copied_fields(pod) | {"containers": [container], "volumes": volumes}
    if sidecar:
        spec["initContainers"] = [sidecar]
    security_context.assign_ids(spec, config.template, config.defaults.user, needs_root_group=engine.needs_root_group)
    if config.defaults.image_pull_secrets:
        spec.setdefault("imagePullSecrets", [{"name": name} for name in config.defaults.image_pull_secrets])
    return spec


def _add_scheduling_rules(spec: Json, config: EngineConfig, siblings: dict[str, str]) -> None:
    device = config.revision.device
    # The scheduler weighs spreading above any preference, and the user's order of cards must come first.
    # A group's nodes should be close to each other, and not in different zones.
    spreads = not (device and device.products and device.node_preferences) and config.template.nodes == 1
    if spreads and config.revision.pod_defaults is not None:
        # Spreading slices evenly over nodes would undo the packing that frees GPUs.
        hosts = [] if device and device.kind != WHOLE else [names.HOST_LABEL]
        spec["topologySpreadConstraints"] = base_pod.spread_constraints(siblings, names.ZONE_LABEL, *hosts)
    # A malformed affinity is left as the user wrote it, so that the API server says what is wrong with it.
    if device:
        with suppress(TypeError, AttributeError):
            provider_of(device).attach(spec, device, config.revision.name)
    if spreads and config.defaults.anti_affinity:
        with suppress(TypeError, AttributeError):
            spec.update(spreading.anti_affinity(spec, siblings))


def _container(engine: EngineProfile, config: EngineConfig, pod: Pod) -> Json:
    container = engine.container(config) | {
        "name": names.MODEL_CONTAINER,
        "image": config.revision.image,
        "resources": _resources(config.defaults, pod.resources or Resources()),
        "volumeMounts": _mounts(config, pod),
    }
    return _with_environment(container, config, engine.environment(config), downloads=engine.sidecar is None)


def _sidecar(engine: EngineProfile, config: EngineConfig, pod: Pod) -> Json | None:
    """It mounts the model's volumes just as the engine does, so that a path means the same in both."""
    chosen = config.defaults.sidecar
    if engine.sidecar is None or chosen is None:
        return None
    container = engine.sidecar(config) | {
        "name": names.SIDECAR_CONTAINER,
        "image": chosen.image,
        "restartPolicy": "Always",
        "resources": chosen.resources.wire(),
        "volumeMounts": _mounts(config, pod),
    }
    return _with_environment(container, config, pins.ENVIRONMENT, downloads=True)


def _mounts(config: EngineConfig, pod: Pod) -> list[Json]:
    return [SCRATCH_MOUNT, *storage.mounts(config.template.model), *pod.volume_mounts]


def _with_environment(container: Json, config: EngineConfig, own: dict[str, str], *, downloads: bool) -> Json:
    """Only the container that downloads gets the store's credentials, and the list of adapters."""
    for_adapters = adapters.environment(config.template) if downloads and config.defaults.adapters else {}
    for_image = {IMMUTABLE_SOURCE_VARIABLE: "1"} if config.template.model.image else {}
    fields = environment(
        config.template,
        own | for_adapters | for_image | fabric.environment(config.template) | config.defaults.env,
        with_secret=downloads,
    )
    return container | fields | {"env": [*container.get("env", ()), *fields["env"]]}


def _resources(defaults: PodDefaults, written: Resources) -> Json:
    for_namespace = defaults.namespace_resources or Resources()
    default_requests = requests.DEFAULTS | (defaults.requests or {}) | for_namespace.requests
    # Kubernetes takes a limit for the request where none is given; a default above that limit would be refused.
    unlimited = {name: amount for name, amount in default_requests.items() if name not in written.limits}
    resources = {"requests": unlimited | written.requests, "limits": for_namespace.limits | written.limits}
    return {field: amounts for field, amounts in resources.items() if amounts}
