"""Recognises the sentences of the scheduler, the kubelet and Gateway controllers.

Kubernetes gives these facts no field or reason of their own. Nothing else in the policy reads a message's wording.
"""

import re
from collections.abc import Iterable
from typing import Literal

from slicewise.policy.observed import Problem

_MISSING_CLAIM = re.compile(r'persistentvolumeclaim "[^"]*" (not found|is being deleted|bound to non-existent)')


def scheduling_cause(message: str) -> str:
    """Returns why the scheduler found no node, without its notes on preemption and on device claims."""
    return message.partition(" preemption:")[0].removesuffix(" no new claims to deallocate,")


def is_claim_missing(cause: str) -> bool:
    return _MISSING_CLAIM.search(cause) is not None


def is_claim_unbound(cause: str) -> bool:
    return "unbound immediate PersistentVolumeClaims" in cause


def lacks_free_gpu(cause: str) -> bool:
    return "Insufficient nvidia.com/" in cause or "cannot allocate all claims" in cause


def refuses_image_user(waiting_message: str) -> bool:
    """Returns whether the kubelet says that the image's user is root, or a name that it cannot check."""
    return "container has runAsNonRoot and image" in waiting_message


def has_failed_probe(probe: Literal["liveness", "startup"], killing_messages: Iterable[str]) -> bool:
    """The kubelet tells why it killed a container only in an Event: "Container server failed liveness probe, ..."."""
    return any(f"failed {probe} probe" in message for message in killing_messages)


def may_refuse_timeouts(route_problem: Problem) -> bool:
    """The Gateway API's reason for a feature that a Gateway lacks is UnsupportedValue, but not all of them give it."""
    return route_problem.reason == "UnsupportedValue" or "timeouts" in route_problem.message.lower()
