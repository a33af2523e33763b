"""Runs a revision with `gpu.nodes` as a LeaderWorkerSet, in which each replica is a group of pods."""

from collections.abc import Iterable
from contextlib import suppress

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.service import Metadata
from slicewise.api.status import Revision
from slicewise.api.template import Template
from slicewise.policy.pods.groups import QUEUE_LABEL
from slicewise.policy.scheduling import REQUIRED
from slicewise.shared import groups
from slicewise.workloads import deployment, fabric, model_pod

# A group is of no use without any one of its nodes. Kubernetes would otherwise wait five minutes for a lost one.
_LOST_NODE_TOLERATIONS = [
    {"key": f"node.kubernetes.io/{state}", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 30}
    for state in ("not-ready", "unreachable")
]


class LeaderWorkerSetWorkload:
    def build(self, service: Metadata, revision: Revision, surge: int = 0) -> Json:
        """There is no surge: a set shrinks by its last group, which would be the replacement itself."""
        metadata = deployment.workload_metadata(service, revision)
        if queue := revision.pod_defaults and revision.pod_defaults.queue:
            metadata["labels"] |= {QUEUE_LABEL: queue}
        return {
            "apiVersion": groups.API_VERSION,
            "kind": groups.KIND,
            "metadata": metadata,
            "spec": {
                "replicas": revision.replicas,
                # The leader is not ready until its workers have joined it.
                "startupPolicy": "LeaderCreated",
                "leaderWorkerTemplate": {
                    "size": Template.model_validate(revision.template).nodes,
                    "restartPolicy": "RecreateGroupOnPodRestart",
                    "leaderTemplate": _member(service.name, revision, is_worker=False),
                    "workerTemplate": _member(service.name, revision, is_worker=True),
                },
            },
        }

    def replicas(self, workload: Json) -> int:
        return int(workload["spec"]["replicas"])

    def pods(self, workload: Json, candidates: Iterable[Json]) -> list[Json]:
        name = workload["metadata"]["name"]
        return [pod for pod in candidates if pod["metadata"]["labels"].get(names.REVISION_LABEL) == name]

    def pod_labels(self, workload: Json) -> dict[str, str]:
        return dict(workload["spec"]["leaderWorkerTemplate"]["leaderTemplate"]["metadata"]["labels"])

    def budget(self, workload: Json) -> Json:
        """Evicting one pod ends its whole group, and nothing more may go until that group is back."""
        labels = workload["metadata"]["labels"]
        selector = {name: labels[name] for name in (names.SERVICE_LABEL, names.REVISION_LABEL)}
        pods = self.replicas(workload) * workload["spec"]["leaderWorkerTemplate"]["size"]
        return {"selector": {"matchLabels": selector}, "minAvailable": pods - 1}


def _member(service_name: str, revision: Revision, *, is_worker: bool) -> Json:
    template = Template.model_validate(revision.template)
    pod = model_pod.pod_template(service_name, revision, is_worker=is_worker)
    pod["metadata"]["labels"][names.GROUP_SIZE_LABEL] = str(template.nodes)
    spec = pod["spec"]
    spec["schedulingGates"] = [{"name": names.GROUP_GATE}]
    spec["tolerations"] = [*spec.get("tolerations", ()), *_LOST_NODE_TOLERATIONS]
    with suppress(TypeError, AttributeError):  # The API server will say what is wrong with a malformed affinity.
        spec["affinity"] = _one_to_a_node(spec.get("affinity") or {}, model_pod.selector(service_name, revision))
    if is_worker:
        pod["metadata"]["labels"][names.COMPONENT_LABEL] = names.WORKER_COMPONENT
        pod["metadata"]["annotations"].pop("prometheus.io/scrape", None)
        _remove_probes(spec)
    fabric.attach(pod, template, revision.pod_defaults)
    return pod


def _one_to_a_node(affinity: Json, siblings: dict[str, str]) -> Json:
    rules = affinity.get("podAntiAffinity") or {}
    term = {
        "topologyKey": names.HOST_LABEL,
        "labelSelector": {"matchLabels": siblings},
        "matchLabelKeys": [groups.GROUP_INDEX_LABEL],
    }
    return affinity | {"podAntiAffinity": rules | {REQUIRED: [*(rules.get(REQUIRED) or ()), term]}}


def _remove_probes(spec: Json) -> None:
    """A worker serves no HTTP. If it hangs or never starts, its leader's probes fail, which restarts the group."""
    for field in ("ports", "startupProbe", "readinessProbe", "livenessProbe"):
        spec["containers"][0].pop(field, None)
    for sidecar in spec.get("initContainers", ()):
        del sidecar["readinessProbe"]
