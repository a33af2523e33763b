"""Refuses a spec that sets a pod label or a pod annotation that only Slicewise may set."""

from slicewise.api import names
from slicewise.api.template import Pod, Template
from slicewise.policy.observed import Problem, Severity


def refusal(template: Template, *, is_pool: bool = False) -> Problem | None:
    """Our other labels overwrite the user's. These are on some pods only, so the user's would pass for ours."""
    pod = template.pod or Pod()
    for field, written, key in (
        ("labels", pod.labels, names.CUSTOM_ENGINE_LABEL),
        ("labels", pod.labels, names.ENGINE_LABEL),
        ("labels", pod.labels, names.GROUP_SIZE_LABEL),
        ("labels", pod.labels, names.SERVICE_LABEL if is_pool else names.MODEL_POOL_LABEL),
        ("annotations", pod.annotations, names.MAX_SEQUENCES_ANNOTATION),
        ("annotations", pod.annotations, names.MOVE_ANNOTATION),
    ):
        if key in written:
            return Problem("InvalidPodSpec", f"spec.pod.{field} has {key}, which only Slicewise sets", Severity.FATAL)
    return None
