"""Reports the fast paths that a revision's servers have turned off because their start-up check failed."""

from collections.abc import Iterable

from slicewise.api.status import Fallback, Revision
from slicewise.api.template import Template
from slicewise.policy.observed import WorkloadState
from slicewise_common.server_state import TCP_TRANSPORT

# An Event's message may have 1,024 bytes.
_MAX_MESSAGE_CHARACTERS = 1000


def of(revision: Revision, workload: WorkloadState) -> list[Fallback] | None:
    """Returns one entry for each path. Until every pod has reported, what was known before still stands."""
    known = revision.fallbacks or []
    reported = [fallback for pod in workload.fallbacks for fallback in pod or ()]
    if workload.transport == TCP_TRANSPORT and Template.model_validate(revision.template).fabric:
        reported.append(_without_fabric(revision))
    is_complete = bool(workload.fallbacks) and None not in workload.fallbacks
    # Pods may give different figures for one path. The reason in status is kept for as long as any pod gives it.
    kept = [fallback for fallback in known if fallback in reported or not is_complete]
    by_path = {fallback.path: fallback for fallback in (*sorted(reported, key=lambda each: each.reason), *kept)}
    return [by_path[path] for path in sorted(by_path)] or None


def _without_fabric(revision: Revision) -> Fallback:
    reason = "its nodes reach each other by TCP; NCCL's log in a leader, at $NCCL_DEBUG_FILE, says why"
    if not (revision.pod_defaults and revision.pod_defaults.locks_memory):
        reason += ", and the pods lack IPC_LOCK, since the namespace's Pod Security level was not privileged"
    return Fallback(path="fabric", reason=reason)


def describe(revisions: Iterable[Revision]) -> str:
    """Returns a condition's message, which is empty if no revision has a fallback."""
    sentences = (
        f"{revision.name} runs without the fast path {fallback.path}: {fallback.reason}"
        for revision in revisions
        for fallback in revision.fallbacks or ()
    )
    return "; ".join(sentences)[:_MAX_MESSAGE_CHARACTERS]
