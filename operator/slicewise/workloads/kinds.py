"""The kinds of Kubernetes object that can run a revision's replicas, and the choice between them."""

from collections.abc import Iterable
from typing import Protocol

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.service import Metadata
from slicewise.api.status import Revision
from slicewise.api.template import Template
from slicewise.shared import groups
from slicewise.workloads.deployment import DeploymentWorkload
from slicewise.workloads.leader_worker_set import LeaderWorkerSetWorkload


class WorkloadKind(Protocol):
    """Turns replicas into objects and back, so that scaling, rollouts and the router need only count replicas."""

    def build(self, service: Metadata, revision: Revision, surge: int = 0) -> Json:
        """Returns the revision's object. `surge` counts the replicas that need a replacement before they go."""

    def replicas(self, workload: Json) -> int:
        """Returns how many replicas the object asks for."""

    def pods(self, workload: Json, candidates: Iterable[Json]) -> list[Json]:
        """Returns those of the candidates that are the object's replicas, one pod for each."""

    def pod_labels(self, workload: Json) -> dict[str, str]:
        """Returns the labels that such a pod is made with."""

    def budget(self, workload: Json) -> Json:
        """Returns the selector and the bound of a disruption budget that lets one replica go at a time."""


_KINDS: dict[str, WorkloadKind] = {"Deployment": DeploymentWorkload(), groups.KIND: LeaderWorkerSetWorkload()}


def kind_for(revision: Revision) -> WorkloadKind:
    return _KINDS[groups.KIND if Template.model_validate(revision.template).nodes > 1 else "Deployment"]


def kind_of(workload: Json) -> WorkloadKind:
    """Returns the kind that reads an object of the cluster. In a list, a Deployment has no field `kind`."""
    return _KINDS[workload.get("kind", "Deployment")]


def disruption_budget(workload: Json, owner: Json) -> Json:
    spec: Json = kind_of(workload).budget(workload) | {"unhealthyPodEvictionPolicy": "AlwaysAllow"}
    metadata = {
        "name": workload["metadata"]["name"],
        "namespace": workload["metadata"]["namespace"],
        "labels": spec["selector"]["matchLabels"] | {names.MANAGED_BY_LABEL: names.MANAGER},
        "ownerReferences": [owner],
    }
    return {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata, "spec": spec}
