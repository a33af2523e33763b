"""Translates Kubernetes' nodes and pods into the planner's input."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from kubernetes.utils.quantity import parse_quantity

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.service import Key
from slicewise.api.status import Revision
from slicewise.policy import revision_records, scheduling
from slicewise.policy.gpu.devices import health, nodes
from slicewise.policy.gpu.devices.hardware import WHOLE
from slicewise.policy.gpu.devices.placement import placement
from slicewise.policy.gpu.mig import blockers, eviction
from slicewise.policy.gpu.mig.reslice import DrainState, NodeChange, ResliceStage
from slicewise.policy.gpu.planner.model import GpuNode, GpuPod, SliceRequest
from slicewise.policy.pods import spreading
from slicewise.shared import nvidia
from slicewise.shared.groups import is_in_group
from slicewise.shared.pods import has_ended, is_terminating, is_unschedulable

UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
# With these drivers, pods stay pending on a node that has both slices and whole GPUs.
_DRIVERS_THAT_CANNOT_MIX = ("570.124.06", "570.133.20", "570.148.08", "570.158.01")
# A message in a pool's status names no more revisions than fit on a line.
_MAX_NAMED_REVISIONS = 5

GpuIndices = Mapping[Key, frozenset[int]]
"""By pod, the GPUs that DCGM has seen it on."""


def requests(pod: Json) -> Counter[str]:
    """Counts a pod's GPU resources. Init containers count too, since they keep their devices after they end."""
    asked = Counter[str]()
    for container in (*pod["spec"].get("containers", ()), *pod["spec"].get("initContainers", ())):
        limits = container.get("resources", {}).get("limits", {})
        asked.update({name: int(parse_quantity(limits[name])) for name in filter(nvidia.is_gpu, limits)})
    return +asked


def request(pod: Json) -> tuple[str, int] | None:
    """Returns a pod's first GPU resource and its count. A model's pod has at most one."""
    return next(iter(requests(pod).items()), None)


def bears_on_plans(pod: Json) -> bool:
    return request(pod) is not None or eviction.may_block_drain(pod)


def owner(pod: Json) -> str | None:
    """Returns a pod's revision. A pod that has our labels but not our ReplicaSet has none: nothing would replace it."""
    metadata = pod["metadata"]
    labels = metadata.get("labels") or {}
    parents = metadata.get("ownerReferences") or ()
    revision = labels.get(names.REVISION_LABEL)
    has_replica_set = any(each["kind"] == "ReplicaSet" and each["name"].startswith(f"{revision}-") for each in parents)
    is_managed = labels.get(names.MANAGED_BY_LABEL) == names.MANAGER
    return f"{metadata['namespace']}/{revision}" if has_replica_set and is_managed else None


