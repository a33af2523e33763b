"""The part of the spec that determines the pods. Changing any of it creates a new revision.

No field here has a default in the CRD, so that a default can change without changing a revision's hash.
"""

import hashlib
import json
import math
import re
from typing import Annotated, ClassVar, Literal

from kubernetes.utils.quantity import parse_quantity
from pydantic import Field
from pydantic.alias_generators import to_snake

from slicewise.api.schema import Count, Duration, ObjectName, Opaque, Quantity, Struct, Switch, Text, ValidationRule

URI_PATTERN = r"^(hf://[^/]|s3://[^/]|gs://[^/]|https?://[^/]|pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/|$)|file:///)"

_IMAGE_URI_PATTERN = "^oci://[A-Za-z0-9][-A-Za-z0-9_.:/@]*$"
DEFAULT_FEATURE_CACHE_SIZE = "256Mi"
_IS_VLLM = "has(self.engine) && self.engine == 'vllm'"
_IS_CUSTOM = f"!({_IS_VLLM}) && (has(self.command) || has(self.args) || has(self.port) || has(self.readinessPath))"
_BUNDLED_ONLY = ("engine", "precision", "compile", "batching", "parallelism")

_Product = Annotated[Text, Field(pattern=r"^[A-Za-z0-9]([A-Za-z0-9 _.-]*[A-Za-z0-9])?$", max_length=56)]
_Network = Annotated[Text, Field(pattern=r"^([a-z0-9][-a-z0-9]*/)?[a-z0-9][-a-z0-9.]*$", max_length=317)]
# LeaderWorkerSet and StatefulSet add up to 15 characters to a name, and the result must fit in a label.
_MAX_GROUP_NAME_CHARACTERS = 48

Task = Literal[
    "text-classification",
    "token-classification",
    "embedding",
    "reranking",
    "image-classification",
    "text2text-generation",
    "question-answering",
    "image-embedding",
    "audio-embedding",
    "tabular",
    "tensor",
    "pipeline",
    # These are transformers' pipeline names, for a model whose files do not say which pipeline it needs.
    "audio-classification",
    "automatic-speech-recognition",
    "depth-estimation",
    "fill-mask",
    "image-feature-extraction",
    "image-segmentation",
    "image-text-to-text",
    "object-detection",
    "text-generation",
    "text-to-audio",
    "zero-shot-audio-classification",
    "zero-shot-classification",
    "zero-shot-image-classification",
    "zero-shot-object-detection",
]


def size_rule(field: str, example: str) -> ValidationRule:
    """A size under 1Mi has probably lost its unit."""

    def holds(struct: Struct) -> bool:
        size = getattr(struct, to_snake(field))
        return size is None or bool(parse_quantity(size) >= 2**20)

    cel = f"!has(self.{field}) || !quantity(string(self.{field})).isLessThan(quantity('1Mi'))"
    return ValidationRule(cel, holds, f"must be at least 1Mi, with its unit, as in {example}", field)


class Cache(Struct):
    """A PVC that caches downloaded models. Pods and services may share it, and a cached model needs no network."""

    claim_name: ObjectName
    """The name of a PersistentVolumeClaim. It must be ReadWriteMany if the pods may run on several nodes."""
    max_size: Quantity | None = None
    """Above this size, unused models are evicted, the least recently used first. By default 80% of the volume."""

    rules: ClassVar[tuple[ValidationRule, ...]] = (size_rule("maxSize", example="50Gi"),)


