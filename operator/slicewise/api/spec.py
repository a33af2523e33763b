"""The spec of an InferenceService, with its SLO and autoscaling settings."""

from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from slicewise.api.adapter import Adapter
from slicewise.api.experiment import Experiment, Variant
from slicewise.api.rollout import Rollout
from slicewise.api.schema import Count, Duration, Number, Struct, Text, ValidationRule, distinct, keyed_by
from slicewise.api.template import Template
from slicewise.api.traffic import Traffic

DEFAULT_MAX_REPLICAS = 10
_DEFAULT_PERCENTILE = 95

ORDERED_BOUNDS = ValidationRule(
    "!has(self.maxReplicas) || self.minReplicas <= self.maxReplicas",
    lambda self: self.min_replicas <= self.replica_limit,
    "minReplicas must not be above maxReplicas",
    field="minReplicas",
)


class Slo(Struct):
    """The latency SLO, which autoscaling and batching aim for. Changing it restarts no pod."""

    latency: Duration
    """The time within which a request must be answered or, if the answer is streamed, the stream must begin."""
    percentile: Annotated[Number, Field(ge=50, le=99.99)] = _DEFAULT_PERCENTILE
    """The percent of requests that must meet the latency. A canary's latency is also compared at this percentile."""
    time_per_token: Duration | None = None
    """The longest mean time between the tokens of a stream. A slower stream misses the SLO, also in a canary."""


class ScalingMetric(Struct):
    """A metric to scale on, and its target value for one replica."""

    type: Literal["Concurrency", "RequestRate", "QueueLength", "GPUUtilization", "GPUMemory", "Query"]
    """Requests in flight, per second or queued; the percent of GPU time or GPU memory in use; or your own query."""
    target: Annotated[Number, Field(gt=0)]
    """The target value for one replica."""
    query: Annotated[Text, Field(min_length=1, max_length=2000)] | None = None
    """For the type Query: PromQL whose results are summed. It sees only series with this namespace's label."""

    rules: ClassVar[tuple[ValidationRule, ...]] = (
        ValidationRule(
            "has(self.query) == (self.type == 'Query')",
            lambda self: (self.query is not None) == (self.type == "Query"),
            "the type Query needs a query, and no other type takes one",
            field="query",
        ),
        ValidationRule(
            "!self.type.startsWith('GPU') || self.target <= 100",
            lambda self: not self.type.startswith("GPU") or self.target <= 100,
            "must be a percent, at most 100",
            field="target",
        ),
    )

    @property
    def key(self) -> str:
        return self.type


class Scaling(Struct):
    """Autoscaling, based on metrics in Prometheus. It is off while spec.replicas is set."""

    min_replicas: Annotated[Count, Field(ge=0, le=1000)] = 1
    """The minimum number of replicas. With 0, an idle service scales to zero, and the next request starts it."""
    max_replicas: Annotated[Count, Field(ge=1, le=1000)] | None = None
    """The maximum number of replicas. By default 10, or minReplicas if that is higher."""
    idle_after: Duration = "5m"
    """With minReplicas 0: how long there must be no request before the service scales to zero."""
    scale_down_after: Duration | None = None
    """How long load must stay low before replicas are removed. By default this is learned or, with metrics, 5m."""
    metrics: Annotated[list[ScalingMetric], AfterValidator(distinct)] = Field(
        default_factory=list, max_length=8, json_schema_extra=keyed_by("type")
    )
    """Your own targets. The highest count of these and of slo wins. With neither, scaling keeps queues short."""

    rules: ClassVar[tuple[ValidationRule, ...]] = (ORDERED_BOUNDS,)

    @property
    def replica_limit(self) -> int:
        return self.max_replicas or max(DEFAULT_MAX_REPLICAS, self.min_replicas)


