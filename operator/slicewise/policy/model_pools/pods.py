"""Chooses the image, the device and the requests of a pool's pods, by the rules that hold for a revision's."""

import hashlib
import json

from kubernetes.utils.quantity import parse_quantity

from slicewise.api.model_pool import ModelPool, ModelPoolPods, ModelPoolSpec
from slicewise.api.status import PodDefaults, Revision, Role
from slicewise.api.template import Model, Template
from slicewise.policy.gpu.devices.selection import GpuRequest
from slicewise.policy.observed import WorkloadState
from slicewise.policy.pods import defaults, devices
from slicewise.policy.pods.environment import PodEnvironment

ANY_MODEL = Model(uri="hf://any/member")
"""It stands for the members, whose files the pods download."""
# The server and its libraries take under this, and so do the members unless the spec gives them more.
_GIB = 2**30


def deployment_name(pool: str) -> str:
    return f"slicewise-pool-{pool}"


def template_of(spec: ModelPoolSpec) -> Template:
    return Template(model=ANY_MODEL.model_copy(update={"cache": spec.cache}), gpu=spec.gpu, pod=spec.pod)


def as_revision(pool: ModelPool, pods: ModelPoolPods) -> Revision:
    return Revision(
        name=deployment_name(pool.metadata.name),
        role=Role.STABLE,
        template=template_of(pool.spec).wire(),
        image=pods.image,
        tracing_endpoint=pods.tracing_endpoint,
        device=pods.device,
        pod_defaults=pods.pod_defaults,
    )


def choose(pool: ModelPool, workload: WorkloadState, environment: PodEnvironment) -> ModelPoolPods:
    template = template_of(pool.spec)
    settings = {name: value for name, value in pool.spec.wire().items() if name != "scaling"}
    subject = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
    pods = pool.status.pods
    if pods is None or pods.subject != subject:
        image = environment.default_image
        pod_defaults = defaults.for_new_revision(template, image, (), environment)
        pods = ModelPoolPods(
            subject=subject, image=image, tracing_endpoint=environment.tracing_endpoint, pod_defaults=pod_defaults
        )
    revision = as_revision(pool, pods)
    if template.gpu:
        revision = devices.with_device(revision, GpuRequest(template.gpu), workload, environment)
    pod_defaults = defaults.repaired(revision, workload, environment).pod_defaults or PodDefaults()
    if "memory" not in (pod_defaults.requests or {}):
        for_members = pool.spec.host_memory if pool.spec.gpu else pool.spec.memory
        memory = {"memory": f"{(_GIB + int(parse_quantity(for_members or _GIB))) >> 20}Mi"}
        pod_defaults = pod_defaults.model_copy(
            update={"requests": (pod_defaults.requests or {}) | memory, "adapters": None}
        )
        pod_defaults = defaults.within_quotas(pod_defaults, template, environment.namespace)
    return pods.model_copy(update={"device": revision.device, "pod_defaults": pod_defaults})