class Model(Struct):
    """The model to serve."""

    uri: Annotated[Text, Field(max_length=2048)]
    """Where the model is: hf://org/name[@revision], s3://, gs://, https://, oci://, pvc://claim/path or file:///path."""
    task: Task | None = None
    """The model's task. By default it is detected from the model's files."""
    handler: Annotated[Text, Field(max_length=256, pattern=r"^[A-Za-z0-9_./-]+\.py:[A-Za-z_]\w*$")] | None = None
    """Your own Python class, in a file stored with the model, such as handler.py:Model."""
    requirements: Annotated[Text, Field(max_length=256, pattern=r"^[A-Za-z0-9_][A-Za-z0-9_./-]*$")] | None = None
    """A pip requirements file stored with the handler, such as requirements.txt. It is installed once and cached."""
    secret_name: ObjectName | None = None
    """A Secret whose keys become environment variables for the download, such as HF_TOKEN."""
    cache: Cache | None = None
    allow_pickle: Switch | None = None
    """Allow loading pickle files, which can run arbitrary code."""
    trust_remote_code: Switch | None = None
    """Allow running the Python code that comes with a transformers model."""

    rules: ClassVar[tuple[ValidationRule, ...]] = (
        ValidationRule(
            f"self.uri.matches('{URI_PATTERN}') || self.uri.matches('{_IMAGE_URI_PATTERN}')",
            lambda self: bool(re.match(URI_PATTERN, self.uri) or re.fullmatch(_IMAGE_URI_PATTERN, self.uri)),
            "must be hf://org/name[@revision], s3://, gs://, https://, oci://registry/name:tag, pvc://claim/path or "
            "file:///absolute/path",
            field="uri",
        ),
        ValidationRule(
            "!(has(self.task) && has(self.handler))",
            lambda self: not (self.task and self.handler),
            "set task or handler, not both: a handler replaces the built-in task",
            field="handler",
        ),
        ValidationRule(
            "!has(self.requirements) || has(self.handler)",
            lambda self: self.requirements is None or self.handler is not None,
            "needs model.handler",
            field="requirements",
        ),
    )

    @property
    def image(self) -> str | None:
        """The image that holds the model's files, if the URI names one."""
        return self.uri.removeprefix("oci://") if self.uri.startswith("oci://") else None


class Batching(Struct):
    """Upper limits for dynamic batching. The server chooses the batch size and the wait within them."""

    max_size: Annotated[Count, Field(ge=1, le=1024)] | None = None
    """The most rows in a batch. Default 32; for a language model, the sequences that fit its KV cache, up to 512."""
    max_wait: Duration | None = None
    """The longest time that a request waits for its batch to fill. Default 2ms."""


class FeatureCacheSettings(Struct):
    """Keeps each finished row in the pod's memory by its content, so that requests that overlap share the work."""

    max_size: Quantity | None = None
    """The memory for it in each pod. Default 256Mi."""

    rules: ClassVar[tuple[ValidationRule, ...]] = (size_rule("maxSize", example="256Mi"),)


class Server(Struct):
    """How the model server runs the model."""

    engine: Literal["torch", "onnxruntime", "openvino", "tensorrt", "vllm"] | None = None
    """The inference engine. By default torch, or what an ONNX file or an optimized model needs. vllm runs vLLM."""
    precision: Literal["fp32", "fp16", "bf16", "int8"] | None = None
    """The precision to compute in. By default, the precision in which the weights are stored."""
    compile: Switch | None = None
    """Use torch.compile and, on a GPU, CUDA graphs. The pods start more slowly. On by default for vLLM."""
    startup_timeout: Duration | None = None
    """How long a pod may take to download, load and warm up before it is restarted. Default 30m."""
    batching: Batching | None = None
    feature_cache: FeatureCacheSettings | None = None
    parallelism: Literal["tensor", "pipeline"] | None = None
    """How a language model is split over gpu.count GPUs: tensor parallelism (the default) or pipeline parallelism."""
    image: Annotated[Text, Field(pattern=r"^\S+$", max_length=512)] | None = None
    """Your own build of the Slicewise server or of vLLM; or, with command, args, port or readinessPath, any server."""
    command: Annotated[list[Text], Field(min_length=1, max_length=64)] | None = None
    """The command of a custom server. By default, the image's entrypoint."""
    args: Annotated[list[Text], Field(min_length=1, max_length=256)] | None = None
    """More flags for vLLM, or a custom server's arguments, which may use $(MODEL), $(MODEL_REVISION), $(MODEL_NAME)."""
    port: Annotated[Count, Field(ge=1, le=65535)] | None = None
    """The HTTP port of a custom server. Default 8000."""
    readiness_path: Annotated[Text, Field(pattern=r"^/\S*$", max_length=256)] | None = None
    """The path at which a custom server answers 200 once it is ready. Default /health."""

    rules: ClassVar[tuple[ValidationRule, ...]] = (
        ValidationRule(
            f"!({_IS_CUSTOM}) || has(self.image)",
            lambda self: not self.is_custom or self.image is not None,
            "is needed with command, args, port or readinessPath, which describe a custom server",
            field="image",
        ),
        ValidationRule(
            f"!({_IS_CUSTOM}) || !({' || '.join(f'has(self.{name})' for name in _BUNDLED_ONLY)})",
            lambda self: not self.is_custom or all(getattr(self, name) is None for name in _BUNDLED_ONLY),
            "engine, precision, compile, batching and parallelism are only for the Slicewise server; use args",
        ),
        ValidationRule(
            "!(has(self.compile) && self.compile && has(self.engine) && !(self.engine in ['torch', 'vllm']))",
            lambda self: not self.compile or self.engine in (None, "torch", "vllm"),
            "needs the engine torch or vllm",
            field="compile",
        ),
        ValidationRule(
            f"!({_IS_VLLM}) || !(has(self.command) || has(self.port) || has(self.readinessPath))",
            lambda self: not self.is_vllm or not (self.command or self.port or self.readiness_path),
            "the operator writes vLLM's command, port and readinessPath; add flags with args",
        ),
        ValidationRule(
            f"!has(self.featureCache) || !({_IS_VLLM}) && !({_IS_CUSTOM})",
            lambda self: self.feature_cache is None or not (self.is_vllm or self.is_custom),
            "is only for the Slicewise server",
            field="featureCache",
        ),
    )

    @property
    def is_vllm(self) -> bool:
        return self.engine == "vllm"

    @property
    def is_custom(self) -> bool:
        return not self.is_vllm and bool(self.command or self.args or self.port or self.readiness_path)


