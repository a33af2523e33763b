"""The status of an InferenceService: the operator's report, which the routers also read as their routing table."""

from datetime import datetime
from enum import StrEnum
from typing import Literal

from pydantic import Field

from slicewise.api.adapter import AdapterStatus
from slicewise.api.device import Device, Sizing
from slicewise.api.experiment import ExperimentStatus
from slicewise.api.history import Ending, HistoryEntry, PastRevision
from slicewise.api.rollout_status import CommandStatus, ReplayPlan, RolloutStatus
from slicewise.api.schema import Json, Opaque, Struct, keyed_by
from slicewise.api.template import Resources


class ConditionType(StrEnum):
    READY = "Ready"
    RECONCILING = "Reconciling"
    STALLED = "Stalled"
    SCALING_ACTIVE = "ScalingActive"
    SCALING_LIMITED = "ScalingLimited"
    MIXED_WEIGHTS = "MixedWeights"
    SOURCE_CHANGED = "SourceChanged"
    UNPINNED_WEIGHTS = "UnpinnedWeights"
    FAST_PATH_FALLBACK = "FastPathFallback"
    PUBLISHED = "Published"
    POD_RESTARTED = "PodRestarted"
    ADAPTERS_READY = "AdaptersReady"
    PAYLOAD_LOG_FAILING = "PayloadLogFailing"


# The reasons of conditions that are about a rollout, and say nothing against the stable revision.
ROLLOUT_REASONS = frozenset({"RollingOut", "AwaitingApproval", "RolloutPaused", "RollingBack", "RolledBack"})


class Role(StrEnum):
    STABLE = "Stable"
    CANARY = "Canary"
    VARIANT = "Variant"
    PREVIOUS = "Previous"
    PROBE = "Probe"


class Condition(Struct):
    """One aspect of the service's state."""

    type: str
    """Ready, Reconciling, Stalled, or one that tells of scaling, weights, adapters, restarts and the like."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """Why, in one word."""
    message: str
    """Why, in full."""
    last_transition_time: datetime
    """When status last changed."""
    observed_generation: int
    """The generation of the spec that this describes."""
    subject: str | None = None
    """The revision that the reason is about, or `the router`."""


class UserSource(StrEnum):
    IMAGE = "Image"
    NAMESPACE = "Namespace"
    FIXED = "Fixed"


class SidecarDefaults(Struct):
    """The container that fetches the weights for vLLM, and reports its state."""

    image: str
    """The Slicewise server's image."""
    resources: Resources
    """Its requests and limits."""


class GpuSize(Struct):
    """What is known of the GPUs that a vLLM pod may get. Its limits on memory and on batches follow from this."""

    least_mib: int | None = None
    """The memory of the smallest of them, or the pod's share of that."""
    most_mib: int | None = None
    """The same for the largest."""
    sharers: int = 1
    """How many pods may get the same GPU, by time-slicing or MPS."""


class PodDefaults(Struct):
    """What the installation adds to a revision's pods. It is fixed like the image. Without it, nothing is added."""

    anti_affinity: bool | None = None
    """Whether the pods avoid each other's nodes, and one is moved when all are on the same node."""
    env: dict[str, str] = Field(default_factory=dict)
    """The chart's server.env."""
    image_pull_secrets: list[str] = Field(default_factory=list)
    """The chart's server.imagePullSecrets."""
    requests: dict[str, str] | None = None
    """The CPU and disk that a GPU pod requests, and the memory that vLLM does, unless pod.resources has its own."""
    namespace_resources: Resources | None = None
    """The requests and limits that the namespace's quotas and LimitRanges call for, where pod.resources has none."""
    user: UserSource | None = None
    """Who gives the user id: the Image, or the Namespace as on OpenShift. Otherwise it is Fixed at 65532."""
    engine_liveness: bool | None = None
    """Whether a custom engine has a liveness probe."""
    sidecar: SidecarDefaults | None = None
    gpu_size: GpuSize | None = None
    adapters: bool | None = None
    """Whether the pods mount the service's list of adapters."""
    queue: str | None = None
    """The LocalQueue of Kueue that admits its groups."""
    locks_memory: bool | None = None
    """Whether the pods have the capability IPC_LOCK, for gpu.fabric."""