class Spec(Template):
    """The model, and how to run, scale and roll it out. Only model.uri is required."""

    adapters: Annotated[list[Adapter], AfterValidator(distinct)] = Field(
        default_factory=list, max_length=128, json_schema_extra=keyed_by("name")
    )
    """LoRA adapters of a language model, for the bundled server or vLLM."""
    slo: Slo | None = None
    replicas: Annotated[Count, Field(ge=0, le=1000)] | None = None
    """A fixed number of replicas, which `kubectl scale` also sets. While it is set, autoscaling is off."""
    scaling: Scaling = Scaling()
    rollout: Rollout = Rollout()
    experiment: Experiment | None = None
    traffic: Traffic = Traffic()

    rules: ClassVar[tuple[ValidationRule, ...]] = (
        ValidationRule(
            "!has(self.server) || !has(self.server.engine) || has(self.modelPool) || "
            "self.server.engine != (has(self.gpu) ? 'openvino' : 'tensorrt')",
            lambda self: (
                not self.server
                or bool(self.model_pool)
                or self.server.engine != ("openvino" if self.gpu else "tensorrt")
            ),
            "the engine tensorrt needs spec.gpu, and the engine openvino runs without it",
            field="server",
        ),
        ValidationRule(
            "!has(self.adapters) || size(self.adapters) == 0 || !has(self.server) || has(self.server.engine) || !("
            "has(self.server.command) || has(self.server.args) || has(self.server.port) || "
            "has(self.server.readinessPath))",
            lambda self: not (self.adapters and self.server and not self.server.engine and self.server.is_custom),
            "a custom server cannot be given adapters; use the bundled server, or server.engine: vllm",
            field="adapters",
        ),
        ValidationRule(
            "!has(self.gpu) || !has(self.gpu.shared) || !self.gpu.shared || !has(self.server) || "
            "!has(self.server.engine) || self.server.engine != 'tensorrt'",
            lambda self: not (self.gpu and self.gpu.shared and self.server and self.server.engine == "tensorrt"),
            "TensorRT cannot be held to a share of the memory; remove gpu.shared, or use another engine",
            field="server",
        ),
        ValidationRule(
            "!has(self.adapters) || size(self.adapters) == 0 || !has(self.gpu) || !has(self.gpu.nodes) || "
            "self.gpu.nodes == 1 || !has(self.server) || !has(self.server.engine) || self.server.engine != 'vllm'",
            lambda self: not (self.adapters and self.nodes > 1 and self.runs_vllm),
            "vLLM on several nodes cannot be given adapters; merge the adapter into the model",
            field="adapters",
        ),
        ValidationRule(
            "!has(self.modelPool) || !has(self.gpu) && !has(self.pod) && !has(self.model.cache)",
            lambda self: not (self.model_pool and (self.gpu or self.pod or self.model.cache)),
            "a member has no pods of its own; set gpu, pod and cache in the ModelPool, and remove them here",
            field="modelPool",
        ),
        ValidationRule(
            "!has(self.modelPool) || !has(self.model.requirements) && !self.model.uri.startsWith('oci:') && "
            "(!has(self.adapters) || size(self.adapters) == 0) && "
            "(!has(self.server) || !has(self.server.image) && !has(self.server.parallelism) && "
            "(!has(self.server.compile) || !self.server.compile) && "
            "(!has(self.server.engine) || self.server.engine != 'vllm'))",
            lambda self: not (self.model_pool and (self.adapters or self.needs_own_process)),
            "members share a process, and so cannot have adapters, oci:// weights, model.requirements, or "
            "server.image, compile, parallelism or the engine vllm",
            field="modelPool",
        ),
    )

    @property
    def variants(self) -> list[Variant]:
        return self.experiment.variants if self.experiment else []

    @property
    def may_sleep(self) -> bool:
        return self.replicas is None and self.scaling.min_replicas == 0

    @property
    def percentile(self) -> float:
        return self.slo.percentile if self.slo else _DEFAULT_PERCENTILE

    def template(self) -> Template:
        return Template(model=self.model, server=self.server, gpu=self.gpu, pod=self.pod, model_pool=self.model_pool)