class Fabric(Struct):
    """The fast network between a group's nodes, such as InfiniBand, RoCE or EFA."""

    resources: dict[str, Quantity] = Field(default_factory=dict, max_length=16)
    """The devices that each pod gets, under the names that your cluster gives them, as in {rdma/hca: 1}."""
    networks: list[_Network] = Field(default_factory=list, max_length=32)
    """The NetworkAttachmentDefinitions that each pod joins, as NAME or NAMESPACE/NAME."""


class Gpu(Struct):
    """The GPU of each replica: one MIG partition, a share, or whole GPUs. Without it the model runs on the CPU."""

    profile: Annotated[Text, Field(pattern=r"^[A-Za-z0-9]([A-Za-z0-9.+-]*[A-Za-z0-9])?$", max_length=32)] | None = None
    """A MIG profile such as 1g.10gb, or auto to choose the size that meets the SLO with the least GPU in total."""
    memory: Quantity | None = None
    """The GPU memory needed. The pod gets the cheapest MIG partition or whole GPU that has that much."""
    count: Annotated[Count, Field(ge=1, le=16)] | None = None
    """A number of whole GPUs. A language model is split over them, and a handler may use them all."""
    nodes: Annotated[Count, Field(ge=1, le=64)] | None = None
    """The nodes that one replica of a language model spans, with `count` GPUs on each. It needs LeaderWorkerSet."""
    fabric: Fabric | None = None
    products: Annotated[list[_Product], Field(min_length=1, max_length=8)] | None = None
    """The cards that may be used, the preferred first, as in [L4, T4]. By default any, the cheapest first."""
    shared: Switch | None = None
    """Whether a time-sliced or MPS share of a card will do. The server then keeps within its share of the memory."""

    rules: ClassVar[tuple[ValidationRule, ...]] = (
        ValidationRule(
            "[has(self.profile), has(self.memory), has(self.count)].exists_one(given, given) || "
            "!has(self.profile) && !has(self.memory) && !has(self.count) && (has(self.products) || has(self.shared))",
            lambda self: (
                [self.profile, self.memory, self.count].count(None) == 2
                or (not (self.profile or self.memory or self.count) and (self.products, self.shared) != (None, None))
            ),
            "set exactly one of profile, memory and count: a pod can use only one MIG slice, "
            "so if that is not enough, ask for a larger profile or for whole GPUs",
        ),
        ValidationRule(
            "!has(self.memory) || [quantity(string(self.memory))].all(q, "
            "!q.isLessThan(quantity('1Mi')) && !q.isGreaterThan(quantity('1Ti')))",
            lambda self: self.memory is None or 2**20 <= parse_quantity(self.memory) <= 2**40,
            "must be from 1Mi to 1Ti, with its unit, as in 8Gi",
            field="memory",
        ),
        ValidationRule(
            "!has(self.shared) || !self.shared || !has(self.profile) && (!has(self.count) || self.count == 1)",
            lambda self: not self.shared or (self.profile is None and self.count in (None, 1)),
            "a pod can use only one share, of a whole card; use it with memory, or with count: 1",
            field="shared",
        ),
        ValidationRule(
            "!has(self.nodes) || self.nodes == 1 || has(self.count) && (!has(self.shared) || !self.shared)",
            lambda self: self.nodes in (None, 1) or (self.count is not None and not self.shared),
            "needs gpu.count, the number of whole GPUs on each node",
            field="nodes",
        ),
        ValidationRule(
            "!has(self.fabric) || has(self.nodes) && self.nodes > 1",
            lambda self: self.fabric is None or (self.nodes or 1) > 1,
            "connects the nodes of one replica, and so needs gpu.nodes above 1",
            field="fabric",
        ),
    )

    @property
    def memory_mib(self) -> int:
        return math.ceil(float(parse_quantity(self.memory or 0)) / 2**20)

    @property
    def is_auto(self) -> bool:
        return self.profile == "auto"


