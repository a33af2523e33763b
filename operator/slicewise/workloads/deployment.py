"""Builds Deployments, and runs a revision as a Deployment."""

from collections.abc import Iterable

from slicewise.api.schema import Json
from slicewise.api.service import Metadata, reference
from slicewise.api.status import Revision, UserSource
from slicewise.workloads import model_pod


class DeploymentWorkload:
    """The WorkloadKind in which each replica is one pod."""

    def build(self, service: Metadata, revision: Revision, surge: int = 0) -> Json:
        manifest = build_deployment(
            workload_metadata(service, revision),
            replicas=revision.replicas + min(surge, revision.replicas),
            selector=model_pod.selector(service.name, revision),
            template=model_pod.pod_template(service.name, revision),
        )
        if revision.pod_defaults and revision.pod_defaults.user is UserSource.FIXED and not revision.has_served:
            # Pods whose image's user the kubelet refused must not keep their GPUs from the pods that replace them.
            manifest["spec"]["strategy"] = {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "100%"}}
        return manifest

    def replicas(self, workload: Json) -> int:
        return int(workload["spec"]["replicas"])

    def pods(self, workload: Json, candidates: Iterable[Json]) -> list[Json]:
        selector = workload["spec"]["selector"].get("matchLabels", {})
        return [pod for pod in candidates if selector.items() <= pod["metadata"]["labels"].items()]

    def pod_labels(self, workload: Json) -> dict[str, str]:
        return dict(workload["spec"]["template"]["metadata"]["labels"])

    def budget(self, workload: Json) -> Json:
        return {"selector": workload["spec"]["selector"], "maxUnavailable": 1}


def workload_metadata(service: Metadata, revision: Revision) -> Json:
    return {
        "name": revision.name,
        "namespace": service.namespace,
        "labels": model_pod.labels(service.name, revision),
        "ownerReferences": [reference(service.name, service.uid) | {"controller": True}],
    }


def build_deployment(metadata: Json, *, replicas: int, selector: dict[str, str], template: Json) -> Json:
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": metadata,
        "spec": {
            "replicas": replicas,
            "revisionHistoryLimit": 1,
            "selector": {"matchLabels": selector},
            "template": template,
        },
    }