@dataclass
class ClusterState:
    """The GPU nodes of a cluster, with the pods that run on them and the pods that wait for them."""

    bodies: Mapping[str, Json]
    """The Node objects, by name."""
    _pods: dict[str, list[GpuPod]] = field(default_factory=lambda: defaultdict(list))
    """By node. Terminating pods are included, since they still hold their GPUs."""
    _terminating: set[str] = field(default_factory=set)
    _pending: dict[SliceRequest, list[str]] = field(default_factory=lambda: defaultdict(list))
    """By request, the revision of each of our unschedulable pods."""
    _drain_blockers: dict[str, str] = field(default_factory=dict)
    _eligible_nodes: dict[str, frozenset[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, cluster: Collection[Json], pods: Iterable[Json], gpu_indices: GpuIndices) -> Self:
        """`cluster` has all nodes, also those without GPUs."""
        state = cls({node["metadata"]["name"]: node for node in cluster if nodes.has_gpus(node)})
        live = [(pod, owner(pod)) for pod in pods if not has_ended(pod)]
        replica_nodes = defaultdict(set)
        for pod, revision in live:
            replica_nodes[revision].add(pod["spec"].get("nodeName"))
        for pod, revision in live:
            node = pod["spec"].get("nodeName")
            blocker = eviction.drain_blocker(pod, cluster) if node in state.bodies else None
            if blocker:
                state._drain_blockers.setdefault(node, blocker)
            # We take a required anti-affinity to forbid the nodes of the pod's own revision, as it nearly always does.
            anti_affinity = pod["spec"].get("affinity", {}).get("podAntiAffinity", {}).get(scheduling.REQUIRED)
            forbidden = replica_nodes[revision] if revision and anti_affinity else set()
            state._add_pod(pod, revision, forbidden, gpu_indices.get(Key.of(pod), frozenset()))
        return state

    def node(self, name: str) -> GpuNode:
        """Returns the node as it is now."""
        body = self.bodies[name]
        layouts, is_exact = nodes.gpus(body)

        def checked(pod: GpuPod) -> GpuPod:
            """Drops an index that does not fit the layout, which must come from another numbering of the GPUs."""
            gpus = frozenset(gpu for gpu in pod.gpus if gpu < len(layouts) and pod.request.kind in layouts[gpu])
            return pod._replace(gpus=gpus)

        return GpuNode(
            name=name,
            family=nodes.family(body),
            gpus=layouts,
            pods=list(map(checked, self._pods[name])),
            is_exact=is_exact,
            may_mix=nodes.labels(body).get(nvidia.DRIVER) not in _DRIVERS_THAT_CANNOT_MIX,
            may_drain=name not in self._drain_blockers,
        )

    def pods_to_move(self, name: str, change: NodeChange) -> list[GpuPod]:
        node = self.node(name)
        if len(node.gpus) != len(change.gpus):
            return list(node.pods)
        return list({*node.pods_to_move(change.gpus), *(pod for pod in node.pods if pod.name in change.moves)})

    def expected_nodes(self, changeable: Collection[str], lost: Collection[str] = ()) -> Sequence[GpuNode]:
        """Returns the nodes that can take pods, as they will be once the changes in progress are done."""
        found = []
        for name, body in self.bodies.items():
            node = self.node(name)
            change = NodeChange.on(body)
            leaving = self._terminating
            if change and change.stage is ResliceStage.DRAINING:
                leaving = leaving | {pod.name for pod in self.pods_to_move(name, change)}
            if change and change.stage in (ResliceStage.DRAINING, ResliceStage.RESLICING):
                node = replace(node, gpus=change.gpus, is_exact=True)
            elif name in lost or scheduling.is_cordoned(body) or health.is_quarantined(body):
                continue
            is_changeable = name in changeable and not (blockers.permanent(body) or blockers.temporary(body))
            is_changeable &= node.may_drain or node.are_modes_known
            staying = [pod for pod in node.pods if pod.name not in leaving]
            found.append(replace(node, pods=staying, is_changeable=is_changeable))
        return found

    def pending_requests(self) -> Counter[SliceRequest]:
        return Counter({request: len(revisions) for request, revisions in self._pending.items()})

    def scaled_to_zero_requests(
        self, services: Iterable[Json], controller_revisions: Iterable[Json]
    ) -> Counter[SliceRequest]:
        """Asks for one slice for each revision at zero replicas, so that it has one to wake on."""
        listed = [each for body in services for each in body.get("status", {}).get("revisions", [])]
        records = revision_records.by_name(controller_revisions)
        at_zero = [Revision.model_validate(each) for each in listed if not each["replicas"] and each["hasServed"]]
        return Counter(
            self._request(placement(each.template.get("pod", {}), each.device), each.device.resource, each.device.count)
            for each in (revision_records.restore(revision, records) for revision in at_zero)
            if each.device and each.template and not (each.device.alternatives or each.device.share)
        )

    def explain(self, request: SliceRequest, count: int) -> str:
        """Says why a request cannot be met."""
        families = {nodes.family(body) for name, body in self.bodies.items() if request.accepts(name)}
        is_possible = request.kind == WHOLE or any(family and request.kind in family.profiles for family in families)
        why = "no GPU can be freed for it" if is_possible and families else "no GPU that it may use can be cut so"
        blocked = min(filter(request.accepts, self._drain_blockers), default=None)
        if is_possible and blocked:
            why += f"; {blocked} cannot be drained for a change of MIG mode, since {self._drain_blockers[blocked]}"
        revisions = sorted(set(self._pending[request]))[:_MAX_NAMED_REVISIONS]
        return f"{count} x {request} for {', '.join(revisions)}: {why}"

    def _add_pod(self, pod: Json, revision: str | None, forbidden: set[str], gpus: frozenset[int]) -> None:
        spec = pod["spec"]
        name = str(Key.of(pod))
        for resource, count in requests(pod).items():
            request = self._request(spec, resource, count)
            if forbidden:
                request = request._replace(nodes=(request.nodes or frozenset()) - forbidden)
            if spec.get("nodeName"):
                movable_owner = None if is_in_group(pod) else revision  # Moving a member would end its whole group.
                self._pods[spec["nodeName"]].append(
                    GpuPod(name, request, movable_owner, gpus, spreading.prefers_apart(spec))
                )
                if is_terminating(pod):
                    self._terminating.add(name)
            elif revision and is_unschedulable(pod):
                self._pending[request].append(revision)

    def _request(self, spec: Json, resource: str, count: int) -> SliceRequest:
        rules = scheduling.selection_key(spec)
        if rules not in self._eligible_nodes:
            selected = (name for name, node in self.bodies.items() if scheduling.selects(spec, node))
            self._eligible_nodes[rules] = frozenset(selected)
        eligible = self._eligible_nodes[rules]
        # What nvidia.com/gpu means depends on the node. For a pending pod, any node that it may use will tell.
        node = self.bodies.get(spec.get("nodeName") or min(eligible, default=""))
        return SliceRequest(
            kind=nodes.kind_of(resource, node),
            devices=count,
            priority=spec.get("priority") or 0,
            nodes=eligible,
            may_preempt=spec.get("preemptionPolicy") != "Never",
        )


def drain_state(
    node: Json,
    change: NodeChange,
    pods: Collection[Json],
    *,
    cluster: Collection[Json],
    managed_pods: Iterable[Json],
    gpu_indices: GpuIndices,
) -> DrainState:
    """`pods` are everyone's pods on the node, and `managed_pods` are ours on any node or none."""
    name = node["metadata"]["name"]
    state = ClusterState.of([node], pods, gpu_indices)
    gpu_pods = state.pods_to_move(name, change)
    changes_mode = state.node(name).changes_mode(change.gpus)
    drained = [pod for pod in pods if eviction.must_leave(pod, change.since)] if changes_mode else []
    cpu_pods = [pod for pod in drained if not request(pod)]
    moving_revisions = {pod.owner for pod in gpu_pods} | set(map(owner, cpu_pods))
    pending_revisions = {owner(pod) for pod in managed_pods if is_unschedulable(pod)}
    reasons = (eviction.drain_blocker(pod, cluster) for pod in drained)
    return DrainState(
        pods_to_move=gpu_pods,
        lacks_room=any(moving_revisions & pending_revisions),
        changes_mode=changes_mode,
        cpu_pods=cpu_pods,
        blocker=next(filter(None, reasons), None),
    )