class Resources(Struct):
    """CPU, memory and other resources of the server's container. Ask for GPUs in spec.gpu."""

    requests: dict[str, Quantity] = Field(default_factory=dict)
    """Resource requests. By default 1Gi of memory and 250m of CPU; a GPU pod requests one core per GPU, and disk."""
    limits: dict[str, Quantity] = Field(default_factory=dict)
    """Resource limits."""


class SecurityContext(Struct):
    """The user and groups that the server runs as. The rest is fixed at the Pod Security level `restricted`."""

    run_as_user: Annotated[Count, Field(ge=1, le=2**31 - 1)] | None = None
    """The user ID. By default the image's, or 65532 if that is root or not numeric. OpenShift assigns its own."""
    run_as_group: Annotated[Count, Field(ge=0, le=2**31 - 1)] | None = None
    """The group ID. By default, the user's own group."""
    fs_group: Annotated[Count, Field(ge=0, le=2**31 - 1)] | None = None
    """The group that owns the pod's volumes. With model.cache, by default 65532 or the one that OpenShift assigns."""


class Pod(Struct):
    """Settings for the model's pods. Each field has the same meaning as in a Pod."""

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
    security_context: SecurityContext | None = None
    labels: dict[str, Text] = Field(default_factory=dict)
    """Extra labels for the pods."""
    annotations: dict[str, Text] = Field(default_factory=dict)
    """Extra annotations for the pods."""


class Template(Struct):
    """The fields of the spec that determine a revision's pods."""

    model: Model
    server: Server | None = None
    gpu: Gpu | None = None
    pod: Pod | None = None
    model_pool: ObjectName | None = None
    """The name of a ModelPool in this namespace. Its pods then serve the model, which has none of its own."""

    @property
    def needs_own_process(self) -> bool:
        server = self.server or Server()
        return bool(
            self.model.requirements
            or self.model.image
            or server.image
            or server.compile
            or server.parallelism
            or server.is_vllm
        )

    @property
    def gpus(self) -> int:
        return (self.gpu.count or 1) if self.gpu else 0

    @property
    def nodes(self) -> int:
        return (self.gpu.nodes or 1) if self.gpu else 1

    @property
    def fabric(self) -> Fabric | None:
        return self.gpu.fabric if self.gpu else None

    @property
    def runs_bundled_server(self) -> bool:
        """Whether the pods run Slicewise's own server, which watches itself for hangs."""
        return not (self.runs_vllm or self.runs_custom_server)

    @property
    def runs_vllm(self) -> bool:
        return bool(self.server and self.server.is_vllm)

    @property
    def runs_custom_server(self) -> bool:
        """Whether the user wrote the server's command. Such a server reads model.uri itself, and reports no state."""
        return bool(self.server and self.server.is_custom)

    @property
    def may_have_side_effects(self) -> bool:
        """Whether the user's own code answers requests, so that sending one twice might do harm."""
        return bool(self.model.handler or (self.server and self.server.image))

    def revision_name(
        self, service: str, variant: str | None = None, size: str | None = None, refreshes: int = 0
    ) -> str:
        """Returns a name that fits in a label, and that changes only when the pods would.

        `size` is the GPU size that `profile: auto` chose. `refreshes` counts how often `retry` has re-read model.uri.
        """
        written = self.wire()
        for parent, child in (("server", "batching"), ("pod", "resources"), ("pod", "securityContext")):
            if written.get(parent, {}).get(child) == {}:
                del written[parent][child]
        written = {name: part for name, part in written.items() if part}
        written |= {"size": size} if size else {}
        written |= {"refreshes": refreshes} if refreshes else {}
        digest = hashlib.sha256(json.dumps([service, variant, written], sort_keys=True).encode())
        suffix = f"-{digest.hexdigest()[:8]}"
        max_characters = 63
        if self.nodes > 1:  # The name is then also a Service's, which has no dot and begins with a letter.
            service = re.sub(r"^(?=\d)", "m", service.replace(".", "-"))
            max_characters = _MAX_GROUP_NAME_CHARACTERS
        return service[: max_characters - len(suffix)].rstrip(".-") + suffix