class GroupFailure(Struct):
    """The latest of its groups that crashed, or found no room. It is kept until all groups are ready."""

    group: str
    """The uid of that group's leader."""
    at: datetime
    """When it failed."""
    reason: str
    """Why, in one word."""
    message: str
    """Why, in full."""
    count: int
    """How many groups have failed in a row."""
    retry_at: datetime
    """No further group is scheduled before this time."""


class Restart(Struct):
    """A server that was restarted or replaced, and why."""

    pod: str
    """The pod's name."""
    at: datetime
    """When the server ended."""
    reason: str
    """Why, in one word."""
    message: str
    """Why, in full."""


class Fallback(Struct):
    """A fast path that failed its check at start-up. The server gives the same answers without it, more slowly."""

    path: str
    """Its name, such as cuda-graphs."""
    reason: str
    """Why it is not used."""


class Startup(Struct):
    """The seconds that each phase of a pod's start took. They are those of the latest pod that differed much."""

    container: float
    """From being placed until the server was launched: mostly pulling images and mounting volumes."""
    imports: float
    """Starting Python, and importing the model's libraries."""
    download: float
    """Fetching the weights, beyond the time of the imports that ran meanwhile."""
    load: float
    """Building the model on its device."""
    warm_up: float
    """Checking fast paths, compiling, and running sample requests."""

    @property
    def total(self) -> float:
        return self.container + self.imports + self.download + self.load + self.warm_up


class Pin(Struct):
    """The weights that every pod of the revision must load. A revision of an earlier release has no pin."""

    version: str | None = None
    """What its first pod loaded. It is absent until then, and for a custom engine that is not given a commit."""
    source: str | None = None
    """What model.uri holds now, if that is something else."""


class Revision(Struct):
    """One version of the model's pods."""

    name: str
    """The name of its Deployment or LeaderWorkerSet, and the value of the Slicewise-Revision reply header."""
    role: Role
    """Stable, Canary or Variant; Previous, which is kept warm; or Probe, which measures a slice for `profile: auto`."""
    variant: str | None = None
    """The variant that it serves, in an experiment."""
    created_at: datetime | None = None
    """When its rollout began."""
    percent: int = 0
    """Its share of all traffic."""
    mirror_percent: int | None = None
    """In shadow, the share of stable's requests that it gets a copy of."""
    replicas: int = 0
    """How many pods it should have."""
    ready_replicas: int = 0
    """How many of them are ready."""
    has_served: bool = False
    """Whether it has ever had a ready pod."""
    capacity: float | None = None
    """The requests per second that one of its replicas can serve within the objective, as measured."""
    weights: list[str] = Field(default_factory=list)
    """What its pods loaded: a commit of the Hub, or a digest of the files. There should be only one."""
    pin: Pin | None = None
    refreshes: int | None = None
    """How often `retry` had read the source anew when the revision was made. This is part of its name."""
    fallbacks: list[Fallback] | None = None
    """The fast paths that some of its pods do without."""
    startup: Startup | None = None
    last_restart: Restart | None = None
    device: Device | None = None
    cards: list[str] | None = None
    """The models of GPU that its pods have, or last had."""
    nodes: int | None = None
    """The pods in each replica, if that is a group. All counts of replicas and pods are then counts of groups."""
    transport: str | None = None
    """How a group's nodes really reach each other: TCP, or NCCL's name for a fabric, such as IB/GDRDMA."""
    group_failure: GroupFailure | None = None
    model_pool: str | None = None
    """The ModelPool that serves it. Its replicas are then the pods of that pool over which its requests are spread."""
    image: str
    """The server's image, fixed when the revision was made, so that an upgrade restarts no model."""
    tracing_endpoint: str | None = None
    """Where its pods send traces; fixed like the image."""
    # Helm replaces the CRD while the previous operator still runs. If the API server then pruned its field `spread`,
    # that operator would rebuild every model's pods without their topology spread constraints.
    pod_defaults: PodDefaults | None = Field(None, json_schema_extra={"x-kubernetes-preserve-unknown-fields": True})
    controller_revision: str | None = None
    """The ControllerRevision that holds its template. The name ends in a digest of the content."""
    model_uri: str | None = None
    """The model.uri that it was made from."""
    volume_types: list[str] | None = None
    """The types of its pod.volumes, such as hostPath. The admission policy reads this."""
    app_armor_profiles: list[str] | None = None
    """The AppArmor profiles in its pod.annotations. The admission policy reads this."""
    template: Opaque | None = None
    """Its model, server, gpu and pod settings. They are here only until a ControllerRevision holds them."""


