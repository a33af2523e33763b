"""The part of a spec that shapes pods. Changing any of it makes a new revision.

No field here has a default in the CRD, so that a default can change without changing a revision's hash.
"""

import hashlib
import json
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from slicewise.api.schema import Count, Duration, ObjectName, Opaque, Quantity, Rule, Struct, Text


class Model(Struct):
    """The model to serve."""

    uri: Annotated[Text, Field(max_length=2048)]
    """Where the model is: hf://org/name[@revision], or file:///folder inside the pod."""
    task: Literal["text-classification"] | None = None
    """What the model does. By default this is read from the model."""
    handler: Annotated[Text, Field(max_length=256, pattern=r"^[A-Za-z0-9_./-]+\.py:[A-Za-z_]\w*$")] | None = None
    """Your own Python class, beside the weights, as in handler.py:Model. No code runs unless named here."""
    secret_name: ObjectName | None = None
    """A Secret whose keys become environment variables for the download, such as HF_TOKEN."""

    rules: ClassVar[tuple[Rule, ...]] = (
        Rule(
            "self.uri.startsWith('hf://') || self.uri.startsWith('file:///')",
            lambda self: self.uri.startswith(("hf://", "file:///")),
            "must be hf://org/name[@revision] or file:///absolute/path",
            field="uri",
        ),
        Rule(
            "!(has(self.task) && has(self.handler))",
            lambda self: not (self.task and self.handler),
            "set task or handler, not both: a handler replaces the built-in task",
            field="handler",
        ),
    )


class Batching(Struct):
    """Ceilings for dynamic batching. The server adapts below them."""

    max_size: Annotated[Count, Field(ge=1, le=1024)] | None = None
    """The most rows in one batch. Default 32."""
    max_wait: Duration | None = None
    """The longest that a request waits for a batch to fill. Default 2ms."""


class Server(Struct):
    """How the model server runs the model."""

    batching: Batching | None = None
    image: Annotated[Text, Field(pattern=r"^\S+$", max_length=512)] | None = None
    """A build of the Slicewise server to use instead of the chart's, such as one with your handler's libraries."""


class Gpu(Struct):
    """The GPU of each replica: one MIG slice, or whole GPUs. Without it the model runs on the CPU."""

    profile: Annotated[Text, Field(pattern=r"^[A-Za-z0-9]([A-Za-z0-9.+-]*[A-Za-z0-9])?$", max_length=32)] | None = None
    """A MIG profile, such as 1g.10gb."""
    count: Annotated[Count, Field(ge=1, le=16)] | None = None
    """A number of whole GPUs. A handler may use them all; a built-in task uses the first."""

    rules: ClassVar[tuple[Rule, ...]] = (
        Rule(
            "has(self.profile) != has(self.count)",
            lambda self: (self.profile is None) != (self.count is None),
            "set exactly one of profile and count: a pod can use only one MIG slice, "
            "so for more ask for a larger profile or for whole GPUs",
        ),
    )


class Resources(Struct):
    """CPU, memory and other resources of the server's container. Ask for GPUs in spec.gpu."""

    requests: dict[str, Quantity] = Field(default_factory=dict)
    """What the scheduler reserves. By default 250m of CPU and 1Gi of memory."""
    limits: dict[str, Quantity] = Field(default_factory=dict)
    """What the container may not exceed."""


class Pod(Struct):
    """Settings of the model's pods. Each means what it means in a Pod."""

    resources: Resources | None = None
    env: list[Opaque] = Field(default_factory=list)
    """Environment variables of the server's container."""
    env_from: list[Opaque] = Field(default_factory=list)
    """ConfigMaps and Secrets to read environment variables from."""
    volumes: list[Opaque] = Field(default_factory=list)
    """Volumes of the pod, such as the one that holds a file:// model."""
    volume_mounts: list[Opaque] = Field(default_factory=list)
    """Where the server's container mounts the volumes."""
    node_selector: dict[str, Text] = Field(default_factory=dict)
    """Labels that a node must have."""
    tolerations: list[Opaque] = Field(default_factory=list)
    """Taints to tolerate. GPU pods already tolerate nvidia.com/gpu."""
    affinity: Opaque | None = None
    """Node and pod affinity."""
    service_account_name: ObjectName | None = None
    """The pods' service account. Its token is mounted only if this is set."""
    image_pull_secrets: list[Opaque] = Field(default_factory=list)
    """Secrets for pulling the server's image."""
    priority_class_name: ObjectName | None = None
    """The pods' priority class."""
    runtime_class_name: ObjectName | None = None
    """The pods' runtime class; some clusters need nvidia here."""
    labels: dict[str, Text] = Field(default_factory=dict)
    """Further labels for the pods."""
    annotations: dict[str, Text] = Field(default_factory=dict)
    """Further annotations for the pods."""


class Template(Struct):
    """Everything that the user wrote that shapes a revision's pods."""

    model: Model
    server: Server | None = None
    gpu: Gpu | None = None
    pod: Pod | None = None

    def revision_name(self, service: str, variant: str | None = None) -> str:
        """A name that stays the same for as long as the pods would, and that fits in a label."""
        written = self.wire()
        for parent, child in (("server", "batching"), ("pod", "resources")):
            if written.get(parent, {}).get(child) == {}:
                del written[parent][child]
        written = {name: part for name, part in written.items() if part}
        digest = hashlib.sha256(json.dumps([service, variant, written], sort_keys=True).encode())
        return f"{service[:54].rstrip('.-')}-{digest.hexdigest()[:8]}"
