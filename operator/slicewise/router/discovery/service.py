"""The fields of an InferenceService that routing needs, as types.

The full API types would refuse a value that only a newer operator knows, such as a new role or engine, and so stop
traffic during an upgrade. These ignore every field that they do not name.
"""

import logging
import math
from typing import Annotated, Any, Self

from pydantic import AliasPath, Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from slicewise.api import names
from slicewise.api.rollout import Shadow
from slicewise.api.schema import Duration, Json, Struct, duration
from slicewise.api.spec import Slo
from slicewise.api.status import ROLLOUT_REASONS, ConditionType
from slicewise.api.traffic import Traffic
from slicewise_common.limits import MAX_TIMEOUT_SECONDS

log = logging.getLogger(__name__)

# A wake-up may take twice the measured cold start. That is measured from when a pod has a node, so the margin is for
# the operator and the scheduler before then.
_COLD_START_FACTOR = 2
_WAKE_UP_MARGIN_SECONDS = 30


def _none_if_invalid(value: object, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError as error:
        log.warning("cannot read a part of a service's spec: %s", error)
        return None


def _at(path: str, default: object = None) -> Any:
    return Field(default, validation_alias=AliasPath(*path.split(".")))


class RoutedRevision(Struct):
    name: str
    role: str
    percent: int = 0
    variant: str = ""
    mirror_percent: int = 0
    has_served: bool = True
    model_pool: str | None = None
    replicas: int = 1


class RoutedReplayRun(Struct):
    id: str
    baseline: str
    candidate: str
    pace: str

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.id, self.baseline, self.candidate

    @property
    def is_sending(self) -> bool:
        return self.pace in ("Full", "Background")


class _RoutedReplay(Struct):
    run: RoutedReplayRun | None = None


class _RoutedCondition(Struct):
    type: str
    status: str = ""
    reason: str = ""


class _RoutedAdapter(Struct):
    name: str
    uri: str


class RoutingConfig(Struct):
    adapters: tuple[_RoutedAdapter, ...] = _at("spec.adapters", ())
    replicas: int | None = _at("spec.replicas")
    min_replicas: int | None = _at("spec.scaling.minReplicas")
    latency: Duration | None = _at("spec.slo.latency")
    percentile: float = _at("spec.slo.percentile", Slo.model_fields["percentile"].default)
    time_per_token: Duration | None = _at("spec.slo.timePerToken")
    sticky_header: str = _at("spec.experiment.stickyHeader", names.USER_HEADER)
    shadow: Annotated[Shadow | None, WrapValidator(_none_if_invalid)] = _at("spec.rollout.shadow", Shadow())
    traffic: Annotated[Traffic | None, WrapValidator(_none_if_invalid)] = _at("spec.traffic", Traffic())
    """None if it cannot be read. It may then ask for API keys, so the router lets no request through."""
    revisions: tuple[RoutedRevision, ...] = _at("status.revisions", ())
    conditions: tuple[_RoutedCondition, ...] = _at("status.conditions", ())
    cold_start_seconds: float | None = _at("status.scaling.learned.coldStartSeconds")
    experiment_ledger: str | None = _at("status.experiment.ledger")
    rollout_ledger: str | None = _at("status.rollout.ledger")
    replay: Annotated[_RoutedReplay | None, WrapValidator(_none_if_invalid)] = _at("status.replay")
    request_file: str | None = _at("spec.rollout.replay.requests")
    examples_grant: str = Field("", validation_alias=AliasPath("metadata", "annotations", names.EXAMPLES_ANNOTATION))

    @classmethod
    def read(cls, body: Json) -> Self:
        """A service that cannot be read is closed to requests, and leaves the namespace's other services working."""
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            log.warning("cannot read the service %s: %s", body["metadata"]["name"], error)
            return cls(traffic=None)

    @property
    def adapter_uris(self) -> dict[str, str]:
        return {adapter.name: adapter.uri for adapter in self.adapters}

    @property
    def objective_seconds(self) -> float | None:
        return duration(self.latency).total_seconds() if self.latency else None

    @property
    def max_seconds_per_token(self) -> float:
        return duration(self.time_per_token).total_seconds() if self.time_per_token else math.inf

    @property
    def scales_to_zero(self) -> bool:
        return self.replicas is None and self.min_replicas == 0

    @property
    def expects_pods(self) -> bool:
        """Whether a request that finds no pod has reason to wait. A stalled rollout leaves stable's pods alone."""
        stalls = [each for each in self.conditions if each.type == ConditionType.STALLED and each.status == "True"]
        return self.replicas != 0 and all(stall.reason in ROLLOUT_REASONS for stall in stalls)

    @property
    def wake_up_seconds(self) -> float:
        # A revision that has never served may be another model than the one whose cold start was measured.
        if self.cold_start_seconds is None or not all(revision.has_served for revision in self.revisions):
            return MAX_TIMEOUT_SECONDS
        return _COLD_START_FACTOR * self.cold_start_seconds + _WAKE_UP_MARGIN_SECONDS