class Draining(Struct):
    """A revision that gets no new traffic, and is deleted once no router has a request in flight to it."""

    name: str
    """The name of its Deployment."""
    since: datetime
    """When its traffic was moved."""
    model_pool: str | None = None
    """The ModelPool that serves it, if it has no Deployment."""


class Refresh(Struct):
    """The latest `retry` that read model.uri anew, as long as the spec has not changed since."""

    subject: str
    """A hash of the model, server, gpu and pod settings that it was for."""
    count: int
    """How many there have been."""


class Learned(Struct):
    """What autoscaling has learned. It is written only when it changes much, or when the replica count changes."""

    since: datetime
    """When learning began."""
    cold_start_seconds: float | None = None
    """How long a pod takes from being placed to being ready."""
    efficiency: float = 1
    """The part of a replica's full speed that it can keep up within the objective."""
    peak_rate: float = 0
    """The worst burst so far, in requests per second."""
    forecast: str | None = None
    """The method of forecasting the request rate that has done best."""
    headroom: float = 1
    """What that forecast is multiplied by."""
    follows_surges: bool = False
    """Whether a sudden rise is expected to continue."""


class ScalingStatus(Struct):
    """The latest scaling decision."""

    replicas: int
    """How many replicas the service should have. A canary's come on top."""
    reason: str
    """Why it should have that many."""
    low_since: datetime | None = None
    """Since when fewer replicas would have done."""
    low_peak: int | None = None
    """The most replicas needed since then."""
    is_capped: bool = False
    """Whether the load calls for more than maxReplicas."""
    learned: Learned | None = None


class Status(Struct):
    """What the service is doing, and why."""

    observed_generation: int = -1
    """The generation of the spec that this status describes."""
    conditions: list[Condition] = Field(default_factory=list, json_schema_extra=keyed_by("type"))
    """Ready while the model answers; Reconciling while a change is under way; Stalled when one needs you."""
    url: str | None = None
    """The base of the routes, as in URL/v2/models/NAME/infer."""
    replicas: int = 0
    """The pods of all revisions."""
    ready_replicas: int = 0
    """How many of those pods are ready."""
    selector: str | None = None
    """The label selector of the pods, for the scale subresource."""
    revisions: list[Revision] = Field(default_factory=list)
    """The revisions in use, with their shares of traffic."""
    draining: list[Draining] = Field(default_factory=list)
    """The revisions that are finishing their requests before they are deleted."""
    adapters: list[AdapterStatus] | None = None
    """The adapters of the spec, and how many pods serve each."""
    rollout: RolloutStatus | None = None
    replay: ReplayPlan | None = None
    experiment: ExperimentStatus | None = None
    history: list[HistoryEntry] = Field(default_factory=list)
    """The latest verdicts of rollouts and experiments, oldest first."""
    past_revisions: list[PastRevision] = Field(default_factory=list)
    """The latest revisions that have ended, oldest first."""
    original_uid: str | None = None
    """The uid with which the service was first created. A restore from a backup changes only metadata.uid."""
    command: CommandStatus | None = None
    refresh: Refresh | None = None
    scaling: ScalingStatus | None = None
    sizing: Sizing | None = None

    @property
    def good_revisions(self) -> list[PastRevision]:
        """The revisions to which the service can go back, oldest first."""
        return [each for each in self.past_revisions if each.ending is Ending.REPLACED]

    def revision(self, role: Role) -> Revision | None:
        return next((revision for revision in self.revisions if revision.role is role), None)

    def condition(self, kind: ConditionType) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)

    def wire(self) -> Json:
        """Returns the status as JSON with its zeros, since `kubectl get` should show 0 ready, not a blank."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)
